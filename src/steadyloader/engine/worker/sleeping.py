"""The side of a sleeping process that is asked for workers: a template, or a stream's standby.

A request is one message on a socket, with the new worker's descriptors and a pipe. The worker's pid goes
into that pipe, and later its exit status and peak memory, since the trainer is not its parent.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from typing import NamedTuple

NUMBER = struct.Struct("q")
_DESCRIPTORS = 5


class Request(NamedTuple):
    """The trainer's request for one worker."""

    trainer: int
    descriptors: list[int]
    status: int


def next_request(connection: socket.socket) -> Request | None:
    """None when the trainer wants no more."""
    message, fds, _, _ = socket.recv_fds(connection, 32, _DESCRIPTORS)
    for fd in fds:
        os.set_inheritable(fd, False)
    return Request(int(message), fds[:-1], fds[-1]) if message else None


def tell(status: int, *numbers: int) -> None:
    with contextlib.suppress(OSError):  # the trainer has given that worker up
        os.write(status, b"".join(map(NUMBER.pack, numbers)))
