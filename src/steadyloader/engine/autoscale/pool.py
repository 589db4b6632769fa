"""What an iterator is given under autoscale, in place of torch's fixed workers."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ... import torch_private
from ...dataset import samplers
from ...options import Options
from ...report.console import warn
from ..backends.linux.backend import LinuxBackend
from ..core.schedule import Schedule
from ..protocol import WorkerConfig
from ..reporting.loader_record import record_of
from ..sampling.index_stream import IndexWatcher
from ..state import shared_sources
from ..state.snapshots import WorkerState
from . import machine, policies
from .autoscaler import Autoscaler, Learned
from .controller import MOST_AHEAD, Controller


class AutoscaledPool:
    """The pool of a loader whose `num_workers` is only where the count begins."""

    is_autoscaled = samples_first = True
    scaling: Autoscaler
    read_ahead: Autoscaler

    def __init__(self, loader: Any, options: Options) -> None:
        self._asked, self._max_workers = loader.num_workers, options.max_workers
        self._sampler, self._loader_record = loader._index_sampler, record_of(loader)
        self.has_scaled_up = self._loader_record.memory(Learned).has_scaled_up

    def configured(self, config: WorkerConfig) -> WorkerConfig:
        most = self._max_workers or machine.most_workers(self._asked)
        # A worker that leaves in the middle of an epoch must not delete the dataset's files.
        return dataclasses.replace(
            config, autoscale=True, num_workers=most, compare_generators=False, finalises_dataset=False
        )

    def new_schedule(self, config: WorkerConfig, in_order: bool, backend: LinuxBackend) -> Schedule:
        """Return a schedule with a queue for each worker that there may be. Its window is torch's."""
        window = self._asked * config.prefetch
        learned = self._loader_record.memory(Learned)
        if learned.controller is None:
            learned.controller = Controller(self._asked, window)
        controller = learned.controller
        if _uses_multiprocessing(config.worker_init_fn):
            controller.most_workers = self._asked
            if self._loader_record.is_first_warning("autoscale"):
                warn("autoscale adds no workers: worker_init_fn uses a multiprocessing object")
        seeding = functools.partial(policies.seed_of, config.base_seed, self._rank_for_seeds())
        states = [WorkerState({})] * config.num_workers
        schedule = Schedule(states, window, in_order, policies.least_busy, seeding)
        schedule.resize(0)
        self.longest_window = window + 2 * config.num_workers + MOST_AHEAD
        self.scaling = self.read_ahead = Autoscaler(schedule, backend, self._sampler, self._loader_record)
        return schedule

    def index_watchers(self) -> list[IndexWatcher]:
        watch = self.scaling.watch
        return [watch] if watch.needs_watching else []

    def _rank_for_seeds(self) -> int:
        """Return the rank that seeds go by. Ranks that read the same samples must get the same batches."""
        if (rank := samplers.shard_of(self._sampler)) is not None:
            return rank
        world_size, rank = torch_private.world_size_and_rank()
        if world_size > 1 and not rank and self._loader_record.is_first_warning("autoscale-ranks"):
            warn(
                "autoscale gives each rank other augmentations. If ranks need the same batches, give their "
                "samplers the same `rank`, as DistributedSampler(dataset, num_replicas=1, rank=0) does"
            )
        return rank


def _uses_multiprocessing(worker_init_fn: Any) -> bool:
    """Say whether `worker_init_fn` holds an object of multiprocessing's, such as a queue of devices.

    An extra worker would take the next epoch's device, or hang.
    """
    return shared_sources.has_any_of_multiprocessings({"": worker_init_fn})
