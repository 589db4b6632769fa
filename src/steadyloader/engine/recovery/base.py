"""Decide what a worker's death or error means for its batch.

A first death costs only a new worker. When one comes back in the same place, an `Investigation` runs
experiments for a verdict. The subclasses have what differs between the two kinds of dataset.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ...diagnosis import advisories, checks, deaths, resumes
from ...diagnosis.errors import judge_exception
from ...diagnosis.finding import Finding
from ...diagnosis.stalls import judge_stall
from ...forensics import autopsy
from ...forensics.evidence import CHECKING, NOT_TRIED, Caught, Check, Death, Draws, Failure, Frame, Trial
from ...forensics.stacks import own_frame
from ...options import Options
from ...report.incident import Action
from ...report.text import frame_line
from ...system import sockets
from ..observer import BatchContext
from ..protocol import FilesMoved, NeedsRuling, Opened, Reply, Ruling, WorkerConfig
from ..state.generators import Generators
from ..state.shared_sources import SharedSources
from ..state.snapshots import Epoch, States, WorkerState
from ..trainer.monitor import WorkerMonitor
from ..trainer.pool import Start
from ..trainer.scheduler import Answer, Batch, PinError, Scheduler, Task, WorkerQueue
from .bad_samples import BadSamples
from .experiments import Experiments
from .investigation import Investigation
from .reporter import Reporter
from .strikes import MAX_FRUITLESS_DEATHS, Decision, Strikes, is_repeat

EXPERIMENT_SECONDS = 60
QUICK_EXPERIMENT_SECONDS = 10
"""For those that hold up an exception, or a healthy job."""


class Departure(NamedTuple):
    """A living worker that was let go. Its incident waits for the replacement's check."""

    finding: Finding
    context: BatchContext
    action: Action
    done: str


