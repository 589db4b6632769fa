"""The iterator of a loader under autoscale."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from ... import torch_private
from ...dataset import samplers
from ...options import Options
from ...report.console import warn
from ...spawning.worker_pickling import PicklingFailed
from ..loader_history import LoaderHistory, history_of
from ..protocol import WorkerConfig
from ..state import object_walk
from ..trainer.iterator import MultiProcessIterator
from . import machine
from .controller import MOST_AHEAD, Controller
from .scheduler import AutoscaledScheduler
from .supervisor import AutoscaledSupervisor


class AutoscaledIterator(MultiProcessIterator):
    """An iterator whose `num_workers` is only where the count begins."""

    is_autoscaled = True
    _supervisor: AutoscaledSupervisor

    def _configured(self, config: WorkerConfig, options: Options) -> WorkerConfig:
        most = options.max_workers or machine.most_workers(self._num_workers)
        # A worker that leaves in the middle of an epoch must not delete the dataset's files.
        return dataclasses.replace(
            config, autoscale=True, num_workers=most, compare_generators=False, finalises_dataset=False
        )

    def _new_supervisor(self, loader: Any) -> AutoscaledSupervisor:
        history, window = history_of(loader), self._num_workers * self._config.prefetch
        history.controller = history.controller or Controller(self._num_workers, window)
        self._longest_window = window + 2 * self._config.num_workers + MOST_AHEAD
        config = self._config
        if _uses_multiprocessing(self._worker_init_fn):
            history.controller.most_workers = self._num_workers
            if history.first_warning("autoscale"):
                warn("autoscale adds no workers: worker_init_fn uses a multiprocessing object")
        rank = self._rank_for_seeds(history)
        scheduler = AutoscaledScheduler(config.num_workers, window, self._in_order, config.base_seed, rank)
        return AutoscaledSupervisor(config, self._context, self._options, self.reporter, scheduler)

    def _rank_for_seeds(self, history: LoaderHistory) -> int:
        """Under tensor parallelism, ranks that read the same samples must get the same batches."""
        if (rank := samplers.shard_of(self._index_sampler)) is not None:
            return rank
        world_size, rank = torch_private.world_size_and_rank()
        if world_size > 1 and not rank and history.first_warning("autoscale-ranks"):
            warn(
                "autoscale gives each rank other augmentations. If ranks need the same batches, give their "
                "samplers the same `rank`, as DistributedSampler(dataset, num_replicas=1, rank=0) does"
            )
        return rank

    def _start_eagerly(self) -> None:
        """Not before their first tasks have been drawn."""

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        try:
            super()._reset(loader, first_iter)
        except PicklingFailed as obstacle:
            raise self.reporter.error_at_start(obstacle) from None
        if self._supervisor.pool.pin_thread is None:
            self._start_pinning()

    def _watched(self, indices: Iterator[Any]) -> Iterator[Any]:
        return self._supervisor.watch(self._index_sampler).watching(indices)


def _uses_multiprocessing(worker_init_fn: Any) -> bool:
    """Such as a queue of devices: another worker would take the next epoch's, or wait with its lock held."""
    places = object_walk.walk({"": worker_init_fn})
    return any(str(type(place.value).__module__).startswith("multiprocessing.") for place in places)
