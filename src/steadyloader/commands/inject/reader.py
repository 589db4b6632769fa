"""The engine's iterator, set up to inspect another loader's samples."""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from ...engine.iterators.with_workers import MultiProcessIterator
from ...engine.obstacles import forks_without_linux
from ...engine.reporting.loader_record import attach_record
from ...engine.reporting.observer import Observer
from ...engine.selection import worker_context
from ...options import Options


class _Keys:
    """A sampler for given batches. It has a length, or the engine would refill emptied batches."""

    def __init__(self, batches: Iterable[list[Any]], batched: bool) -> None:
        self._batches, self._batched = batches, batched

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches) if self._batched else (key for keys in self._batches for key in keys)

    def __len__(self) -> int:
        raise TypeError("not known")


def _act_as_the_trainer(worker: int) -> None:
    """Let a worker start processes, as a dataset that has only ever run in the trainer may do."""
    multiprocessing.current_process().daemon = False


def _init_and_then(
    worker_init_fn: Callable[[int], None] | None, then: Callable[[], object], worker: int
) -> None:
    if worker_init_fn:
        worker_init_fn(worker)
    then()


def read_like(
    loader: Any,
    options: Options,
    observer: Observer,
    collate_fn: Callable[[Any], Any],
    batches: Iterable[list[Any]] | None,
    workers: int,
    before_loading: Callable[[], object] | None = None,
) -> MultiProcessIterator:
    """Return an iterator over a loader like the user's, which reads `batches`; None is for a stream.

    Each worker calls `before_loading` once it is set up. Bad samples are passed over, unless the observer
    stands for training.
    """
    worker_init_fn = loader.worker_init_fn if loader.num_workers else _act_as_the_trainer
    if before_loading:
        worker_init_fn = functools.partial(_init_and_then, worker_init_fn, before_loading)
    batched = loader.batch_sampler is not None
    settings: dict[str, Any] = {"batch_size": loader.batch_size}
    if batches is not None:
        keys = _Keys(batches, batched)
        settings = {"batch_sampler": keys} if batched else {"sampler": keys, "batch_size": None}
    other = DataLoader.__new__(DataLoader)
    attach_record(observer.loader_record, other)  # first, so that it is not counted among the job's loaders
    other.__init__(  # type: ignore[misc]
        loader.dataset,
        num_workers=workers,
        collate_fn=collate_fn,
        worker_init_fn=worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **settings,
    )
    options = dataclasses.replace(options, autoscale=False)
    if not observer.is_training:
        options = dataclasses.replace(options, on_bad_sample="skip", max_bad_samples=sys.maxsize)
    context = worker_context(other, options)
    is_a_fork = context.get_start_method() == "fork"
    # A script that spawns no workers needs no main guard, and its dataset need not pickle as usual.
    if forks_without_linux(context) or not (is_a_fork or loader.num_workers):
        options = dataclasses.replace(options, clean_start=True)
    return MultiProcessIterator(other, options, worker_context(other, options), observer)
