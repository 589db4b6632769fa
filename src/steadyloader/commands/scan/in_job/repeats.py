"""Find items that several workers of a stream give, in whatever order each gives them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ....engine.state.fields import fields_of
from ....engine.state.fingerprint import LEAST_DETAIL, fingerprint_of

Marks = tuple[int | None, int | None]
"""The hashes of a whole item and of its texts alone, which augmentation leaves as they are."""

_MOST_KEPT = 100_000
_FEWEST_SHARED, _LEAST_SHARE = 4, 0.01
_TIMES_CHANCE = 10


def marks_of(item: Any) -> Marks:
    texts = [field for field in fields_of(item).values() if type(field) is str]
    hashes = (fingerprint_of([part], LEAST_DETAIL) for part in (item, texts))
    whole, of_texts = (hash(fingerprint) if fingerprint else None for fingerprint in hashes)
    return whole, of_texts if texts else None


class Repeats:
    """Which workers gave each hash. Of a long stream it keeps the same share of the hashes for all."""

    def __init__(self) -> None:
        self._workers: dict[int, list[int]] = {}
        self._step = 1

    def add(self, worker: int, hashes: Iterable[int | None]) -> None:
        for value in hashes:
            if value is not None and value % self._step == 0:
                workers = self._workers.setdefault(value, [])
                if len(workers) < _TIMES_CHANCE**2:
                    workers.append(worker)
        if len(self._workers) > _MOST_KEPT:
            self._step *= 2
            self._workers = {key: each for key, each in self._workers.items() if key % self._step == 0}

    def share_repeated(self) -> float:
        """Return the share of the items that another worker gave too, or 0 if the data may explain it.

        Data with equal items, or a stream that draws with replacement, repeats as much within one worker.
        """
        items = Counter(worker for workers in self._workers.values() for worker in workers)
        total, repeated, across, within = items.total(), 0, 0, 0
        for workers in self._workers.values():
            counts = Counter(workers).values() if len(workers) > 1 else [1]
            own = sum(count * (count - 1) for count in counts)
            within, across = within + own, across + len(workers) * (len(workers) - 1) - own
            repeated += len(counts) - 1
        pairs_within = sum(count * (count - 1) for count in items.values())
        pairs_across = total * (total - 1) - pairs_within
        is_beyond_chance = across * pairs_within > _TIMES_CHANCE * (within + 1) * pairs_across
        return (
            repeated / total
            if is_beyond_chance and repeated >= max(_FEWEST_SHARED, _LEAST_SHARE * total)
            else 0
        )
