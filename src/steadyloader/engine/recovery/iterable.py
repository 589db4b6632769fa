"""Recovery for an `IterableDataset`, where a new worker has to find its predecessor's place in the stream.

The ways that are exact by construction are tried first, if they are quick. Each is tried by a worker of its
own, since a failed attempt leaves the dataset in an unknown state, and is checked against the batches that
were delivered.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections import Counter
from typing import Any

from ...diagnosis import checks, deaths, resumes, tested_errors
from ...diagnosis.errors import judge_interruption, judge_unreachable
from ...diagnosis.finding import Finding
from ...forensics.evidence import (
    NOT_TRIED,
    Check,
    Death,
    Draws,
    ExitReason,
    Failure,
    FailureKind,
    Result,
    Stage,
    Trial,
)
from ...report.console import warn
from ...report.redaction import printable
from ..long_waits import check_stream
from ..observer import BatchContext
from ..protocol import CannotBeCopied, FilesMoved, KeepsItems, Opened, Reply, dataset_state_in
from ..state.fingerprint import UNREADABLE
from ..state.shared_sources import Source
from ..state.snapshots import Epoch, Resumption, States, StreamPosition, Way, WorkerState
from ..trainer.pool import Start
from ..trainer.scheduler import Answer, Task, WorkerQueue
from ..trainer.sleeper import Sleeper
from ..worker.storage_errors import BACK_OFF
from .base import EXPERIMENT_SECONDS, QUICK_EXPERIMENT_SECONDS, Departure, Recovery
from .error_trials import ErrorTrials
from .experiments import Experiments
from .exposure import Exposure
from .investigation import Investigation
from .repeated_streams import RepeatedStreams
from .shared_files import StreamOffsets, StreamTrials
from .strikes import Decision

_MAX_CONTINUATIONS = 3
"""From one place, after faults that may be the data's: otherwise the epoch could repeat for ever."""
_SECONDS_TO_REPEAT = 30
"""The work that a new worker does again so that the check means something: a state may leave items out."""
_NOT_PATIENT = WorkerState({}, resumption=Resumption(is_last_try=True))
_NOT_THE_DATA = (ExitReason.KILLED, ExitReason.SIGNALLED, ExitReason.OUT_OF_MEMORY)


class IterableInvestigation(Investigation):
    """An investigation in which an item can be reached only through those before it."""

    def _try_others(self, death: Death) -> Trial:
        return Trial(Result.LOADS, "the items before it load") if death.position.slot else NOT_TRIED

    def _try_alone(self, death: Death) -> Trial:
        return NOT_TRIED


@dataclasses.dataclass
class Attempts:
    """What has been tried to bring one worker's stream back, since its last batch."""

    failed: dict[Way, str] = dataclasses.field(default_factory=dict)
    """With why."""
    has_tried_state: bool = False
    """In the first of its two manners."""
    has_diverged: bool = False
    was_too_slow: bool = False
    storage_errors: list[Failure] = dataclasses.field(default_factory=list)
    outage_began: float | None = None
    others_fail: bool = False
    """Whether items that another worker has delivered do not load either."""
    shared: Source | None = None
    continuation: Check | None = None
    delivered: int = 0
    """The batches that the stream had given, before its place was moved back."""


