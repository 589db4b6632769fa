"""Notice memory rising toward the limit, and whose it is."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..system import kernel, memory

_WATCH_FROM = 0.35
_WARN_AT = 0.8
_WARN_EARLY_AT, _EARLY_SECONDS = 0.6, 3.0
"""The warning comes from this share on, if at the present rate the rest would go in so few seconds."""
_STEP = 0.025
_LEAST_GROWTH = 16 << 20


class Reading(NamedTuple):
    """The memory in use at one moment, in bytes."""

    time: float
    used: int
    trainer: int
    workers: int | None
    """The workers' private memory; None if the kernel does not tell."""
    workers_resident: int
    """The workers' resident memory, which includes what they share with the trainer."""


class Growth(NamedTuple):
    """A rise in memory that deserves a warning."""

    room: memory.Room
    first: Reading
    last: Reading
    kills_whole_group: bool = False


class GrowthWatch:
    """A series of memory readings, one at each new peak, so that a leak of days costs little to follow."""

    _warned_in = 0
    """The process that has warned. One warning is enough, however many loaders it has."""

    def __init__(self) -> None:
        self._next_look = 0.0
        self._readings: list[Reading] = []

    def look(self, worker_pids: Callable[[], Iterable[int]]) -> Growth | None:
        now = time.monotonic()
        if now < self._next_look or GrowthWatch._warned_in == os.getpid():
            return None
        room = memory.room()
        if room is None or room.used < _WATCH_FROM * room.limit:
            self._next_look = now + 0.25
            self._readings.clear()
            return None
        self._next_look = now + 0.05
        readings = self._readings
        while readings and room.used < readings[-1].used - 4 * _STEP * room.limit:  # much was freed
            readings.pop()
        if readings and room.used < readings[-1].used + min(_STEP * room.limit, room.free / 5):
            return None
        readings.append(_read(now, room.used, list(worker_pids())))
        del readings[:-6]
        if len(readings) < 3 or not _is_alarming(room, readings[0], readings[-1]):
            return None
        GrowthWatch._warned_in = os.getpid()
        return Growth(room, readings[0], readings[-1], memory.oom_kills_whole_group())


def _read(now: float, used: int, pids: list[int]) -> Reading:
    private = sum(memory.private_memory(pid) or 0 for pid in pids) if kernel.offers().private_memory else None
    resident = sum(memory.resident(pid, "RssAnon") for pid in pids)
    return Reading(now, used, memory.resident(os.getpid(), "RssAnon", "RssShmem"), private, resident)


def workers_growth(first: Reading, last: Reading) -> int:
    if first.workers is None or last.workers is None:
        return last.workers_resident - first.workers_resident
    return last.workers - first.workers


def _is_alarming(room: memory.Room, first: Reading, last: Reading) -> bool:
    rise = last.used - first.used
    # Other ranks may account for most of it; if other jobs account for all, it is not this one's to report.
    if max(last.trainer - first.trainer, workers_growth(first, last)) < max(_LEAST_GROWTH, rise / 20):
        return False
    running_out = room.free * (last.time - first.time) < _EARLY_SECONDS * rise
    return room.used >= (_WARN_EARLY_AT if running_out else _WARN_AT) * room.limit
