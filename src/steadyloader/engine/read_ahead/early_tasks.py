"""Check each early batch at the moment when torch would have asked for it, and take back what is outdated."""

from __future__ import annotations

import functools
import time
from collections.abc import Container, Iterator
from typing import Any

from ..core.messages import Action, Dismiss, Parting, Respond, Withdraw
from ..core.schedule import Schedule, Task
from ..protocol import Rewind
from ..sampling.index_stream import IndexStream
from ..state.inputs import Inputs
from .rebatching import rebatched


class EarlyTasks:
    """One epoch's tasks whose workers note their inputs: all the early ones, and those that qualify them."""

    def __init__(self, schedule: Schedule, sampler: Any) -> None:
        self._schedule, self._sampler = schedule, sampler
        self._batch_size = getattr(sampler, "batch_size", None)
        self._unchecked: dict[Task, bool] = {}
        """Oldest first, each with whether it was sent early."""
        self._repeatable: set[int] = set()
        """The workers that have made a batch which could be checked, and could have been made again."""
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
        return len(self._repeatable) == len(self._schedule.queues) and not self.are_ruled_out

    @property
    def need_a_look(self) -> bool:
        return bool(self._unchecked) or self._has_put_back

    @property
    def _is_resized(self) -> bool:
        return getattr(self._sampler, "batch_size", None) != self._batch_size

    def add(self, task: Task, is_early: bool) -> None:
        task.notes_inputs = True
        self._unchecked[task] = is_early

    def outdated(self) -> int | None:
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
                del self._unchecked[task]
                if not self._passes(task.worker, task.answer.inputs) and is_early:
                    return task
        return None

    def _passes(self, worker: int, inputs: Inputs | None) -> bool:
        if inputs is None:  # it was given up, and its error stands
            return True
        began = time.perf_counter()
        are_unchanged = inputs.are_unchanged()
        self.seconds += inputs.seconds / len(self._schedule.queues) + time.perf_counter() - began
        self._has_failed |= not are_unchanged
        if inputs.is_repeatable:
            self._repeatable.add(worker)
        return are_unchanged

    def withdraw(self, count: int, indices: IndexStream, serving: Container[int]) -> Iterator[Action]:
        """Take the newest tasks away, and put their workers back to where they were before those."""
        self._has_failed = True
        tasks = list(self._schedule.tasks)
        kept = len(tasks) - count
        self._put_back(tasks[max(kept, self._schedule.window) :], indices)
        for task in tasks[kept:]:
            self._unchecked.pop(task, None)
        stuck = {task.worker for task in tasks[kept:] if not task.answer}
        yield Withdraw(count)
        for worker in {task.worker for task in tasks[kept:]}:
            if worker in stuck:  # perhaps on a file that the loop is yet to write
                yield Dismiss(worker, Parting.KILLED)
            elif worker in serving:
                yield Respond(worker, Rewind(self._schedule.queues[worker].state.states))

    def _put_back(self, early: list[Task], indices: IndexStream) -> None:
        indices.put_back([task.index for task in early])
        self._has_put_back = not self._is_resized
        if self._is_resized:
            assert self._batch_size
            indices.rebatch(functools.partial(rebatched, self._sampler, self._batch_size))
            self._batch_size = self._sampler.batch_size
