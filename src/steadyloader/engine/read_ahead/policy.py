"""Read further ahead once the trainer has waited for one worker while another had nothing to do."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...forensics.progress import BATCH_BYTES
from ...report.console import carry_on
from ...system import memory
from ..backends.linux.backend import LinuxBackend
from ..core.messages import Action, Dismiss, Withdraw
from ..core.schedule import Schedule
from ..protocol import WorkerConfig
from ..reporting.loader_record import LoaderRecord
from ..sampling.index_stream import IndexStream
from .rebatching import rebatched
from .sharing import may_reach_the_workers

MOST_FOR_A_WORKER = 12
"""The most batches that a worker is ahead, in place of torch's two."""
MOST_BYTES = 256 << 20
"""The most that the extra batches may take."""
_SHARE_OF_FREE_MEMORY = 0.02
_BYTES_FOR_A_SECOND = 2 << 30
"""About what can be had from the kernel in a second. More would cost more time than the longest wait."""
_LEAST_SECONDS_LOST = 0.02
_SECONDS_TO_START = 0.05
"""Workers start one after another, so a shorter wait for one's first batch says nothing."""
_SECONDS_BETWEEN_SIZINGS = 0.1


@dataclass
class _Learned:
    """What one loader's epochs have shown."""

    seconds_lost: float = 0
    """How long the trainer has waited while a worker was idle."""
    longest_wait: float = 0
    is_steered: bool = False
    """Whether the loop has changed the batch size in mid-epoch."""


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
        self._sampler, self._batch_size = sampler, getattr(sampler, "batch_size", None)
        self._learned = loader_record.memory(_Learned)
        self._settled = 0 if self._learned.is_steered else settled
        self._idle_since = self._shortest_wait = 0.0
        self._spare_bytes: float | None = None
        """The most for extra batches. None until the dataset has been examined."""
        self._largest_batch = 0
        self._window, self._next_sizing = 0, 0.0

    def may_read_ahead(self, pulled: int) -> bool:
        if self.is_outdated:
            self._settled = 0
        if pulled >= self._settled:
            return False
        now = time.monotonic()
        if self._idle_since:
            self._count_wait(now - self._idle_since)
        if now >= self._next_sizing and self._learned.seconds_lost >= _LEAST_SECONDS_LOST:
            self._size_the_window(now)
        if len(self._schedule.tasks) < self._window:
            return True
        self._look_for_an_idle_worker(now)
        return False

    def _look_for_an_idle_worker(self, now: float) -> None:
        """Start the clock if the trainer is about to wait while a worker has no task."""
        tasks, queues = self._schedule.tasks, self._schedule.queues
        if not tasks or tasks[0].answer:
            return
        for queue in queues:
            if not queue.pending:
                self._idle_since = now
                self._shortest_wait = _SECONDS_TO_START if tasks[0].number < len(queues) else 0
                return

    def _count_wait(self, seconds: float) -> None:
        self._idle_since = 0
        if seconds >= self._shortest_wait:
            self._learned.seconds_lost += seconds
            self._learned.longest_wait = max(self._learned.longest_wait, seconds)

    def _size_the_window(self, now: float) -> None:
        """Go by the largest batch so far. Before the first, its size and what it touches are unknown."""
        for monitor in self._backend.serving.values():
            self._largest_batch = max(self._largest_batch, monitor.worker.progress.cells[BATCH_BYTES])
        if not self._largest_batch:
            return
        if self._spare_bytes is None:
            self._spare_bytes = self._bytes_to_spare()
        budget = min(self._spare_bytes, _BYTES_FOR_A_SECOND * self._learned.longest_wait)
        by_bytes = self._schedule.window + int(budget / self._largest_batch)
        self._window = min(by_bytes, MOST_FOR_A_WORKER * len(self._schedule.queues))
        self._next_sizing = now + _SECONDS_BETWEEN_SIZINGS

    def _bytes_to_spare(self) -> float:
        """Return the bytes that extra batches may take, which is none if the loop can reach the workers."""
        try:
            if may_reach_the_workers(self._config.users_objects, self._backend.pool.pids()):
                return 0
            room = memory.room()
        except Exception as error:
            carry_on("deciding how far to read ahead", error)
            return 0
        return min(MOST_BYTES, _SHARE_OF_FREE_MEMORY * room.free) if room else 0

    @property
    def is_outdated(self) -> bool:
        return getattr(self._sampler, "batch_size", None) != self._batch_size

    def withdraw(self, indices: Any) -> Sequence[Action]:
        """Take the early tasks back, and have their keys made into batches of the new size."""
        self._learned.is_steered, self._settled = True, 0
        early = list(self._schedule.tasks)[self._schedule.window :]
        assert isinstance(indices, IndexStream) and self._batch_size
        rebatch = functools.partial(rebatched, self._sampler, self._batch_size)
        indices.take_back([task.index for task in early], rebatch)
        return [*map(Dismiss, {task.worker for task in early}), Withdraw(len(early))]
