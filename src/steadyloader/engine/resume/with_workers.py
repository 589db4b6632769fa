"""The place of an epoch that workers load."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import xxhash

from ..protocol import WorkerConfig
from ..state.snapshots import WorkerState
from ..trainer.sampler_reader import SamplerReader
from ..trainer.scheduler import Place, Scheduler
from ..trainer.supervisor import Supervisor
from .bookmark import memory_of
from .saved import Saved


class WorkersEpoch:
    """The epoch of an iterator that has workers, as a state sees it."""

    def __init__(
        self, supervisor: Supervisor, config: WorkerConfig, kept: Iterator[Any], reader: SamplerReader
    ) -> None:
        self._supervisor, self._scheduler = weakref.ref(supervisor), supervisor.scheduler
        self._config, self._kept, self._reader = config, kept, reader

    @property
    def is_over(self) -> bool:
        return self._scheduler.has_finished

    @property
    def _handed_over(self) -> int:
        scheduler = self._scheduler
        if self._config.spec.loads_by_index:
            return self._reader.pulled - len(scheduler.tasks)
        streams = (queue.handed_over.stream_in(scheduler.epoch) for queue in scheduler.queues)
        return sum(stream.mark.batches for stream in streams if stream)

    def add_to(self, state: Saved, is_wanted: bool) -> None:
        self._add_to(state)
        if self._config.autoscale and state.workers:  # any worker can go on from any batch
            last = next((worker.last for worker in state.workers if worker.last), None)
            state.workers, state.is_autoscaled = [WorkerState({}, last)], True
            state.tasks = [(number, 0, packed) for number, _, packed in state.tasks]

    def _add_to(self, state: Saved) -> None:
        config, scheduler = self._config, self._scheduler
        if state.is_over and not config.is_persistent:
            return
        state.base_seed, state.shared_seed, state.workers_epoch = (
            config.base_seed,
            config.shared_seed,
            scheduler.epoch,
        )
        if state.is_over:
            if not scheduler.idle and (supervisor := self._supervisor()):
                supervisor.finish_prefetching()  # as the next epoch would
            state.workers = [queue.state for queue in scheduler.queues]
            return
        _, state.workers, state.turn, tasks = scheduler.place()
        state.handed_over = self._handed_over
        if config.spec.loads_by_index:
            state.tasks, state.excluding = list(tasks), memory_of(self._kept)
            state.reader = self._reader.memory(with_substitutes=config.spec.policy != "raise")
        else:
            state.turn = scheduler.tasks[0].worker if scheduler.tasks else 0


def seed_for(state: Saved, drawn: int, rank: int) -> int:
    """Workers that start afresh in the middle of an epoch must not repeat its augmentations, or a rank's."""
    if state.base_seed is not None:
        return state.base_seed
    if state.is_over or state.identity.is_stream:  # which may shuffle by it, and is read from its start
        return drawn
    place = (drawn, rank, state.loader_epoch, state.handed_over, *(state.share or ()))
    return xxhash.xxh3_64_intdigest(repr(place).encode()) >> 1


def place_of(state: Saved, reader: SamplerReader, scheduler: Scheduler) -> Place:
    if state.reader:
        reader.remember(state.reader)
    if state.workers and not state.is_autoscaled:
        return Place(
            state.workers_epoch + state.is_over,
            state.workers,
            *((0, ()) if state.is_over else (state.turn, state.tasks)),
        )
    count = len(scheduler.open)
    tasks = [(number, turn % count, packed) for turn, (number, _, packed) in enumerate(state.tasks)]
    # Under autoscale there is one state, with which the first worker checks the resume.
    workers = [*state.workers, *[WorkerState({})] * (len(scheduler.queues) - len(state.workers))]
    return Place(
        state.workers_epoch + state.is_over if state.workers else 0, workers, len(tasks) % count, tasks
    )
