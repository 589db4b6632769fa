"""The supervisor's `Scaling` under autoscale: add and dismiss workers as the controller decides.

A new worker gets no task until it is set up, so one that is slow to start, or cannot, holds nothing up.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from ...forensics.evidence import Stage
from ...forensics.progress import IS_READY, MADE, WALL_NS
from ...report.console import warn
from ..backends.linux.backend import LinuxBackend
from ..backends.processes.pool import TICK
from ..core.messages import Action, Add, Amend, Dismiss, Parting, Resize, SetState
from ..core.schedule import Schedule, Task
from ..reporting.loader_record import LoaderRecord
from ..state.snapshots import WorkerState
from .controller import Controller
from .gauges import Gauges, SlowReadings
from .sampler_watch import SamplerWatch

_FORKS_AT_ONCE = 4
_SECONDS_TO_SET_UP = 5
_BATCHES_BEFORE_THE_RECHECK = 3
_QUICK_BATCH_NS = 20_000_000
_SLOW_BATCHES_BEFORE_THE_RECHECK = 200
"""The recheck makes a batch twice more, which is 1% of so many."""
_DEPTH = 2
"""The tasks that each worker is to hold. It gets new ones only inside `next()`, so it needs a spare."""


@dataclass
class Learned:
    """What autoscale has found out about one loader, over all its epochs."""

    controller: Controller | None = None
    has_rechecked: bool = False
    """Whether a second worker has been given a batch to make again, to see that only its seed matters."""
    sampler_shares_generators: bool = False
    has_moved_the_sampler: bool = False
    """Whether reading ahead has left the sampler further on than torch would have."""

    def has_scaled_up(self) -> bool:
        return self.controller is not None and self.controller.has_grown


class Autoscaler:
    """The link between one iterator's workers and its loader's controller.

    It is the supervisor's `ReadAhead` too, and a `Listener`.
    """

    _batches_since_a_recheck = 0
    """Of all loaders, since a script may build a new one for each epoch."""

    def __init__(
        self, schedule: Schedule, backend: LinuxBackend, sampler: Any, loader_record: LoaderRecord
    ) -> None:
        self._schedule, self._backend = schedule, backend
        self._sampler, self._loader_record = sampler, loader_record
        self._learned = loader_record.memory(Learned)
        assert self._learned.controller is not None
        self._controller = self._learned.controller
        self._gauges = Gauges(backend, self._controller, loader_record.memory(SlowReadings))
        self.watch = SamplerWatch(())
        self._most = len(schedule.queues)
        self._joining: dict[int, float] = {}
        """When each worker that is not set up yet was started, by id."""
        self._next_look = 0.0

    # Epochs

    def start_epoch(self) -> list[Action]:
        self._end_epoch()
        self.watch = SamplerWatch(self._sampler)
        if self._learned.sampler_shares_generators or self._learned.has_moved_the_sampler:
            self.watch.safe_pulls = 0
        if self._learned.has_moved_the_sampler and self._loader_record.is_first_warning("sampler-moved"):
            warn(
                "the last epoch was broken off when autoscale had read further ahead than torch would. "
                "The sampler keeps a state, so its order may differ from here on. Autoscale now reads "
                "no further ahead than torch; raise prefetch_factor instead"
            )
        return [self._resize(len(self._schedule.open) or min(self._wanted(), self._controller.set_up))]

    def _end_epoch(self) -> None:
        """Take the last measurement, and note whether reading ahead has moved a stateful sampler."""
        self._gauges.report(len(self._schedule.open), self._most_workers())
        self._gauges.stop()
        extra = len(self._schedule.tasks) - self._schedule.window
        if extra > 0 and self.watch.last_change >= max(self.watch.pulls - extra, 1):
            self._learned.has_moved_the_sampler = True

    def before_closing(self) -> list[Action]:
        """End the epoch, and have the workers killed that have not begun to set up or are stuck in it."""
        self._end_epoch()
        actions: list[Action] = []
        joining, self._joining = self._joining, {}
        for worker, started in joining.items():
            monitor = self._backend.serving.get(worker)
            if monitor is None or monitor.worker.progress.cells[IS_READY]:
                continue
            if monitor.worker.progress.position.stage is Stage.STARTING:
                actions.append(Dismiss(worker, Parting.KILLED))
            elif time.monotonic() > started + _SECONDS_TO_SET_UP:  # it is stuck in worker_init_fn
                self._controller.most_workers = min(self._controller.most_workers, worker)
                actions.append(Dismiss(worker, Parting.KILLED))
        return actions

    def on_hand_over(self, task: Task) -> None:
        self._gauges.note_batch()
        Autoscaler._batches_since_a_recheck += 1

    def on_epoch_end(self) -> None:
        pass

    # Reading ahead

    has_tasks_to_check = False

    def before_sending(self, task: Task, is_early: bool) -> None:
        pass

    def may_send(self, task: Task) -> bool:
        return True

    def refuse(self, task: Task, arrival: Any) -> tuple[()]:
        return ()

    def check(self, indices: Any, is_sent: Any) -> None:
        return None

    def may_read_ahead(self, pulled: int) -> bool:
        schedule = self._schedule
        if pulled >= self.watch.safe_pulls or len(schedule.tasks) >= self._controller.window:
            return False
        return any(len(queue.pending) < _DEPTH for queue in schedule.open)

    def after_pulling(self, task: Task, is_early: bool) -> list[Action]:
        if self.watch.shares_generators and not self._learned.sampler_shares_generators:
            self._learned.sampler_shares_generators = True
            message = (
                "the sampler draws from a global generator as it goes, so autoscale reads no further ahead "
                "than torch"
            )
            if is_early:
                message += ". It had done so already, so the order is not torch's from here on"
            warn(message)
        if self._learned.has_rechecked:
            return []
        return self._recheck_with(task)

    def _recheck_with(self, task: Task) -> list[Action]:
        """Have the task's worker make a batch again, another's if possible, once all have made some."""
        schedule = self._schedule
        if task.number < _BATCHES_BEFORE_THE_RECHECK * len(schedule.open):
            return []
        if not self._is_the_recheck_affordable(task):
            return []
        queues = sorted(schedule.open, key=lambda queue: queue.id == task.worker)
        last = next((queue.state.last for queue in queues if queue.state.last), None)
        if last is None or last.epoch != schedule.epoch:
            return []
        self._learned.has_rechecked, Autoscaler._batches_since_a_recheck = True, 0
        return [Amend(task, task.overrides, recheck=last)]

    def _is_the_recheck_affordable(self, task: Task) -> bool:
        if Autoscaler._batches_since_a_recheck >= _SLOW_BATCHES_BEFORE_THE_RECHECK:
            return True
        if not (monitor := self._backend.serving.get(task.worker)):
            return False
        cells = monitor.worker.progress.cells
        return cells[WALL_NS] < _QUICK_BATCH_NS * cells[MADE]

    # The number of workers

    def _most_workers(self) -> int:
        window = self._most if self.watch.safe_pulls else self._schedule.window
        return int(max(min(self._most, self._controller.most_workers, self.watch.length, window), 1))

    def _wanted(self) -> int:
        return min(self._controller.workers, self._most_workers())

    def _resize(self, workers: int) -> Resize:
        self._loader_record.counters.workers = workers
        return Resize(workers)

    def adjust(self) -> list[Action]:
        """Tell the controller the latest measurements, and return the actions that its choice calls for."""
        now = time.monotonic()
        if now < self._next_look or not self._gauges.are_running:
            return []
        self._gauges.report(len(self._schedule.open), self._most_workers())
        self._next_look = now + TICK
        in_use = min(len(self._schedule.open), self._wanted())
        actions = [*self._dismiss_surplus(), *self._add_missing(in_use)]
        return [*actions, self._resize(self._count_ready(in_use))]

    def _dismiss_surplus(self) -> list[Action]:
        """Dismiss the idle workers that are not wanted. The job's own count stays, as it would with torch."""
        kept = max(self._wanted(), self._controller.asked)
        actions: list[Action] = []
        for worker in self._backend.serving:
            if worker >= kept and not self._schedule.queues[worker].pending:
                self._joining.pop(worker, None)
                actions += [Dismiss(worker, Parting.RETIRED), SetState(worker, WorkerState({}))]
        return actions

    def _add_missing(self, in_use: int) -> list[Action]:
        """Start a few of the workers that are wanted, unless one has failed to or the template is lost."""
        missing = []
        for queue in self._schedule.queues[in_use : self._wanted()]:
            # One that has tasks is replaced anyway.
            if queue.id not in self._backend.serving and not queue.pending:
                missing.append(queue.id)
        if missing and self._backend.pool.template.is_lost:
            self._most = missing[0]
            return []
        actions: list[Action] = []
        for worker in missing[:_FORKS_AT_ONCE]:
            if worker in self._joining:  # it could not be started, or has died before it was set up
                self._note_failed_start(worker)
                break
            self._joining[worker] = time.monotonic()
            actions.append(Add(worker))
        if actions and len(missing) > _FORKS_AT_ONCE:
            self._next_look = 0
        return actions

    def _note_failed_start(self, worker: int) -> None:
        self._most = worker
        self._controller.failed_starts += 1
        if self._controller.failed_starts > 1:  # one may have been chance
            self._controller.most_workers = worker

    def _count_ready(self, in_use: int) -> int:
        """Return how many workers can be given tasks: those in use, and the next ones that are set up."""
        controller = self._controller
        while in_use < self._wanted() and (monitor := self._backend.serving.get(in_use)):
            progress = monitor.worker.progress
            has_given_up = progress.is_between_batches  # read first, since one that is ready is there too
            if not progress.cells[IS_READY]:
                if has_given_up:  # as when worker_init_fn has a list with an entry for each of `num_workers`
                    controller.most_workers = in_use
                break
            self._joining.pop(in_use, None)
            in_use += 1
            controller.set_up = max(controller.set_up, in_use)
        return in_use
