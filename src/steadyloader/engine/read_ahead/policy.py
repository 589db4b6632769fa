"""Read further ahead once the trainer has waited for one worker while another had nothing to do."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from ...forensics.progress import BATCH_BYTES
from ...report.console import carry_on, warn
from ...system import memory
from ..backends.linux.backend import LinuxBackend
from ..core.schedule import Schedule
from ..protocol import WorkerConfig
from ..reporting.loader_record import LoaderRecord
from . import sharing

MOST_FOR_A_WORKER = 12
"""The most batches that a worker is ahead, in place of torch's two."""
MOST_BYTES = 256 << 20
"""The most that the extra batches may take."""
_SHARE_OF_FREE_MEMORY = 0.02
_LEAST_SECONDS_LOST = 0.05
_SHORTEST_WAIT = 0.005
"""A shorter wait is the usual turn of quick workers, which no reading ahead would end."""
_SECONDS_BETWEEN_SIZINGS = 0.1


@dataclass
class _Learned:
    """What one loader's epochs have shown."""

    seconds_lost: float = 0
    """How long the trainer has waited while a worker was idle."""
    is_steered: bool = False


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
        self._idle_since = 0.0
        self._budget: float | None = None
        """The bytes for extra batches. None until the dataset has been examined."""
        self._largest_batch = 0
        self._window, self._next_sizing = 0, 0.0

    def may_read_ahead(self, pulled: int) -> bool:
        schedule = self._schedule
        if pulled >= self._settled:
            return False
        if self._learned.seconds_lost < _LEAST_SECONDS_LOST:
            self._count_idle_time()
            if self._learned.seconds_lost < _LEAST_SECONDS_LOST:
                return False
        if getattr(self._sampler, "batch_size", None) != self._batch_size:
            self._stop_for_good()
            return False
        if time.monotonic() >= self._next_sizing:
            self._size_the_window()
        return len(schedule.tasks) < self._window

    def _count_idle_time(self) -> None:
        """Add the wait that has just ended, if a worker was idle in it, and note whether one is now."""
        schedule = self._schedule
        if self._idle_since:
            seconds, self._idle_since = time.monotonic() - self._idle_since, 0
            if seconds > _SHORTEST_WAIT:
                self._learned.seconds_lost += seconds
        if schedule.tasks and not schedule.tasks[0].answer:
            for queue in schedule.queues:
                if not queue.pending:
                    self._idle_since = time.monotonic()
                    return

    def _size_the_window(self) -> None:
        """Go by the largest batch so far. Before the first, its size and what it touches are unknown."""
        for monitor in self._backend.serving.values():
            self._largest_batch = max(self._largest_batch, monitor.worker.progress.cells[BATCH_BYTES])
        if not self._largest_batch:
            return
        if self._budget is None:
            self._budget = self._bytes_to_spare()
        by_bytes = self._schedule.window + int(self._budget / self._largest_batch)
        self._window = min(by_bytes, MOST_FOR_A_WORKER * len(self._schedule.queues))
        self._next_sizing = time.monotonic() + _SECONDS_BETWEEN_SIZINGS

    def _bytes_to_spare(self) -> float:
        """Return the bytes that extra batches may take, which is none if the loop can reach the workers."""
        try:
            if sharing.has_a_link_to_the_trainer(self._config.users_objects, self._backend.pool.pids()):
                return 0
            room = memory.room()
        except Exception as error:
            carry_on("deciding how far to read ahead", error)
            return 0
        return min(MOST_BYTES, _SHARE_OF_FREE_MEMORY * room.free) if room else 0

    def _stop_for_good(self) -> None:
        self._learned.is_steered, self._settled = True, 0
        if (early := len(self._schedule.tasks) - self._schedule.window) > 0:
            warn(
                f"the batch size was changed in mid-epoch, which takes effect {early} batches later than in "
                "torch. This loader now reads no further ahead than torch"
            )
