"""The decisions for a map-style dataset, whose workers need only their generators to go on."""

from __future__ import annotations

import dataclasses

from ....diagnosis import checks, tested_errors
from ....diagnosis.errors import judge_interruption, judge_left_out, judge_retried
from ....diagnosis.finding import Finding
from ....forensics.evidence import CHECKING, Check, Death, Failure, FailureKind, Result, Stage, Trial
from ....transport.unpacking import pack_index, unpack_index
from ...core.messages import Action, Amend, Dismiss, Epoch, Need, Pause, Respond, SetState, Start
from ...core.schedule import Answer, Task, WorkerQueue
from ...protocol import (
    Arrival,
    FilesMoved,
    FirstUse,
    MaySkip,
    Reply,
    RetriedInPlace,
    SkipDecision,
    StartPlan,
    SubstituteKeys,
    overrides_of,
)
from ...reporting.observer import BatchContext
from ...sampling.index_stream import IndexStream
from ...state import shared_sources
from ...state.snapshots import WorkerState
from ..experiments import runner
from ..losses import Dismissal
from ..recovery import Parts, Recovery
from ..shared_files import MapOffsets
from ..strikes import Decision
from .crashing_samples import CrashingSamples
from .doubts import Takeover, doubt_about
from .raising_samples import RaisingSamples
from .retries import Attempts, HarmlessErrors
from .samples import BatchSamples
from .states import state_after


