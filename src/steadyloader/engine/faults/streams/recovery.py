"""The decisions for an `IterableDataset`. The package's docstring has the plan."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from typing import Protocol

from ....diagnosis import checks, deaths, tested_errors
from ....diagnosis.errors import judge_exception, judge_interruption, judge_unreachable
from ....diagnosis.finding import Finding
from ....forensics.evidence import NOT_TRIED, Death, ExitReason, Failure, FailureKind, Stage
from ....report.console import warn
from ...core.messages import Action, Dismiss, Epoch, Need, SetState, Start
from ...core.schedule import Answer, Task, WorkerQueue
from ...protocol import Arrival, CannotBeCopied, FilesMoved, KeepsItems, KeepsWhatItLoads, Reply, StartPlan
from ...reporting.observer import BatchContext
from ...sampling.index_stream import IndexStream
from ...state.shared_sources import Source, barrier_in
from ...state.snapshots import ResumeFrom, Resumption, StreamPosition, WorkerState
from ...watchers.exposure import Exposure
from ...worker.storage_errors import BACK_OFF
from ..losses import Dismissal
from ..recovery import Parts, Recovery
from ..shared_files import StreamOffsets
from ..strikes import Decision
from . import lost, states, trials
from .attempts import Attempts, Circumstances, seconds_to_repeat
from .standbys import Standbys

_MAX_CONTINUATIONS = 3
"""From one place, after faults that may be the data's: otherwise the epoch could repeat for ever."""
_NOT_THE_DATA = (ExitReason.KILLED, ExitReason.SIGNALLED, ExitReason.OUT_OF_MEMORY)


class Checkpoints(Protocol):
    """What recovery has to know of a loader that keeps its place."""

    may_read_again: bool
    """Whether the script would read the stream again to skip, which is better than an unchecked resume."""


@dataclasses.dataclass
class _OwnStates:
    """What one loader has found out about its stream's `state_dict()`."""

    are_taken: bool = True
    """It is not called again after a worker has died in it."""
    are_exact: bool | None = None
    """Whether one brings the stream back exactly; None until that has been tried."""
    are_kept: bool | None = None
    """Whether later epochs begin at one that was loaded; None unless a worker was spent on finding out."""


