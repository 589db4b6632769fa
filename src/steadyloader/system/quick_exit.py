"""Let the trainer go on while the kernel takes a finished worker's page tables apart.

That takes as long as the fork did, and comes before the kernel closes the process's files. So the worker
closes them itself and says so, and a thread that runs no Python code reaps it a moment later.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import os
import posix
import resource
from collections.abc import Callable

from . import kernel, libc, proc

_MOST_KILOBYTES = 256 << 10
"""A worker with more memory of its own is waited for, since the next ones may need it."""
_MOST_DESCRIPTORS = 128
"""With more descriptors than this, the search for locks costs more than it saves."""
_NICENESS = 10
"""About nine such processes together get the share of one, and none starves on a busy machine."""


def usage() -> resource.struct_rusage:
    return resource.getrusage(resource.RUSAGE_SELF)


def announce_exit(announce: Callable[[], object], at_start: resource.struct_rusage) -> None:
    """Have a small forked worker call `announce` as it exits, once it has closed its files.

    multiprocessing calls `os._exit` when its finalisers and threads are done, so that is what is wrapped.
    """
    if os._exit is not posix._exit:  # as coverage.py replaces it, to save its data
        return
    pid = os.getpid()

    def leave(code: int) -> None:
        try:
            now = usage()
            touched = max(now.ru_maxrss - at_start.ru_maxrss, now.ru_minflt * resource.getpagesize() >> 10)
            is_small = code == 0 and touched < _MOST_KILOBYTES and os.getpid() == pid
            if is_small and close_files():
                announce()
                lower_priority()
        finally:
            posix._exit(code)

    os._exit = leave  # type: ignore[assignment]


def lower_priority() -> None:
    """Lower this process's priority for its exit, or several at once would hold up the next epoch's forks."""
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)


def close_files(last: int = -1) -> bool:
    """Close every descriptor just before an exit, or return False if that must be left to the kernel."""
    if proc.own_status("Threads") != ["1"]:  # another could be using a descriptor
        return False
    if not kernel.offers().file_locks or proc.count_descriptors() > _MOST_DESCRIPTORS:
        return False
    descriptors = proc.descriptors(os.getpid())
    if any(map(proc.holds_a_lock, proc.files_among(descriptors))):  # a mapping of the file would keep it
        return False
    for fd in sorted(descriptors, key=last.__eq__):
        with contextlib.suppress(OSError):
            os.close(fd)
    return True


def reap_later(pid: int) -> bool:
    """Reap a child on a thread of its own.

    Returns False if no thread can be started, as at the interpreter's exit.
    """
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())  # for the thread to inherit
        _thread.start_new_thread(libc.waitpid, (pid, None, 0))
    except RuntimeError:
        return False
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return True