class MapRecovery(Recovery):
    """The recovery of a map-style dataset."""

    _indices: IndexStream

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._raising, self._crashing = RaisingSamples(parts), CrashingSamples(parts)
        self._offsets = MapOffsets(parts.reporter.loader_record)
        self._attempts: dict[int, Attempts] = {}
        """By worker, for the batch that it is to make next, if that has met storage errors."""
        self._goes_on_regardless = parts.options.on_state_loss == "continue" or not parts.config.is_training

    def start_epoch(self, epoch: Epoch, indices: IndexStream) -> None:
        super().start_epoch(epoch, indices)
        self._indices = indices
        self._raising.start_epoch()

    def _may_differ(self, queue: WorkerQueue) -> bool:
        """Say whether a failed check would only be warned of."""
        return self._goes_on_regardless or queue.id in self._losses.resuming

    # Starting a worker

    def replace(self, queue: WorkerQueue, need: Need) -> list[Action]:
        was_interrupted = queue.id in self._losses.interrupted
        if was_interrupted and not self._goes_on_regardless:
            # A new worker gets a shared connection as it is, and replies that are out of step can be equal.
            for source in self._shared.connections_in_use():
                return self._lose_state(queue, f"a late reply may be waiting on {source}")

        actions: list[Action] = []
        if attempts := self._attempts.get(queue.id):
            if attempts.is_lasting:
                outcome = self._after_a_lasting_error(queue, attempts.repeats[0])
                if isinstance(outcome, Failure):
                    return self.give_up(queue, outcome)
                actions.append(outcome)
            elif attempts.are_too_many:
                return self._lose_state(queue, attempts.failures[-1].parts[0])
            actions.append(Pause(attempts.pause))

        # A check that takes shared records fails. That is no loss only where it ends the epoch.
        if self._may_differ(queue):
            plan = StartPlan(may_load_twice=not self._shared.taken_from())
            return [*actions, Start(queue.id, need, plan)]
        if (queue.state.last or was_interrupted) and (a_queue := self._shared.a_queue()):
            return [*actions, *self._lose_state(queue, checks.takes_from(a_queue))]
        return [*actions, Start(queue.id, need)]

    def _after_a_lasting_error(self, queue: WorkerQueue, failure: Failure) -> Amend | Failure:
        """Leave out a sample at which each new worker has met a storage error, or return that to raise."""
        del self._attempts[queue.id]
        self._losses.dismissals[queue.id].clear()
        if self._config.spec.policy == "raise" or failure.slot is None or failure.error is None:
            return dataclasses.replace(failure, kind=FailureKind.RAISED)
        finding = dataclasses.replace(
            judge_left_out(failure.slot, failure.error, None),
            confidence="likely",
            tested=("it failed again in each of several new workers",),
        )
        return self._crashing.leave_out(queue.pending[0], [finding])

    def _lose_state(self, queue: WorkerQueue, doubt: str, check: Check = checks.NO_BATCH) -> list[Action]:
        """Give the task up, since no new worker can be shown to load the right records."""
        attempts = self._attempts.pop(queue.id, None)
        if not (attempts and attempts.failures):
            return self.give_up(queue, self._lost_after_deaths(queue, check._replace(doubt=doubt)))
        self._losses.dismissals[queue.id].clear()
        flag_would_help = not self._goes_on_regardless
        return self.give_up(queue, checks.retry_given_up(attempts.failures[0], doubt, flag_would_help))

    def _lost_after_deaths(self, queue: WorkerQueue, check: Check) -> Finding:
        if first := self._losses.first_death(queue.id):
            context = self._parts.context_of(queue.pending[0], queue.id)
            summary = self._reporter.spell_out(first.summary, first.slot, context)
            first = dataclasses.replace(first, summary=summary)
        elif queue.has_lost_early_batches:
            return checks.lost_in_reading_ahead(check)
        return checks.state_lost(first, check)

    # A reply

    def _refuse(self, queue: WorkerQueue, arrival: Arrival) -> list[Action]:
        reply = arrival.reply
        if reply.check:
            if doubt := self._doubt_about(queue, arrival):
                return [Dismiss(queue.id), *self._lose_state(queue, doubt, reply.check)]
            queue.has_lost_early_batches = False
        if type(reply.content) is Failure:
            if reply.content.kind is FailureKind.INTERRUPTED:
                return self._after_storage_error(queue, arrival, reply.content)
        elif (reply.notices or self._attempts) and not self._accepts_batch(queue, arrival):
            return [Dismiss(queue.id)]
        return []

    def _doubt_about(self, queue: WorkerQueue, arrival: Arrival) -> str:
        reply, task = arrival.reply, queue.pending[0]
        assert reply.check is not None
        if reply.check.outcome == "verified" or self._may_differ(queue) or task.recheck:
            return ""

        def begins_differently() -> bool:
            witnesses = self._state_after(queue, reply).witnesses
            experiments = self._parts.experiments_on(task, runner.SECONDS)
            return bool(witnesses) and experiments.gives_other_records(witnesses[0])

        source = self._shared.taken_from() or next(iter(self._shared.connections_in_use()), None)
        takeover = Takeover(reply.check, queue.id in self._losses.interrupted, arrival.is_late, source)
        return doubt_about(takeover, begins_differently)

    def _after_storage_error(self, queue: WorkerQueue, arrival: Arrival, failure: Failure) -> list[Action]:
        """Replace a worker that a storage error may have damaged."""
        self._losses.interrupted.add(queue.id)
        left_out = [
            self._raising.finding_for(each.slot, each.error)
            for each in arrival.reply.failures
            if each.left_out and each.error
        ]
        if left_out:  # they would damage the next worker too
            return [self._crashing.leave_out(queue.pending[0], left_out), Dismiss(queue.id)]
        attempts = self._attempts_of(queue)
        attempts.failures.append(failure)
        if len(attempts.failures) == 1:
            self._note_dismissal(queue, judge_interruption(failure), arrival.pid)
        return [Dismiss(queue.id)]

    def _accepts_batch(self, queue: WorkerQueue, arrival: Arrival) -> bool:
        """Say whether a batch is taken though this worker, or one before it, met storage errors in it."""
        reply = arrival.reply
        was_retried = any(type(notice) is RetriedInPlace for notice in reply.notices)
        if reply.fingerprint is None or not (was_retried or queue.id in self._attempts):
            return True
        if shared_sources.find({"worker_init_fn": self._config.worker_init_fn}):  # a new one could wait
            return True
        attempts = self._attempts_of(queue)
        if attempts.accepts(reply):
            told = {each.slot for each in reply.failures}  # the batch's own incidents will tell of those
            dismissals = self._losses.dismissals[queue.id]
            dismissals[:] = [each for each in dismissals if each.finding.slot not in told]
            return True
        self._losses.interrupted.add(queue.id)
        if len(attempts.failures) == 1:
            for each in reply.failures:
                if each.error:
                    self._note_dismissal(queue, judge_retried(each.slot, each.error), arrival.pid)
        return False

    def _attempts_of(self, queue: WorkerQueue) -> Attempts:
        harmless = self._reporter.loader_record.memory(HarmlessErrors)
        return self._attempts.setdefault(queue.id, Attempts(harmless))

    def _note_dismissal(self, queue: WorkerQueue, finding: Finding, pid: int) -> None:
        context = self._parts.context_of(queue.pending[0], queue.id, pid)
        self._losses.dismissals[queue.id].append(Dismissal.for_a_retry(finding, context))

    def _state_after(self, queue: WorkerQueue, reply: Reply) -> WorkerState:
        return state_after(queue.state, queue.pending[0], reply, self._parts.schedule.epoch)

    def _judge_files(self, task: Task, notice: FilesMoved, state: WorkerState) -> Finding | None:
        experiments = self._parts.runner.on(task, WorkerState({}), runner.QUICK_SECONDS)
        return self._offsets.judge(task.worker, notice, experiments.files_read_in_turn)

    def _accept(self, queue: WorkerQueue, reply: Reply, answer: Answer) -> None:
        if self._attempts:
            self._attempts.pop(queue.id, None)
        for notice in reply.notices:
            if type(notice) is FirstUse:
                keys = self._config.spec.keys_in(unpack_index(queue.pending[0].index))
                self._config.known.witness = (pack_index(keys[:1]),)
        self._losses.note_answer(queue, answer)

    # A question

    def answer_question(self, queue: WorkerQueue, arrival: Arrival) -> list[Action]:
        task, question = queue.pending[0], arrival.reply.content
        if type(question) is not MaySkip:
            return self._give_substitutes(task)
        decision = self._raising.decide(task, question)
        if isinstance(decision, SkipDecision):
            return [Respond(queue.id, decision)]
        self._note_dismissal(queue, decision, arrival.pid)
        return [Dismiss(queue.id)]

    def _give_substitutes(self, task: Task) -> list[Action]:
        """Send the next page of keys, and keep it with the task, for any later worker and for reports."""
        overrides = overrides_of(task)
        keys = self._indices.substitutes(task.number, page=len(overrides.substitute_keys))
        if keys is None:
            return [Respond(task.worker, SubstituteKeys(None))]
        packed = pack_index(self._parts.bad_samples.without_crashers(task.worker, keys))
        overrides = overrides._replace(substitute_keys=(*overrides.substitute_keys, packed))
        return [Amend(task, overrides, task.recheck), Respond(task.worker, SubstituteKeys(packed))]

    # A death

    def take_death(self, queue: WorkerQueue, death: Death) -> list[Action]:
        if outcome := self._crashing.after_known_death(queue, death):
            return self._amend_or_give_up(queue, outcome)
        return super().take_death(queue, death)

    def _investigate(self, queue: WorkerQueue, death: Death, decision: Decision) -> list[Action]:
        if death.position.serial != CHECKING or decision is not Decision.INVESTIGATE:
            return super()._investigate(queue, death, decision)
        task = queue.pending[0]
        if self._may_differ(queue) or task.recheck:  # the next worker goes without the check
            return [Amend(task, task.overrides), SetState(queue.id, queue.state._replace(last=None))]
        check = checks.NO_BATCH._replace(doubt=checks.DIES_IN_THE_CHECK)
        return self.give_up(queue, self._lost_after_deaths(queue, check))

    def _neighbours_of(self, task: Task) -> BatchSamples:
        return BatchSamples(self._parts, task)

    def _act_on_verdict(self, queue: WorkerQueue, death: Death, finding: Finding) -> list[Action]:
        return self._amend_or_give_up(queue, self._crashing.after_verdict(queue, death, finding))

    def _amend_or_give_up(self, queue: WorkerQueue, outcome: Amend | Finding) -> list[Action]:
        if isinstance(outcome, Finding):
            return self.give_up(queue, outcome)
        return [outcome]

    # A task's turn

    def judge_exception(self, task: Task, failure: Failure) -> Finding:
        return self._raising.judge(task, failure, self._any_batch_made)

    def account_for(self, task: Task, context: BatchContext) -> None:
        if self._config.num_workers > 1:
            self._refuse_crossed_replies(task, context)
        super().account_for(task, context)

    def _refuse_crossed_replies(self, task: Task, context: BatchContext) -> None:
        """Raise if a sample loaded at the second try, and what it got may have been another worker's."""
        assert task.answer is not None
        for failure in task.answer.failures:
            error = failure.error
            if error is None or failure.left_out or failure.was_redrawn:
                continue
            if tested_errors.suggests_sharing(error) or self._shared.connections_in_use():
                trial = Trial(Result.LOADS, "loads when it is tried again")
                raised = Failure(FailureKind.RAISED, Stage.SAMPLE, None, error)
                raise self._reporter.error_from_worker(
                    raised, tested_errors.judge_shared(error, trial), context
                )
