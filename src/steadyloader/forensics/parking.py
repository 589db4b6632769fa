"""Tell a parked thread from one that merely sleeps with its signals blocked, and let an abort go on."""

from __future__ import annotations

import contextlib
import os
import platform
import signal
import time

from ..system import libc, proc
from .crashes import WAKING_SIGNAL
from .native.unwind import unwind

_SECONDS_TO_WAKE = 5


def crashed_thread(pid: int, threads: list[proc.Thread], announced: bool) -> proc.Thread | None:
    """Return the thread that has crashed and parked, if there is one.

    `announced` says that there is other reason to expect one, such as faulthandler's output.
    """
    parked = [thread for thread in threads if thread.is_parked]
    for thread in parked:
        if _may_be_in_a_fatal_handler(pid, thread):
            return thread
    return (
        next(iter(parked + [thread for thread in threads if thread.could_be_parked]), None)
        if announced
        else None
    )


def resume_abort(pid: int, thread: proc.Thread) -> bool:
    """Wake a thread that parked in `abort`, in a stopped process. Returns whether the process is ending."""
    libc.signal_thread(pid, thread.id, WAKING_SIGNAL)
    os.kill(pid, signal.SIGCONT)
    deadline = time.monotonic() + _SECONDS_TO_WAKE
    # `abort` removes the handler just before its last signal. A core dump can then take minutes.
    while proc.is_alive(pid) and proc.has_handler(pid, signal.SIGABRT):
        if time.monotonic() > deadline or not proc.has_handler(pid, WAKING_SIGNAL):
            return False
        time.sleep(0.002)
    return True


def _may_be_in_a_fatal_handler(pid: int, thread: proc.Thread) -> bool:
    if platform.machine() == "x86_64" and thread.syscall:
        with contextlib.suppress(OSError), proc.memory_of(pid) as memory:
            return unwind(memory.read, proc.mappings(pid), *thread.syscall[-2:]).signal is not None
    return True
