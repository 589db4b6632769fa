"""Measure the workers for the controller, and start or dismiss them as it decides.

A new worker gets no task until it is set up, so one that is slow to start, or cannot, holds nothing up.
"""

from __future__ import annotations

import time

from ...forensics.evidence import Stage
from ...forensics.progress import BATCH_BYTES, CPU_NS, IS_READY, LONGEST_NS, MADE, WALL_NS, WARM_UPS
from ...report.console import warn
from ...system import memory, proc
from ...system.signal_handlers import raise_if_from_a_handler
from ..loader_history import LoaderHistory
from ..protocol import WorkerConfig
from ..state.snapshots import WorkerState
from ..trainer.pool import TICK, Pool
from ..trainer.scheduler import Task
from . import machine
from .controller import Machine, Measurement
from .sampler_watch import SamplerWatch
from .scheduler import AutoscaledScheduler

_FORKS_AT_ONCE = 4
_SHARE_FOR_MEMORY = 0.005
_SECONDS_TO_SET_UP = 5
_BATCHES_BEFORE_THE_RECHECK = 3


class Autoscaler:
    """The link between one iterator's workers and its loader's controller."""

    def __init__(
        self, config: WorkerConfig, scheduler: AutoscaledScheduler, pool: Pool, history: LoaderHistory
    ) -> None:
        self._config, self._scheduler, self._pool, self._history = config, scheduler, pool, history
        assert history.controller is not None
        self._controller = history.controller
        self._most = config.num_workers
        self._joining: dict[int, float] = {}
        """When each worker that is not set up yet was started, by id."""
        self._totals: dict[int, tuple[float, ...]] = {}
        """By pid, at the last measurement."""
        self._watch = SamplerWatch(())
        self._cores = machine.cores()
        self._batch_bytes = self._passing_bytes = self._warm_ups = 0
        self._since: float | None = None
        self._next_look = self._next_memory = 0.0
        self.waited = 0.0
        """Since the last measurement, as are the batches."""
        self._handed_over = 0

    def start_epoch(self, watch: SamplerWatch) -> None:
        self._watch, self._since = watch, None
        if "read-ahead" in self._history.warned_of:
            watch.safe_pulls = 0
        if self._controller.has_moved_the_sampler:
            watch.safe_pulls = 0
            if self._history.first_warning("sampler-moved"):
                warn(
                    "the last epoch was broken off when autoscale had read further ahead than torch would. "
                    "The sampler keeps a state, so its order may differ from here on. Autoscale now reads "
                    "no further ahead than torch; raise prefetch_factor instead"
                )
        if not self._scheduler.open:
            self._scheduler.open += self._scheduler.queues[: min(self._wanted(), self._controller.set_up)]
        self._history.counters.workers = len(self._scheduler.open)

    def _most_workers(self) -> int:
        window = self._most if self._watch.safe_pulls else self._scheduler.window
        return int(max(min(self._most, self._controller.most_workers, self._watch.length, window), 1))

    def has_warmed_up(self) -> bool:
        """Whether a worker has finished a load that it throws away, which must not count for `timeout`."""
        count = sum(monitor.worker.progress.cells[WARM_UPS] for monitor in self._pool.serving.values())
        is_news, self._warm_ups = count > self._warm_ups, count
        return is_news

    def _wanted(self) -> int:
        return min(self._controller.workers, self._most_workers())

    def may_read_ahead(self, pulled: int) -> bool:
        scheduler = self._scheduler
        return (
            pulled < self._watch.safe_pulls
            and len(scheduler.tasks) < self._controller.window
            and scheduler.has_a_free_worker
        )

    def after_drawing(self, was_early: bool) -> None:
        if self._watch.shares_generators and self._history.first_warning("read-ahead"):
            warn(
                "the sampler draws from a global generator as it goes, so autoscale reads no further ahead "
                "than torch"
                + ". It had done so already, so the order is not torch's from here on"
                * was_early
            )

    def before_sending(self, task: Task) -> None:
        """Once for a loader, another worker makes a batch again, to see that only the seed matters."""
        if "recheck" in self._history.warned_of or task.number < _BATCHES_BEFORE_THE_RECHECK * len(
            self._scheduler.open
        ):
            return
        queues = sorted(self._scheduler.open, key=lambda queue: queue.id == task.worker)
        last = next((queue.state.last for queue in queues if queue.state.last), None)
        if last and last.epoch == self._scheduler.epoch and self._history.first_warning("recheck"):
            task.recheck = last

    def note_batch(self) -> None:
        if self._since is None:  # the wait for an epoch's first batch says nothing about the rate
            self._since, self.waited, self._handed_over = time.monotonic(), 0, 0
        else:
            self._handed_over += 1

    def adjust(self) -> None:
        began = time.monotonic()
        if began < self._next_look or self._since is None:
            return
        self.measure()
        self._next_look = began + TICK
        self._dismiss_surplus()
        self._add_missing()
        self._history.counters.workers = len(self._scheduler.open)
        self._since = time.monotonic()  # forking is no part of the step

    def measure(self) -> None:
        if self._since is None:
            return
        now, news, longest, earlier = time.monotonic(), [0.0] * 4, 0, self._totals
        self._totals = {}
        for monitor in self._pool.serving.values():
            cells, pid = monitor.worker.progress.cells, monitor.worker.pid
            before = self._totals[pid] = earlier.get(pid, (0, 0, 0, 0))
            if cells[MADE] > before[0]:
                totals = (
                    cells[MADE],
                    cells[WALL_NS] / 1e9,
                    cells[CPU_NS] / 1e9,
                    proc.seconds_in_run_queue(pid),
                )
                news = [total + new - old for total, new, old in zip(news, totals, before, strict=True)]
                self._totals[pid], longest, cells[LONGEST_NS] = totals, max(longest, cells[LONGEST_NS]), 0
                self._batch_bytes = max(int(0.99 * self._batch_bytes), cells[BATCH_BYTES])
        made, wall, cpu, queueing = news
        making = max(wall - queueing, min(cpu, wall))
        measurement = Measurement(
            now - self._since, self.waited, self._handed_over, made, making, cpu, wall - making
        )
        self._controller.observe(measurement, longest / 1e9, len(self._scheduler.open), self._machine(now))
        self._since, self.waited, self._handed_over = now, 0, 0

    def _machine(self, now: float) -> Machine:
        if now > self._next_memory:
            controller, serving = self._controller, self._pool.serving
            if serving:
                held, freed = memory.held_and_freed(serving[min(serving)].worker.pid)
                controller.worker_bytes = max(controller.worker_bytes, held + freed)
                self._passing_bytes = max(self._passing_bytes, freed)
            # Such as a decoder's buffer, which all the workers may need again at the same moment.
            self._free_bytes = machine.free_bytes() - len(self._scheduler.open) * self._passing_bytes
            self._next_memory = now + (time.monotonic() - now) / _SHARE_FOR_MEMORY
        most = self._most_workers()
        return Machine(self._cores, self._free_bytes, self._controller.worker_bytes, self._batch_bytes, most)

    def _dismiss_surplus(self) -> None:
        queues, wanted = self._scheduler.queues, self._wanted()
        del self._scheduler.open[wanted:]
        # The job's own count stays, if idle, as it would with torch's loader.
        kept = max(wanted, self._controller.asked)
        for queue in [queues[number] for number in self._pool.serving if number >= kept]:
            if not queue.pending:
                self._pool.dismiss(queue.id)
                self._joining.pop(queue.id, None)
                queue.state = WorkerState({})

    def _add_missing(self) -> None:
        scheduler, serving = self._scheduler, self._pool.serving
        missing = [
            queue
            for queue in scheduler.queues[len(scheduler.open) : self._wanted()]
            if not (queue.id in serving or queue.pending)  # the dispatcher replaces one that has tasks
        ]
        if missing and self._pool.template.is_lost:
            self._most, missing = missing[0].id, []
        for queue in missing[:_FORKS_AT_ONCE]:
            if queue.id in self._joining or not self._start(queue.id):
                self._most, controller = queue.id, self._controller
                controller.failed_starts += 1
                if controller.failed_starts > 1:  # one may have been chance
                    controller.most_workers = queue.id
                break
            self._next_look = 0 if len(missing) > _FORKS_AT_ONCE else self._next_look
        while len(scheduler.open) < self._wanted() and (monitor := serving.get(len(scheduler.open))):
            has_given_up, progress = monitor.worker.progress.is_between_batches, monitor.worker.progress
            if not progress.cells[IS_READY]:
                if has_given_up:  # as when worker_init_fn has a list with an entry for each of `num_workers`
                    self._controller.most_workers = len(scheduler.open)
                break
            self._joining.pop(len(scheduler.open), None)
            scheduler.open.append(scheduler.queues[len(scheduler.open)])
            self._controller.set_up = max(self._controller.set_up, len(scheduler.open))

    def _start(self, worker_id: int) -> bool:
        try:
            self._pool.start(worker_id, WorkerState({}))
        except Exception as error:  # such as a lack of memory; the workers that there are go on
            raise_if_from_a_handler(error)
            return False
        self._joining[worker_id] = time.monotonic()
        return True

    def end_epoch(self) -> None:
        """Repeatable."""
        self.measure()
        self._since = None
        extra = len(self._scheduler.tasks) - self._scheduler.window
        if extra > 0 and self._watch.last_change >= max(self._watch.pulls - extra, 1):
            self._controller.has_moved_the_sampler = True

    def before_closing(self) -> None:
        self.end_epoch()
        for worker_id, started in self._joining.items():
            monitor = self._pool.serving.get(worker_id)
            if monitor and not monitor.worker.progress.cells[IS_READY]:
                is_stuck = time.monotonic() > started + _SECONDS_TO_SET_UP
                if monitor.worker.progress.position.stage is Stage.STARTING:
                    self._pool.discard(worker_id)
                elif is_stuck:
                    self._controller.most_workers = min(self._controller.most_workers, worker_id)
                    self._pool.discard(worker_id)
        self._joining.clear()
