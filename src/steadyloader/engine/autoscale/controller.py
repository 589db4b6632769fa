"""Choose the worker count and the read-ahead from measurements. No I/O, and no clock.

The count that feeds the step follows from what a batch costs and how often the trainer wants one. The cores
and the memory bound it. What that model cannot see, such as saturated storage, shows as an increase that
gains nothing, which is taken back. Every change of direction makes the next one wait twice as long.
"""

from __future__ import annotations

import math
from typing import NamedTuple

MOST_AHEAD = 256
"""The most batches that are read ahead, besides those that the workers have in hand."""
_MARGIN = 1.25
_WAIT_SHARE = 0.02
_SECONDS_TO_DECIDE, _SECONDS_TO_JUDGE = 0.25, 0.5
_HALF_LIFE, _LONGEST_HALF_LIFE = 3.0, 300.0
_FIRST_SHRINK_DELAY, _FIRST_CEILING_SECONDS = 3.0, 30.0
_COMPUTING_SHARE = 0.8
"""A worker that computes for more than this share of its time counts as always computing."""
_MOST_BYTES_AHEAD = 2 << 30
_TOO_MANY_FOR_MEMORY = 1.5
"""With this many times the workers that fit in memory, the surplus goes at once, with no delay."""


class Measurement(NamedTuple):
    """What has happened since the last measurement, in seconds and batches."""

    seconds: float = 0
    waited: float = 0
    """The seconds in which the trainer could do nothing but wait for a worker."""
    handed_over: float = 0
    made: float = 0
    making: float = 0
    """The seconds that the batches took, without the time in which their workers waited for a core."""
    computing: float = 0
    queueing: float = 0

    def plus(self, other: Measurement, weight: float = 1) -> Measurement:
        """Return the sum of the two measurements, with this one multiplied by `weight`."""
        return Measurement(*(weight * a + b for a, b in zip(self, other, strict=True)))


class Machine(NamedTuple):
    """This rank's share of the machine, and what its workers take of it."""

    cores: float
    free_bytes: float
    worker_bytes: float
    batch_bytes: float
    most_workers: int


