"""Run an iterator's epochs under autoscale: as ever, but drawing further ahead whenever a worker is free."""

from __future__ import annotations

import time
from typing import Any

from ...options import Options
from ..protocol import WorkerConfig
from ..recovery.reporter import Reporter
from ..trainer.pool import Poller
from ..trainer.scheduler import Task
from ..trainer.supervisor import Supervisor
from .autoscaler import Autoscaler
from .sampler_watch import SamplerWatch
from .scheduler import AutoscaledScheduler


class AutoscaledSupervisor(Supervisor):
    """A supervisor whose workers start when their first tasks have been drawn, each as soon as it can."""

    def __init__(
        self,
        config: WorkerConfig,
        context: Any,
        options: Options,
        reporter: Reporter,
        scheduler: AutoscaledScheduler,
    ) -> None:
        super().__init__(config, context, options, reporter, scheduler)
        self._autoscaler = Autoscaler(config, scheduler, self.pool, reporter.history)

    def watch(self, sampler: Any) -> SamplerWatch:
        """For each epoch, before anything is drawn."""
        self._autoscaler.end_epoch()
        self._autoscaler.start_epoch(watch := SamplerWatch(sampler))
        self._is_exhausted = False
        self._sampler_error: Exception | None = None
        return watch

    def _after_first_draws(self, is_a_resume: bool) -> None:
        self._read_ahead()
        if not (is_a_resume or self.pool.processes):
            self.start_workers()

    def _draw_task(self, leaving: Task | None = None) -> Task | None:
        if len(self.scheduler.tasks) - (leaving is not None) >= self.scheduler.window:
            return None
        if error := self._sampler_error:  # where torch would have met it
            self._sampler_error, self._may_have_lost_an_index = (
                None,
                self._may_have_lost_an_index and not leaving,
            )
            self._guard.fail(error)
        if task := super()._draw_task(leaving):
            self._autoscaler.after_drawing(was_early=False)
            self._autoscaler.before_sending(task)
        return task

    def _read_ahead(self) -> None:
        while not (self._is_exhausted or self._sampler_error) and self._autoscaler.may_read_ahead(
            self._sampler.pulled
        ):
            was_in_doubt, self._may_have_lost_an_index = self._may_have_lost_an_index, True
            try:
                number, packed_index = self._sampler.pull()
            except StopIteration:
                self._is_exhausted = True
            except Exception as error:
                self._sampler_error = error
            else:
                task = self.scheduler.assign(number, packed_index)
                assert task is not None
                self._autoscaler.after_drawing(was_early=True)
                self._autoscaler.before_sending(task)
                self._dispatcher.send(task)
            self._may_have_lost_an_index = was_in_doubt

    def _wait_for_a_batch(self, timeout: float) -> None:
        def is_done() -> bool:
            if not self.is_closed:
                self._autoscaler.adjust()
                self._read_ahead()
            return bool(self.scheduler.ready() or not self.scheduler.tasks)

        if self.scheduler.ready():
            self._step(wait=False)
        self._wait_until(is_done, timeout)
        self._autoscaler.note_batch()

    def _step(self, wait: bool) -> bool:
        return super()._step(wait) or (wait and self._autoscaler.has_warmed_up())

    def _poll(self, poller: Poller, seconds: float) -> list[tuple[int, int]]:
        began = time.monotonic()
        try:
            return super()._poll(poller, seconds)
        finally:
            self._autoscaler.waited += (time.monotonic() - began) * bool(seconds)

    def _before_closing(self) -> None:
        self._autoscaler.before_closing()
