"""Look at the job's status and progress pages many times a second, and keep what the verdict needs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...forensics import status_page, status_reader
from ...forensics.evidence import Stage
from ...forensics.progress import ATTEMPTS, BATCH_BYTES, PICKLED_BYTES, Progress
from ...forensics.status_reader import Epoch, Trainer
from ...system import memory, proc
from .growth import Sizes
from .scheduling import LOADING, Scheduling

SECONDS_BETWEEN_LOOKS = 0.02
TRAINER = -1
"""The number that stands for the trainer in place of a worker's id."""
_STAGES_BEFORE_A_SAMPLE = 5
_SHARE_FOR_MEMORY = 0.01
_LONG_STEP_SECONDS = 0.2
_STATES = {status_page.BUSY: "step", status_page.RECEIVING: "receiving", status_page.BLOCKED: "waiting"}


class Span(NamedTuple):
    """A time for which the trainer or a worker was seen doing one thing."""

    start: float
    end: float
    doing: str


@dataclass
class Load:
    """One sample, or one call of `__getitems__`, that was seen being loaded."""

    sample: dict[str, Any] | None
    seconds: float
    is_first: bool
    """Whether it began its worker's first batch, where files are opened and modules imported."""


@dataclass
class LoaderRecording:
    """One loader of one process. Those that are built alike, such as anew for each epoch, count as one."""

    pid: int
    loader: dict[str, Any]
    epochs: dict[int, Epoch] = field(default_factory=dict)
    """The last sight of each, by serial."""
    stages: dict[Stage, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds in each stage, of all workers together."""
    receiving: float = 0
    """The trainer's seconds in `next()` that no worker is the cause of."""
    drawing: float = 0
    """The trainer's seconds before an epoch's first batch, with its workers ready and idle."""
    long_steps: dict[tuple[int, int], float] = field(default_factory=dict)
    """The seconds of each long step, by the epoch's serial and the number of batches before."""
    loads: dict[tuple[int, float], Load] = field(default_factory=dict)
    """The loads that were seen, by pid and start."""
    batch_size: int = 1
    most_workers: int = 0
    scheduling: Scheduling = field(default_factory=Scheduling)
    sizes: Sizes = field(default_factory=Sizes)
    batch_bytes: int = 0
    pickled_bytes: int = 0
    lanes: dict[int, list[Span]] = field(default_factory=dict)
    """The spans of each worker, by its id."""
    memory: list[tuple[float, int, int]] = field(default_factory=list)
    """The time, the trainer's PSS and all its workers'."""
    busy_pids: list[int] = field(default_factory=list)
    """The processes that worked for it at the last look."""

    def extend_lane(self, lane: int, start: float, end: float, doing: str) -> None:
        spans = self.lanes.setdefault(lane, [])
        if spans and spans[-1].doing == doing and spans[-1].end >= start - 0.001:
            start = spans.pop().start
        spans.append(Span(start, end, doing))


class Recording:
    """All that has been seen of a job's loaders."""

    def __init__(self) -> None:
        self.loaders: dict[tuple[Any, ...], LoaderRecording] = {}
        self.began: float | None = None
        self.ended = self._next_memory = 0.0
        self._begun: dict[Trainer, int] = {}
        self._open: dict[Trainer, list[int]] = {}
        """The places of the pages that may still change."""
        self._pages: dict[int, Progress] = {}

    def look(self, trainers: Sequence[Trainer]) -> None:
        now = time.monotonic()
        start = max(self.ended, now - 5 * SECONDS_BETWEEN_LOOKS)
        for record in self.loaders.values():
            record.busy_pids = []
        for trainer in trainers:
            for epoch in self._epochs_to_read(trainer):
                self.began = self.began or epoch.began
                record = self._record_of(trainer, epoch)
                record.epochs[epoch.serial] = epoch
                if epoch.is_open:
                    self._look_at(record, trainer, epoch, max(start, epoch.began), now)
        self.ended = now
        if now > self._next_memory and self.loaders:
            self._read_memory(now)

    @property
    def seconds(self) -> float:
        return self.ended - (self.began or self.ended)

    @property
    def open_epochs(self) -> list[tuple[LoaderRecording, Epoch]]:
        latest = ((record, record.epochs[max(record.epochs)]) for record in self.loaders.values())
        return [(record, epoch) for record, epoch in latest if epoch.is_open]

    def _epochs_to_read(self, trainer: Trainer) -> list[Epoch]:
        known, begun = self._begun.get(trainer, 0), trainer.epochs_begun
        places = self._open.get(trainer, [])
        if begun == known:
            epochs = list(filter(None, map(trainer.epoch_at, places)))
        else:
            epochs = [epoch for epoch in trainer.epochs() if epoch.serial > known or epoch.place in places]
        self._begun[trainer] = begun
        self._open[trainer] = [epoch.place for epoch in epochs if epoch.is_open]
        return epochs

    def _record_of(self, trainer: Trainer, epoch: Epoch) -> LoaderRecording:
        loader = epoch.loader
        key = (trainer.pid, loader["number"])
        if key not in self.loaders and epoch.number == 0:
            for earlier, record in self.loaders.items():
                is_alike = record.pid == trainer.pid and record.loader | {"number": 0} == loader | {
                    "number": 0
                }
                last = record.epochs[max(record.epochs)]
                # Two that exist side by side, as from one helper for training and validation, stay apart.
                if is_alike and (last.loader["number"] == key[1] or trainer.has_forgotten(last)):
                    key = earlier
        return self.loaders.setdefault(key, LoaderRecording(trainer.pid, loader))

    def _look_at(
        self, record: LoaderRecording, trainer: Trainer, epoch: Epoch, start: float, now: float
    ) -> None:
        pages = {worker: (pid, self._page_of(pid)) for worker, pid in epoch.workers.items()}
        if epoch.thread:
            pages[TRAINER] = trainer.pid, trainer.progress_of(epoch)
        record.most_workers = max(record.most_workers, len(epoch.workers))
        record.sizes.look(trainer.pid, epoch, now)
        is_anyone_working = False
        for worker, (pid, page) in pages.items():
            stage = self._look_at_worker(record, worker, pid, page, now - start) if page else Stage.STARTING
            record.stages[stage] += now - start
            record.extend_lane(worker, start, now, stage.name.lower())
            if stage not in (Stage.IDLE, Stage.EXITING):
                is_anyone_working = True
                record.busy_pids.append(pid)
        if not epoch.thread:
            record.extend_lane(TRAINER, start, now, _STATES[epoch.state])
        is_not_for_a_worker = epoch.state == status_page.RECEIVING or not is_anyone_working
        if epoch.is_waiting and epoch.batches and not epoch.thread and is_not_for_a_worker:
            record.receiving += now - start
            record.busy_pids.append(trainer.pid)
        elif epoch.state == status_page.RECEIVING and pages and not (epoch.batches or is_anyone_working):
            record.drawing += now - start
            record.busy_pids.append(trainer.pid)
        elif not epoch.is_waiting and now - epoch.since > _LONG_STEP_SECONDS:
            record.long_steps[epoch.serial, epoch.batches] = now - epoch.since

    def _page_of(self, pid: int) -> Progress | None:
        if pid not in self._pages and (page := status_reader.progress_at(pid)):
            self._pages = {other: kept for other, kept in self._pages.items() if proc.exists(other)}
            self._pages[pid] = page
        return self._pages.get(pid)

    def _look_at_worker(
        self, record: LoaderRecording, worker: int, pid: int, page: Progress, step: float
    ) -> Stage:
        stage, since, sample, size = status_reader.position_in(
            page, record.loader, None if worker < 0 else worker
        )
        record.scheduling.look(pid, stage, is_the_trainer=worker == TRAINER)
        record.batch_bytes = page.cells[BATCH_BYTES] or record.batch_bytes
        record.pickled_bytes = page.cells[PICKLED_BYTES] or record.pickled_bytes
        if stage not in LOADING:
            return stage
        record.batch_size = max(record.batch_size, size if stage is Stage.SAMPLE else 1)
        # On average it goes on for half the time to the next look.
        if (seconds := time.monotonic() - since) > SECONDS_BETWEEN_LOOKS / 2:
            is_first = page.cells[ATTEMPTS] <= _STAGES_BEFORE_A_SAMPLE and not page.position.slot
            record.loads[pid, since] = Load(sample, seconds + SECONDS_BETWEEN_LOOKS / 2, is_first)
        return stage

    def _read_memory(self, now: float) -> None:
        began, trainers = time.thread_time(), dict[int, int | None]()
        for record, epoch in self.open_epochs:
            if record.loader["num_workers"] and not epoch.batches:  # they are still starting
                continue
            if record.pid not in trainers:
                trainers[record.pid] = memory.proportional_memory(record.pid)
            if own := trainers[record.pid]:
                workers = sum(memory.proportional_memory(pid) or 0 for pid in epoch.workers.values())
                record.memory.append((now, own, workers))
        self._next_memory = now + max((time.thread_time() - began) / _SHARE_FOR_MEMORY, 0.25)
