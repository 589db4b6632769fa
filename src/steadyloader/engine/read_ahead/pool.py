"""Decide, from a loader's arguments, what its workers may be given sooner."""

from __future__ import annotations

from typing import Any

from torch.utils import data

from ...dataset import samplers
from ...options import Options
from ..backends.linux.backend import LinuxBackend
from ..core.schedule import Schedule
from ..iterators.policies import FixedPool
from ..protocol import WorkerConfig
from ..reporting.loader_record import GIVEN_PREFETCH_FACTOR, record_of
from .policy import MOST_FOR_A_WORKER, ReadAheadWhenIdle

_TORCHS_PREFETCH_FACTOR = 2
_LONGEST_ORDER = 2_000_000
"""A longer list of indices is made after the forks, or the trainer would copy its pages in reading it."""


class EagerPool(FixedPool):
    """torch's pool, whose workers begin sooner and read further ahead."""

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader, options)
        self._sampler, self._loader_record = loader._index_sampler, record_of(loader)
        self.samples_first = _is_unchanged_by_sampling(loader)
        self._settled = 0.0
        if _leaves_prefetching_to_us(loader) and not (options.exclude and _has_a_generator(self._sampler)):
            self._settled = samplers.settled_at_the_start(self._sampler)

    def new_schedule(self, config: WorkerConfig, in_order: bool, backend: LinuxBackend) -> Schedule:
        schedule = super().new_schedule(config, in_order, backend)
        if in_order and self._settled > 2 * schedule.window:  # a shorter epoch is not worth examining
            self.longest_window = MOST_FOR_A_WORKER * config.num_workers
            self.read_ahead = ReadAheadWhenIdle(
                schedule, backend, config, self._sampler, self._settled, self._loader_record
            )
        return schedule


def _is_unchanged_by_sampling(loader: Any) -> bool:
    """Say whether a worker is the same if it is forked after the sampler has begun, and not before."""
    if isinstance(loader.dataset, data.IterableDataset):  # its sampler does nothing
        return not isinstance(loader.dataset, data.IterDataPipe)
    sampler = loader._index_sampler
    if not samplers.is_torchs_own(sampler) or _has_a_generator(sampler):  # which the dataset may have too
        return False
    size = samplers.size_of_order(sampler)
    if size is None:
        return False
    innermost = samplers.innermost(sampler)
    longest = max(size, vars(innermost).get("_num_samples") or vars(innermost).get("num_samples") or 0)
    return type(innermost) is data.SequentialSampler or longest <= _LONGEST_ORDER


def _leaves_prefetching_to_us(loader: Any) -> bool:
    """Say whether the arguments allow reading further ahead.

    Persistent workers would go on, after a `break`, from where the extra batches had left their generators.
    Whoever passes a batch sampler may mean to change it.
    """
    return (
        loader.num_workers > 1
        and not loader.persistent_workers
        and loader.prefetch_factor == _TORCHS_PREFETCH_FACTOR  # it may have been built before `install()`
        and GIVEN_PREFETCH_FACTOR not in vars(loader)
        and (loader.batch_size is None) != isinstance(loader._index_sampler, data.BatchSampler)
        and not isinstance(loader.sampler, data.BatchSampler)
        and samplers.is_torchs_own(loader._index_sampler)
    )


def _has_a_generator(sampler: Any) -> bool:
    return getattr(samplers.innermost(sampler), "generator", None) is not None
