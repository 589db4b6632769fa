"""Compare some samples with a few hundred others of their dataset."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ....dataset import indices
from ....report.exclusion_lists import hashable
from ...unusual import rules
from ...unusual.comparison import Column, Comparison
from ...unusual.measures import measure
from .reading import reading

_OTHERS = 512
_MOST_OTHERS = 8192
"""So many show where a thousand classes end. They are read only if a sample may be past that."""
_SECONDS, _SECONDS_FOR_MORE = 120, 30
_SECONDS_FOR_A_SAMPLE = 30
_BATCH_SIZE = 16


class _Measurer:
    """A collate function that returns the count and the measures of its samples, but for a stream's own."""

    def __init__(self, is_batched: bool, own_items: set[tuple[int, int]]) -> None:
        self._is_batched, self._own_items = is_batched, own_items
        self._position = 0

    def __call__(self, loaded: Any) -> tuple[int, list[Column]]:
        samples = loaded if self._is_batched and type(loaded) is list else [loaded]
        worker, first = get_worker_info().id, self._position  # type: ignore[union-attr]
        self._position += len(samples)
        others = [each for n, each in enumerate(samples, first) if (worker, n) not in self._own_items]
        return len(others), measure(others)


class Compared:
    """Samples of one loader that are being looked into. Each is a dict, which gets the key `unusual`."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._comparison = loader, Comparison()
        self._own: list[dict[str, Any]] = []
        self._others = 0
        self._notes: list[str] = []

    def add(self, columns: Sequence[Column], samples: list[dict[str, Any]]) -> None:
        self._own += samples
        self._comparison.add(columns, samples)

    def finish(self, keys: Sequence[Any]) -> None:
        """Read the others, and say of each sample why it stands out. `keys` show what the sampler gives."""
        if not self._own:
            return
        try:
            self._read_others(are_indices=all(type(key) is int for key in keys))
        except Exception as error:
            reason = str(error).partition("\n")[0]
            self._notes.append(f"reading other samples ended with {type(error).__name__}: {reason}")
        if self._others + len(self._own) <= rules.FEWEST_OTHERS:
            self._notes.append("there are too few samples to compare ranges, sizes or scales")
        self._notes += self._comparison.common_non_finite()
        for sample in self._own:
            sample.setdefault("unusual", [])
        for sample, reason in self._comparison.unusual():
            if sample is not None:
                sample["unusual"].append(reason)

    def as_fields(self) -> dict[str, Any]:
        return {"compared_with": self._others, "notes": list(self._notes)}

    def _read_others(self, are_indices: bool) -> None:
        loader = self._loader
        own_items = {(each["worker"] or 0, each["position"]) for each in self._own if "position" in each}
        measurer = _Measurer(loader.batch_sampler is not None, own_items)
        batches = None if isinstance(loader.dataset, IterableDataset) else self._other_batches(are_indices)
        began = time.monotonic()
        with reading(loader, measurer, batches, _SECONDS_FOR_A_SAMPLE) as reader:
            for count, columns in reader:
                self._others += count
                self._comparison.add(columns, [None] * count)
                if self._has_enough(time.monotonic() - began):
                    return

    def _has_enough(self, seconds: float) -> bool:
        if self._others < _OTHERS:
            return seconds > _SECONDS
        is_open = any(sample is not None for sample in self._comparison.beyond_all_others())
        return not is_open or self._others >= _MOST_OTHERS or seconds > _SECONDS_FOR_MORE

    def _other_batches(self, are_indices: bool) -> Iterator[list[Any]]:
        """Yield keys from all over the dataset, or else the sampler's first."""
        loader, size = self._loader, indices.size_of(self._loader.dataset)
        keys: Any
        if are_indices and size:
            keys = random.Random(0).sample(range(size), min(size, _MOST_OTHERS + len(self._own)))
        elif loader.batch_sampler is None:
            keys = loader.sampler
        else:
            keys = itertools.chain.from_iterable(loader.batch_sampler)
        own = {hashable(sample["index"]) for sample in self._own}
        others = (
            key
            for key in itertools.islice(keys, 2 * _MOST_OTHERS)
            if hashable(indices.describe(loader.dataset, key)["index"]) not in own
        )
        while batch := list(itertools.islice(others, _BATCH_SIZE)):
            yield batch
