"""The place of an epoch that workers load."""

from __future__ import annotations

import weakref

import xxhash

from ..core.schedule import EpochPosition, Schedule
from ..core.supervisor import Supervisor
from ..protocol import WorkerConfig
from ..sampling.index_stream import IndexStream
from ..state.snapshots import WorkerState
from .state_format import LoaderState


class WorkersEpoch:
    """The epoch of an iterator that has workers, as a state sees it."""

    def __init__(self, supervisor: Supervisor, config: WorkerConfig, indices: IndexStream) -> None:
        self._supervisor, self._schedule = weakref.ref(supervisor), supervisor.schedule
        self._config, self._indices = config, indices

    @property
    def is_over(self) -> bool:
        return self._schedule.has_finished

    @property
    def _handed_over(self) -> int:
        schedule = self._schedule
        if self._config.spec.loads_by_index:
            return self._indices.pulled - len(schedule.tasks)
        streams = (queue.handed_over.stream_in(schedule.epoch) for queue in schedule.queues)
        return sum(stream.mark.batches for stream in streams if stream)

    def add_to(self, state: LoaderState, is_wanted: bool) -> None:
        self._add_to(state)
        if self._config.autoscale and state.workers:  # any worker can go on from any batch
            last = next((worker.last for worker in state.workers if worker.last), None)
            state.workers, state.is_autoscaled = [WorkerState({}, last)], True
            state.tasks = [(number, 0, packed) for number, _, packed in state.tasks]

    def _add_to(self, state: LoaderState) -> None:
        config, schedule = self._config, self._schedule
        if state.is_over and not config.is_persistent:
            return
        state.base_seed, state.shared_seed = config.base_seed, config.shared_seed
        state.workers_epoch = schedule.epoch
        if state.is_over:
            if not schedule.is_idle and (supervisor := self._supervisor()):
                supervisor.finish_prefetching()  # as the next epoch would
            state.workers = [queue.state for queue in schedule.queues]
            return
        _, state.workers, state.turn, tasks = schedule.position()
        state.handed_over = self._handed_over
        if config.spec.loads_by_index:
            state.tasks = list(tasks)
            state.indices = self._indices.mark(with_substitutes=config.spec.policy != "raise")
        else:
            state.turn = schedule.tasks[0].worker if schedule.tasks else 0


def seed_for(state: LoaderState, drawn: int, rank: int) -> int:
    """Return the workers' base seed for a resume, given the one that torch has just `drawn`.

    Workers that start afresh in the middle of an epoch must not repeat its augmentations, or another rank's.
    """
    if state.base_seed is not None:
        return state.base_seed
    if state.is_over or state.identity.is_stream:  # which may shuffle by it, and is read from its start
        return drawn
    place = (drawn, rank, state.loader_epoch, state.handed_over, *(state.share or ()))
    return xxhash.xxh3_64_intdigest(repr(place).encode()) >> 1


def position_of(state: LoaderState, indices: IndexStream, schedule: Schedule) -> EpochPosition:
    """Return where the schedule is to go on from, and bring the stream of indices there."""
    if state.indices:
        indices.seek(state.indices)
    epoch = 0
    if state.workers:
        epoch = state.workers_epoch + 1 if state.is_over else state.workers_epoch
    if state.workers and not state.is_autoscaled:
        if state.is_over:
            return EpochPosition(epoch, state.workers)
        return EpochPosition(epoch, state.workers, state.turn, state.tasks)

    # These are other workers, so the tasks are dealt out anew.
    count = len(schedule.open)
    tasks = [(number, turn % count, index) for turn, (number, _, index) in enumerate(state.tasks)]
    # Under autoscale there is one state, with which the first worker checks the resume.
    fresh = [WorkerState({})] * (len(schedule.queues) - len(state.workers))
    return EpochPosition(epoch, [*state.workers, *fresh], len(tasks) % count, tasks)
