"""litdata's StreamingDataLoader on this engine. It keeps its place itself, by counting batches."""

from __future__ import annotations

from typing import Any

from ...options import Options
from ..core.policies import EpochStart
from ..core.schedule import EpochPosition
from ..iterators.in_process import InProcessIterator
from ..iterators.policies import Epochs, NewEpoch
from ..iterators.with_workers import MultiProcessIterator
from ..state.snapshots import WorkerState


def can_serve(loader: Any) -> bool:
    """Say whether it has torch's workers. Its threads, other transports and profilers replace those."""
    own_ways = ("_use_iceoryx2", "_profile_batches", "_profile_cprofile")
    has_processes = getattr(loader, "_resolved_backend", "process") == "process"
    return (
        has_processes
        and hasattr(loader, "_latest_worker_idx")
        and not any(vars(loader).get(n) for n in own_ways)
    )


def iterator_for(loader: Any, options: Options, context: Any) -> Any:
    if context is None:
        return InProcessIterator(loader, options)
    dataset = loader.dataset
    if hasattr(dataset, "prepare_shared_plan"):
        dataset.prepare_shared_plan(loader.num_workers, loader.batch_size or 1, keep_reader=False)
    if hasattr(dataset, "_ensure_cross_process_weights"):
        dataset._ensure_cross_process_weights()
    if getattr(loader.collate_fn, "shm_coalesce", False):
        loader.collate_fn.shm_coalesce = False  # it makes files in /dev/shm, which a dead worker would leave
    first_turn = loader._latest_worker_idx if loader.restore else 0
    return MultiProcessIterator(loader, options, context, epochs=_LitdataEpochs(first_turn))


class _LitdataEpochs(Epochs):
    """The epochs of litdata's loader, which after a resume begins with the worker whose turn it was."""

    def __init__(self, first_turn: int) -> None:
        self._first_turn, self.is_resuming = first_turn, bool(first_turn)

    def begin(self, epoch: NewEpoch) -> EpochStart:
        start = super().begin(epoch)
        if not self.is_resuming:
            return start
        self.is_resuming, workers = False, epoch.config.num_workers
        return start._replace(
            position=EpochPosition(0, [WorkerState({})] * workers, self._first_turn % workers)
        )
