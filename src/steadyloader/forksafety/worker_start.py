"""Keep the trainer's signal handlers, garbage, exit hooks, offsets and pools from acting in a worker."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # without `signal`'s slow enums
import contextlib
import functools
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from multiprocessing import forkserver, resource_tracker
from typing import NamedTuple

from ..forensics import crashes
from ..report.console import carry_on
from ..system import libc, proc
from ..system.platforms import IS_LINUX, IS_WINDOWS, at_fork, signals
from . import connections, offsets, thread_pools

_FOR_THE_TRAINER = signals("SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
_JOB_SIGNALS = (*_FOR_THE_TRAINER, signal.SIGTERM)

on_interrupt: list[Callable[[], object]] = []
"""The functions that are called in a worker on Ctrl-C, which otherwise does nothing there."""

_starting = threading.RLock()
at_fork(after_in_child=lambda: _starting._at_fork_reinit())  # type: ignore[attr-defined]


class Inheritance(NamedTuple):
    """What a new worker must know in order to undo what it has inherited."""

    method: str
    collecting: bool
    parent: int
    blocked: Collection[int]
    """The signals that the trainer's thread had blocked."""
    measures: tuple[Callable[[], object], ...] = ()
    """The functions that make a fork's inherited files, connections and thread pools safe."""


class Survey(NamedTuple):
    """The descriptors that a fork will inherit."""

    files: list[offsets.OpenFile]
    """The files that it is to reopen."""
    channels: dict[int, str]
    """The pipes and sockets other than the standard streams, with the kernel's names."""


def survey_descriptors() -> Survey:
    """Look at this process's descriptors before one fork, or before several in a row."""
    descriptors = proc.descriptors(os.getpid())
    with contextlib.suppress(Exception):  # a precaution that fails leaves things as torch has them
        connections.find_pools(descriptors)
    channels = {
        fd: name for fd, name in descriptors.items() if fd > 2 and name.startswith(("pipe:", "socket:"))
    }
    return Survey(offsets.files_to_reopen(descriptors), channels)


@contextlib.contextmanager
def starting_a_worker(method: str, files: list[offsets.OpenFile] | None = None) -> Iterator[Inheritance]:
    """Take the precautions that go around `Process.start()`.

    The child must pass what this yields to `reset_in_child`.
    """
    # These helpers must not inherit the blocked signals.
    if method == "forkserver":
        forkserver.ensure_running()
    elif method != "fork":
        resource_tracker.ensure_running()
    with _starting, contextlib.ExitStack() as stack:
        mask = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
        inheritance = Inheritance(method, gc.isenabled(), os.getpid(), mask)
        if method == "fork":
            measures: tuple[Callable[[], object], ...] = (
                functools.partial(offsets.reopen, survey_descriptors().files if files is None else files),
                connections.end_those_in_pools,
                *stack.enter_context(thread_pools.made_safe()),
            )
            inheritance = inheritance._replace(measures=measures)
        try:
            _signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
            gc.disable()
            crashes.forking_a_worker.now = True
            yield inheritance
        finally:
            crashes.forking_a_worker.now = False
            if inheritance.collecting:
                gc.enable()
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def fork(how: Callable[[], int] | None = None) -> int:
    """Fork with the protections of a worker, and return in both processes as `os.fork` does."""
    with contextlib.ExitStack() as in_parent:
        inheritance = in_parent.enter_context(starting_a_worker("fork"))
        if not (pid := (how or os.fork)()):
            libc.make_immortal(in_parent.pop_all())  # or the child would undo the parent's precautions
            reset_in_child(inheritance)
    return pid


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let the job's signals in during slow work inside `starting_a_worker`, before the child exists."""
    if not IS_LINUX:  # where nothing blocks them
        yield
        return
    _signal.pthread_sigmask(signal.SIG_UNBLOCK, _JOB_SIGNALS)
    try:
        yield
    finally:
        _signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)


def reset_in_child(inheritance: Inheritance) -> None:
    """Undo what a worker has inherited from the trainer. This is the first thing that it does."""
    # A profiler that patches os._exit would make a finished worker unwind into the trainer's code.
    os._exit = sys.modules["posix"]._exit
    if inheritance.method == "fork":
        gc.freeze()  # inherited garbage is never finalised here, and collections copy no pages
        if inheritance.collecting:
            gc.enable()
    signal.set_wakeup_fd(-1)  # or the trainer's event loop would hear this process's signals
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    libc.default_on(signal.SIGTERM)  # Scalene makes that call keep its own handler
    leave_signals_to_the_trainer()
    _signal.pthread_sigmask(signal.SIG_SETMASK, set(inheritance.blocked).difference(_JOB_SIGNALS))
    for measure in inheritance.measures:
        try:
            measure()
        except Exception as error:
            carry_on("making a fork safe", error)


def leave_signals_to_the_trainer() -> None:
    """Let this worker outlast Ctrl-C, and the other signals that a whole job gets."""
    for number in _FOR_THE_TRAINER:
        if IS_WINDOWS:  # where a handler would break a read from a pipe off
            signal.signal(number, signal.SIG_IGN)
        elif _signal.getsignal(number) != _signal.SIG_IGN:
            # Not SIG_IGN, which programs that the dataset runs would inherit.
            _signal.signal(number, _leave_to_the_trainer)
            signal.siginterrupt(number, False)


def _leave_to_the_trainer(number: int, frame: object) -> None:
    if number == signal.SIGINT:
        for callback in on_interrupt:
            callback()


def save_scalene_samples() -> None:
    """Keep a worker's lines in a Scalene profile.

    Scalene makes a forked process unwind into the trainer's code, at the bottom of which it saves that
    process's samples. A worker does not unwind, so it saves them itself.
    """
    if module := sys.modules.get("scalene.scalene_profiler"):
        with contextlib.suppress(Exception):  # another version of Scalene costs the lines, not the run
            profiler = module.Scalene
            if profiler._Scalene__is_child:
                profiler.stop()
                profiler.output_profile()
