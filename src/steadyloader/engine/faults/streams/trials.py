"""The experiments on a stream. None can load one item alone, so each begins an epoch or fast-forwards."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable

from ....diagnosis import tested_errors
from ....diagnosis.finding import Finding
from ....forensics.evidence import NOT_TRIED, Caught, Death, Failure, FailureKind, Result, Trial
from ...core.schedule import Task, WorkerQueue
from ...protocol import FilesMoved, Reply
from ...state.snapshots import Resumption, WorkerState
from ..experiments import runner
from ..experiments.errors import ErrorInvestigation, ErrorVerdicts
from ..experiments.runner import Experiments, Load, content_of, has_loaded
from ..recovery import Parts

_NOT_PATIENT = WorkerState({}, resumption=Resumption(is_last_try=True))


class EarlierItems:
    """The neighbours of a stream's item, which can be reached only through those before it."""

    def try_others(self, experiments: Experiments, death: Death) -> Trial:
        if death.position.slot:
            return Trial(Result.LOADS, "the items before it load")
        return NOT_TRIED

    def try_alone(self, experiments: Experiments, death: Death) -> Trial:
        return NOT_TRIED


def diverges(parts: Parts, task: Task, state: WorkerState) -> bool:
    """Say whether a new worker makes other batches than those of `state`, though it meets no error."""
    experiments = parts.runner.on(task, state, runner.SECONDS)
    failure = content_of(experiments.run(experiments.load_of_batch()))
    return isinstance(failure, Failure) and failure.kind is FailureKind.DIVERGED and not failure.error


def comes_back(parts: Parts, task: Task, states: Iterable[WorkerState]) -> bool:
    """Say whether a new worker finds its place from any of those states."""
    seconds = max(runner.SECONDS, parts.options.max_recovery_time)
    return any(parts.runner.on(task, state, seconds).fast_forwards() for state in states)


def earlier_items_fail(parts: Parts, queue: WorkerQueue, errors: Iterable[Failure]) -> bool:
    """Say whether anything that has loaded now fails, for a worker that has had only storage errors."""
    index, slots = queue.pending[0].index, [failure.slot or 0 for failure in errors]
    if slots[-1] < max(slots):
        return _first_batch_fails(parts, Task(queue.id, 0, index), before_item=max(slots))
    for other in parts.schedule.queues:
        if other.state.stream and other.state.stream.mark.batches:
            return _first_batch_fails(parts, Task(other.id, 0, index), before_item=math.inf)
    return False


def _first_batch_fails(parts: Parts, task: Task, before_item: float) -> bool:
    failure = content_of(parts.runner.on(task, WorkerState({}), runner.QUICK_SECONDS).run(Load(task.index)))
    if not isinstance(failure, Failure) or failure.kind is not FailureKind.INTERRUPTED:
        return False
    return (failure.slot or 0) < before_item


def judge_first_batch(parts: Parts, task: Task, error: Caught) -> Finding:
    """Return the verdict on an exception in a worker's first batch, which needs no place to be found."""
    verdicts = parts.reporter.loader_record.memory(ErrorVerdicts).findings
    if error.signature not in verdicts:
        experiments = parts.runner.on(task, _NOT_PATIENT, runner.QUICK_SECONDS)
        investigation = ErrorInvestigation(experiments, error, Load(task.index), lambda: NOT_TRIED)
        verdicts[error.signature] = tested_errors.judge(error, investigation)
    return verdicts[error.signature]


@dataclasses.dataclass(frozen=True)
class FileTrials:
    """The experiments on how one worker's stream reads the files that it has inherited."""

    parts: Parts
    task: Task
    notice: FilesMoved
    state: WorkerState
    """After the batch that came with that notice."""

    def gives_the_stream_of(self, other: WorkerState, seed_shift: int) -> bool:
        """Say whether the worker gives the stream of another's state, with so much added to its seed."""
        base_seed = self.parts.config.base_seed + seed_shift
        return self.parts.runner.on(
            self.task, other, runner.QUICK_SECONDS, base_seed=base_seed
        ).fast_forwards()

    def seeks(self, first_move: FilesMoved) -> bool:
        """Say whether the worker does as well when its files begin at other offsets."""
        if (
            self._moves_from(None, self.state) is None
        ):  # it does not repeat itself, so only its moves can tell
            moves = self._moves_from(os.SEEK_END, WorkerState({}))
            return bool(moves and not moves.items() >= first_move.offsets.items())
        # A reader that has the start in its buffer passes the first test; one that wraps, the second.
        for whence in (os.SEEK_CUR, os.SEEK_END):
            moves = self._moves_from(whence, self.state)
            if not (moves and self.notice.offsets.keys() <= moves.keys()):
                return False
        return True

    def _moves_from(self, whence: int | None, start: WorkerState) -> dict[str, int] | None:
        """Return the offsets after one batch from `start`, or None if the worker does not get that far."""
        experiments = self.parts.runner.on(self.task, start, runner.QUICK_SECONDS, shifts_offsets=whence)
        reply = experiments.run(experiments.load_of_batch())
        if not has_loaded(reply):
            return None
        assert isinstance(reply, Reply)
        return next((each.offsets for each in reply.notices if type(each) is FilesMoved), {})
