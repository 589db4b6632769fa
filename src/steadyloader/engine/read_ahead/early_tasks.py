"""Check each early batch at the moment when torch would have asked for it, and take back what is outdated."""

from __future__ import annotations

import functools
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


class EarlyTasks:
    """One epoch's tasks whose workers note their inputs: all the early ones, and those that qualify them."""

    def __init__(self, schedule: Schedule, sampler: Any) -> None:
        self._schedule, self._sampler = schedule, sampler
        self._batch_size = getattr(sampler, "batch_size", None)
        self._unchecked: dict[Task, bool] = {}
        """Oldest first, each with whether it was sent early."""
        self._examined: dict[int, Inputs] = {}
        """The inputs of one batch of each worker's, made before any was early."""
        self._has_put_back = False
        """Whether the stream may hold indices that were drawn early."""
        self._has_failed = False
        self.seconds = 0.0
        """What the checks have cost, here and in an average worker."""

    @property
    def are_ruled_out(self) -> bool:
        return self._has_failed or self._is_resized

    @property
    def are_allowed(self) -> bool:
        return len(self._examined) == len(self._schedule.queues) and not self.are_ruled_out

    @property
    def need_a_look(self) -> bool:
        return bool(self._unchecked) or self._has_put_back

    @property
    def _is_resized(self) -> bool:
        return getattr(self._sampler, "batch_size", None) != self._batch_size

    def add(self, task: Task, is_early: bool) -> None:
        task.notes_inputs = True
        self._unchecked[task] = is_early

    def check(self) -> int | None:
        """Check the tasks that are due. Return how many of the newest to withdraw, or None if all is well."""
        tasks, window = self._schedule.tasks, self._schedule.window
        if first := self._first_with_other_inputs():
            return len(tasks) - tasks.index(first)
        if self._is_resized and (len(tasks) > window or self._has_put_back):
            return max(len(tasks) - window, 0)
        return None

    def _first_with_other_inputs(self) -> Task | None:
        """Return the oldest early task that is due, and might now give another batch.

        torch would send the task behind its window within this `next()`.
        """
        tasks = self._schedule.tasks
        last_due = tasks[0].number + self._schedule.window if tasks else -1
        for task, is_early in list(self._unchecked.items()):
            if task.answer and task.number <= last_due:
                if self._may_have_changed(task) and is_early:
                    return task
                del self._unchecked[task]
        return None

    def _may_have_changed(self, task: Task) -> bool:
        """Compare an answered task's inputs with what they are now, and learn from them."""
        assert task.answer is not None
        inputs: Inputs | None = task.answer.inputs
        if inputs is None:  # it was given up, and its error stands
            return False
        began = time.perf_counter()
        may_have_changed = inputs.may_have_changed()
        self.seconds += inputs.seconds / len(self._schedule.queues) + time.perf_counter() - began
        self._has_failed |= may_have_changed or not inputs.is_complete
        if task.worker not in self._examined:
            self._examined[task.worker] = inputs
            self._has_failed |= self.are_allowed and self._all_use_a_small_file()
        return may_have_changed

    def _all_use_a_small_file(self) -> bool:
        one, *others = self._examined.values()
        small = (path for path, stamp in one.files.items() if not stamp or stamp.size < _SMALLEST_SHARD)
        return any(all(path in other.files for other in others) for path in small)

    def withdraw(self, count: int, indices: IndexStream) -> Sequence[Action]:
        """Take the newest tasks away. Their workers go too, in which loading may have left traces."""
        self._has_failed = True
        if not self._is_resized:
            warn(
                "what the dataset reads may have changed in mid-epoch, so new workers make the batches "
                "that were read ahead again. With prefetch_factor=2, none is read ahead"
            )
        tasks = list(self._schedule.tasks)
        kept = len(tasks) - count
        self._put_back(tasks[max(kept, self._schedule.window) :], indices)
        for task in tasks[kept:]:
            self._unchecked.pop(task, None)
        return [*map(Dismiss, {task.worker for task in tasks[kept:]}), Withdraw(count)]

    def _put_back(self, early: list[Task], indices: IndexStream) -> None:
        indices.put_back([task.index for task in early])
        self._has_put_back = not self._is_resized
        if self._is_resized:
            assert self._batch_size
            indices.rebatch(functools.partial(rebatched, self._sampler, self._batch_size))
            self._batch_size = self._sampler.batch_size
