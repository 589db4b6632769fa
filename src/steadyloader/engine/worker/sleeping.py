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
    """Wait for the trainer's next request. Returns None when it wants no more workers."""
    message, fds, _, _ = socket.recv_fds(connection, 32, _DESCRIPTORS)
    for fd in fds:
        os.set_inheritable(fd, False)
    if not message:
        return None
    *descriptors, status = fds
    return Request(int(message), descriptors, status)


def tell(status: int, *numbers: int) -> None:
    with contextlib.suppress(OSError):  # the trainer has given that worker up
        os.write(status, b"".join(map(NUMBER.pack, numbers)))
