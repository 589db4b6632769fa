"""A worker process from its first message to its last, once its system's own set-up is done."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

from ... import torch_private
from ...forensics.exceptions import ignore_current_exception
from ...forensics.progress import Progress, Stopped
from ...forksafety import offsets, worker_start
from ...spawning import clean_start
from ...system import libc, standard_streams
from ...transport.ends import ChannelClosed, WorkersEnd
from ..fetch_spec import IterableSpec, MapSpec
from ..protocol import WorkerArgs, decode_args
from ..state.cutting_off import cut_off
from .autoscaled_worker import AutoscaledWorker
from .fetcher import describe_failure
from .inbox import refuse_requests
from .loop import Worker
from .map_worker import MapWorker
from .self_check import SelfCheck
from .stream_worker import StreamWorker

_WORKERS: dict[type, type[Worker]] = {MapSpec: MapWorker, IterableSpec: StreamWorker}

Given = WorkerArgs | dict[str, Any] | None
"""The whole `WorkerArgs` in a fork of the trainer, and the user's objects in a fork of a template.

What it lacks comes through the channel.
"""


def serve(
    channel: WorkersEnd,
    progress: Progress,
    self_check: SelfCheck,
    given: Given,
    method: str,
    after_set_up: Callable[[], object],
) -> None:
    """Set the worker up, and answer requests until the trainer has no more. `method` is the start method."""
    ignore_current_exception()
    worker_start.on_interrupt.append(progress.note_interrupt)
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
                cut_off(args.config.users_objects)
            if args.config.shifts_offsets is not None:
                offsets.shift(args.config.shifts_offsets)
            if method == clean_start.METHOD:
                stack.enter_context(args.config.modes.applied())
            kind = AutoscaledWorker if args.config.autoscale else _WORKERS[type(args.config.spec)]
            worker = kind(args, channel, progress, self_check)
            worker.set_up()
        except BaseException as error:
            progress.check_stop()
            refuse_requests(describe_failure(error, progress.position), channel, progress)
        else:
            after_set_up()
            stack.callback(worker_start.save_scalene_samples)
            worker.serve()
    if worker and worker.finalises_dataset:
        torch_private.leave_worker()
    else:  # its `__del__` may delete files that the job still needs
        libc.make_immortal((given, args))


def _receive_args(channel: WorkersEnd, users_objects: dict[str, Any] | None) -> WorkerArgs:
    users_objects = users_objects or pickle.loads(_receive(channel))
    return decode_args(_receive(channel), users_objects)


def _receive(channel: WorkersEnd) -> bytes:
    received = channel.receive(wait=True)
    assert received is not None
    return received[0]
