"""Let a batch be made early only while it can be thrown away, and keep it only if it is still right when due.

A task is *due* in the `next()` in which torch would send it. A worker gets an early task only once it has
accounted for the batch before, and a due one only once its early batches have passed. So a new worker can
always go on from just before an early batch.
"""

from __future__ import annotations

import functools
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...diagnosis.checks import AS_TORCH
from ...report.console import warn
from ..core.messages import Action, Dismiss, Reopen, Withdraw
from ..core.schedule import Schedule, Task
from ..protocol import Arrival, ThrownAway, inputs_in, overrides_of
from ..sampling.index_stream import IndexStream
from ..state.inputs import Inputs
from .rebatching import rebatched

_SMALLEST_SHARD = 1 << 20
"""A smaller file that every batch reads or looks for may well be what the loop steers the dataset with."""


class EarlyTasks:
    """One epoch's early tasks, and the accounts by which its workers qualify for them."""

    def __init__(self, schedule: Schedule, sampler: Any) -> None:
        self._schedule, self._sampler = schedule, sampler
        self._batch_size = getattr(sampler, "batch_size", None)
        self._unchecked: dict[Task, Inputs | None] = {}
        """The early tasks, oldest first, each with its inputs once it has been made."""
        self._may_take: dict[int, tuple[int, int]] = {}
        """By worker id, the process that has given the latest good account, and its next task's number."""
        self._small_files: dict[int, set[str]] = {}
        """By worker id, those of the first batch that it accounted for."""
        self.are_ruled_out = False
        self.has_thrown_any_away = False
        self.seconds = 0.0
        """What the checks have cost, here and in an average worker."""

    @property
    def are_allowed(self) -> bool:
        has_qualified = len(self._small_files) == len(self._schedule.queues)
        return has_qualified and not (self.are_ruled_out or self._is_resized)

    @property
    def need_a_look(self) -> bool:
        return bool(self._unchecked) or self._is_resized

    @property
    def _is_resized(self) -> bool:
        return getattr(self._sampler, "batch_size", None) != self._batch_size

    def add(self, task: Task, is_early: bool) -> None:
        """Make a new task an early one if it is not due, or has to wait for an early one of its worker's."""
        if is_early or any(other.worker == task.worker for other in self._unchecked):
            self._unchecked[task] = None  # first, or an interrupt could leave it early for ever
            task.is_early = task.notes_inputs = True

    def may_send(self, task: Task, pid: int) -> bool:
        return self.are_allowed and self._may_take.get(task.worker) == (pid, task.number)

    # A reply

    def refuse(self, task: Task, arrival: Arrival) -> Sequence[Action]:
        """Take in a reply's account. Return what to do in place of taking the reply, if anything."""
        reply, inputs = arrival.reply, inputs_in(arrival.reply)
        if inputs:
            self._learn(task, arrival.pid, inputs)
        if not task.is_early:
            return ()
        self._unchecked[task] = inputs
        if inputs and inputs.is_complete:
            return ()
        if reply.fingerprint:
            outcome = ThrownAway(reply.fingerprint, reply.changed_states or {})
            task.overrides = overrides_of(task)._replace(thrown_away=outcome)
        self.are_ruled_out = self.has_thrown_any_away = True
        return [self._dismiss(task.worker)]

    def _dismiss(self, worker: int) -> Dismiss:
        self._schedule.queues[worker].has_lost_early_batches = True
        return Dismiss(worker)

    def _learn(self, task: Task, pid: int, inputs: Inputs) -> None:
        workers = len(self._schedule.queues)
        self.seconds += inputs.seconds / workers
        if not (inputs.is_complete and inputs.is_repeatable) or inputs.has_used_shared_memory:
            self.are_ruled_out = True
        self._may_take[task.worker] = pid, task.number + workers
        if task.worker not in self._small_files:
            self._small_files[task.worker] = _small_files(inputs)
            if self.are_allowed and set.intersection(*self._small_files.values()):
                self.are_ruled_out = True

    # Coming due

    def check(self, indices: IndexStream, is_sent: Callable[[Task], bool]) -> Iterable[Action] | None:
        """Let the tasks that are due count as torch's, up to the first whose batch has to be made again."""
        if self._is_resized:
            return self._withdraw(indices, is_sent)
        busy: set[int] = set()
        for task, inputs in list(self._unchecked.items()):
            if task.number > self._schedule.tasks[0].number + self._schedule.window:
                break
            if task.worker in busy or (is_sent(task) and not task.answer):
                busy.add(task.worker)
                continue
            if inputs and inputs.is_complete and task.answer and (changed := self._change_in(inputs)):
                return self._reopen(task, changed)
            task.is_early = False
            del self._unchecked[task]
        return None

    def _change_in(self, inputs: Inputs) -> str | None:
        began = time.perf_counter()
        changed = inputs.changed()
        self.seconds += time.perf_counter() - began
        return changed

    def _reopen(self, task: Task, changed: str) -> Sequence[Action]:
        """Throw a batch away with its worker, in which loading may have left traces."""
        if not self.has_thrown_any_away:
            warn(f"{changed} may have changed, so a new worker makes again what was read ahead. {AS_TORCH}")
        self.are_ruled_out = self.has_thrown_any_away = True
        return [self._dismiss(task.worker), Reopen(task)]

    def _withdraw(self, indices: IndexStream, is_sent: Callable[[Task], bool]) -> Iterator[Action]:
        """Take back the tasks that torch would not have pulled, and make batches of the new size of them."""
        assert self._batch_size
        withdrawn = list(self._schedule.tasks)[self._schedule.window :]
        self.are_ruled_out = self.has_thrown_any_away = True
        for task in withdrawn:
            self._unchecked.pop(task, None)  # a `next()` that timed out has made one due
        indices.put_back([task.index for task in withdrawn])
        indices.rebatch(functools.partial(rebatched, self._sampler, self._batch_size))
        self._batch_size = self._sampler.batch_size
        yield from map(self._dismiss, {task.worker for task in withdrawn if task.answer or is_sent(task)})
        yield Withdraw(len(withdrawn))


def _small_files(inputs: Inputs) -> set[str]:
    """Return the paths that a batch has used, but for large files and folders that it has not listed."""
    small = {path for path, stamp in inputs.read.items() if not stamp or stamp.size < _SMALLEST_SHARD}
    folders = {path for path, stamp in inputs.looked_for.items() if stamp and stat.S_ISDIR(stamp.mode)}
    return small | (inputs.looked_for.keys() - folders - inputs.read.keys())
