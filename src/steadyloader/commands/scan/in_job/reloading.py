"""Find whether loading a sample changes the dataset, so that the same index then gives other data."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from .... import torch_private
from ....engine.state import object_walk
from ....engine.state.dataset_changes import DatasetChanges
from ....engine.state.fingerprint import Fingerprint, fingerprint_of
from ....engine.state.generators import Generators
from ....engine.state.snapshots import States
from ....system.signal_handlers import suppress_faults
from ...inject.reading import as_it_is, reading

_LOADS = 3
_SECONDS = 60


class Load(NamedTuple):
    """What one load gave, and what it did."""

    fingerprint: Fingerprint
    states: States
    changed: list[str]


class _Reloads:
    """A dataset whose one sample is the record of loading another's sample several times, from one seed."""

    def __init__(self, dataset: Any, is_batched: bool, worker_init_fn: Any) -> None:
        self._dataset, self._is_batched, self._worker_init_fn = dataset, is_batched, worker_init_fn

    def set_up(self, worker: int) -> None:
        """Give the worker the real dataset, and a seed that is the same in each worker."""
        torch_private.set_worker_info(0, 1, 0, self._dataset, notes_who_asks=False)
        if self._worker_init_fn:
            self._worker_init_fn(0)

    def __getitem__(self, key: Any) -> list[Load]:
        roots = {"dataset": self._dataset}
        generators, loads = Generators(roots), []
        for number in range(_LOADS):
            generators.search()
            generators.seed(0)
            before = DatasetChanges(roots, reads_any_array=True)
            fingerprint = fingerprint_of([self._load(key)])
            changed = before.edited(with_growth=number > 0)  # a cache has the sample after one load
            loads.append(Load(fingerprint, generators.capture(), changed))
        return loads

    def _load(self, key: Any) -> Any:
        if self._is_batched and getattr(self._dataset, "__getitems__", None):
            return self._dataset.__getitems__([key])
        return self._dataset[key]


class _StandIn:
    """A loader of `_Reloads`, as far as a reader looks at one."""

    batch_size = batch_sampler = None

    def __init__(self, loader: Any) -> None:
        init = loader.worker_init_fn if loader.num_workers else None
        self.dataset = _Reloads(loader.dataset, loader.batch_sampler is not None, init)
        self.worker_init_fn, self.num_workers = self.dataset.set_up, loader.num_workers
        self.multiprocessing_context = loader.multiprocessing_context


def warnings_about(loader: Any, key: Any) -> list[dict[str, Any]]:
    """Load the sample of `key` again and again in a new worker, and return a warning if that changes it."""
    changed: list[str] = []
    with suppress_faults():  # the scan itself tells of a sample that fails
        loads = _in_a_new_worker(loader, key)
        changed = _to_blame(loads)
        # Data that depends on the clock or on an unseeded generator differs in a second worker too.
        if changed and _data_of(_in_a_new_worker(loader, key)) != _data_of(loads):
            changed = []
    if not changed:
        return []
    names = ", ".join(map(object_walk.without_keys, changed[:3]))
    summary = f"Loading changes {names}, and the same index with the same seed then gives other data"
    return [{"cause": "loading-changes-dataset", "summary": summary}]


def _in_a_new_worker(loader: Any, key: Any) -> list[Load]:
    with reading(loader, as_it_is, [[key]], _SECONDS, stand_in=_StandIn(loader)) as reader:
        loads: list[Load] = next(reader)
    return loads


def _data_of(loads: list[Load]) -> list[Fingerprint]:
    return [load.fingerprint for load in loads]


def _to_blame(loads: list[Load]) -> list[str]:
    """Return what a load has changed, if the next one gave other data though it drew the same numbers.

    A dataset that seeds itself on first use draws other numbers the first time.
    """
    for earlier, later in itertools.pairwise(loads):
        if earlier.fingerprint != later.fingerprint and earlier.states == later.states and earlier.changed:
            return earlier.changed
    return []
