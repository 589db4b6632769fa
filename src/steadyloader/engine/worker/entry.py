"""Where a worker process begins."""

from __future__ import annotations

import contextlib
import os
import pickle
from multiprocessing import reduction
from typing import Any, NamedTuple

from ... import torch_private
from ...forensics import crashes, launcher_link
from ...forensics import progress as progress_page
from ...forensics.exceptions import ignore_current_exception
from ...forensics.progress import Progress, Stopped
from ...forksafety import offsets, worker_start
from ...spawning import clean_start
from ...system import libc, lifeline, quick_exit, standard_streams
from ...system.close_on_fork import close_on_fork
from ...transport.channel import Channel, ChannelClosed
from ..fetch_spec import IterableSpec, MapSpec
from ..protocol import WorkerArgs, decode_args
from ..state import shared_sources
from .autoscaled_worker import AutoscaledWorker
from .fetcher import describe_failure
from .inbox import refuse_requests
from .loop import Worker
from .map_worker import MapWorker
from .self_check import SelfCheck
from .stream_worker import StreamWorker

_WORKERS: dict[type, type[Worker]] = {MapSpec: MapWorker, IterableSpec: StreamWorker}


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
    given: WorkerArgs | dict[str, Any] | None,
) -> None:
    """Set this process up as a worker, and serve requests until the trainer has no more.

    `given` is the whole `WorkerArgs` in a fork of the trainer, and the user's objects in a fork of a
    template. What it lacks comes through the channel.
    """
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
    ignore_current_exception()
    libc.keep_freed_memory()
    _yield_to_the_trainer()
    channel = close_on_fork(Channel(descriptors.channel, prefetch))
    progress = Progress(progress_page.memory_of(descriptors.progress))
    progress.fd = descriptors.progress
    worker_start.on_interrupt.append(progress.note_interrupt)
    self_check = SelfCheck(progress)
    worker = args = None
    with (
        standard_streams.reserved,
        contextlib.suppress(ChannelClosed, Stopped),
        contextlib.closing(channel),
        contextlib.ExitStack() as stack,
    ):
        try:
            args = given if isinstance(given, WorkerArgs) else _receive_args(channel, given)
            if args.config.is_experiment:
                shared_sources.cut_off(args.config.users_objects)
            if args.config.shifts_offsets is not None:
                offsets.shift(args.config.shifts_offsets)
            if inheritance.method == clean_start.METHOD:
                stack.enter_context(args.config.modes.applied())
            kind = AutoscaledWorker if args.config.autoscale else _WORKERS[type(args.config.spec)]
            worker = kind(args, channel, progress, self_check)
            worker.set_up()
        except BaseException as error:
            progress.check_stop()
            refuse_requests(describe_failure(error, progress.position), channel, progress)
        else:
            crashes.reclaim(descriptors.crash_log)
            stack.callback(worker_start.save_scalene_samples)
            worker.serve()
    if worker and worker.finalises_dataset:
        torch_private.leave_worker()
    else:  # its `__del__` may delete files that the job still needs
        libc.make_immortal((given, args))
    if inheritance.method == "fork":
        quick_exit.announce_exit(lambda: progress.cells.__setitem__(progress_page.HAS_CLEANED_UP, 1), usage)


def _yield_to_the_trainer() -> None:
    """Keep this worker from pushing the trainer off a processor when it wakes. Its share stays the same."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _receive_args(channel: Channel, users_objects: dict[str, Any] | None) -> WorkerArgs:
    users_objects = users_objects or pickle.loads(_receive(channel))
    return decode_args(_receive(channel), users_objects)


def _receive(channel: Channel) -> bytes:
    received = channel.receive(wait=True)
    assert received is not None
    return received[0]
