"""What recovery has in common for both kinds of dataset: the course of a reply, and of a death.

A first death costs only a new worker. When one comes back in the same place, experiments give a verdict.
"""

from __future__ import annotations

import abc
from collections.abc import Hashable
from dataclasses import dataclass

from ...diagnosis import deaths
from ...diagnosis.finding import Finding
from ...forensics.evidence import CHECKING, Death, Failure, FailureKind, Stage, Trial
from ...forensics.stacks import own_frame
from ...options import Options
from ...report.text import frame_line
from ..core.messages import Action, Epoch, Need, Settle, Start
from ..core.schedule import Answer, Batch, Schedule, Task, WorkerQueue
from ..protocol import Arrival, FilesMoved, PinError, Reply, WorkerConfig, contents_in
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from ..sampling.index_stream import IndexStream
from ..state.shared_sources import SharedSources
from ..state.snapshots import WorkerState
from ..watchers.workers import WorkerWatchers
from .bad_samples import BadSamples
from .draws import with_draws
from .experiments import runner
from .experiments.deaths import DeathInvestigation, DeathTrials, Neighbours
from .experiments.runner import Experiments, Runner
from .losses import Losses
from .strikes import MAX_FRUITLESS_DEATHS, Decision, is_repeat


@dataclass(frozen=True)
class Parts:
    """What all of one iterator's fault handling shares. None of them leads back to its users."""

    config: WorkerConfig
    options: Options
    schedule: Schedule
    """To be read, and never changed."""
    reporter: Reporter
    runner: Runner
    losses: Losses
    bad_samples: BadSamples
    shared: SharedSources
    watchers: WorkerWatchers

    def context_of(self, task: Task | None, worker: int, pid: int | None = None) -> BatchContext:
        return BatchContext.of(self.config.spec, task, worker, pid)

    def experiments_on(self, task: Task, seconds: float) -> Experiments:
        """Prepare experiments on an unanswered task, from the state in which its worker began it."""
        return self.runner.on(task, self.schedule.queues[task.worker].state, seconds)

    def experiments_after(self, task: Task, death: Death) -> Experiments:
        """Prepare them with time enough to get as far as a worker that has died."""
        return self.experiments_on(task, runner.SECONDS + 2 * death.lifetime)

    def with_draws(self, finding: Finding, queue: WorkerQueue) -> Finding:
        """Add the random state of its sample to a finding on the queue's oldest task."""
        return with_draws(finding, self.config, queue.pending[0], queue.state, self.schedule.epoch)