class Controller:
    """One loader's settings, and what has been learned about it over all its epochs."""

    def __init__(self, asked: int, least_window: int) -> None:
        """Start from the job's own count of workers and its own window.

        Neither is lowered for the sake of memory: the job would have used as much without autoscale.
        """
        self.workers, self.window = asked, least_window
        self.most_workers = math.inf
        """How many workers can be set up, as far as the caller has found out."""
        self.worker_bytes = 0
        """The most memory that the caller has seen one worker take."""
        self.set_up = asked
        """The most workers that have got through `worker_init_fn`."""
        self.failed_starts = 0
        """How often a further worker has died before it was set up."""
        self.asked, self._least_window = asked, least_window
        self._recent, self._usual = Measurement(), Measurement()
        self._longest = self._surplus_seconds = self._most_wanted = self._ceiling_seconds = 0.0
        self._shrink_delay, self._ceiling_lasts = _FIRST_SHRINK_DELAY, _FIRST_CEILING_SECONDS
        self._ceiling, self._has_shrunk = 0, False
        self._before_growing: tuple[int, Measurement] | None = None
        self._has_settled = True

    @property
    def has_grown(self) -> bool:
        return self.workers > self.asked or self.window > self._least_window

    def observe(self, news: Measurement, longest_batch: float, workers: int, machine: Machine) -> None:
        """Take in a measurement, and update the count of workers and the window.

        `workers` is how many there were, which lags behind a decision.
        """
        self._longest = max(self._longest * 0.5 ** (news.seconds / _LONGEST_HALF_LIFE), longest_batch)
        self._usual = self._usual.plus(news, 0.5 ** (news.seconds / _HALF_LIFE))
        self.workers = min(self.workers, machine.most_workers)
        if self.workers > _TOO_MANY_FOR_MEMORY * (fitting := self._most_for_memory(machine)):
            self.workers, self._before_growing, self._has_shrunk = int(fitting), None, True
        if workers == self.workers:
            self._recent = self._recent.plus(news)
        if self._is_enough(self._recent):
            recent, self._recent = self._recent, Measurement()
            if self._has_settled:
                self._decide(recent, machine)
            else:  # new workers begin with a full queue, and all at once
                self._has_settled = True
        if self._usual.made and self._usual.handed_over:
            self.window = self._window(machine)

    def _is_enough(self, recent: Measurement) -> bool:
        """Say whether `recent` covers enough time and batches to decide by."""
        is_judging = self._before_growing and self._has_settled
        seconds, batches = (
            (_SECONDS_TO_JUDGE, 2 * self.workers) if is_judging else (_SECONDS_TO_DECIDE, self.workers / 2)
        )
        return recent.seconds >= seconds and min(recent.made, recent.handed_over) >= max(batches, 2)

    def _decide(self, recent: Measurement, machine: Machine) -> None:
        """Take back an increase that gained nothing, add workers if the trainer waits, or drop a surplus."""
        before, self._before_growing = self._before_growing, None
        self._ceiling_seconds -= recent.seconds
        if before and self._has_gained_nothing(*before, recent):
            self.workers = self._ceiling = before[0]
            self._ceiling_seconds, self._ceiling_lasts = self._ceiling_lasts, 2 * self._ceiling_lasts
            return
        most, usual = self._most(machine), self._usual
        is_waiting = recent.waited > _WAIT_SHARE * recent.seconds
        wanted = min(_feeding(usual), most)
        if is_waiting and (more := min(wanted, 2 * self.workers + 2)) > self.workers:
            self._shrink_delay *= 2 if self._has_shrunk else 1
            self._before_growing, self._has_settled, self._has_shrunk = (self.workers, recent), False, False
            self.workers, self._surplus_seconds, self._most_wanted = more, 0, 0
            return
        wanted = min(max(wanted, _feeding(recent)), most)
        is_too_many = self.workers > most * (1 if _computing_share(usual) == 1 else 1.2)
        if not (is_too_many or self.workers > 1.5 * wanted + 1):
            self._surplus_seconds = self._most_wanted = 0
            return
        # A pause of the trainer's, as for a checkpoint, is no sign that workers are idle.
        self._surplus_seconds += min(recent.seconds, self._shrink_delay / 4)
        self._most_wanted = max(self._most_wanted, wanted)
        if self._surplus_seconds >= self._shrink_delay / (6 if is_too_many else 1):
            self.workers = min(math.ceil(1.2 * self._most_wanted), most, self.workers)
            self._surplus_seconds, self._most_wanted, self._has_shrunk = 0, 0, True

    def _has_gained_nothing(self, workers: int, before: Measurement, after: Measurement) -> bool:
        """Say whether the trainer still waits after an increase, no more batches come and each is slower."""
        hoped = self.workers / workers - 1
        gained = (after.handed_over / after.seconds) / (before.handed_over / before.seconds) - 1
        each_before, each_after = ((m.making + m.queueing) / m.made for m in (before, after))
        is_slower = each_after > each_before * (1 + hoped / 2)
        return after.waited > 0.1 * after.seconds and gained < hoped / 5 and is_slower

    def _most(self, machine: Machine) -> int:
        """Return the most workers that the cores, the memory and a recent useless increase allow."""
        share = _computing_share(self._usual)
        by_cores = (
            math.ceil(machine.cores)
            if share == 1
            else max(round(machine.cores / share), math.ceil(machine.cores))
        )
        ceiling = self._ceiling if self._ceiling_seconds > 0 else math.inf
        return int(min(by_cores, self._most_for_memory(machine), ceiling, machine.most_workers))

    def _most_for_memory(self, machine: Machine) -> float:
        each = machine.worker_bytes + 3 * machine.batch_bytes + 1
        return max(self._usable_bytes(machine) / each, self.asked)

    def _usable_bytes(self, machine: Machine) -> float:
        """Return half of what would be free without this loader, less what it reads ahead, to err low."""
        return (machine.free_bytes + self.workers * (machine.worker_bytes + 2 * machine.batch_bytes)) / 2

    def _window(self, machine: Machine) -> int:
        """Return a read-ahead that rides out the longest delay twice in a row, as far as memory allows."""
        usual, in_hand = self._usual, 2 * self.workers
        interval = max(_step(usual), usual.making / usual.made / self.workers)
        spare = min(
            self._usable_bytes(machine) - self.workers * machine.worker_bytes,
            in_hand * machine.batch_bytes + _MOST_BYTES_AHEAD,
        )
        delay = max(self._longest - (usual.making + usual.queueing) / usual.made, 0)
        # Each worker's spare task rides out some of it. A larger window than that costs fresh slabs.
        wanted = in_hand + min(max(2 * delay / interval - self.workers, 0), MOST_AHEAD)
        return max(int(min(wanted, spare / (machine.batch_bytes + 1))), self._least_window, self.workers)


def _step(measured: Measurement) -> float:
    """Return the seconds that the trainer spends on one batch, without its waiting."""
    return max((measured.seconds - measured.waited) / measured.handed_over, 1e-6)


def _feeding(measured: Measurement) -> int:
    """Return how many workers it takes to keep the trainer fed."""
    return math.ceil(_MARGIN * measured.making / measured.made / _step(measured)) or 1


def _computing_share(measured: Measurement) -> float:
    share = measured.computing / (measured.making or 1)
    return 1 if share > _COMPUTING_SHARE else max(share, 1e-6)