class StreamRecovery(Recovery):
    """The recovery of an `IterableDataset`, where a new worker fast-forwards to its place in the stream."""

    _epoch: Epoch
    _index: bytes
    """The sampler's, which is the same for every batch."""

    def __init__(self, parts: Parts, checkpoints: Checkpoints | None) -> None:
        super().__init__(parts)
        loader_record = parts.reporter.loader_record
        self._checkpoints = checkpoints
        self._own_states = loader_record.memory(_OwnStates)
        self._standbys = Standbys(parts.options, loader_record)
        self._exposure = Exposure(parts.options, loader_record, is_resumable=checkpoints is not None)
        self._offsets = StreamOffsets(loader_record)
        self._keeps_items = False
        """Whether the stream carries items over from one epoch to the next."""
        self._taken_from: Source | None = None
        """Something shared that the stream was seen to take from, in any epoch's first batches."""
        self._attempts: dict[int, Attempts] = {}
        self._unreachable: set[int] = set()
        """The serial numbers of the batches whose storage errors came before any item had loaded."""
        self._continuations: Counter[tuple[int, int]] = Counter()
        """By worker and count of batches, how often the stream has been moved back there."""

    def start_epoch(self, epoch: Epoch, indices: IndexStream) -> None:
        super().start_epoch(epoch, indices)
        self._epoch = epoch
        self._attempts, self._unreachable, self._continuations = {}, set(), Counter()
        self._standbys.release_all()

    def close(self) -> None:
        self._standbys.release_all()

    @property
    def _age(self) -> float:
        """Return the seconds of work that should have followed a state, for a check from it to count."""
        return seconds_to_repeat(self._options.max_recovery_time) / 2

    def _attempts_of(self, worker: int) -> Attempts:
        return self._attempts.setdefault(worker, Attempts())

    # Starting a worker

    def start(self, queue: WorkerQueue, need: Need) -> list[Action]:
        if queue.id in self._losses.resuming:  # its stream has ended, so the next epoch begins with its check
            resumption = self._resumption(ResumeFrom.START)._replace(may_differ=True)
        elif not self._own_states.are_taken:
            resumption = Resumption(takes_states=False)
        else:
            return [Start(queue.id, need)]
        return [SetState(queue.id, queue.state._replace(resumption=resumption)), Start(queue.id, need)]

    def replace(self, queue: WorkerQueue, need: Need) -> list[Action]:
        attempts, is_resuming = self._attempts_of(queue.id), queue.id in self._losses.resuming
        state, errors = queue.state, len(attempts.storage_errors)
        position = state.stream_in(self._epoch.number)
        if errors > len(BACK_OFF):
            return self._lose(queue)

        if not is_resuming and (barrier := barrier_in(self._config.spec.roots)):
            attempts.rule_out_opening(barrier)
        source, way = self._shared_source(position), None
        if source and not is_resuming and (position or queue.id in self._losses.interrupted):
            attempts.rule_out_all(source)
        else:
            has_standby = self._standbys.oldest(queue.id) is not None
            limit = self._options.max_recovery_time
            way = attempts.next_way(position, Circumstances(limit, has_standby, self._is_planned(queue)))
        if way is None:
            if (moved_back := self._moved_back(queue, attempts)) is None:
                return self._lose(queue)
            way, state = moved_back

        is_last_error = errors == len(BACK_OFF)
        if is_last_error and not position:
            attempts.others_fail = trials.earlier_items_fail(self._parts, queue, attempts.storage_errors)
        age = 0 if self._is_planned(queue) else self._age
        resumption = self._resumption(way, position, not attempts.has_tried_state, age)._replace(
            delay=BACK_OFF[errors - 1] if errors else 0,
            is_last_try=is_last_error and not attempts.others_fail,
            may_differ=attempts.continuation is not None or is_resuming,
        )
        standby = self._standbys.oldest(queue.id) if way is ResumeFrom.STANDBY else None
        plan = StartPlan(standby, may_load_twice=source is None or is_resuming)
        return [SetState(queue.id, state._replace(resumption=resumption)), Start(queue.id, need, plan)]

    def _shared_source(self, position: StreamPosition | None) -> Source | None:
        """Return something shared from which a lost worker may have claimed records."""
        source = self._taken_from or self._shared.taken_from()
        if source or position:  # with a position, the check shows whether requests can be repeated
            return source
        return next(iter(self._shared.connections_in_use()), None)

    def _is_planned(self, queue: WorkerQueue) -> bool:
        is_recycled = any(dismissal.action == "recycled" for dismissal in self._losses.dismissals[queue.id])
        return is_recycled or queue.id in self._losses.resuming

    def _resumption(
        self,
        way: ResumeFrom,
        position: StreamPosition | None = None,
        is_first_try: bool = False,
        age: float = 0,
    ) -> Resumption:
        """Return a new worker's instructions. A state has two manners if the stream draws random numbers."""
        opens_as_at_first = False
        if way is ResumeFrom.STATE and is_first_try and position and position.saved:
            opens_as_at_first = position.state_aged(age).states != position.start_states
        return Resumption(
            way,
            seconds_for_earlier_epochs=self._options.max_recovery_time / 4,
            opens_as_at_first=opens_as_at_first,
            takes_states=self._own_states.are_taken,
            keeps_items=self._keeps_items,
            keeps_what_it_loads=self._own_states.are_kept,
            age=age,
        )

    def after_failed_start(self, start: Start) -> bool:
        if start.plan is None or start.plan.standby is None:
            return False
        self._way_failed(
            self._parts.schedule.queues[start.worker], f"{ResumeFrom.STANDBY.value}: it had died"
        )
        return True

    def _way_failed(self, queue: WorkerQueue, why: str) -> None:
        resumption = queue.state.resumption or Resumption()
        self._attempts_of(queue.id).note_failure(resumption, why)
        if resumption.way is ResumeFrom.STANDBY:
            self._standbys.drop_oldest(queue.id)

    def can_recycle(self, queue: WorkerQueue) -> bool:
        """Say yes only once a state has brought the stream back, or a healthy job could be lost."""
        own_states, position = self._own_states, queue.state.stream
        has_state = position is not None and position.has_checkable_state
        if self._taken_from or self._shared.taken_from():
            own_states.are_exact = False
        if own_states.are_exact is None:
            own_states.are_exact = has_state and self._comes_back_from_a_state(queue)
        if not own_states.are_exact and self._reporter.loader_record.is_first_warning("recycling"):
            warn(
                "a worker is over max_worker_memory, but is not replaced: its IterableDataset has no "
                "state_dict() that brings it back exactly"
            )
        return own_states.are_exact and has_state

    def _comes_back_from_a_state(self, queue: WorkerQueue) -> bool:
        manners = [self._resumption(ResumeFrom.STATE, queue.state.stream, first) for first in (True, False)]
        starts = [queue.state._replace(resumption=manner) for manner in dict.fromkeys(manners)]
        return trials.comes_back(self._parts, Task(queue.id, 0, self._index), starts)

    # When no way is left

    def _moved_back(self, queue: WorkerQueue, attempts: Attempts) -> tuple[ResumeFrom, WorkerState] | None:
        """Return a way and a state from which to go on unchecked, if the user prefers that to an error."""
        if attempts.barrier:
            return None
        position = states.position_in(queue.state, self._epoch)
        is_resuming = queue.id in self._losses.resuming
        saved = None
        if position.saved and ResumeFrom.UNCHECKED_STATE not in attempts.failed:
            saved = position.saved[-1]
        batches = saved.mark.batches if saved else 0
        died = self._losses.strikes[queue.id].deaths
        if attempts.storage_errors or any(death.reason not in _NOT_THE_DATA for death in died):
            self._continuations[queue.id, batches] += 1

        if is_resuming and self._checkpoints and self._checkpoints.may_read_again:
            return None
        # A checkpoint is worth more than an error, and the incident says what may be lost.
        may_continue = self._options.on_stream_loss == "continue" or (saved and is_resuming)
        if not may_continue or self._continuations[queue.id, batches] > _MAX_CONTINUATIONS:
            return None

        attempts.delivered = max(attempts.delivered, position.mark.batches)
        repeated = attempts.delivered - batches
        attempts.continuation = checks.continued(saved is not None, repeated, attempts.shared)
        self._standbys.release(queue.id)
        if saved:
            return ResumeFrom.UNCHECKED_STATE, queue.state._replace(stream=position.rewound_to(saved))
        return ResumeFrom.START, queue.state._replace(stream=queue.state.stream_before(self._epoch.number))

    def _lose(self, queue: WorkerQueue) -> list[Action]:
        attempts = self._attempts.pop(queue.id)
        cures = lost.cures_for(attempts, queue.state.stream, self._options, self._standbys.obstacle)
        if attempts.storage_errors:
            self._losses.dismissals[queue.id].clear()
            return self.give_up(queue, lost.after_storage_errors(queue.id, attempts, cures))
        has_diverged = attempts.has_diverged and not attempts.was_too_slow
        first_death = None if has_diverged else self._losses.first_death(queue.id)
        is_a_resume = queue.id in self._losses.resuming
        finding = lost.without_storage_errors(attempts, cures, first_death, has_diverged, is_a_resume)
        return self.give_up(queue, finding)

    def give_up(self, queue: WorkerQueue, reason: Finding | Failure) -> list[Action]:
        actions = super().give_up(queue, reason)
        self._standbys.release(queue.id)
        return actions

    def _given_up(self, state: WorkerState) -> WorkerState:
        return states.ended(state, self._epoch)

    # A reply

    def _refuse(self, queue: WorkerQueue, arrival: Arrival) -> list[Action]:
        failure = arrival.reply.content
        if not isinstance(failure, Failure):
            if queue.id in self._losses.interrupted and self._begins_differently(queue, arrival.reply):
                return [Dismiss(queue.id)]
            return []
        if failure.kind is FailureKind.DIVERGED:
            self._attempts_of(queue.id).has_diverged = True
            way = (queue.state.resumption or Resumption()).way
            self._way_failed(queue, checks.why_it_diverged(way.value, failure))
        elif failure.kind is FailureKind.INTERRUPTED:
            self._note_storage_error(queue.id, failure, arrival.pid)
        elif failure.kind is not FailureKind.STALE:
            return []
        for notice in arrival.reply.notices:
            if type(notice) is KeepsWhatItLoads:
                self._own_states.are_kept = notice.does
        return [Dismiss(queue.id)]

    def _begins_differently(self, queue: WorkerQueue, reply: Reply) -> bool:
        """Say whether yet another worker gives another first batch than a new one with nothing to compare.

        Then the stream may claim its work from a source that cannot be seen, such as a server.
        """
        if reply.check != checks.NOTHING_DELIVERED or reply.stream_step is None:
            return False
        if self._options.on_stream_loss == "continue" or queue.id in self._losses.resuming:
            return False
        state = self._state_after(queue, reply)._replace(resumption=self._resumption(ResumeFrom.START))
        if not trials.diverges(self._parts, queue.pending[0], state):
            return False
        attempts = self._attempts_of(queue.id)
        attempts.has_diverged = True
        attempts.failed[ResumeFrom.START] = checks.BEGINS_DIFFERENTLY
        return True

    def _note_storage_error(self, worker: int, failure: Failure, pid: int) -> None:
        """Count the error towards giving up, unless it is part of an outage that is still waited out."""
        attempts, context = self._attempts_of(worker), BatchContext(None, worker, pid)
        self._losses.interrupted.add(worker)
        if not attempts.storage_errors:
            self._losses.dismissals[worker].append(
                Dismissal.for_a_retry(judge_interruption(failure), context)
            )
        has_loaded_before = failure.count or attempts.others_fail
        if has_loaded_before and len(attempts.storage_errors) >= len(BACK_OFF):
            assert failure.error is not None
            if attempts.outage_began is None:
                attempts.outage_began = time.monotonic() - sum(BACK_OFF)
                self._reporter.warn_of_outage(failure.error, context)
            if time.monotonic() < attempts.outage_began + self._options.max_recovery_time:
                return
        attempts.storage_errors.append(failure)

    def _state_after(self, queue: WorkerQueue, reply: Reply) -> WorkerState:
        return states.state_after(queue.state, reply, self._epoch, self._age)

    def _judge_files(self, task: Task, notice: FilesMoved, state: WorkerState) -> Finding | None:
        file_trials = trials.FileTrials(self._parts, task, notice, state)
        return self._offsets.judge(task.worker, notice, state, file_trials)

    def _accept(self, queue: WorkerQueue, reply: Reply, answer: Answer) -> None:
        self._index = queue.pending[0].index
        if attempts := self._attempts.pop(queue.id, None):
            answer.check = attempts.continuation or answer.check
            if attempts.storage_errors and isinstance(answer.result, Failure):  # its own error tells of them
                self._losses.dismissals[queue.id].clear()
                if not (self._any_batch_made or answer.result.slot):
                    self._unreachable.add(queue.pending[0].serial)
        self._losses.note_answer(queue, answer)
        self._note_progress(queue.id, reply, answer.state)

    def _note_progress(self, worker: int, reply: Reply, state: WorkerState) -> None:
        """Keep what a reply offers for a later recovery, and warn if there can be none."""
        step, has_ended = reply.stream_step, state.has_ended_in(self._epoch.number)
        self._parts.watchers.note_stream(worker, reply, state.stream, has_ended)
        if step and step.start_states is not None:
            self._taken_from = self._taken_from or self._shared.taken_from()
        if has_ended:
            self._standbys.release(worker)
        else:
            self._standbys.after_a_batch(worker, reply.standby)
        for notice in reply.notices:
            if type(notice) is KeepsItems:
                self._keeps_items = True
            elif type(notice) is CannotBeCopied:
                self._standbys.note_obstacle(notice)
        if step and state.stream:
            self._exposure.note(
                step,
                state.stream.seconds,
                self._taken_from,
                has_standby=self._standbys.oldest(worker) is not None,
                obstacle=self._standbys.obstacle,
                takes_states=self._own_states.are_taken,
            )

    # A death

    def take_death(self, queue: WorkerQueue, death: Death) -> list[Action]:
        if death.position.stage is Stage.SAVING and death.reason not in _NOT_THE_DATA:
            death = dataclasses.replace(death, cause="unknown")
            if self._own_states.are_taken:
                warn("a worker was lost in the dataset's state_dict(), so new workers will not call it")
            self._own_states.are_taken = False
        return super().take_death(queue, death)

    def _investigate(self, queue: WorkerQueue, death: Death, decision: Decision) -> list[Action]:
        """Blame the way back for a death in a fast-forward, and investigate only the others."""
        way, strikes = (queue.state.resumption or Resumption()).way, self._losses.strikes[queue.id]
        if death.reason is ExitReason.FAST_FORWARD_TOO_SLOW:
            limit = self._options.max_recovery_time
            self._way_failed(queue, f"{way.value}: it took longer than max_recovery_time ({limit:g} s)")
            self._attempts_of(queue.id).was_too_slow = True
            strikes.forget([death])
            if queue.state.stream_in(self._epoch.number) is None:  # it was still repeating earlier epochs
                return [SetState(queue.id, WorkerState(queue.state.states))]
            return []
        if (
            death.position.fast_forwarding
            and way is not ResumeFrom.START
            and decision is Decision.INVESTIGATE
        ):
            self._way_failed(queue, f"{way.value}: the new worker {deaths.what_happened(death)}")
            strikes.forget([each for each in strikes.deaths if each.position.fast_forwarding])
            return []
        return super()._investigate(queue, death, decision)

    def _neighbours_of(self, task: Task) -> trials.EarlierItems:
        return trials.EarlierItems()

    # A task's turn

    def judge_exception(self, task: Task, failure: Failure) -> Finding:
        error = failure.error
        finding = judge_exception(failure, self._any_batch_made, lambda cycle: None, lambda: NOT_TRIED)
        if finding.cause == "state-lost":
            return dataclasses.replace(finding, advice=checks.STREAM_ADVICE)
        if error is None:
            return finding
        if task.serial in self._unreachable:
            return judge_unreachable(finding, error)

        is_first = task.number < self._config.num_workers and failure.stage in (Stage.OPENING, Stage.SAMPLE)
        is_unexplained = error.is_ordinary and not error.cause and "notes" not in error.facts
        may_not_be_the_item = not failure.slot or tested_errors.is_doubtful(error)
        if not (is_first and is_unexplained and may_not_be_the_item):
            return finding
        verdict = trials.judge_first_batch(self._parts, task, error)
        if verdict.cause in ("bad-sample", "transient"):
            return finding
        return dataclasses.replace(verdict, evidence=finding.evidence, slot=failure.slot)