class Recovery(abc.ABC):
    """The decisions for one kind of dataset. Those that take a queue are about its oldest task."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._config, self._options, self._reporter = parts.config, parts.options, parts.reporter
        self._losses, self._shared = parts.losses, parts.shared
        self._any_batch_made = False
        self._not_the_sample: dict[Hashable, tuple[Trial, Trial]] = {}

    def start_epoch(self, epoch: Epoch, indices: IndexStream) -> None:
        self._any_batch_made = False
        self._not_the_sample = {}

    # Starting a worker

    def start(self, queue: WorkerQueue, need: Need) -> list[Action]:
        """Start a worker that has no task of another's to take over."""
        return [Start(queue.id, need)]

    @abc.abstractmethod
    def replace(self, queue: WorkerQueue, need: Need) -> list[Action]:
        """Start a worker in place of a lost one or a checkpoint's, or give the task up if none would do."""

    def after_failed_start(self, start: Start) -> bool:
        """Say whether only that way of starting has failed, so that the next may be tried at once."""
        return False

    def can_recycle(self, queue: WorkerQueue) -> bool:
        """Say whether a worker that is healthy, but too large, can be replaced without risk."""
        return True

    def close(self) -> None:  # noqa: B027
        """Free what is kept for bringing workers back."""

    # A reply

    def take_reply(self, queue: WorkerQueue, arrival: Arrival) -> list[Action]:
        """Settle the task with a worker's reply, or refuse the reply and dismiss the worker."""
        if refusal := self._refuse(queue, arrival):
            return refusal
        answer = self._answer_from(queue, arrival)
        if type(answer.result) is Batch or type(answer.result) is PinError:
            self._any_batch_made = True
        self._accept(queue, arrival.reply, answer)
        return [Settle(queue.id, answer)]

    def _answer_from(self, queue: WorkerQueue, arrival: Arrival) -> Answer:
        reply, pid = arrival.reply, arrival.pid
        state = self._state_after(queue, reply)
        if arrival.error:
            failure = Failure(FailureKind.RAISED, Stage.PACK, None, arrival.error)
            return Answer(failure, state, reply.failures, pid, reply.check)
        if arrival.batch is None:
            return Answer(reply.content, state, reply.failures, pid, reply.check)
        for notice in reply.notices:
            if type(notice) is FilesMoved and (finding := self._judge_files(queue.pending[0], notice, state)):
                return Answer(finding, self._given_up(state), (), pid, reply.check)
        return Answer(arrival.batch, state, reply.failures, pid, reply.check, contents_in(reply))

    @abc.abstractmethod
    def _refuse(self, queue: WorkerQueue, arrival: Arrival) -> list[Action]:
        """Return what to do in place of taking a reply, or nothing if it can be taken."""

    @abc.abstractmethod
    def _state_after(self, queue: WorkerQueue, reply: Reply) -> WorkerState:
        """Return the state that a reply leaves its worker in."""

    @abc.abstractmethod
    def _judge_files(self, task: Task, notice: FilesMoved, state: WorkerState) -> Finding | None:
        """Return a finding if this worker repeats another's records, since both read one file in turn."""

    @abc.abstractmethod
    def _accept(self, queue: WorkerQueue, reply: Reply, answer: Answer) -> None:
        """Note a reply that is about to settle its task, and report the losses that it makes good."""

    def answer_question(self, queue: WorkerQueue, arrival: Arrival) -> list[Action]:
        """Answer a worker that wants to leave a sample out. Only a map-style dataset's can."""
        raise NotImplementedError

    # Giving a task up

    def give_up(self, queue: WorkerQueue, reason: Finding | Failure) -> list[Action]:
        """Settle the task with an error, which is raised when its turn comes."""
        self._losses.report(queue, None)
        pid = reason.pid if isinstance(reason, Finding) else None
        return [Settle(queue.id, Answer(reason, self._given_up(queue.state), pid=pid))]

    def _given_up(self, state: WorkerState) -> WorkerState:
        """Return a worker's state after its task has been given up."""
        return state

    @abc.abstractmethod
    def judge_exception(self, task: Task, failure: Failure) -> Finding:
        """Judge an exception that is about to be raised. The program is waiting, so little is tested."""

    def account_for(self, task: Task, context: BatchContext) -> None:
        """Report what a batch that is being handed over lacks, or raise if that may not be left out."""
        assert task.answer is not None
        self._parts.bad_samples.account_for(task.answer.failures, context, task.serial)

    # A death

    def take_death(self, queue: WorkerQueue, death: Death) -> list[Action]:
        """Count a death. With no action, a new worker tries the same task."""
        strikes = self._losses.strikes[queue.id]
        if not queue.pending:
            strikes.deaths.append(death)
            return []
        task, decision = queue.pending[0], strikes.add(death)
        if death.position.serial in (task.serial, CHECKING):
            self._losses.interrupted.add(queue.id)
        if len(strikes.deaths) == 1:
            self._say_what_is_known(death, task)
        if decision is Decision.RETRY:
            return []
        return self._investigate(queue, death, decision)

    def _say_what_is_known(self, death: Death, task: Task) -> None:
        line = f"worker {death.worker} (pid {death.pid}) {deaths.what_and_where(death)}"
        if death.stack:
            line += f" at {frame_line(own_frame(death.stack)._asdict())}"
        context = self._parts.context_of(None if death.position.serial == CHECKING else task, death.worker)
        line = self._reporter.shareable(f"{line}; finding out why", death.position.slot, context)
        self._reporter.observer.on_death(line)

    def _investigate(self, queue: WorkerQueue, death: Death, decision: Decision) -> list[Action]:
        task, strikes = queue.pending[0], self._losses.strikes[queue.id]
        finding, explained = None, strikes.deaths
        if decision is Decision.INVESTIGATE:
            explained = [earlier for earlier in strikes.deaths if is_repeat(death, earlier)]
            finding = self._investigation(task, death).into_repeat(death, len(explained))
            if finding is None and len(strikes.deaths) < MAX_FRUITLESS_DEATHS:
                return []
        if finding is None:
            finding = self._investigation(task, death).into_scattered(death, len(strikes.deaths))
        finding = self._losses.verdicts[death.signature] = self._parts.with_draws(finding, queue)
        strikes.forget(explained)
        return self._act_on_verdict(queue, death, finding)

    def _investigation(self, task: Task, death: Death) -> DeathInvestigation:
        return DeathInvestigation(
            self._parts.experiments_after(task, death),
            self._neighbours_of(task),
            self._reporter.loader_record.memory(DeathTrials),
            self._not_the_sample,
        )

    @abc.abstractmethod
    def _neighbours_of(self, task: Task) -> Neighbours:
        """Return the trials of other samples than a task's suspect."""

    def _act_on_verdict(self, queue: WorkerQueue, death: Death, finding: Finding) -> list[Action]:
        return self.give_up(queue, finding)
