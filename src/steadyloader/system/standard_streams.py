"""Keep this package's descriptors off the numbers 0, 1 and 2 in a process that has closed its streams.

A new descriptor gets the lowest free number. If that is 2, whatever is written to standard error goes into
it: a batch, a message or a report. Moving it afterwards is too late for another thread's write, and
impossible for the descriptors that multiprocessing makes. So /dev/null takes the free numbers first:

    with standard_streams.reserved:
        read_end, write_end = os.pipe()

A worker, and the trainer's handle on it, stay in such a block for the worker's whole life, just as torch's
pipes would take those numbers. When the last block of a process ends, its streams are closed again.
"""

from __future__ import annotations

import contextlib
import os
import threading

from .platforms import IS_WINDOWS, at_fork

_LAST = 2


def _are_open() -> bool:
    """Say whether all three streams are open. It runs for each message, and does not release the GIL."""
    try:
        os.get_inheritable(0)
        os.get_inheritable(1)
        os.get_inheritable(2)
    except OSError:
        return False
    return True


def fill() -> list[int]:
    """Open /dev/null in place of each closed stream, and return their numbers. They close on exec."""
    filled: list[int] = []
    if IS_WINDOWS:  # whose pipes and sockets are no descriptors
        return filled
    with contextlib.suppress(OSError):  # whatever the caller opens next meets the same shortage
        while not _are_open():
            fd = os.open(os.devnull, os.O_RDWR | os.O_NONBLOCK)
            if fd > _LAST:  # another thread took the number first
                os.close(fd)
            else:
                filled.append(fd)
    return filled


def _is_a_stand_in(fd: int) -> bool:
    """Say whether `fill` opened this. A /dev/null that the user has put in its place is blocking."""
    try:
        return not os.get_blocking(fd) and os.path.samestat(os.fstat(fd), os.stat(os.devnull))
    except OSError:
        return False


class _Reservation:
    """A context in which no new descriptor gets a stream's number. Blocks may overlap, in any threads.

    While the job's streams are open it takes no lock, which a Ctrl-C could leave held against the pin thread.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._blocks: list[None] = []
        """An item for each open block, since threads can add and take those without a lock."""
        self._stand_ins: set[int] = set()

    def __enter__(self) -> None:
        self._blocks.append(None)
        if not self._stand_ins and _are_open():
            return
        with self.lock:
            for fd in fill():
                self._stand_ins.add(fd)
                os.set_inheritable(fd, True)  # a spawned worker opens descriptors before it gets here

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop()
        if not self._stand_ins:
            return
        with self.lock:
            while self._stand_ins and not self._blocks:
                fd = min(self._stand_ins)
                if _is_a_stand_in(fd):
                    os.close(fd)
                self._stand_ins.remove(fd)  # only now, or another thread could take it for the job's stream


reserved = _Reservation()

at_fork(after_in_child=lambda: reserved.lock._at_fork_reinit())  # type: ignore[attr-defined]
