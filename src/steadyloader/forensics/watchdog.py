"""Recognise a process that torch's NCCL backend has aborted on purpose, and read its reason.

Each process group has two threads that do so:

- The *watchdog* lets an exception escape when a collective has timed out, but also after a CUDA or NCCL
  error. The native frames are the same for all of these, so only the exception's message tells them apart.
- The *heartbeat monitor* logs a fatal message when the watchdog is stuck, or when the process is still there
  minutes after any rank's watchdog has failed. So it also ends the rank that the others were waiting for.

The threads have had names since torch 2.4. Before that, they are known by their messages alone.
"""

from __future__ import annotations

import contextlib
import platform
import re
import signal
from typing import NamedTuple

from ..system import proc
from .native.last_words import LastWords
from .native.unwind import unwind

WATCHDOG, HEARTBEAT_MONITOR = "watchdog", "heartbeat monitor"
_THREADS = {"pt_nccl_watchdg": WATCHDOG, "pt_nccl_heartbt": HEARTBEAT_MONITOR}
_WATCHDOGS_MESSAGE = re.compile(
    "Watchdog caught collective|(NCCL|Process group) watchdog thread terminated with exception"
)
_MONITORS_MESSAGE = re.compile(
    r"(Terminating the process after attempting to dump|ProcessGroupNCCL's watchdog (got stuck|detected))"
    r"[^.]*\."
)


class Abort(NamedTuple):
    """An abort by one of NCCL's threads."""

    by: str
    """The thread that aborted: WATCHDOG or HEARTBEAT_MONITOR."""
    message: str | None
    """The reason that it gave; None if that could not be read."""


def abort_in(pid: int, thread: proc.Thread, announced: int) -> Abort | None:
    """Return the abort that this parked thread is carrying out, or None if it has crashed in another way.

    `announced` is the signal that faulthandler wrote of.
    """
    if thread.id == pid:
        return None
    by = _THREADS.get(proc.thread_name(pid, thread.id))
    is_an_abort = announced == signal.SIGABRT
    words = None
    with contextlib.suppress(OSError, proc.Unreadable), proc.memory_of(pid) as memory:
        if thread.syscall:
            mappings, (stack_pointer, program_counter) = proc.mappings(pid), thread.syscall[-2:]
            if platform.machine() == "x86_64":
                found = unwind(memory.read, mappings, stack_pointer, program_counter).signal
                is_an_abort = found is not None and (found.number, found.sender) == (signal.SIGABRT, pid)
            words = LastWords(memory, mappings, stack_pointer)
        if is_an_abort and words and (abort := _abort_told_by(words, by)):
            return abort
    return Abort(by, None) if is_an_abort and by else None


def _abort_told_by(words: LastWords, by: str | None) -> Abort | None:
    for line in words.lines():
        if match := _MONITORS_MESSAGE.search(line):
            return Abort(HEARTBEAT_MONITOR, match[0])
    message = words.uncaught_exception()
    if message and (by or _WATCHDOGS_MESSAGE.search(message)):
        return Abort(by or WATCHDOG, message)
    return None
