"""A pipe that makes the kernel kill a worker when the trainer's end closes.

It works when the worker is stuck in C, unlike a watcher thread, and it is not tied to the thread
that forked, unlike PR_SET_PDEATHSIG. Nobody may ever write to it.
"""

from __future__ import annotations

import os
import signal

from .platforms import IS_LINUX

if IS_LINUX:
    import fcntl

_F_SETSIG = 10


def signal_on_input(fd: int, pid: int, number: int) -> None:
    fcntl.fcntl(fd, fcntl.F_SETOWN, pid)
    fcntl.fcntl(fd, _F_SETSIG, number)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def tie(read_end: int, pid: int) -> None:
    """Have the kernel kill that process when the pipe closes.

    Either process may call this, since both hold the same open file.
    """
    signal_on_input(read_end, pid, signal.SIGKILL)


def hold(read_end: int) -> None:
    """Make the worker that calls this die with the trainer, at once if the trainer is already gone."""
    tie(read_end, os.getpid())
    try:
        os.read(read_end, 1)
    except BlockingIOError:
        return
    os.kill(os.getpid(), signal.SIGKILL)
