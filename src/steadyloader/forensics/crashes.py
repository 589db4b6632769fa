"""Make a process leave evidence when it crashes.

A dead process can tell nothing, a core dump needs root and gigabytes, and a signal handler can safely do
very little. So the process is kept instead. faulthandler writes the Python stack to a pipe, and passes the
signal on to libc's `pause`. The crashed thread then *parks*: it stays as it was, with its registers on its
stack. Its parent reads it through /proc, with all the time and libraries of a healthy process, and kills it.

A parked process that nobody finds would hold its GPUs for ever. The reader knows one by its system call, or,
where the kernel hides that, by a mark in its signal mask, which the kernel shows to everyone.

A trainer's thread that parked in `abort` can also be woken. `abort` then goes on, and ends the process with
SIGABRT, as it would have without us.
"""

from __future__ import annotations

import faulthandler
import mmap
import signal
import threading
from typing import Any

from ..system import libc, proc
from ..system.platforms import at_fork, signals

FATAL_SIGNALS = signals("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
WAKING_SIGNAL = getattr(signal, "SIGURG", 0)
"""The signal that wakes a thread which has parked in `abort`.

It is ignored by default and hardly ever sent, so a handler that does nothing changes nothing.
"""
_SIGNAL_STACK_BYTES = 256 << 10

_main_signal_stack: mmap.mmap | None = None
_armed = _logs_faults = _logs_sigterm = False
_own_handlers: set[int] = set()

forking_a_worker = threading.local()
"""A flag for each thread: while its `now` is set, a child of that thread stays armed.

That catches a crash in a fork handler.
"""


def arm(
    log_fd: int, reader_pid: int, is_worker: bool, is_forked_worker: bool = False, parks: bool = True
) -> None:
    """Make this process write its stacks to `log_fd` at a fatal signal, and park so that it can be read.

    A handler that someone else has set stays: a JVM, for one, takes SIGSEGV in the normal course. Only a
    forked worker replaces them all, as torch's does. They are the trainer's, with its threads gone.
    """
    global _armed, _logs_faults, _logs_sigterm, _main_signal_stack
    if is_forked_worker or not _has_others_handlers():
        disarm()
        faulthandler.disable()  # enable() installs no handlers when it is already enabled
    for number in FATAL_SIGNALS if is_forked_worker else ():
        libc.default_on(number)
    _drop_waking_handler()  # a worker has its own use for that signal
    # faulthandler takes all five signals or none, and even a moment without its handler can kill a JVM.
    _armed, _logs_faults, _logs_sigterm = True, not _has_others_handlers(), is_worker
    # With nobody able to see that it has parked, a process is better off dead.
    if parks and proc.is_available():
        libc.allow_reading_by(reader_pid)
        for number in FATAL_SIGNALS:
            if libc.action_on(number).handler is None:
                can_wake = number == signal.SIGABRT and not is_worker
                libc.pause_on(number, proc.PARKING_MARK, until=WAKING_SIGNAL if can_wake else None)
                _own_handlers.add(libc.action_on(number).handler)
        if not is_worker and libc.action_on(WAKING_SIGNAL).handler is None:
            libc.do_nothing_on(WAKING_SIGNAL)
            _own_handlers.add(libc.action_on(WAKING_SIGNAL).handler)
    if _logs_faults:
        faulthandler.enable(log_fd, all_threads=True)
        for number in FATAL_SIGNALS:
            libc.save_signal_details(number)
            _own_handlers.add(libc.action_on(number).handler)
    if is_worker:
        faulthandler.unregister(signal.SIGTERM)  # the trainer's own, which restores the trainer's handler
        libc.default_on(signal.SIGTERM)
        faulthandler.register(signal.SIGTERM, log_fd, all_threads=False, chain=True)
    if _main_signal_stack is None:
        _main_signal_stack = _new_signal_stack()
        _give_new_threads_signal_stacks()
    libc.use_signal_stack(_main_signal_stack)


def _drop_waking_handler() -> None:
    handler = libc.action_on(WAKING_SIGNAL).handler
    if handler is not None and handler in _own_handlers:
        libc.default_on(WAKING_SIGNAL)


def _has_others_handlers() -> bool:
    """Say whether a fatal signal has a handler other than this module's and faulthandler's."""
    for number in FATAL_SIGNALS:
        handler = libc.action_on(number).handler
        if handler is None or handler in _own_handlers:
            continue
        if callable(signal.getsignal(number)) or not libc.is_the_interpreters(handler):
            return True
    return False


def is_armed() -> bool:
    return _armed


def reclaim(log_fd: int) -> None:
    """Point faulthandler back at the log, after user code that may have redirected it.

    Other libraries' handlers stay.
    """
    if faulthandler.is_enabled() or not _has_others_handlers():
        faulthandler.enable(log_fd, all_threads=True)


def disarm() -> None:
    """Remove the handlers that `arm` has set.

    Those that others have set stay, but are gone for a moment, so call this only where no thread needs them.
    """
    global _armed, _logs_faults, _logs_sigterm
    if not _armed:
        return
    actions = {number: libc.action_on(number) for number in FATAL_SIGNALS}
    if _logs_faults:
        faulthandler.disable()
    if _logs_sigterm:
        faulthandler.unregister(signal.SIGTERM)
    for number, action in actions.items():
        if action.handler in _own_handlers:
            libc.default_on(number)
        else:
            libc.restore_action(number, action)
    _drop_waking_handler()
    _armed = _logs_faults = _logs_sigterm = False


def _disarm_in_child() -> None:
    """Disarm a new child unless it is a worker. Nobody watches other children, so they must not park."""
    if not vars(forking_a_worker).pop("now", False):
        disarm()


at_fork(after_in_child=_disarm_in_child)


def _new_signal_stack() -> mmap.mmap:
    return mmap.mmap(-1, _SIGNAL_STACK_BYTES, flags=mmap.MAP_PRIVATE)


def _give_new_threads_signal_stacks() -> None:
    thread_class: Any = threading.Thread
    bootstrap = thread_class._bootstrap_inner

    def with_signal_stack(thread: threading.Thread) -> None:
        with _new_signal_stack() as stack:
            libc.use_signal_stack(stack)
            try:
                bootstrap(thread)
            finally:
                libc.use_signal_stack(None)

    thread_class._bootstrap_inner = with_signal_stack
