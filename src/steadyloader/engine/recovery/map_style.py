"""Recovery for a map-style dataset, where a sample can be tried alone and left out."""

from __future__ import annotations

import dataclasses
import functools
import time
import weakref
from collections.abc import Sequence
from typing import Any

from ...dataset import indices
from ...diagnosis import checks, deaths, tested_errors
from ...diagnosis.errors import judge_interruption, judge_left_out, judge_retried
from ...diagnosis.finding import Finding
from ...forensics.evidence import (
    CHECKING,
    NOT_TRIED,
    Caught,
    Check,
    Death,
    Draws,
    ExitReason,
    Failure,
    FailureKind,
    Frame,
    Result,
    Stage,
    Trial,
)
from ...transport.unpacking import pack_index, unpack_index
from ..protocol import (
    FilesMoved,
    FilesReadInTurn,
    FirstUse,
    NeedsRuling,
    Reply,
    RetriedInPlace,
    Ruling,
    Witnessed,
    dataset_state_in,
)
from ..state import shared_sources
from ..state.generators import Generators
from ..state.snapshots import Epoch, FirstUses, MadeBatch, States, Witness, WorkerState, with_witness
from ..trainer.pool import Start
from ..trainer.scheduler import Answer, Task, WorkerQueue
from .base import EXPERIMENT_SECONDS, QUICK_EXPERIMENT_SECONDS, Departure, Recovery
from .error_trials import ErrorTrials
from .experiments import FORKS_TO_TRUST, Experiments
from .investigation import Investigation
from .raising_samples import RaisingSamples
from .retries import Attempts
from .shared_files import MapOffsets
from .strikes import Decision

_OTHERS_THAT_MAY_HANG = 3
_REDRAWS = 3


@dataclasses.dataclass(frozen=True)
class MapInvestigation(Investigation):
    """An investigation that can load other samples, and the suspect without those before it."""

    keys: list[Any]
    """The batch's, with its substitutes."""
    batch_size: int
    other_keys: list[Any]
    stops_at_first_failure: bool

    def _try_others(self, death: Death) -> Trial:
        slot = death.position.slot
        if slot and self.stops_at_first_failure:
            return Trial(Result.LOADS, "the samples before it in its batch load", witness=(self.keys[0],))
        limit = {"limit": _OTHERS_THAT_MAY_HANG} if death.reason in deaths.HANGS else {}
        return self.experiments.other_samples(self.context, self.keys[slot], self.other_keys, **limit)

    def _try_alone(self, death: Death) -> Trial:
        if not 0 < death.position.slot < self.batch_size or death.reason is ExitReason.TIMED_OUT:
            return NOT_TRIED
        return self.experiments.alone(self.context, self.keys, death)


