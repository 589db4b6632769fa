"""Tell apart a loading process's time on a core, its time waiting for one, and its time blocked."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter

from ...forensics.evidence import Stage
from ...system import proc, waits

LOADING = (Stage.SAMPLE, Stage.BATCH)
_WORKING = (*LOADING, Stage.COLLATE, Stage.PACK)
_FIRST_LOOKS, _LOOKS_BETWEEN_ACTIVITIES = 100, 3


class Scheduling:
    """What the kernel has shown of the processes that load for one loader."""

    def __init__(self) -> None:
        self.runnable: Counter[bool] = Counter()
        """The number of looks at a process that was loading samples, by whether it could run."""
        self.blocked: Counter[str | None] = Counter()
        """The number of those at which it could not, by the reason."""
        self.cpu_seconds: dict[int, float] = {}
        self.allowed_cores: set[int] = set()
        self._looks = 0
        self._working = self._queueing = 0.0
        self._last: dict[int, tuple[float, float]] = {}
        """The time of the last look at each process that was working, and its seconds in the run queue."""

    @property
    def queueing_share(self) -> float:
        """The share of the working time that went on waiting for a core."""
        return min(self._queueing / self._working, 0.99) if self._working else 0

    def look(self, pid: int, stage: Stage, is_the_trainer: bool) -> None:
        last = self._last.pop(pid, None)
        if stage not in _WORKING:
            return
        now, queueing = self._last[pid] = time.monotonic(), proc.seconds_in_run_queue(pid)
        if last and queueing >= last[1]:
            self._working += now - last[0]
            self._queueing += queueing - last[1]
        self._looks += 1
        is_due = self._looks % _LOOKS_BETWEEN_ACTIVITIES == 0 or self._looks < _FIRST_LOOKS
        if stage in LOADING and is_due:
            self._look_closely(pid, is_the_trainer)

    def _look_closely(self, pid: int, is_the_trainer: bool) -> None:
        if not (activity := proc.activity(pid)):
            return
        self.runnable[activity.is_runnable] += 1
        if not activity.is_runnable:
            self.blocked[waits.reason_to_block(pid)] += 1
        if not is_the_trainer:
            self.cpu_seconds[pid] = activity.cpu_seconds
        with contextlib.suppress(OSError):
            self.allowed_cores |= os.sched_getaffinity(pid)

    @property
    def usual_reason_to_block(self) -> str | None:
        """The reason for most of the blocked time, if one has most of it."""
        for reason, looks in self.blocked.most_common(1):
            if looks > self.blocked.total() / 2:
                return reason
        return None
