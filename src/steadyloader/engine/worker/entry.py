"""Where a worker process begins on Linux."""

from __future__ import annotations

import contextlib
import functools
import os
from multiprocessing import reduction
from typing import Any, NamedTuple

from ...forensics import crashes, launcher_link
from ...forensics import progress as progress_page
from ...forensics.progress import Progress
from ...forksafety import worker_start
from ...system import libc, lifeline, quick_exit
from ...system.close_on_fork import close_on_fork
from ...transport.channel import Channel
from .self_check import SelfCheck
from .serving import Given, serve


class Descriptors(NamedTuple):
    """The worker's descriptors."""

    channel: int
    lifeline: int
    crash_log: int
    progress: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt_descriptors, tuple(reduction.DupFd(fd) for fd in self)


def _adopt_descriptors(*duplicates: Any) -> Descriptors:
    descriptors = Descriptors(*(duplicate.detach() for duplicate in duplicates))
    for fd in descriptors:
        os.set_inheritable(fd, False)
    return descriptors


def main(
    descriptors: Descriptors,
    inheritance: worker_start.Inheritance,
    prefetch: int,
    given: Given,
) -> None:
    """Set this process up as a worker, and serve requests until the trainer has no more."""
    lifeline.hold(descriptors.lifeline)
    usage = quick_exit.usage()
    worker_start.reset_in_child(inheritance)
    crashes.arm(
        descriptors.crash_log,
        reader_pid=launcher_link.profiler() or inheritance.parent,
        is_worker=True,
        is_forked_worker=inheritance.method == "fork",
    )
    launcher_link.announce_worker()
    libc.keep_freed_memory()
    _yield_to_the_trainer()
    channel = close_on_fork(Channel(descriptors.channel, prefetch))
    progress = Progress(progress_page.memory_of(descriptors.progress))
    progress.fd = descriptors.progress
    self_check = SelfCheck(progress)
    self_check.listen()
    reclaim_log = functools.partial(crashes.reclaim, descriptors.crash_log)
    serve(channel, progress, self_check, given, inheritance.method, reclaim_log)
    if inheritance.method == "fork":
        quick_exit.announce_exit(lambda: progress.cells.__setitem__(progress_page.HAS_CLEANED_UP, 1), usage)


def _yield_to_the_trainer() -> None:
    """Keep this worker from pushing the trainer off a processor when it wakes. Its share stays the same."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
