"""The workers that one iterator has lost. Each is reported once its successor has shown what it is worth."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from ...diagnosis import advisories, checks, deaths, resumes
from ...diagnosis.finding import Finding
from ...forensics.evidence import Check, Death
from ...report.incident import Action
from ..core.schedule import Answer, Schedule, WorkerQueue
from ..protocol import Opened, WorkerConfig, overrides_of
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from .draws import with_draws
from .strikes import Strikes

_NOT_TRIED_AGAIN = "its work was not tried again"


class Dismissal(NamedTuple):
    """A living worker that was let go, with the incident that waits for the next worker's check."""

    finding: Finding
    context: BatchContext
    action: Action
    done: str

    @classmethod
    def for_a_retry(cls, finding: Finding, context: BatchContext) -> Dismissal:
        return cls(finding, context, "retried", f"worker {context.worker} was replaced")


class Losses:
    """By worker id, the deaths and dismissals since its last batch, and what its next batch has to show."""

    def __init__(self, config: WorkerConfig, schedule: Schedule, reporter: Reporter) -> None:
        self._config, self._schedule, self._reporter = config, schedule, reporter
        self.strikes = [Strikes() for _ in schedule.queues]
        self.dismissals: list[list[Dismissal]] = [[] for _ in schedule.queues]
        self.verdicts: dict[Hashable, Finding] = {}
        """On repeated deaths, by their signatures."""
        self.interrupted: set[int] = set()
        """The workers that were lost in the middle of a batch which has yet to be made."""
        self.resuming: set[int] = set()
        """The workers that have yet to show that they go on as the checkpoint's did."""
        self._has_told_of_the_resume = False

    def note_answer(self, queue: WorkerQueue, answer: Answer) -> None:
        """Report what was waiting for a living worker's answer to the queue's oldest task."""
        self.interrupted.discard(queue.id)
        if self.strikes[queue.id].deaths or self.dismissals[queue.id]:
            self.report(queue, answer.check or checks.NOT_SET_UP)
        elif answer.check:
            self._report_check(queue, answer)
        if self.resuming and type(answer.result) is not Opened:
            self.resuming.discard(queue.id)

    def _report_check(self, queue: WorkerQueue, answer: Answer) -> None:
        """Warn if a check has failed that no death or dismissal is waiting for."""
        check, task = answer.check, queue.pending[0]
        if task.recheck:
            answer.check = None
            if check.parts:
                self._reporter.warn_once(advisories.autoscale_differs(check.parts))
        elif queue.id in self.resuming:
            if (check.outcome == "differs" or check.parts) and not self._has_told_of_the_resume:
                self._has_told_of_the_resume = True
                context = BatchContext(None, queue.id, answer.pid)
                self._reporter.record(resumes.worker_differs(check), context, "warned", resumes.GOES_ON)
        elif check.outcome == "differs" and not overrides_of(task).crashing_slots:
            finding = Finding("unknown", "possible", f"Worker {queue.id} was replaced", advice=checks.ADVICE)
            context = BatchContext(None, queue.id, answer.pid, check)
            self._reporter.record(finding, context, "warned", "the epoch goes on")

    def report(self, queue: WorkerQueue, check: Check | None) -> None:
        """Report the dismissals, and the deaths that did not repeat. `check` is None if nobody took over."""
        dismissals, self.dismissals[queue.id] = self.dismissals[queue.id], []
        for dismissal in dismissals:
            self._report_dismissal(dismissal, check)
        for death in self.strikes[queue.id].clear():
            self._report_death(queue, death, check)

    def _report_dismissal(self, dismissal: Dismissal, check: Check | None) -> None:
        finding, context, action, done = dismissal
        if action == "recycled" and check and check.outcome == "differs":
            done += ". This happens at each replacement, so augmentations may repeat"
        elif action == "retried" and not check:
            action, done = "warned", _NOT_TRIED_AGAIN
        self._reporter.record(finding, dataclasses.replace(context, check=check), action, done)

    def _report_death(self, queue: WorkerQueue, death: Death, check: Check | None) -> None:
        task = queue.pending[0] if queue.pending else None
        finding = deaths.judge_once(death, self._reporter.forks, recovered=check is not None)
        finding = with_draws(finding, self._config, task, queue.state, self._schedule.epoch)
        if task and task.serial != death.position.serial:
            task = None
        context = dataclasses.replace(BatchContext.of(self._config.spec, task, queue.id), check=check)
        if check:
            done = f"worker {queue.id} was replaced"
            if check.outcome == "verified":
                done += "; nothing was left out"
            self._reporter.record(finding, context, "retried", done)
            return
        if earlier := self.verdicts.get(death.signature):
            finding = dataclasses.replace(finding, cause=earlier.cause, confidence="possible")
        self._reporter.record(finding, context, "warned", _NOT_TRIED_AGAIN)

    def first_death(self, worker: int) -> Finding | None:
        """Return a finding on the death that began this trouble, for an error's cause, and forget all."""
        died = self.strikes[worker].clear()
        if not died:
            return None
        return deaths.judge_once(died[0], self._reporter.forks, recovered=False)
