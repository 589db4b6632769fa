"""Run an iterator's epochs: draw indices, wait for batches, and hand each over in its turn.

All of it runs on the thread that calls `next()`, and only during that call.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import torch_private
from ...diagnosis.finding import SAMPLE, Finding
from ...forensics.evidence import Failure
from ...forensics.status_page import BLOCKED, STATE
from ...options import Options
from ..observer import SettledBatch
from ..protocol import FetchOverrides, WorkerConfig
from ..recovery.reporter import Reporter
from .dispatcher import Dispatcher, TerminatedByUser
from .interruption import InterruptionGuard
from .pool import TICK, Poller
from .sampler_reader import SamplerReader
from .scheduler import Batch, Discarded, PinError, Place, Scheduler, Task


class Beginning(NamedTuple):
    """What an epoch begins with."""

    sampler: SamplerReader
    shared_seed: int | None
    """For an `IterDataPipe`'s shufflers."""
    place: Place | None = None
    """For a resume, which also starts the workers."""
    opening_index: bytes | None = None
    """Given, the workers begin their epoch at once, and tell their dataset's state."""


RestartSampler = Callable[[], Beginning]
"""Draws the epoch's seeds as torch does."""


class Supervisor:
    """The life of one iterator's workers, from the first epoch to the shutdown.

    It holds nothing that leads back to the iterator, whose last reference must stop the workers.
    """

    def __init__(
        self,
        config: WorkerConfig,
        context: Any,
        options: Options,
        reporter: Reporter,
        scheduler: Scheduler,
    ) -> None:
        self._config, self._reporter = config, reporter
        self._observer = reporter.observer
        self.scheduler = scheduler
        self._dispatcher = Dispatcher(config, context, options, self.scheduler, reporter)
        self.pool, self._recovery = self._dispatcher.pool, self._dispatcher.recovery
        self._guard = InterruptionGuard(self._dispatcher.start_over)
        self._lock = threading.RLock()
        self._may_have_lost_an_index = False
        self.is_closed = False

    def start_workers(self) -> None:
        self._dispatcher.start_workers()

    def start_epoch(self, restart_sampler: RestartSampler, timeout: float) -> None:
        with self._lock:
            self.is_closed = False
            self._guarded(self._start_epoch, restart_sampler, timeout)

    def next_batch(self, timeout: float) -> Any:
        """Raises the batch's error in its place, or StopIteration."""
        with self._lock:
            while task := self._guarded(self._next_task, timeout):
                answer = task.answer
                if self._observer.wants_batches:
                    self._observer.on_batch(self._settled(task))
                result = answer.result
                if isinstance(result, Failure | Finding):
                    raise self._recovery.error_for(task, result)
                if answer.failures or task.overrides:
                    self._recovery.account_for(task)
                if type(result) is Batch:
                    return result.data
                if type(result) is PinError:
                    raise torch_private.rebuild_error(*result, "in pin memory thread")
            self.scheduler.has_finished = True
            self._observer.on_epoch_end()
            if not self._config.is_persistent:
                self.close()
            raise StopIteration

    def close(self) -> None:
        """Until the next epoch, which starts new workers from the scheduler's states. Repeatable."""
        if self.is_closed:
            return
        self.is_closed = True
        locked = self._lock.acquire(timeout=2)  # another thread's `next()` may be in a long experiment
        try:
            self._before_closing()
            self._dispatcher.shut_down(hurry=self._guard.was_cut_short or _is_ending_by_ctrl_c())
            for queue in self.scheduler.queues:
                self._recovery.report_departures(queue, None)
            self._discard_prefetched()
        finally:
            if locked:
                self._lock.release()

    def _before_closing(self) -> None:
        pass

    def _after_first_draws(self, is_a_resume: bool) -> None:
        pass

    def _guarded(self, update: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._guard.run(update, *arguments)
        except TerminatedByUser as pid:
            self.close()
            raise RuntimeError(f"DataLoader worker (pid(s) {pid}) exited unexpectedly") from None

    def _start_epoch(self, restart_sampler: RestartSampler, timeout: float) -> None:
        self._may_have_lost_an_index = True  # until this epoch has begun, the last one cannot go on
        # Batches that nobody will take still move the workers' generators, as they do in torch.
        self._wait_until(lambda: self.scheduler.idle, timeout)
        self._discard_prefetched()
        scheduler = self.scheduler
        self._sampler, shared_seed, place, opening_index = self._guard.pause_for(restart_sampler)
        self._reporter.history.epoch += 1
        if place:
            scheduler.go_to(place)
        else:
            scheduler.start_epoch()
        self._dispatcher.start_epoch(self._sampler, shared_seed)
        # As in torch, workers begin with the seed that was drawn before the first epoch's.
        self._reporter.shared_seed = shared_seed if scheduler.epoch else self._config.shared_seed
        if opening_index is not None:
            self._open(opening_index, is_a_resume=place is not None, timeout=timeout)
        for _ in range(scheduler.window - len(scheduler.tasks)):
            self._dispatcher.send(self._draw_task())
        self._after_first_draws(is_a_resume=place is not None)
        if place and opening_index is None:
            self._dispatcher.resume_workers()
        self._may_have_lost_an_index = False

    def _open(self, packed_index: bytes, is_a_resume: bool, timeout: float) -> None:
        scheduler, opening = self.scheduler, FetchOverrides(opening=True)
        tasks = [
            scheduler.add(Task(0, queue.id, 0, packed_index, overrides=opening)) for queue in scheduler.queues
        ]
        for task in tasks:
            self._dispatcher.send(task)
        if is_a_resume:
            self._dispatcher.resume_workers()
        self._wait_until(lambda: scheduler.idle, timeout)
        for task in tasks:
            scheduler.hand_over(task)
        scheduler.last_handed_over = None
        for task in tasks:
            if task.answer and isinstance(task.answer.result, Failure | Finding):
                self._guard.fail(self._recovery.error_for(task, task.answer.result))

    def finish_prefetching(self) -> None:
        with self._lock:
            self._guarded(self._wait_until, lambda: self.scheduler.idle, 0)

    def discard_failures(self) -> bool:
        """Wait for the prefetched batches, and drop those that have failed. Return whether any had."""
        self.finish_prefetching()
        answers = [task.answer for task in self.scheduler.tasks if task.answer]
        failed = [answer for answer in answers if isinstance(answer.result, Failure | Finding)]
        for answer in failed:
            answer.result = Discarded()
        return bool(failed)

    def _draw_task(self, leaving: Task | None = None) -> Task | None:
        """Move one index from the sampler to the schedule."""
        try:
            number, packed_index = self._sampler.pull()
        except StopIteration:
            return None
        except Exception as error:  # the sampler's own, which costs no index
            self._may_have_lost_an_index &= leaving is None
            self._guard.fail(error)
        return self.scheduler.assign(number, packed_index, leaving)

    def _next_task(self, timeout: float) -> Task | None:
        scheduler = self.scheduler
        if self.is_closed:
            return None
        if self._may_have_lost_an_index or self._sampler.was_cut_short:
            self._guard.fail(
                RuntimeError(
                    "this DataLoader iterator was interrupted while it read its sampler, and may have lost "
                    "a batch; start a new epoch with iter(loader)"
                )
            )
        self._wait_for_a_batch(timeout)
        task = scheduler.ready()
        if task is None or self.is_closed:
            return None
        if not task.followed:  # exactly one index is drawn for each batch handed over, as in torch
            self._may_have_lost_an_index = task.followed = True
            follower = self._draw_task(leaving=task)
            self._may_have_lost_an_index = False
            self._dispatcher.send(follower)
        scheduler.hand_over(task)
        return task

    def _wait_for_a_batch(self, timeout: float) -> None:
        scheduler = self.scheduler
        if self.pool.a_check_is_due:
            self._step(wait=False)
        if not scheduler.ready():
            self._wait_until(lambda: scheduler.ready() or not scheduler.tasks, timeout)

    def _wait_until(self, done: Callable[[], object], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not (done() or self.is_closed):
            if self._step(wait=True):
                deadline = time.monotonic() + timeout
            elif timeout and time.monotonic() >= deadline:
                message = f"DataLoader timed out after {timeout} seconds{self._who_is_late()}"
                self._guard.fail(RuntimeError(message))

    def _step(self, wait: bool) -> bool:
        """Returns whether anything arrived or was mended."""
        has_replaced = self._dispatcher.prepare_to_poll(wait)
        if self.is_closed:  # by a signal handler or another thread, perhaps before those were started
            self._dispatcher.shut_down(hurry=True)
            return True
        poller = self.pool.poller()
        events = self._poll(poller, TICK if wait and not has_replaced else 0)
        if poller is not self.pool.poller():  # a signal handler has shut the workers down
            return True
        return self._dispatcher.handle(poller.with_news(events), wait) or has_replaced

    def _poll(self, poller: Poller, seconds: float) -> list[tuple[int, int]]:
        cells = self.pool.page.cells
        state, cells[STATE] = cells[STATE], BLOCKED if seconds else cells[STATE]
        events = self._guard.pause_for(poller.poll, seconds)
        cells[STATE] = state
        return events

    def _who_is_late(self) -> str:
        lines = [""]
        for queue in self.scheduler.queues:
            if queue.pending and (monitor := self.pool.serving.get(queue.id)):
                position = monitor.worker.progress.position
                doing = position.stage.activity.replace("a sample", SAMPLE)
                context = self._recovery.context_of(queue.pending[0], queue.id)
                lines.append(
                    self._reporter.shareable(f"worker {queue.id} is {doing}", position.slot, context)
                )
        return "\n  ".join(lines)

    def _settled(self, task: Task) -> SettledBatch:
        assert task.answer is not None
        return SettledBatch(
            task.number,
            self._recovery.context_of(task, task.worker),
            has_failed=isinstance(task.answer.result, Failure | Finding),
            left_out=frozenset(failure.slot for failure in task.answer.failures if failure.left_out),
        )

    def _discard_prefetched(self) -> None:
        """Free the batches that will never be handed over, and report the crashes that they met."""
        for task in self.scheduler.tasks:
            result = task.answer and task.answer.result
            if task.answer and isinstance(result, Batch | Finding):
                task.answer.result = Discarded()
            self._recovery.report_unused(task, result if isinstance(result, Finding) else None)
        self._observer.on_epoch_end()


def _is_ending_by_ctrl_c() -> bool:
    return KeyboardInterrupt in (sys.exc_info()[0], getattr(sys, "last_type", None))