class Recovery(abc.ABC):
    """What one iterator does about deaths and errors, and how its workers' states move on."""

    def __init__(
        self,
        config: WorkerConfig,
        context: Any,
        options: Options,
        scheduler: Scheduler,
        reporter: Reporter,
        wait_until_idle: Callable[[], bool],
    ) -> None:
        self._wait_until_idle = wait_until_idle
        self._config, self._context, self._options = config, context, options
        self._scheduler, self._reporter = scheduler, reporter
        self._forked: bool = context.get_start_method() == "fork"
        self._strikes = [Strikes() for _ in scheduler.queues]
        self._verdicts: dict[Hashable, Finding] = {}
        self._departures: list[list[Departure]] = [[] for _ in scheduler.queues]
        self.bad_samples = BadSamples(config.spec, options, reporter)
        self._resuming: set[int] = set()
        """The workers that have yet to show that they go on as the checkpoint's did."""
        self.shared = SharedSources(
            config.spec.roots, bool(config.generators and reporter.history.shares_nothing)
        )
        reporter.history.shares_nothing = self.shared.are_none
        self._interrupted: set[int] = set()
        """The workers that were lost in the middle of a batch which has yet to be made."""
        self.start_epoch(Epoch(-1, None))

    def start_epoch(self, epoch: Epoch) -> None:
        self.epoch = epoch
        self.shared.start_epoch()
        self._any_batch_made = False
        self._not_the_sample: dict[Hashable, tuple[Trial, Trial]] = {}

    # What differs between the kinds of dataset

    @abc.abstractmethod
    def advanced(self, queue: WorkerQueue, reply: Reply) -> WorkerState:
        """A worker's state after this reply to the queue's oldest task."""

    def given_up(self, state: WorkerState) -> WorkerState:
        """A worker's state after the trainer has given its batch up."""
        return state

    @abc.abstractmethod
    def before_replacing(self, queue: WorkerQueue) -> Finding | Failure | Start:
        """How to start a new worker, or what to raise if none should be tried."""

    @abc.abstractmethod
    def wants_another_worker(self, queue: WorkerQueue, reply: Reply, pid: int) -> bool:
        """Whether this reply is no answer, but the end of a worker that another may do better than."""

    def objection_to(self, queue: WorkerQueue, reply: Reply, is_late: bool) -> Finding | Failure | None:
        """What to raise instead of taking the batches of a new worker, whose first reply this is."""
        return None

    def standby_failed(self, queue: WorkerQueue) -> None:  # noqa: B027
        """The one that `before_replacing` gave did not start a worker."""

    def can_recycle(self, queue: WorkerQueue) -> bool:
        return True

    def note(self, queue: WorkerQueue, reply: Reply) -> None:  # noqa: B027
        """Take what is of use from a reply that has been accepted."""

    def release(self, queue: WorkerQueue) -> None:  # noqa: B027
        """No worker of this queue will be replaced again in this epoch."""

    @abc.abstractmethod
    def judge_files(self, task: Task, notice: FilesMoved, state: WorkerState) -> Finding | None:
        """A finding if this worker repeats another for certain. A doubt gets a warning."""

    @abc.abstractmethod
    def _investigation(self, task: Task, death: Death) -> Investigation: ...

    @abc.abstractmethod
    def _after_verdict(
        self, task: Task, death: Death, finding: Finding, repeats: list[Death]
    ) -> Finding | None:
        """None if a new worker can make the batch after all."""

    @abc.abstractmethod
    def _draws(self, queue: WorkerQueue, task: Task, slot: int, states: States) -> Draws:
        """The random state of that sample, given the states in which its batch began."""

    def rule(self, queue: WorkerQueue, question: NeedsRuling, pid: int) -> Ruling | None:
        """None if a new worker is to make the batch."""
        return Ruling(blames_sample=False)

    def _second_opinion(self, task: Task, failure: Failure, finding: Finding) -> Finding:
        """After experiments, on an exception that is about to be raised."""
        return finding

    def _swallowed_error(self, task: Task, cycle: Sequence[Frame]) -> Caught | None:
        return None

    def _try_other_samples(self, task: Task) -> Trial:
        return NOT_TRIED

    # Deaths

    def context_of(self, task: Task | None, worker: int, pid: int | None = None) -> BatchContext:
        spec = self._config.spec
        keys = spec.keys_by_slot(task.packed_index, task.substitute_keys) if task else spec.keys_by_slot(None)
        return BatchContext(
            keys,
            worker,
            pid,
            task.answer.check if task and task.answer else None,
            task.seed if task else None,
        )

    def after_death(self, queue: WorkerQueue, death: Death) -> Finding | None:
        """A finding means that the queue's oldest batch fails; otherwise a new worker is to make it."""
        strikes = self._strikes[queue.id]
        if not queue.pending:
            strikes.deaths.append(death)
            return None
        task, decision = queue.pending[0], strikes.add(death)
        if death.position.serial in (task.serial, CHECKING):
            self._interrupted.add(queue.id)
        if len(strikes.deaths) == 1:
            self._say_what_is_known(death, task)
        return None if decision is Decision.RETRY else self._investigate(queue, death, decision)

    def note_interruption(self, queue: WorkerQueue) -> None:
        """For a death that says nothing about the batch."""
        self._interrupted.add(queue.id)

    def note_last_death(self, death: Death) -> None:
        """At the shutdown, for `report_departures`."""
        self._strikes[death.worker].deaths.append(death)

    def _investigate(self, queue: WorkerQueue, death: Death, decision: Decision) -> Finding | None:
        task, all_deaths = queue.pending[0], self._strikes[queue.id].deaths
        if decision is Decision.INVESTIGATE:
            repeats = [earlier for earlier in all_deaths if is_repeat(death, earlier)]
            finding = self._investigation(task, death).into_repeat(death, len(repeats))
        else:
            repeats = all_deaths
            finding = self._investigation(task, death).into_scattered(death, len(repeats))
        if finding is None and len(all_deaths) >= MAX_FRUITLESS_DEATHS:
            finding = self._investigation(task, death).into_scattered(death, len(all_deaths))
        if finding is None:
            return None
        finding = self._verdicts[death.signature] = self._with_draws(finding, queue, task)
        return self._after_verdict(task, death, finding, repeats)

    def _experiments(self, task: Task, seconds: float) -> Experiments:
        state = self._scheduler.queues[task.worker].state
        return Experiments(self._config, self._options, self.epoch, task, state, seconds)

    def _experiments_on(self, task: Task, death: Death) -> Experiments:
        # A retry lives just as long as it takes to get to the failure.
        return self._experiments(task, EXPERIMENT_SECONDS + 2 * death.lifetime)

    def _with_draws(self, finding: Finding, queue: WorkerQueue, task: Task | None) -> Finding:
        states = queue.state.states
        if finding.draws or finding.slot is None or task is None:
            return finding
        if not states and self._config.worker_init_fn is None:  # a new worker has the trainer's copies
            generators = Generators(self._config.spec.roots)
            states = {path: owned.generator.capture() for path, owned in generators.owned.items()}
        return dataclasses.replace(finding, draws=self._draws(queue, task, finding.slot, states))

    def on_answer(self, queue: WorkerQueue, answer: Answer) -> None:
        """A living worker has answered the queue's oldest task."""
        self._any_batch_made |= type(answer.result) is Batch or type(answer.result) is PinError
        self._interrupted.discard(queue.id)
        if self._strikes[queue.id].deaths or self._departures[queue.id]:
            self.report_departures(queue, answer.check or checks.NOT_SET_UP)
        elif answer.check and queue.pending[0].recheck:
            if answer.check.parts:
                self._reporter.warn_once(advisories.autoscale_differs(answer.check.parts))
            answer.check = None
        elif answer.check and queue.id in self._resuming:
            if answer.check.outcome == "differs" or answer.check.parts:
                finding, context = (
                    resumes.worker_differs(answer.check),
                    BatchContext(None, queue.id, answer.pid),
                )
                self._reporter.warn_once(finding, context, resumes.GOES_ON)
        elif answer.check and answer.check.outcome == "differs" and not queue.pending[0].crashing_slots:
            finding = Finding("unknown", "possible", f"Worker {queue.id} was replaced", advice=checks.ADVICE)
            context = BatchContext(None, queue.id, answer.pid, answer.check)
            self._reporter.record(finding, context, "warned", "the epoch goes on")
        if self._resuming and type(answer.result) is not Opened:
            self._resuming.discard(queue.id)

    def note_resume(self) -> None:
        self._resuming = {queue.id for queue in self._scheduler.queues}

    def note_recycling(self, queue: WorkerQueue, finding: Finding, pid: int) -> None:
        done = "the worker was replaced between batches; what it kept for itself starts afresh"
        self._departures[queue.id].append(
            Departure(finding, BatchContext(None, queue.id, pid), "recycled", done)
        )

    def report_departures(self, queue: WorkerQueue, check: Check | None) -> None:
        """The deaths that did not repeat, and the dismissals. `check` is None if no new worker took over."""
        task = queue.pending[0] if queue.pending else None
        departures, self._departures[queue.id] = self._departures[queue.id], []
        for finding, context, action, done in departures:
            if action == "recycled" and check and check.outcome == "differs":
                done += ". This happens at each replacement, so augmentations may repeat"
            elif action == "retried" and not check:
                action, done = "warned", "its work was not tried again"
            self._reporter.record(finding, dataclasses.replace(context, check=check), action, done)
        for death in self._strikes[queue.id].clear():
            is_its_batch = task and task.serial == death.position.serial
            finding = self._with_draws(deaths.judge_once(death, self._forked, check is not None), queue, task)
            if not check and (earlier := self._verdicts.get(death.signature)):
                finding = dataclasses.replace(finding, cause=earlier.cause, confidence="possible")
            context = dataclasses.replace(
                self.context_of(task if is_its_batch else None, queue.id), check=check
            )
            if check:
                self._reporter.record(finding, context, "retried", self._what_was_done(queue, check))
            else:
                self._reporter.record(finding, context, "warned", "its work was not tried again")

    def _what_was_done(self, queue: WorkerQueue, check: Check) -> str:
        return f"worker {queue.id} was replaced" + "; nothing was left out" * (check.outcome == "verified")

    def warn_of_shared_connections(self) -> None:
        for source in self.shared.connections_in_use() if self._config.num_workers > 1 else ():
            if peer := "shared-handle" not in self._reporter.history.warned_of and sockets.peer_of(source.fd):
                finding = advisories.shared_connection(source.path, peer, self._config.num_workers)
                self._reporter.warn_once(finding, done="the workers keep that connection")

    def report_restart(self) -> None:
        self._interrupted |= {queue.id for queue in self._scheduler.queues if queue.pending}
        summary = "The trainer was interrupted while it handled a worker's message"
        finding = Finding("external-signal", "likely", summary, advice="Nothing is wrong with the data.")
        done = "all workers were replaced"
        self._reporter.record(finding, BatchContext(None, check=checks.NOT_YET), "retried", done)

    def _say_what_is_known(self, death: Death, task: Task) -> None:
        line = f"worker {death.worker} (pid {death.pid}) {deaths.what_and_where(death)}"
        where = f" at {frame_line(own_frame(death.stack)._asdict())}" if death.stack else ""
        context = self.context_of(task if death.position.serial != CHECKING else None, death.worker)
        self._reporter.observer.on_death(
            self._reporter.shareable(f"{line}{where}; finding out why", death.position.slot, context)
        )

    def warn_of_stall(self, queue: WorkerQueue, monitor: WorkerMonitor) -> None:
        worker, threads = monitor.worker, monitor.stall.threads
        position, found = worker.progress.position, autopsy.examine_alive(worker.pid)
        state, on_a_lock = (threads[0].state, threads[0].waits_for_ever) if threads else ("?", False)
        finding = judge_stall(queue.id, position, monitor.stall.seconds, state, on_a_lock, found.facts)
        context = self.context_of(
            queue.pending[0] if position.serial != CHECKING else None, queue.id, worker.pid
        )
        self._reporter.record(finding, context, "warned", "still waiting")

    # A batch's turn

    def error_for(self, task: Task, failure: Failure | Finding) -> BaseException:
        """What to raise in the batch's place, once that has been reported."""
        assert task.answer is not None
        context = self.context_of(task, task.worker, task.answer.pid)
        self.bad_samples.report_failed_batch(task.answer.failures, context, task.serial)
        if isinstance(failure, Finding):
            return self._reporter.worker_error(failure, context)
        finding = judge_exception(
            failure,
            self._any_batch_made,
            lambda cycle: self._swallowed_error(task, cycle),
            lambda: self._try_other_samples(task),
        )
        return self._reporter.error_from_worker(
            failure, self._second_opinion(task, failure, finding), context
        )

    def account_for(self, task: Task) -> None:
        """Record what a batch about to be handed over lacks, or raise if that may not be left out."""
        assert task.answer is not None
        context = self.context_of(task, task.worker, task.answer.pid)
        self.bad_samples.account_for(task.answer.failures, context, task.serial)

    def report_unused(self, task: Task, finding: Finding | None) -> None:
        """The crashes of a batch that will never be handed over. `finding` is what it would have raised."""
        if finding or task.crashing_slots:
            context, done = self.context_of(task, task.worker), "its batch was prefetched but never asked for"
            self.bad_samples.report_unused(task.serial, context, done)
            if finding:
                self._reporter.record(finding, context, "warned", done)