class IterableRecovery(Recovery):
    """The recovery of an `IterableDataset`, where a new worker fast-forwards to its place in the stream."""

    def __init__(self, *arguments: Any) -> None:
        self._standbys: dict[int, list[Sleeper]] = {}
        """By worker, oldest first."""
        self._obstacle: CannotBeCopied | None = None
        """To making standbys."""
        self._keeps_items = False
        self._taken_from: Source | None = None
        """In any epoch's first batches."""
        super().__init__(*arguments)
        self._exposure = Exposure(self._options, self._reporter.history)
        if not self._reporter.history.takes_states:
            for queue in self._scheduler.queues:
                queue.state = queue.state._replace(resumption=Resumption(takes_states=False))

    def start_epoch(self, epoch: Epoch) -> None:
        super().start_epoch(epoch)
        self._attempts: dict[int, Attempts] = {}
        self._unreachable: set[int] = set()
        """The serials of the batches whose storage errors came before any item had loaded."""
        self._repeats = RepeatedStreams(self._config, self._reporter)
        self._continuations: Counter[tuple[int, int]] = Counter()
        for queue in self._scheduler.queues:
            self.release(queue)

    @property
    def _seconds_to_repeat(self) -> float:
        return min(_SECONDS_TO_REPEAT, self._options.max_recovery_time / 2)

    # The workers' states

    def advanced(self, queue: WorkerQueue, reply: Reply) -> WorkerState:
        state, step = queue.state, reply.stream_step
        self._packed_index = queue.pending[0].packed_index  # which is the same for every batch
        states = state.states | reply.changed_states if reply.changed_states else state.states
        if type(reply.content) is Opened:
            return state._replace(states=states, dataset_state=dataset_state_in(reply), resumption=None)
        if step is None:
            return self.given_up(state._replace(states=states))._replace(
                dataset_state=dataset_state_in(reply)
            )
        position, earlier = state.stream, state.earlier_stream
        if step.start_states is not None:
            position, earlier = (
                StreamPosition(*self.epoch, step.start_states),
                state.stream_before(self.epoch[0]),
            )
        assert position is not None
        has_failed = isinstance(reply.content, Failure)
        return WorkerState(
            states,
            None,
            None,
            position.advanced(step, reply.fingerprint or (), states, has_failed, self._seconds_to_repeat / 2),
            earlier,
            None,
            step.saved,
        )

    def given_up(self, state: WorkerState) -> WorkerState:
        position = state.stream_in(self.epoch.number) or StreamPosition(*self.epoch, start_states={})
        ended = position.outline()._replace(ended=True)
        return WorkerState(state.states, stream=ended, earlier_stream=state.stream_before(self.epoch.number))

    def note(self, queue: WorkerQueue, reply: Reply) -> None:
        check_stream(queue.state.stream, self._options)
        if self._repeats.is_open:
            self._repeats.note(queue, reply)
        if reply.stream_step and reply.stream_step.start_states is not None:
            self._taken_from = self._taken_from or self.shared.taken_from()
        if queue.ended:
            self.release(queue)
        elif reply.standby or queue.id in self._standbys:
            standbys = self._standbys.setdefault(queue.id, [])
            while len(standbys) > 1:  # a batch has now followed the newer one, to check it against
                standbys.pop(0).close()
            if reply.standby:
                standbys.append(reply.standby)
        for notice in reply.notices:
            self._keeps_items |= type(notice) is KeepsItems
            if type(notice) is CannotBeCopied:
                self._obstacle = notice
                if self._options.stream_standby and self._reporter.history.first_warning("standby"):
                    remedy = f". It can with {notice.remedy}" if notice.remedy else ""
                    warn(printable(f"stream_standby can make no standby while {notice.reason}{remedy}"))
        if reply.stream_step and (position := queue.state.stream):
            has_standby = bool(self._standbys.get(queue.id))
            self._exposure.note(
                reply.stream_step, position.seconds, self._taken_from, has_standby, self._obstacle
            )

    def release(self, queue: WorkerQueue) -> None:
        for standby in self._standbys.pop(queue.id, ()):
            standby.close()

    def on_answer(self, queue: WorkerQueue, answer: Answer) -> None:
        if attempts := self._attempts.pop(queue.id, None):
            answer.check = attempts.continuation or answer.check
            if attempts.storage_errors and isinstance(answer.result, Failure):  # its own error tells of them
                self._departures[queue.id].clear()
                if not (self._any_batch_made or answer.result.slot):
                    self._unreachable.add(queue.pending[0].serial)
        super().on_answer(queue, answer)

    # Bringing a stream back

    def before_replacing(self, queue: WorkerQueue) -> Finding | Failure | Start:
        attempts = self._attempts.setdefault(queue.id, Attempts())
        position, errors = queue.state.stream_in(self.epoch.number), len(attempts.storage_errors)
        if errors > len(BACK_OFF):
            return self._lost(queue, attempts)
        source = self._taken_from or self.shared.taken_from()
        if not position:  # otherwise the check shows whether its requests can be repeated
            source = source or next(iter(self.shared.connections_in_use()), None)
        way: Way | None = Way.FROM_START
        if source and queue.id not in self._resuming and (position or queue.id in self._interrupted):
            attempts.shared, way = source, None
            attempts.failed[Way.FROM_START] = checks.takes_from(source)
        elif position:
            way = self._next_way(queue, position, attempts)
        elif Way.FROM_START in attempts.failed and not attempts.continuation:
            way = None
        if way is None and (way := self._continue(queue, attempts)) is None:
            return self._lost(queue, attempts)
        if errors == len(BACK_OFF) and not position:
            attempts.others_fail = self._is_an_outage_for_others(queue, attempts)
        age = 0 if self._is_planned(queue) else self._seconds_to_repeat / 2
        resumption = self._resumption(way, position, is_first_try=not attempts.has_tried_state, age=age)
        resumption = resumption._replace(
            delay=BACK_OFF[errors - 1] if errors else 0,
            is_last_try=errors == len(BACK_OFF) and not attempts.others_fail,
            may_differ=attempts.continuation is not None or queue.id in self._resuming,
        )
        queue.state = queue.state._replace(resumption=resumption)
        standby = self._standbys[queue.id][0] if way is Way.STANDBY else None
        return Start(standby, may_load_twice=source is None or queue.id in self._resuming)

    def note_resume(self) -> None:
        super().note_resume()
        for queue in self._scheduler.queues:
            if not queue.pending:  # its stream has ended in this epoch, so the next begins with the check
                resumption = self._resumption(Way.FROM_START, None, is_first_try=False)
                queue.state = queue.state._replace(resumption=resumption._replace(may_differ=True))

    def _is_planned(self, queue: WorkerQueue) -> bool:
        """A resume and a recycling go from the latest state, which the user has asked to rely on."""
        is_recycled = any(departure.action == "recycled" for departure in self._departures[queue.id])
        return is_recycled or queue.id in self._resuming

    def _resumption(
        self, way: Way, position: StreamPosition | None, is_first_try: bool, age: float = 0
    ) -> Resumption:
        has_drawn = bool(
            position and position.saved and position.state_aged(age).states != position.start_states
        )
        return Resumption(
            way,
            seconds_for_earlier_epochs=self._options.max_recovery_time / 4,
            opens_as_at_first=way is Way.STATE and has_drawn and is_first_try,
            takes_states=self._reporter.history.takes_states,
            keeps_items=self._keeps_items,
            age=age,
        )

    def _next_way(self, queue: WorkerQueue, position: StreamPosition, attempts: Attempts) -> Way | None:
        if attempts.continuation:
            return None if Way.CONTINUE in attempts.failed else Way.CONTINUE
        limit = self._options.max_recovery_time
        if position.mark.digest == UNREADABLE:
            attempts.failed[Way.FROM_START] = checks.UNREADABLE.account
            return None
        if position.seconds > limit:
            attempts.was_too_slow = True
            attempts.failed[Way.FROM_START] = (
                f"{Way.FROM_START.value}: it took {position.seconds:.1f} s to get this far, and "
                f"max_recovery_time is {limit:g} s"
            )
        is_possible = {
            Way.STANDBY: bool(self._standbys.get(queue.id)),
            Way.FROM_START: Way.FROM_START not in attempts.failed,
            Way.STATE: position.has_checkable_state and Way.STATE not in attempts.failed,
        }
        if self._is_planned(queue):
            order = (Way.STATE, Way.STANDBY, Way.FROM_START)
        elif position.seconds <= self._seconds_to_repeat:
            order = (Way.STANDBY, Way.FROM_START, Way.STATE)
        else:
            order = (Way.STANDBY, Way.STATE, Way.FROM_START)
        return next((way for way in order if is_possible[way]), None)

    def _way_failed(self, queue: WorkerQueue, why: str) -> None:
        resumption = queue.state.resumption or Resumption()
        way, attempts = resumption.way, self._attempts.setdefault(queue.id, Attempts())
        if resumption.opens_as_at_first:
            attempts.has_tried_state = True
        else:
            attempts.failed[way] = why
        if way is Way.STANDBY and (standbys := self._standbys.get(queue.id)):
            standbys.pop(0).close()

    def standby_failed(self, queue: WorkerQueue) -> None:
        self._way_failed(queue, f"{Way.STANDBY.value}: it had died")

    def wants_another_worker(self, queue: WorkerQueue, reply: Reply, pid: int) -> bool:
        failure = reply.content
        if not isinstance(failure, Failure):
            return queue.id in self._interrupted and self._begins_differently(queue, reply)
        attempts = self._attempts.setdefault(queue.id, Attempts())
        if failure.kind is FailureKind.DIVERGED:
            attempts.has_diverged = True
            way = (queue.state.resumption or Resumption()).way
            self._way_failed(queue, checks.why_it_diverged(way.value, failure))
        elif failure.kind is FailureKind.INTERRUPTED:
            self._interrupted.add(queue.id)
            if not attempts.storage_errors:
                context, done = BatchContext(None, queue.id, pid), f"worker {queue.id} was replaced"
                self._departures[queue.id].append(
                    Departure(judge_interruption(failure), context, "retried", done)
                )
            if not self._is_an_outage(queue, attempts, failure, pid):
                attempts.storage_errors.append(failure)
        return failure.kind in (FailureKind.DIVERGED, FailureKind.INTERRUPTED, FailureKind.STALE)

    def _begins_differently(self, queue: WorkerQueue, reply: Reply) -> bool:
        """For a new worker with nothing to compare: whether yet another would give some other first batch.

        Then the stream may claim its work from a source that cannot be seen, such as a server.
        """
        if reply.check != checks.NOTHING_DELIVERED or self._options.on_stream_loss == "continue":
            return False
        if reply.stream_step is None or queue.id in self._resuming:
            return False
        state = self.advanced(queue, reply)._replace(resumption=self._resumption(Way.FROM_START, None, False))
        experiments = Experiments(
            self._config, self._options, self.epoch, queue.pending[0], state, EXPERIMENT_SECONDS
        )
        outcome = experiments.rerun(self._context, None, singly=False)
        failure = outcome.content if isinstance(outcome, Reply) else None
        if not isinstance(failure, Failure) or failure.kind is not FailureKind.DIVERGED or failure.error:
            return False
        attempts = self._attempts.setdefault(queue.id, Attempts())
        attempts.has_diverged = True
        attempts.failed[Way.FROM_START] = checks.BEGINS_DIFFERENTLY
        return True

    def _is_an_outage(self, queue: WorkerQueue, attempts: Attempts, failure: Failure, pid: int) -> bool:
        """Whether to go on waiting, because even the items that were delivered do not load."""
        if not (failure.count or attempts.others_fail) or len(attempts.storage_errors) < len(BACK_OFF):
            return False
        assert failure.error is not None
        if attempts.outage_began is None:
            attempts.outage_began = time.monotonic() - sum(BACK_OFF)
            self._reporter.warn_of_outage(failure.error, BatchContext(None, queue.id, pid))
        return time.monotonic() < attempts.outage_began + self._options.max_recovery_time

    def _is_an_outage_for_others(self, queue: WorkerQueue, attempts: Attempts) -> bool:
        """For a worker that has delivered nothing: whether anything that has loaded now fails."""
        slots = [failure.slot or 0 for failure in attempts.storage_errors]
        if slots[-1] < max(slots):
            return self._a_first_batch_fails(queue, max(slots), queue.pending[0].packed_index)
        streams = ((other, other.state.stream) for other in self._scheduler.queues)
        other = next((other for other, stream in streams if stream and stream.mark.batches), None)
        return other is not None and self._a_first_batch_fails(other, math.inf, queue.pending[0].packed_index)

    def _a_first_batch_fails(self, queue: WorkerQueue, before_item: float, packed_index: bytes) -> bool:
        task = Task(0, queue.id, 0, packed_index)
        experiments = Experiments(
            self._config, self._options, self.epoch, task, WorkerState({}), QUICK_EXPERIMENT_SECONDS
        )
        outcome = experiments.in_one_process(self._context, [(task.packed_index, None)])[0]
        content = outcome.content if isinstance(outcome, Reply) else None
        is_interrupted = isinstance(content, Failure) and content.kind is FailureKind.INTERRUPTED
        return is_interrupted and (content.slot or 0) < before_item  # type: ignore[union-attr]

    def after_death(self, queue: WorkerQueue, death: Death) -> Finding | None:
        if death.position.stage is Stage.SAVING and death.reason not in _NOT_THE_DATA:
            death, history = dataclasses.replace(death, cause="unknown"), self._reporter.history
            if history.takes_states:
                warn("a worker was lost in the dataset's state_dict(), so new workers will not call it")
            history.takes_states = False
        return super().after_death(queue, death)

    def _investigate(self, queue: WorkerQueue, death: Death, decision: Decision) -> Finding | None:
        way = (queue.state.resumption or Resumption()).way
        if death.reason is ExitReason.FAST_FORWARD_TOO_SLOW:
            limit = self._options.max_recovery_time
            self._way_failed(queue, f"{way.value}: it took longer than max_recovery_time ({limit:g} s)")
            self._attempts[queue.id].was_too_slow = True
            self._strikes[queue.id].forget([death])
            if queue.state.stream_in(self.epoch.number) is None:  # it was still repeating earlier epochs
                queue.state = WorkerState(queue.state.states)
            return None
        if death.position.fast_forwarding and way is not Way.FROM_START and decision is Decision.INVESTIGATE:
            self._way_failed(queue, f"{way.value}: the new worker {deaths.what_happened(death)}")
            strikes = self._strikes[queue.id]
            strikes.forget([each for each in strikes.deaths if each.position.fast_forwarding])
            return None
        return super()._investigate(queue, death, decision)

    def _continue(self, queue: WorkerQueue, attempts: Attempts) -> Way | None:
        """Under `on_stream_loss="continue"`, move the worker's place back to one that can be had."""
        state = queue.state
        position = state.stream_in(self.epoch.number) or StreamPosition(*self.epoch, start_states={})
        saved = position.saved[-1] if position.saved and Way.CONTINUE not in attempts.failed else None
        place = queue.id, saved.mark.batches if saved else 0
        may_recur = any(death.reason not in _NOT_THE_DATA for death in self._strikes[queue.id].deaths)
        self._continuations[place] += may_recur or bool(attempts.storage_errors)
        bookmark = self._reporter.history.bookmark
        if queue.id in self._resuming and bookmark and bookmark.may_read_again:
            return None
        # A checkpoint is worth more than an error, and the incident says what may be lost.
        may_continue = self._options.on_stream_loss == "continue" or (saved and queue.id in self._resuming)
        if not may_continue or self._continuations[place] > _MAX_CONTINUATIONS:
            return None
        attempts.delivered = max(attempts.delivered, position.mark.batches)
        attempts.continuation = checks.continued(
            saved is not None, attempts.delivered - place[1], attempts.shared
        )
        self.release(queue)
        earlier = state.stream_before(self.epoch.number)
        queue.state = state._replace(stream=position.rewound_to(saved) if saved else earlier)
        return Way.CONTINUE if saved else Way.FROM_START

    def _lost(self, queue: WorkerQueue, attempts: Attempts) -> Finding | Failure:
        del self._attempts[queue.id]
        position, options = queue.state.stream, self._options
        obstacle, remedy = self._obstacle or (None, None)
        cures = checks.cures_for_a_lost_stream(
            options.stream_standby,
            obstacle,
            remedy,
            has_state=bool(position and position.saved),
            was_too_slow=attempts.was_too_slow,
            continues=options.on_stream_loss == "continue",
        )
        if attempts.shared:
            cures = [checks.last_cure(options.on_stream_loss == "continue")]
        if attempts.storage_errors:
            self._departures[queue.id].clear()
            ended = f"Worker {queue.id} gives no more batches in this epoch."
            notes = [*attempts.failed.values(), ended, " ".join(cures)]
            cause = None if len(attempts.storage_errors) > len(BACK_OFF) else "state-lost"
            cause = cause if attempts.outage_began is None else "storage-outage"
            return checks.with_notes(attempts.storage_errors[0], notes, cause)
        has_diverged = attempts.has_diverged and not attempts.was_too_slow
        died = [] if has_diverged else self._strikes[queue.id].clear()
        first = deaths.judge_once(died[0], self._forked, recovered=False) if died else None
        if queue.id in self._resuming and first is None:
            return resumes.stream_not_reached(list(attempts.failed.values()), attempts.was_too_slow)
        return checks.stream_lost(first, has_diverged, list(attempts.failed.values()), cures)

    def can_recycle(self, queue: WorkerQueue) -> bool:
        """Only once a state has been seen to bring the stream back, or a healthy job could be lost."""
        history, position = self._reporter.history, queue.state.stream
        has_state = position is not None and position.has_checkable_state
        if self._taken_from or self.shared.taken_from():
            history.resumes_from_state = False
        if history.resumes_from_state is None:
            task = Task(0, queue.id, 0, self._packed_index)
            seconds = max(EXPERIMENT_SECONDS, self._options.max_recovery_time)
            manners = dict.fromkeys(self._resumption(Way.STATE, position, first) for first in (True, False))
            states = (queue.state._replace(resumption=resumption) for resumption in manners)
            history.resumes_from_state = has_state and any(
                Experiments(self._config, self._options, self.epoch, task, state, seconds).fast_forwards(
                    self._context
                )
                for state in states
            )
        if history.resumes_from_state is False and history.first_warning("recycling"):
            warn(
                "a worker is over max_worker_memory, but is not replaced: its IterableDataset has no "
                "state_dict() that brings it back exactly"
            )
        return history.resumes_from_state and has_state

    # Verdicts

    def _investigation(self, task: Task, death: Death) -> Investigation:
        experiments, clean_trials = self._experiments_on(task, death), self._reporter.history.clean_trials
        return IterableInvestigation(experiments, self._context, clean_trials, self._not_the_sample)

    def _after_verdict(self, task: Task, death: Death, finding: Finding, repeats: list[Death]) -> Finding:
        self._strikes[task.worker].forget(repeats)
        return finding

    def _second_opinion(self, task: Task, failure: Failure, finding: Finding) -> Finding:
        """Only of a stream's first batch: a new worker need not find a place."""
        error, history = failure.error, self._reporter.history
        if finding.cause == "state-lost":
            return dataclasses.replace(finding, advice=checks.STREAM_ADVICE)
        if error and task.serial in self._unreachable:
            return judge_unreachable(finding, error)
        is_first = task.number < self._config.num_workers and failure.stage in (Stage.OPENING, Stage.SAMPLE)
        if not (error and is_first and error.is_ordinary and not error.cause and "notes" not in error.facts):
            return finding
        if failure.slot and not tested_errors.is_doubtful(error):
            return finding
        if (verdict := history.error_verdicts.get(error.signature)) is None:
            experiments = Experiments(
                self._config, self._options, self.epoch, task, _NOT_PATIENT, QUICK_EXPERIMENT_SECONDS
            )
            load, several = (task.packed_index, None), self._config.num_workers > 1
            trials = ErrorTrials(
                experiments, self._context, error, load, lambda: NOT_TRIED, self._wait_until_idle, several
            )
            verdict = history.error_verdicts[error.signature] = tested_errors.judge(error, trials)
        if verdict.cause in ("bad-sample", "transient"):
            return finding
        return dataclasses.replace(verdict, evidence=finding.evidence, slot=failure.slot)

    def _draws(self, queue: WorkerQueue, task: Task, slot: int, states: States) -> Draws:
        stream = queue.state.stream_in(self.epoch.number)
        return (
            Draws(stream.start_states, (), (stream.mark.batches, stream.mark.digest))
            if stream
            else Draws(states)
        )

    @functools.cached_property
    def _offsets(self) -> StreamOffsets:
        return StreamOffsets(self._reporter.history)

    def judge_files(self, task: Task, notice: FilesMoved, state: WorkerState) -> Finding | None:
        def gives_the_stream_of(other: WorkerState, seed_shift: int) -> bool:
            config = dataclasses.replace(self._config, base_seed=self._config.base_seed + seed_shift)
            experiments = Experiments(
                config, self._options, self.epoch, task, other, QUICK_EXPERIMENT_SECONDS
            )
            return experiments.fast_forwards(self._context)

        def moves_from(whence: int | None, start: WorkerState) -> dict[str, int] | None:
            """None unless it gets to that state, and makes a batch."""
            config = dataclasses.replace(self._config, shifts_offsets=whence)
            experiments = Experiments(
                config, self._options, self.epoch, task, start, QUICK_EXPERIMENT_SECONDS
            )
            reply = experiments.rerun(self._context, None, singly=False)
            if not isinstance(reply, Reply) or isinstance(reply.content, Failure):
                return None
            return next((each.offsets for each in reply.notices if type(each) is FilesMoved), {})

        def seeks(first: FilesMoved) -> bool:
            if moves_from(None, state) is None:  # it does not repeat itself, so only its moves can tell
                moves = moves_from(os.SEEK_END, WorkerState({}))
                return bool(moves and not moves.items() >= first.offsets.items())
            # A reader that has the start in its buffer passes the first test; one that wraps, the second.
            found = (moves_from(whence, state) for whence in (os.SEEK_CUR, os.SEEK_END))
            return all(moves and notice.offsets.keys() <= moves.keys() for moves in found)

        return self._offsets.judge(task.worker, notice, state, StreamTrials(gives_the_stream_of, seeks))
