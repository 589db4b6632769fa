"""Match listed bad samples with a dataset, and tell which of a sampler's keys mean them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from ..report.exclusion_lists import Listing, Owner, hashable
from . import indices

_STORED_AS_THEY_ARE = frozenset({int, str})


def belongs_to(owner: Owner, listing: Listing, dataset: Any) -> bool:
    inner = indices.past_subsets(dataset)
    if owner.name != type(inner).__name__:
        return False
    if owner.is_inner_size:
        return owner.size == indices.size_of(inner)
    if listing.has_subset:
        return inner is not dataset and owner.size == indices.size_of(dataset)
    return owner.size in (indices.size_of(inner), indices.size_of(dataset))


class Exclusion:
    """The excluded samples of one dataset."""

    def __init__(self, dataset: Any, listings: Sequence[Listing]) -> None:
        self._dataset, self._inner = dataset, indices.past_subsets(dataset)
        self._indices: set[Hashable] = set()
        self._in_splits: dict[int, set[Hashable]] = {}
        """The excluded samples of each member of a ConcatDataset that is a Subset.

        Its keys change with the split.
        """
        self.unmatched = 0
        for listing in listings:
            self._indices |= listing.indices - listing.parts.keys()
            for index, part in listing.parts.items():
                self._add_part(index, *part)
        self.count = len(self._indices) + sum(map(len, self._in_splits.values()))

    def _add_part(self, index: Any, kind: str, inner_index: Hashable) -> None:
        concat = self._inner
        if isinstance(concat, ConcatDataset) and type(index) is int and 0 <= index < len(concat):
            position = bisect.bisect_right(concat.cumulative_sizes, index)
            member = concat.datasets[position]
            if isinstance(member, Subset) and type(indices.past_subsets(member)).__name__ == kind:
                for other, each in enumerate(concat.datasets):
                    if indices.past_subsets(each) is indices.past_subsets(member):
                        self._in_splits.setdefault(other, set()).add(inner_index)
                return
            if indices.describe(concat, index).get("part") == {"dataset": kind, "index": inner_index}:
                self._indices.add(index)
                return
        self.unmatched += 1

    def among(self, keys: list[Any]) -> list[int]:
        """Return the slots of the keys that are excluded."""
        innermost = keys if self._inner is self._dataset else indices.innermost(self._dataset, keys)
        if not _STORED_AS_THEY_ARE.issuperset(map(type, innermost)):
            innermost = [hashable(indices.plain(index)) for index in innermost]
        found = map(self._is_in_a_split if self._in_splits else self._indices.__contains__, innermost)
        return list(itertools.compress(itertools.count(), found))

    def _is_in_a_split(self, index: Any) -> bool:
        """Say whether an index is excluded, either itself or as a sample of a member that is a Subset."""
        if index in self._indices:
            return True
        ends = self._inner.cumulative_sizes
        if type(index) is not int or (position := bisect.bisect_right(ends, index)) not in self._in_splits:
            return False
        key = index - (ends[position - 1] if position else 0)
        return indices.identity(self._inner.datasets[position], key) in self._in_splits[position]

    def within(self, keys: list[Any]) -> list[int]:
        """Return the excluded slots for a dataset that is given lists of keys.

        It was scanned with lists of one.
        """
        return self.among([[key] for key in keys])
