"""Measure what the workers' batches cost and how long the trainer waits, for the controller."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import NamedTuple

from ...forensics.progress import BATCH_BYTES, CPU_NS, LONGEST_NS, MADE, WALL_NS
from ...system import memory, proc
from ..backends.linux.backend import LinuxBackend
from . import machine
from .controller import Controller, Machine, Measurement

_SHARE_FOR_MEMORY = 0.005
"""The share of the trainer's time that may go on reading a worker's memory, which is slow."""


class _Totals(NamedTuple):
    """The batches that one or all workers have made, and the seconds that those took."""

    made: float = 0
    wall: float = 0
    cpu: float = 0
    queueing: float = 0


@dataclass
class SlowReadings:
    """What is read too slowly to do so in each of a loader's epochs, which may be short."""

    due: float = 0
    cores: float = 1
    free_bytes: float = 0
    passing_bytes: int = 0
    """The most that a worker has taken and freed again, such as a decoder's buffer."""


class Gauges:
    """The readings of one iterator's workers, each since the last."""

    def __init__(self, backend: LinuxBackend, controller: Controller, slow: SlowReadings) -> None:
        self._backend, self._controller, self._slow = backend, controller, slow
        self._totals: dict[int, _Totals] = {}
        """Each worker's totals at the last measurement, by pid."""
        self._batch_bytes = self._handed_over = 0
        self._since: float | None = None

    @property
    def are_running(self) -> bool:
        return self._since is not None

    def note_batch(self) -> None:
        if self._since is None:  # the wait for an epoch's first batch says nothing about the rate
            self._restart(time.monotonic())
        else:
            self._handed_over += 1

    def stop(self) -> None:
        self._since = None

    def _restart(self, now: float) -> None:
        self._since, self._handed_over = now, 0
        self._backend.seconds_waited = self._backend.seconds_starting = 0

    def report(self, workers: int, most_workers: int) -> None:
        """Tell the controller what has happened since the last report, with so many `workers` in use."""
        if self._since is None:
            return
        now = time.monotonic()
        backend = self._backend
        news, longest = self._read_workers()
        making = max(news.wall - news.queueing, min(news.cpu, news.wall))
        seconds = now - self._since - backend.seconds_starting  # forking is no part of the step
        measurement = Measurement(
            seconds,
            backend.seconds_waited,
            self._handed_over,
            news.made,
            making,
            news.cpu,
            news.wall - making,
        )
        slow = self._slow
        if now > slow.due:
            self._read_the_machine(workers)
        share = Machine(
            slow.cores, slow.free_bytes, self._controller.worker_bytes, self._batch_bytes, most_workers
        )
        self._controller.observe(measurement, longest, workers, share)
        self._restart(time.monotonic())

    def _read_workers(self) -> tuple[_Totals, float]:
        """Return what all the workers have done since the last reading, and their longest batch's seconds."""
        news = _Totals()
        longest = 0
        earlier = self._totals
        self._totals = {}
        for monitor in self._backend.serving.values():
            cells, pid = monitor.worker.progress.cells, monitor.worker.pid
            before = self._totals[pid] = earlier.get(pid, _Totals())
            if cells[MADE] <= before.made:
                continue
            queueing = proc.seconds_in_run_queue(pid)
            now = _Totals(cells[MADE], cells[WALL_NS] / 1e9, cells[CPU_NS] / 1e9, queueing)
            self._totals[pid] = now
            news = _Totals(*(total + new - old for total, new, old in zip(news, now, before, strict=True)))
            longest = max(longest, cells[LONGEST_NS])
            cells[LONGEST_NS] = 0
            self._batch_bytes = max(int(0.99 * self._batch_bytes), cells[BATCH_BYTES])
        return news, longest / 1e9

    def _read_the_machine(self, workers: int) -> None:
        """Measure one worker's memory and this rank's share, and set when that may next be done."""
        controller, serving, slow = self._controller, self._backend.serving, self._slow
        began = time.monotonic()
        ranks = machine.ranks()
        if serving:
            held, freed = memory.held_and_freed(serving[min(serving)].worker.pid)
            controller.worker_bytes = max(controller.worker_bytes, held + freed)
            slow.passing_bytes = max(slow.passing_bytes, freed)
        # All the workers may need their passing bytes again at the same moment.
        slow.free_bytes = machine.free_bytes(ranks) - workers * slow.passing_bytes
        slow.cores = machine.cores(ranks)
        slow.due = began + (time.monotonic() - began) / _SHARE_FOR_MEMORY
