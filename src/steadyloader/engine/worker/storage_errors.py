"""Tell a storage error that passes, or an outage, from one that belongs to a sample."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from ...forensics.exceptions import blame_an_outage

BACK_OFF = (0.1, 0.2, 0.4, 0.8, 1.6)
"""Seconds to wait before each new attempt after storage trouble."""


class BackOff:
    """The pauses between the attempts at one load, for as long as another attempt makes sense."""

    def __init__(
        self, storage_works: Callable[[], bool | None], warn: Callable[[Exception], object], seconds: float
    ) -> None:
        """Allow an outage `seconds`, and call `warn` when one begins.

        `storage_works` loads samples that have loaded before, and gives None if there are none.
        """
        self._storage_works = storage_works
        self._warn = warn
        self._seconds = seconds
        self._pauses: Iterator[float] = iter(BACK_OFF)
        self._outage_began: float | None = None
        self._is_waiting = self._was_last_chance = False

    def pause_after(self, error: Exception) -> float | None:
        """Return the seconds to wait before the next attempt, or None to give up."""
        if (pause := next(self._pauses, None)) is not None:
            return pause
        works = self._storage_works()
        if works is False:
            return self._during_outage(error)
        if self._is_waiting:  # it has just ended, perhaps not for every server at once
            self._is_waiting = False
            self._pauses = iter(BACK_OFF)
            return 0
        if works is None or self._was_last_chance:
            return None
        self._was_last_chance = True  # an outage may have ended between the two loads
        return 0

    def _during_outage(self, error: Exception) -> float | None:
        if self._outage_began is None:
            self._outage_began = time.monotonic() - sum(BACK_OFF)
            self._warn(error)
        if time.monotonic() > self._outage_began + self._seconds:
            blame_an_outage(error)
            return None
        self._is_waiting = True
        self._was_last_chance = False
        return BACK_OFF[-1]
