"""What one loader has handed over, and how long the trainer has waited for it. Imports no torch."""

from __future__ import annotations

import time
from typing import Any

from ...forensics import status_page
from ...forensics.status_page import (
    ALL_BATCHES,
    BATCHES,
    BEGAN,
    BUSY,
    ENDING,
    EPOCH,
    EXHAUSTED,
    FIRST_WAIT,
    INCIDENTS,
    LAST_WAIT,
    RECEIVING,
    SINCE,
    STATE,
    WAITED,
    StatusPage,
)


class Counters:
    """A loader's totals, and the status page of the epoch that was last asked for a batch."""

    def __init__(self) -> None:
        self.page: StatusPage | None = None
        self.batches = self.incidents = self.workers = self.bad_samples = 0
        self.waited = 0.0
        self.earlier_batches = 0
        """Those that were handed over before the checkpoint from which this loader goes on."""

    @property
    def next_batch(self) -> int:
        """The number of the next batch, which counts from 0 over the loader's life."""
        return self.earlier_batches + self.batches

    @next_batch.setter
    def next_batch(self, number: int) -> None:
        self.earlier_batches = number - self.batches

    def begin_epoch(self, number: int, description: dict[str, Any]) -> StatusPage:
        """Publish a page for a new epoch. The trainer counts as waiting until `after_waiting`."""
        page = self.page = StatusPage(description)
        cells = page.cells
        cells[BEGAN] = cells[SINCE] = time.monotonic()
        cells[STATE], cells[EPOCH] = RECEIVING, number
        cells[ALL_BATCHES], cells[INCIDENTS] = self.batches, self.incidents
        page.publish()
        return page

    def before_waiting(self, page: StatusPage) -> None:
        self.page, cells = page, page.cells
        cells[SINCE], cells[STATE] = time.monotonic(), RECEIVING

    def after_waiting(self, page: StatusPage, batches: int) -> None:
        cells, now = page.cells, time.monotonic()
        seconds = now - cells[SINCE]
        cells[STATE], cells[SINCE] = BUSY, now
        cells[WAITED] += seconds
        self.waited += seconds
        if not cells[BATCHES]:
            cells[FIRST_WAIT] += seconds
        cells[BATCHES] += batches
        cells[ALL_BATCHES] = self.batches = self.batches + batches

    def end_epoch(self, page: StatusPage) -> None:
        """Count the wait that found the epoch's end. It is called in place of `after_waiting`."""
        cells = page.cells
        if cells[BATCHES]:
            cells[LAST_WAIT] += time.monotonic() - cells[SINCE]
        self.after_waiting(page, 0)
        cells[ENDING] = EXHAUSTED

    def note_incident(self) -> None:
        self.incidents += 1
        if self.page:
            self.page.cells[INCIDENTS] = self.incidents

    def as_stats(self) -> dict[str, float]:
        """Return the counts as of the last `next()`, so that they do not drift while the loader is idle."""
        cells: Any = self.page.cells if self.page else [0.0] * status_page.TEXT_LENGTH
        seconds = cells[SINCE] - cells[BEGAN]
        batches_per_second = wait_share = 0.0
        if seconds:
            batches_per_second = cells[BATCHES] / seconds
            wait_share = min(cells[WAITED] / seconds, 1.0)
        return {
            "epoch": int(cells[EPOCH]),
            "batches": int(cells[BATCHES]),
            "batches_per_second": batches_per_second,
            "wait_seconds": cells[WAITED],
            "wait_share": wait_share,
            "first_batch_seconds": cells[FIRST_WAIT],
            "total_batches": self.batches,
            "total_wait_seconds": self.waited,
            "workers": self.workers,
            "incidents": self.incidents,
            "bad_samples": self.bad_samples,
        }
