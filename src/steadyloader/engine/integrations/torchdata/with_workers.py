"""The iterator of torchdata's loader when it has workers, and the checkpoints that it gives.

A checkpoint is a *snapshot*, at which every worker's dataset has told its state, and a count of steps since.
The extra key has the workers' generators, which torchdata lacks.
"""

from __future__ import annotations

import itertools
import pickle
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

from ....diagnosis import resumes
from ....options import Options
from ...iterators.with_workers import MultiProcessIterator
from ...reporting.loader_record import record_of
from ...reporting.observer import BatchContext
from ...resume.sampler_tracker import SamplerPosition, SamplerState
from ...resume.state_format import LoaderState
from ...shuffles import library as shuffles
from ...state.generators import Generators
from ...state.snapshots import WorkerState
from ...worker import dataset_state
from . import extra_key
from .epochs import MODULE as MODULE
from .epochs import TorchdataEpochs


class TorchdataIterator(MultiProcessIterator):
    """The engine's iterator, with the `state_dict()` and `_finished` that torchdata's loader asks it for."""

    _epochs: TorchdataEpochs
    _finished = False

    def __init__(self, loader: Any, options: Options, context: Any, state: Mapping[str, Any] | None) -> None:
        epochs = TorchdataEpochs(loader, state)
        if state:
            in_this_epoch = state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"]
            record_of(loader).counters.next_batch = (
                epochs.extra and epochs.extra.next_batch
            ) or in_this_epoch
        trainers = Generators()
        found = trainers.capture()
        super().__init__(loader, options, context, epochs=epochs)
        if state:
            try:
                self._catch_up_with(state)
            except BaseException:
                self._shutdown_workers()
                raise
            self._finished = state["_iterator_finished"]
        if epochs.extra:
            trainers.restore(found)

    def _catch_up_with(self, state: Mapping[str, Any]) -> None:
        """Throw away the batches between the place that the workers could be given and the checkpoint."""
        snapshot = state["_snapshot"]
        thrown_away = snapshot["_snapshot_step"] + state["_steps_since_snapshot"] - self._num_yielded
        self._counters.next_batch -= thrown_away
        if self._epochs.is_read_again and (steps := snapshot["_snapshot_step"]):
            sys.modules[MODULE].logger.warning(
                f"The dataset has no state_dict(), so {steps} batches are loaded again to resume."
            )
            deque(itertools.islice(self, steps), maxlen=0)
            if self._epochs.snapshot.last_worker != snapshot["_last_yielded_worker_id"]:
                raise ValueError("last_yielded_worker_id does not match, the dataset may have changed")
        steps = state["_steps_since_snapshot"]
        if sum(1 for _ in itertools.islice(self, steps)) < steps:
            raise ValueError(f"the dataset ended within the {steps} batches since its state was taken")
        if steps and not self._in_order and self._num_workers > 1:
            finding = resumes.skipped_out_of_order(steps)
            self.reporter.record(finding, BatchContext(None), "warned", resumes.GOES_ON)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._finished = False

    def __next__(self) -> Any:
        try:
            batch = super().__next__()
        except StopIteration:
            self._finished = True
            raise
        self._epochs.take_snapshot(self._num_yielded)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return extra_key.added_to(*self.parts_of_state())

    def parts_of_state(self) -> tuple[dict[str, Any], LoaderState, bool]:
        """Return torchdata's state, the extra key's unwritten content, and whether a batch has been made."""
        epochs, epoch = self._epochs, self._supervisor.schedule.epoch
        step, last_worker, main, workers = epochs.snapshot
        settings = {
            "_num_workers": self._num_workers,
            "_IterableDataset_len_called": self._IterableDataset_len_called,
            "_shared_seed": self._shared_seed,
            "_base_seed": self._base_seed,
        }
        entries = {f"worker_{number}": self._entry_of(number, state) for number, state in enumerate(workers)}
        theirs = {
            "_snapshot": {
                "_snapshot_step": step,
                "_last_yielded_worker_id": last_worker,
                "_main_snapshot": main | settings,
                "_worker_snapshots": entries,
            },
            "_steps_since_snapshot": self._num_yielded - step,
            "_iterator_finished": self._finished,
        }
        extra = LoaderState(
            epochs.identity,
            SamplerPosition(SamplerState(epochs.start_states, {})),
            next_batch=self._counters.next_batch,
            workers_epoch=epoch,
            workers=list(map(_for_the_extra_key, workers)),
        )
        return theirs, extra, bool(self._num_yielded or epoch or epochs.extra)

    def _entry_of(self, worker: int, state: WorkerState) -> dict[str, Any]:
        """Return torchdata's snapshot of one worker."""
        dataset, items = pickle.loads(state.dataset_state) if state.dataset_state else (None, None)
        if self._config.spec.loads_by_index:
            return {"worker_id": worker, "dataset_state": dataset, "fetcher_state": None}
        stream = state.stream_in(self._supervisor.schedule.epoch)
        if self._epochs.has_stale_states and not (stream and stream.mark.batches):
            dataset = None
        fetcher = {"dataset_iter_state": items, "fetcher_ended": bool(stream and stream.ended)}
        return {"worker_id": worker, "dataset_state": dataset, "fetcher_state": fetcher}


def _for_the_extra_key(state: WorkerState) -> WorkerState:
    """Keep what torchdata's state of a worker lacks: its generators, and its shuffle buffer's places."""
    with_places = None
    if state.dataset_state and shuffles.has_places(state.dataset_state):
        _, with_places = dataset_state.split(state.dataset_state)
    return WorkerState(state.states, state.last, state.first_uses, dataset_state=with_places)
