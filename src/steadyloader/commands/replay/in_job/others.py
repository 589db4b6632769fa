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
from ...inject.reading import reading
from ...unusual import rules
from ...unusual.comparison import Column, Comparison
from ...unusual.confirming import Loaded, confirm
from ...unusual.measures import measure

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
        self._places: dict[Loaded, tuple[dict[str, Any], list[dict[str, Any]]]] = {}
        """For what stands for a sample in the comparison: that sample, and its batch's."""
        self._others = 0
        self._notes: list[str] = []

    def add(self, columns: Sequence[Column], samples: list[dict[str, Any]]) -> None:
        """Add one batch's samples."""
        dataset, is_batched = self._loader.dataset, self._loader.batch_sampler is not None
        keys = [sample["sampler_index"] for sample in samples]
        have_moved = any(
            indices.describe(dataset, s["sampler_index"])["index"] != s["index"] for s in samples
        )
        candidates = []
        if is_batched and not indices.one_at_a_time(dataset):
            candidates = keys
        elif not is_batched and isinstance(keys[0], list):
            candidates = [[key] for key in keys[0]]
        loaded = [Loaded(key, () if have_moved or keys[0] is None else candidates) for key in keys]
        self._own += samples
        self._places.update({each: (sample, samples) for each, sample in zip(loaded, samples, strict=True)})
        self._comparison.add(columns, loaded)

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
        confirm(self._comparison, self._loader)
        for lead in self._comparison.unusual():
            if lead.sample is not None:
                self._named_rightly(lead.sample)["unusual"].append(lead.reason)

    def _named_rightly(self, loaded: Loaded) -> dict[str, Any]:
        """Return a sample under the key that it was found to have, which any other of its batch gives up."""
        sample, batch = self._places[loaded]
        if loaded.key != sample["sampler_index"]:
            other = next((each for each in batch if each["sampler_index"] == loaded.key), None)
            if other is None:  # one of a list of keys
                sample |= indices.describe(self._loader.dataset, loaded.key)
                return sample
            for name in {"index", "sampler_index", "part", "files"} & sample.keys():
                sample[name], other[name] = other[name], sample[name]
            self._notes.append("__getitems__ reorders its keys, so only unusual samples are named right")
        return sample

    def as_fields(self) -> dict[str, Any]:
        return {"compared_with": self._others, "notes": list(dict.fromkeys(self._notes))}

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
