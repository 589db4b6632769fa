"""In a worker: tell when it has outgrown `max_worker_memory`."""

from __future__ import annotations

import mmap
import os
import time

from ...system import kernel, libc, memory
from ...system.platforms import IS_LINUX

if IS_LINUX:
    import resource

_SHARE_OF_TIME = 0.02


class MemoryLimit:
    """A worker's own check of its memory against the limit.

    Measuring walks the page tables, so it is put off while cheap counts show that there is room.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        _, self._first_peak = self._growth_counts()
        self._inherited = None if kernel.offers().private_memory else memory.anonymous_memory(os.getpid())
        self._measure()

    @staticmethod
    def _growth_counts() -> tuple[int, int]:
        """Return the bytes faulted in, which see copy-on-write, and the peak size, which sees huge pages."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_minflt * mmap.PAGESIZE, usage.ru_maxrss << 10

    def _measure(self) -> None:
        began = time.monotonic()
        self._counts = self._growth_counts()
        if self._inherited is not None:  # this kernel cannot tell what is private; what is new must be
            self._size = (memory.anonymous_memory(os.getpid()) or 0) - self._inherited
        else:
            # Pages also turn private when the trainer rewrites its copy, which a new worker cannot cure.
            faulted, peak = self._counts
            touched = faulted + peak - self._first_peak
            self._size = min(memory.private_memory(os.getpid()) or 0, touched)
        self._next_measurement = began + max((time.monotonic() - began) / _SHARE_OF_TIME, 0.5)

    def excess(self) -> int | None:
        """Return the worker's private memory if that is over the limit, and otherwise None."""
        growth = max(now - then for now, then in zip(self._growth_counts(), self._counts, strict=True))
        if self._size + growth > self._limit or time.monotonic() > self._next_measurement:
            self._measure()
        if self._size > self._limit:
            libc.release_freed_memory()
            self._measure()
        return self._size if self._size > self._limit else None


def shortcoming() -> str | None:
    """Return a warning for a user who sets the limit, if this kernel cannot measure all that it should."""
    if kernel.offers().private_memory:
        return None
    if not kernel.offers().anonymous_memory:
        return "max_worker_memory has no effect here: this kernel does not show a process's memory"
    return (
        "max_worker_memory counts only what a worker allocates: this kernel does not show the pages that "
        "it copies from the trainer"
    )
