"""Make the batches of one worker's part of an iterable dataset."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from ...forensics.evidence import Draws, Stage
from ...forensics.progress import SAMPLES, SINCE, SLOT, STOP, Progress, Stopped
from ..fetch_spec import FetchSpec
from ..state.fingerprint import Fingerprint, chained
from ..state.snapshots import Span, States, StreamMark
from .fetcher import Fetcher

_LONGEST_KEY = 2000


class EndOfStream(Exception):
    """The stream has no more batches."""


class StreamFetcher(Fetcher):
    """The fetcher of one epoch of an `IterableDataset`. The slot in `progress` counts its items."""

    def __init__(
        self, spec: FetchSpec, progress: Progress, items: Iterator[Any], start: States | None = None
    ) -> None:
        self._spec, self._progress = spec, progress
        self.items, self._start = items, start
        self.mark = StreamMark()
        """The stream's place after the last batch that was passed to `count`."""
        self.is_exhausted = False
        self._position = 0
        self._batch_start = 0
        self.span: Span = 0, 0, None
        """The items of the last batch."""

    def fetch(self, index: Any) -> Any:
        spec, cells = self._spec, self._progress.cells
        wanted = cells[SAMPLES] = len(index) if spec.auto_collation else 1
        samples: list[Any] = []
        self._batch_start = self._position
        self._progress.enter(Stage.SAMPLE, self._position)
        while len(samples) < wanted and not self.is_exhausted:
            if cells[STOP]:
                raise Stopped
            cells[SLOT], cells[SINCE] = self._position, time.monotonic_ns()
            self._position += 1
            try:
                samples.append(next(self.items))
            except StopIteration:
                self.is_exhausted = True
        if not samples or (spec.drop_last and len(samples) < wanted):
            raise EndOfStream
        self.span = self._batch_start, len(samples), _keys_of(samples)
        self._progress.enter(Stage.COLLATE)
        return self.collate(spec, samples)

    def count(self, fingerprint: Fingerprint) -> None:
        """Move the mark past the batch that was just fetched, which has this fingerprint."""
        self.mark = StreamMark(self.mark.batches + 1, self._position, chained(self.mark.digest, fingerprint))

    def move_to(self, mark: StreamMark, start: States) -> None:
        """Set the place of a stream that has been given a saved state."""
        self.mark = mark
        self._position = mark.items
        self._start = start

    def draws_before(self, slot: int) -> Draws | None:
        return None if self._start is None else Draws(self._start, (), (self.mark.batches, self.mark.digest))

    def slot_at(self, position: int) -> int:
        return self._batch_start + position


def _keys_of(items: list[Any]) -> list[str] | None:
    """Return the items' `__key__`, as webdataset names it, or None unless each has one."""
    if type(items[0]) is not dict or "__key__" not in items[0]:
        return None
    keys = [item.get("__key__") if type(item) is dict else None for item in items]
    if not {str, int, list}.issuperset(map(type, keys)):  # a list is that of a batch which the stream made
        return None
    return [str(key)[:_LONGEST_KEY] for key in keys]