class MapRecovery(Recovery):
    """The recovery of a map-style dataset, which needs only the generators' states."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Weakly, or only the garbage collector would free this, and with it the dataset.
        trials_on = functools.partial(MapRecovery._trials_on, weakref.proxy(self))
        self._raising = RaisingSamples(self._reporter.history, self._config, trials_on)
        self._offsets = MapOffsets(self._reporter.history)
        self._attempts: dict[int, Attempts] = {}
        """By worker, for the batch that it is to make next."""

    def start_epoch(self, epoch: Epoch) -> None:
        super().start_epoch(epoch)
        self._others_this_epoch: Trial | None = None

    def advanced(self, queue: WorkerQueue, reply: Reply) -> WorkerState:
        before, last, first_uses, _, _, _, saved, witnesses = queue.state
        states = before | reply.changed_states if reply.changed_states else before
        if reply.fingerprint is not None:
            packed_index = queue.pending[0].packed_index
            for notice in reply.notices:
                if type(notice) is FirstUse:
                    before = notice.states_before or before
                    indices, after_first = first_uses or ((), states)
                    first_uses = FirstUses((*indices, packed_index), after_first)
                    keys = self._config.spec.keys_in(unpack_index(packed_index))
                    self._config.known.witness = (pack_index(keys[:1]),)
                elif type(notice) is Witnessed:
                    seed = queue.pending[0].seed
                    witness = Witness(self.epoch.number, packed_index, before, notice.samples, saved, seed)
                    witnesses = with_witness(witnesses, witness)
            last = MadeBatch(
                self.epoch.number, packed_index, before, reply.fingerprint, saved, queue.pending[0].seed
            )
        return WorkerState(
            states,
            last,
            first_uses,
            None,
            None,
            None,
            (dataset_state_in(reply) or saved) if reply.notices else saved,
            witnesses,
        )

    # Whether a new worker may go on

    @property
    def _goes_on_regardless(self) -> bool:
        return self._options.on_state_loss == "continue" or not self._config.is_training

    def before_replacing(self, queue: WorkerQueue) -> Finding | Failure | Start:
        if doubt := self._late_reply_for(queue):
            return self._state_lost(queue, checks.NO_BATCH._replace(doubt=doubt))
        if attempts := self._attempts.get(queue.id):
            if attempts.is_lasting:
                if failure := self._after_a_lasting_error(queue, attempts.repeats[0]):
                    return failure
            elif attempts.are_too_many:
                return self._state_lost(queue, checks.NO_BATCH._replace(doubt=attempts.failures[-1].parts[0]))
            time.sleep(attempts.pause)
        # A check that takes shared records fails. That is no loss only where it ends the epoch.
        may_fail = self._goes_on_regardless or queue.id in self._resuming
        if (
            not may_fail
            and (queue.state.last or queue.id in self._interrupted)
            and (source := self.shared.a_queue())
        ):
            return self._state_lost(queue, checks.NO_BATCH._replace(doubt=checks.takes_from(source)))
        return Start(may_load_twice=not (may_fail and self.shared.taken_from()))

    def _late_reply_for(self, queue: WorkerQueue) -> str | None:
        """A new worker gets a shared connection as it is, and replies out of step can be equal."""
        if self._goes_on_regardless or queue.id not in self._interrupted:
            return None
        source = next(iter(self.shared.connections_in_use()), None)
        return None if source is None else f"a late reply may be waiting on {source}"

    def _after_a_lasting_error(self, queue: WorkerQueue, failure: Failure) -> Failure | None:
        """Each new worker has met it at the same sample. None if that is left out."""
        del self._attempts[queue.id]
        self._departures[queue.id].clear()
        if self._config.spec.policy == "raise" or failure.slot is None or failure.error is None:
            return dataclasses.replace(failure, kind=FailureKind.RAISED)
        finding = judge_left_out(failure.slot, failure.error, None)
        tested = ("it failed again in each of several new workers",)
        self._blame(queue.pending[0], dataclasses.replace(finding, confidence="likely", tested=tested))
        return None

    def _leave_out(self, task: Task, slot: int, error: Caught) -> None:
        self._blame(
            task, judge_left_out(slot, error, self._reporter.history.error_verdicts.get(error.signature))
        )

    def wants_another_worker(self, queue: WorkerQueue, reply: Reply, pid: int) -> bool:
        failure, task = reply.content, queue.pending[0]
        if not isinstance(failure, Failure):
            return not self._accepts_batch(queue, reply, pid)
        if failure.kind is not FailureKind.INTERRUPTED:
            return False
        self._interrupted.add(queue.id)
        # A sample that is to be left out would damage the next worker too.
        left_out = [(each.slot, each.error) for each in reply.failures if each.left_out and each.error]
        for slot, error in left_out:
            self._leave_out(task, slot, error)
        if not left_out:
            attempts = self._attempts_of(queue)
            attempts.failures.append(failure)
            if len(attempts.failures) == 1:
                self._note_replacement(queue, judge_interruption(failure), pid)
        return True

    def _attempts_of(self, queue: WorkerQueue) -> Attempts:
        return self._attempts.setdefault(queue.id, Attempts(self._reporter.history.harmless_errors))

    def _note_replacement(self, queue: WorkerQueue, finding: Finding, pid: int) -> None:
        context, done = self.context_of(queue.pending[0], queue.id, pid), f"worker {queue.id} was replaced"
        self._departures[queue.id].append(Departure(finding, context, "retried", done))

    def _accepts_batch(self, queue: WorkerQueue, reply: Reply, pid: int) -> bool:
        was_retried = any(type(notice) is RetriedInPlace for notice in reply.notices)
        if reply.fingerprint is None or not (was_retried or queue.id in self._attempts):
            return True
        if shared_sources.find({"worker_init_fn": self._config.worker_init_fn}):  # a new one could wait
            return True
        attempts = self._attempts_of(queue)
        if attempts.accepts(reply):
            told = {each.slot for each in reply.failures}
            departures = self._departures[queue.id]
            departures[:] = [each for each in departures if each.finding.slot not in told]
            return True
        self._interrupted.add(queue.id)
        for each in reply.failures if len(attempts.failures) == 1 else ():
            if each.error:
                self._note_replacement(queue, judge_retried(each.slot, each.error), pid)
        return False

    def objection_to(self, queue: WorkerQueue, reply: Reply, is_late: bool) -> Finding | Failure | None:
        check = reply.check
        if check is None or check.outcome == "verified" or self._goes_on_regardless:
            return None
        if queue.id in self._resuming or queue.pending[0].recheck:  # each has a warning of its own
            return None
        doubt, has_compared = check.doubt, check != checks.NO_BATCH
        source = self.shared.taken_from() or next(iter(self.shared.connections_in_use()), None)
        if source and (has_compared or queue.id in self._interrupted):
            doubt = checks.takes_from(source)
        elif is_late and has_compared:
            doubt = doubt or checks.HAS_THE_TRAINERS_DATASET
        elif not has_compared and queue.id in self._interrupted and self._begins_differently(queue, reply):
            doubt = checks.OTHER_FIRST_RECORDS
        return self._state_lost(queue, check._replace(doubt=doubt)) if doubt else None

    def _begins_differently(self, queue: WorkerQueue, reply: Reply) -> bool:
        """With nothing to compare: whether yet another worker would give other records for this batch.

        Then the dataset takes them from a source that cannot be seen, such as a server.
        """
        witnesses = self.advanced(queue, reply).witnesses
        experiments = self._experiments(queue.pending[0], EXPERIMENT_SECONDS)
        return bool(witnesses) and experiments.gives_other_records(self._context, witnesses[0])

    def _state_lost(self, queue: WorkerQueue, check: Check) -> Finding | Failure:
        if (attempts := self._attempts.pop(queue.id, None)) and attempts.failures:
            self._departures[queue.id].clear()
            return checks.retry_given_up(attempts.failures[0], check.doubt, not self._goes_on_regardless)
        return self._after_deaths(queue, check)

    def _after_deaths(self, queue: WorkerQueue, check: Check) -> Finding:
        died = self._strikes[queue.id].clear()
        first = deaths.judge_once(died[0], self._forked, recovered=False) if died else None
        if first:
            context = self.context_of(queue.pending[0], queue.id)
            first = dataclasses.replace(
                first, summary=self._reporter.spell_out(first.summary, first.slot, context)
            )
        return checks.state_lost(first, check)

    def on_answer(self, queue: WorkerQueue, answer: Answer) -> None:
        if self._attempts:
            self._attempts.pop(queue.id, None)
        super().on_answer(queue, answer)

    # Deaths

    def after_death(self, queue: WorkerQueue, death: Death) -> Finding | None:
        if (known := self._known_crasher(queue, death)) is None:
            return super().after_death(queue, death)
        finding = deaths.judge_known(death, known)
        return self._blame(queue.pending[0], self._with_draws(finding, queue, queue.pending[0]))

    def _known_crasher(self, queue: WorkerQueue, death: Death) -> Finding | None:
        crashers, (stage, serial, slot, _) = self._reporter.history.crashers, death.position
        if not (crashers and queue.pending and stage is Stage.SAMPLE and serial == queue.pending[0].serial):
            return None
        identity = indices.identity(self._config.spec.dataset, self._keys(queue.pending[0])[slot])
        reason, finding = crashers.get(identity, (None, None))
        return finding if reason is death.reason else None

    def _investigate(self, queue: WorkerQueue, death: Death, decision: Decision) -> Finding | None:
        if death.position.serial == CHECKING and decision is Decision.INVESTIGATE:
            if not (self._goes_on_regardless or queue.pending[0].recheck or queue.id in self._resuming):
                return self._after_deaths(queue, checks.NO_BATCH._replace(doubt=checks.DIES_IN_THE_CHECK))
            queue.pending[0].recheck, queue.state = None, queue.state._replace(last=None)
            return None
        return super()._investigate(queue, death, decision)

    def _keys(self, task: Task) -> list[Any]:
        return self._config.spec.keys_by_slot(task.packed_index, task.substitute_keys) or []

    def _batch_size(self, task: Task) -> int:
        return len(self._config.spec.keys_by_slot(task.packed_index) or ())

    def _other_keys(self, task: Task) -> list[Any]:
        """The last is the most likely to load."""
        tasks = sorted([task, *self._scheduler.tasks], key=lambda t: t.answer is not None and t is not task)
        return [key for other in tasks for key in self._keys(other)[:64]]

    def _investigation(self, task: Task, death: Death) -> Investigation:
        return MapInvestigation(
            self._experiments_on(task, death),
            self._context,
            self._reporter.history.clean_trials,
            self._not_the_sample,
            self._keys(task),
            self._batch_size(task),
            self._other_keys(task),
            stops_at_first_failure=self._config.spec.policy == "raise",
        )

    def _after_verdict(
        self, task: Task, death: Death, finding: Finding, repeats: list[Death]
    ) -> Finding | None:
        self._strikes[task.worker].forget(repeats)
        if not finding.blames_sample:
            return finding
        slot = finding.slot
        assert slot is not None
        if redrawn := self._redraws_that_load(task, slot, death):
            finding = deaths.judge_redrawn(finding)
            if self._config.spec.policy == "raise":
                return finding
            task.override(redrawn=redrawn)
            context, done = self.context_of(task, task.worker), "loaded with other random numbers"
            self._departures[task.worker].append(Departure(finding, context, "retried", done))
            return None
        identity = indices.identity(self._config.spec.dataset, self._keys(task)[slot])
        self._reporter.history.crashers[identity] = death.reason, finding
        return self._blame(task, finding)

    def _blame(self, task: Task, finding: Finding) -> Finding | None:
        if self._config.spec.policy == "raise":
            return finding
        assert finding.slot is not None
        self.bad_samples.add_crash(
            task.worker, task.serial, finding.slot, self._keys(task)[finding.slot], finding
        )
        task.override(crashing_slots=task.crashing_slots | {finding.slot})
        return None

    def _redraws_that_load(self, task: Task, slot: int, death: Death) -> tuple[int, ...]:
        """The fault may be in a record that the sample chose at random, or in the numbers themselves.

        Those would pass from a sample that is left out to the next, and each be blamed in turn.
        """
        state = self._scheduler.queues[task.worker].state
        draws_nothing = (
            task.seed is None and state.last is not None and state.last.states_before == state.states
        )
        if draws_nothing or death.reason is not ExitReason.CRASHED:
            return ()
        suspect = dataclasses.replace(death, position=death.position._replace(stage=Stage.SAMPLE, slot=slot))
        redrawn = dataclasses.replace(task)
        while redrawn.redrawn.count(slot) < _REDRAWS:
            redrawn.override(redrawn=(*redrawn.redrawn, slot))
            experiments = self._experiments_on(redrawn, death)
            processes = FORKS_TO_TRUST if self._forked else 1
            trial = experiments.trial(self._context, suspect, "a new worker", processes)
            if trial.result is Result.LOADS:
                return redrawn.redrawn
            if trial.is_sporadic or not self._forked:
                break
        return ()

    def _draws(self, queue: WorkerQueue, task: Task, slot: int, states: States) -> Draws:
        if (seed := task.seed) is not None:
            states = Generators(self._config.spec.roots).states_after_seeding(seed)
        return Draws(states, tuple(earlier for earlier in range(slot) if earlier not in task.crashing_slots))

    def _swallowed_error(self, task: Task, cycle: Sequence[Frame]) -> Caught | None:
        return self._experiments(task, QUICK_EXPERIMENT_SECONDS).swallowed_error(self._context, cycle)

    def _try_other_samples(self, task: Task) -> Trial:
        if self._others_this_epoch is None:
            experiments = self._experiments(task, QUICK_EXPERIMENT_SECONDS)
            suspect = self._keys(task)[0]
            self._others_this_epoch = experiments.other_samples(
                self._context, suspect, self._other_keys(task)
            )
        return self._others_this_epoch

    def _trials_on(self, task: Task, slot: int, error: Caught, draws: Draws) -> ErrorTrials:
        config = dataclasses.replace(
            self._config, spec=dataclasses.replace(self._config.spec, policy="raise")
        )
        experiments = Experiments(
            config, self._options, self.epoch, task, WorkerState({}), EXPERIMENT_SECONDS
        )
        keys = self._keys(task)
        load = experiments.load_of(
            [keys[n] for n in (*draws.after, slot)],
            draws.states,
            is_patient=False,
            refuses_none="returned_none" in error.facts,
        )
        return ErrorTrials(
            experiments,
            self._context,
            error,
            load,
            lambda: experiments.other_samples(self._context, keys[slot], self._other_keys(task)),
            self._wait_until_idle,
            self._config.num_workers > 1,
        )

    def rule(self, queue: WorkerQueue, question: NeedsRuling, pid: int) -> Ruling | None:
        task = queue.pending[0]
        ruling = self._raising.rule(task, question)
        if isinstance(ruling, Ruling):
            return ruling
        self._note_replacement(queue, ruling, pid)
        return None

    def _second_opinion(self, task: Task, failure: Failure, finding: Finding) -> Finding:
        return self._raising.second_opinion(task, failure, finding)

    def account_for(self, task: Task) -> None:
        assert task.answer is not None
        for failure in task.answer.failures if self._config.num_workers > 1 else ():
            # What it loaded at the second try, and other samples at the first, may be another worker's.
            error = None if failure.left_out or failure.was_redrawn else failure.error
            if error and (tested_errors.suggests_sharing(error) or self.shared.connections_in_use()):
                finding = tested_errors.judge_shared(
                    error, Trial(Result.LOADS, "loads when it is tried again")
                )
                raised = Failure(FailureKind.RAISED, Stage.SAMPLE, None, error)
                context = self.context_of(task, task.worker, task.answer.pid)
                raise self._reporter.error_from_worker(raised, finding, context)
        super().account_for(task)

    def judge_files(self, task: Task, notice: FilesMoved, state: WorkerState) -> Finding | None:
        def files_read_in_turn() -> FilesReadInTurn:
            fresh, seconds = WorkerState({}), QUICK_EXPERIMENT_SECONDS
            experiments = Experiments(self._config, self._options, self.epoch, task, fresh, seconds)
            return experiments.files_read_in_turn(self._context)

        return self._offsets.judge(task.worker, notice, files_read_in_turn)
