"""Read further ahead once the trainer has waited for one worker while another had nothing to do."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...forensics.progress import BATCH_BYTES
from ...report.console import carry_on
from ...system import memory
from ..autoscale import machine
from ..backends.linux.backend import LinuxBackend
from ..core.messages import Action
from ..core.schedule import Schedule, Task
from ..protocol import WorkerConfig
from ..reporting.loader_record import LoaderRecord
from .early_tasks import EarlyTasks
from .sharing import may_reach_the_workers

MOST_FOR_A_WORKER = 12
"""The most batches that a worker is ahead, in place of torch's two."""
MOST_BYTES = 256 << 20
"""The most that the extra batches may take."""
_SHARE_OF_FREE_MEMORY = 0.02
_BYTES_FOR_A_SECOND = 2 << 30
"""About what can be had from the kernel in a second. More would cost more time than the longest wait."""
_LEAST_SECONDS_LOST = 0.02
_SHARE_FOR_CHECKS = 0.02
"""The share of the time that checking early batches may take. More is set against the time that was lost."""
_SECONDS_BETWEEN_CHARGES = 0.1
_SHORTEST_WAIT = 0.005
"""A shorter wait is the scheduler's, and not a slow sample's."""
_SECONDS_TO_START = 0.05
"""Workers start one after another, so a shorter wait for one's first batch says nothing."""
_SECONDS_BETWEEN_SIZINGS = 0.1


@dataclass
class _Learned:
    """What one loader's epochs have shown."""

    seconds_lost: float = 0
    """How long the trainer has waited while a worker was idle, less what checks have overspent."""
    longest_wait: float = 0
    has_gone_wrong: bool = False
    """Whether an early batch has been thrown away."""


class ReadAheadWhenIdle:
    """The supervisor's `ReadAhead` for one epoch of a fixed number of workers."""

    def __init__(
        self,
        schedule: Schedule,
        backend: LinuxBackend,
        config: WorkerConfig,
        sampler: Any,
        settled: float,
        loader_record: LoaderRecord,
    ) -> None:
        """`settled` is how many of the sampler's indices may be pulled early."""
        self._schedule, self._backend, self._config = schedule, backend, config
        self._early = EarlyTasks(schedule, sampler)
        self._learned = loader_record.memory(_Learned)
        self._settled = 0 if self._learned.has_gone_wrong else settled
        self._idle_since = self._shortest_wait = 0.0
        self._largest_batch = 1
        self._last_charge = time.monotonic()
        self._window, self._next_sizing = 0, 0.0

    def may_read_ahead(self, pulled: int) -> bool:
        if pulled >= self._settled:
            return False
        now = time.monotonic()
        if self._idle_since:
            self._count_wait(now - self._idle_since)
        if self._is_worth_it and self._early.are_allowed:
            if now >= self._next_sizing:
                self._size_the_window(now)
            if len(self._schedule.tasks) < self._window:
                return True
        self._look_for_an_idle_worker(now)
        return False

    @property
    def _is_worth_it(self) -> bool:
        return self._learned.seconds_lost >= _LEAST_SECONDS_LOST

    def _look_for_an_idle_worker(self, now: float) -> None:
        """Start the clock if the trainer is about to wait while a worker has no task."""
        tasks, queues = self._schedule.tasks, self._schedule.queues
        if not tasks or tasks[0].answer:
            return
        for queue in queues:
            if not queue.pending:
                self._idle_since = now
                self._shortest_wait = _SECONDS_TO_START if tasks[0].number < len(queues) else _SHORTEST_WAIT
                return

    def _count_wait(self, seconds: float) -> None:
        self._idle_since = 0
        if seconds >= self._shortest_wait and seconds >= self._shortest_wait * self._workers_for_a_core:
            self._learned.seconds_lost += seconds
            self._learned.longest_wait = max(self._learned.longest_wait, seconds)

    @functools.cached_property
    def _workers_for_a_core(self) -> float:
        """How many take turns. The scheduler's waits are longer by as much, and so are the checks."""
        return max(len(self._schedule.queues) / machine.cores(machine.ranks()), 1)

    def _size_the_window(self, now: float) -> None:
        """Go by the largest batch so far."""
        for monitor in self._backend.serving.values():
            self._largest_batch = max(self._largest_batch, monitor.worker.progress.cells[BATCH_BYTES])
        budget = min(self._spare_bytes, _BYTES_FOR_A_SECOND * self._learned.longest_wait)
        by_bytes = self._schedule.window + int(budget / self._largest_batch)
        self._window = min(by_bytes, MOST_FOR_A_WORKER * len(self._schedule.queues))
        self._next_sizing = now + _SECONDS_BETWEEN_SIZINGS

    @functools.cached_property
    def _spare_bytes(self) -> float:
        """The bytes that extra batches may take, which is none if the loop can reach the workers."""
        try:
            if may_reach_the_workers(self._config.users_objects):
                return 0
            room = memory.room()
        except Exception as error:
            carry_on("deciding how far to read ahead", error)
            return 0
        return min(MOST_BYTES, _SHARE_OF_FREE_MEMORY * room.free) if room else 0

    def before_sending(self, task: Task, is_early: bool) -> None:
        if is_early or self._early.need_a_look:
            self._early.add(task, is_early)
        if self._is_worth_it and self._could_be_followed(task):
            task.notes_inputs = True

    def _could_be_followed(self, task: Task) -> bool:
        """Say whether an early task may come after this one, if its worker accounts for it."""
        is_a_workers_first = task.number < len(self._schedule.queues)
        if is_a_workers_first or task.number >= self._settled or self._early.are_ruled_out:
            return False
        return self._window > self._schedule.window if self._early.are_allowed else self._spare_bytes > 0

    def may_send(self, task: Task) -> bool:
        return self._early.may_send(task, self._backend.serving[task.worker].worker.pid)

    def refuse(self, task: Task, arrival: Any) -> Sequence[Action]:
        actions = self._early.refuse(task, arrival)
        self._learn_from_the_checks()
        return actions

    @property
    def has_tasks_to_check(self) -> bool:
        return self._early.need_a_look

    def check(self, indices: Any, is_sent: Callable[[Task], bool]) -> Iterable[Action] | None:
        actions = self._early.check(indices, is_sent)
        self._learn_from_the_checks()
        return actions

    def _learn_from_the_checks(self) -> None:
        """Keep for later epochs whether reading ahead has gone wrong, and what its checks have overspent."""
        self._learned.has_gone_wrong |= self._early.has_thrown_any_away
        now = time.monotonic()
        if now >= self._last_charge + _SECONDS_BETWEEN_CHARGES:
            affordable = _SHARE_FOR_CHECKS * (now - self._last_charge)
            self._learned.seconds_lost -= max(self._early.seconds * self._workers_for_a_core - affordable, 0)
            self._early.seconds, self._last_charge = 0, now
