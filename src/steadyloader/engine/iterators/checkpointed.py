"""The epochs of a loader with workers that has this package's `state_dict()`."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from typing import Any

from ...diagnosis.finding import Finding
from ...forensics.evidence import Failure
from ..core.policies import EpochStart
from ..core.supervisor import Supervisor
from ..protocol import WorkerConfig
from ..resume import with_workers
from ..resume.checkpointer import Checkpointer, PlaceNotReached
from ..resume.state_format import LoaderState
from .policies import Epochs, NewEpoch


class CheckpointedEpochs(Epochs):
    """Epochs that the loader's checkpointer follows. The first goes on from a state, if one was loaded."""

    checkpointer: Checkpointer

    def __init__(self, checkpointer: Checkpointer) -> None:
        self.checkpointer = checkpointer
        self._state: LoaderState | None = None

    def construct(self, iterator: Any, loader: Any, is_autoscaled: bool) -> None:
        state = self.checkpointer.take(loader, is_autoscaled)
        with self.checkpointer.building(state):
            super().construct(iterator, loader, is_autoscaled)
        if state is None:
            return
        iterator._base_seed = with_workers.seed_for(state, int(iterator._base_seed), iterator._rank)
        if state.workers:
            iterator._shared_seed = state.shared_seed
        if state.workers or not state.is_over:
            self._state, self.is_resuming = state, True

    def configured(self, config: WorkerConfig, loader: Any) -> WorkerConfig:
        default = 1 if config.spec.loads_by_index else None
        return dataclasses.replace(
            config,
            batches_per_state=vars(loader).get("snapshot_every_n_steps") or default,
            takes_cheap_states="snapshot_every_n_steps" not in vars(loader),
        )

    def begin(self, epoch: NewEpoch) -> EpochStart:
        if not epoch.is_first:
            self.checkpointer.before_an_epoch()
        indices = self.checkpointer.open_indices(self._state, epoch.reopen, epoch.stream_of)
        self._epoch = with_workers.WorkersEpoch(epoch.supervisor, epoch.config, indices)
        position = None
        if self._state:
            position = with_workers.position_of(self._state, indices, epoch.supervisor.schedule)
        return EpochStart(indices, epoch.iterator._shared_seed, position)

    def after_beginning(self, epoch: NewEpoch) -> None:
        state, self._state, self.is_resuming = self._state, None, False
        checkpointer = self.checkpointer
        is_mid_epoch = state is not None and not state.is_over
        is_in_a_stream = state is not None and is_mid_epoch and state.identity.is_stream
        if state and is_in_a_stream and state.workers and checkpointer.may_read_again:
            _require_first_batches(epoch.supervisor)
        checkpointer.report_findings(epoch.reporter)
        if state and is_mid_epoch:
            if is_in_a_stream and not state.workers:  # nothing but the count of batches is of use
                epoch.reporter.loader_record.counters.next_batch -= state.handed_over
                deque(itertools.islice(epoch.iterator, state.handed_over), maxlen=0)
            epoch.iterator._num_yielded = state.handed_over
        checkpointer.follow(epoch.loader, self._epoch, state)


def _require_first_batches(supervisor: Supervisor) -> None:
    """Wait for the prefetched batches. If any has failed, raise `PlaceNotReached`, and report nothing."""
    supervisor.finish_prefetching()
    schedule = supervisor.schedule
    failed = [
        task for task in schedule.tasks if task.answer and isinstance(task.answer.result, Failure | Finding)
    ]
    for task in failed:
        schedule.discard(task)
    if failed:
        raise PlaceNotReached
