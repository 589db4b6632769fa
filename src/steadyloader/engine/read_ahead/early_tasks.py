"""Check each early batch at the moment when torch would have asked for it, and take back what is outdated."""

from __future__ import annotations

import functools
import stat
import time
from collections.abc import Sequence
from typing import Any

from ...report.console import warn
from ..core.messages import Action, Dismiss, Withdraw
from ..core.schedule import Schedule, Task
from ..sampling.index_stream import IndexStream
from ..state.inputs import Inputs
from .rebatching import rebatched

_SMALLEST_SHARD = 1 << 20
"""A smaller file that every batch reads or looks for may well be what the loop steers the dataset with."""
_ADVICE = "With prefetch_factor=2, none is read ahead"


class EarlyTasks:
    """One epoch's tasks whose workers note their inputs: all the early ones, and those that qualify them."""

    def __init__(self, schedule: Schedule, sampler: Any) -> None:
        self._schedule, self._sampler = schedule, sampler
        self._batch_size = getattr(sampler, "batch_size", None)
        self._unchecked: dict[Task, bool] = {}
        """Oldest first, each with whether it was sent early."""
        self._examined: dict[int, Inputs] = {}
        """The inputs of one batch of each worker's, made before any was early."""
        self._changed: str | None = None
        """The input for whose sake tasks are about to be withdrawn."""
        self.are_ruled_out = False
        self.has_kept_one_unchecked = False
        """Whether an early batch has used more than its worker could account for."""
        self.seconds = 0.0
        """What the checks have cost, here and in an average worker."""

    @property
    def are_allowed(self) -> bool:
        has_qualified = len(self._examined) == len(self._schedule.queues)
        return has_qualified and not (self.are_ruled_out or self._is_resized)

    @property
    def need_a_look(self) -> bool:
        return bool(self._unchecked) or self._is_resized

    @property
    def _is_resized(self) -> bool:
        return getattr(self._sampler, "batch_size", None) != self._batch_size

    def add(self, task: Task, is_early: bool) -> None:
        task.notes_inputs = True
        self._unchecked[task] = is_early

    def check(self) -> int | None:
        """Check the tasks that are due. Return how many of the newest to withdraw, or None if all is well.

        After a change of the batch size that can be 0, since indices may wait in the stream too.
        """
        tasks, window = self._schedule.tasks, self._schedule.window
        last_due = tasks[0].number + window if tasks else -1  # torch would send it within this `next()`
        for task, is_early in list(self._unchecked.items()):
            if task.answer and task.number <= last_due:
                changed = self._examine(task.worker, task.answer.inputs)
                self.has_kept_one_unchecked |= is_early and not _is_repeatable(task)
                if changed and is_early:
                    self._changed = changed
                    return len(tasks) - tasks.index(task)
                del self._unchecked[task]
        return max(len(tasks) - window, 0) if self._is_resized else None

    def _examine(self, worker: int, inputs: Inputs | None) -> str | None:
        """Learn from a batch whether others may be early, and name one of its inputs that has changed."""
        if inputs is None:  # it was given up, and its error stands
            return None
        began = time.perf_counter()
        changed = inputs.changed()
        self.seconds += inputs.seconds / len(self._schedule.queues) + time.perf_counter() - began
        self.are_ruled_out |= bool(changed) or not inputs.is_repeatable
        if worker not in self._examined:
            self._examined[worker] = inputs
            if self.are_allowed and set.intersection(*map(_small_files, self._examined.values())):
                self.are_ruled_out = True
        return changed

    def withdraw(self, count: int, indices: IndexStream) -> Sequence[Action]:
        """Take the newest tasks away. Their workers go too, in which loading may have left traces."""
        tasks = list(self._schedule.tasks)
        kept = len(tasks) - count
        withdrawn, changed = tasks[kept:], self._changed
        if not all(map(_is_repeatable, withdrawn)):
            reason = f"{changed} may have changed" if changed else "the batch size has changed"
            raise RuntimeError(
                f"{reason} in mid-epoch, and a batch that this DataLoader had read ahead cannot safely be "
                f"made again. {_ADVICE}"
            )
        if changed:
            warn(f"{changed} may have changed, so new workers make again the batches read ahead. {_ADVICE}")
        self.are_ruled_out, self._changed = True, None
        for task in withdrawn:
            self._unchecked.pop(task, None)
        indices.put_back([task.index for task in tasks[max(kept, self._schedule.window) :]])
        if self._is_resized:
            assert self._batch_size
            indices.rebatch(functools.partial(rebatched, self._sampler, self._batch_size))
            self._batch_size = self._sampler.batch_size
        return [*map(Dismiss, {task.worker for task in withdrawn}), Withdraw(count)]


def _is_repeatable(task: Task) -> bool:
    return not (task.answer and task.answer.inputs) or task.answer.inputs.is_repeatable


def _small_files(inputs: Inputs) -> set[str]:
    """Return the paths that a batch has used, but for large files and folders that it has not listed."""
    small = {path for path, stamp in inputs.read.items() if not stamp or stamp.size < _SMALLEST_SHARD}
    folders = {path for path, stamp in inputs.looked_for.items() if stamp and stat.S_ISDIR(stamp.mode)}
    return small | (inputs.looked_for.keys() - folders - inputs.read.keys())
