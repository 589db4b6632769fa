"""The option `exclude`: take listed samples out of the sampler's indices, before any worker sees them."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..dataset import indices
from ..dataset.exclusion import Exclusion
from ..report import exclusion_lists
from ..report.console import warn
from ..report.exclusion_lists import Listing, Owner
from ..report.redaction import printable
from ..transport.unpacking import Shrunk
from .fetch_spec import FetchSpec
from .list_matching import lists_for
from .loader_history import LoaderHistory, history_of
from .ranks import has_other_ranks

_MAX_WAITING = 100_000
_RECENT = 256

_matched: dict[tuple[str, ...], set[Owner]] = {}
"""By the lists, the datasets in them that some loader of this process has turned out to have."""


def prepare(loader: Any, paths: tuple[str, ...], peers: list[Any], is_its_own: bool, replaces: bool) -> None:
    """Before its first epoch. `peers` have the same lists. Raises ValueError for a stale list."""
    listings, history = _listings(paths, tuple(map(_version, paths))), history_of(loader)
    own = lists_for(loader, listings, peers, _matched.setdefault(paths, set()), is_its_own)
    history.exclusion = Exclusion(loader.dataset, list(own.values()))
    inner = indices.past_subsets(loader.dataset)
    if line := _account(history.exclusion, own, inner is not loader.dataset, replaces or has_other_ranks()):
        warn(printable(f"exclude: {line} ({type(inner).__name__}, built at {history.built_at})"))


def _version(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:  # reading it gives the error
        return None
    return status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=4)
def _listings(paths: tuple[str, ...], versions: object) -> dict[Owner, Listing]:
    return exclusion_lists.read(paths)


def _account(exclusion: Exclusion, listings: dict[Owner, Listing], is_subset: bool, replaces: bool) -> str:
    parts = [f"{exclusion.count:,} listed sample{'s' * (exclusion.count != 1)} will not be loaded"]
    parts *= bool(exclusion.count)
    if exclusion.count and replaces:
        parts.append("other samples take their places, also in an evaluation")
    if exclusion.unmatched:
        parts.append(f"{exclusion.unmatched:,} cannot be matched with the members of this ConcatDataset")
    if items := sum(listing.stream_items for listing in listings.values()):
        parts.append(f"{items:,} listed items are of a stream, which cannot step over an item")
    if is_subset and any(listing.indices and not owner.is_inner_size for owner, listing in listings.items()):
        parts.append("the list does not have the whole dataset's size, so a change of that cannot be noticed")
    return "; ".join(parts)


def without_excluded(sampler: Iterator[Any], history: LoaderHistory, spec: FetchSpec) -> Iterator[Any]:
    exclusion = history.exclusion
    return Excluding(sampler, exclusion, spec) if exclusion and exclusion.count else sampler


class Excluding:
    """The sampler's indices, with excluded keys dropped or replaced. A generator would end at an error."""

    def __init__(self, sampler: Iterator[Any], exclusion: Exclusion, spec: FetchSpec) -> None:
        self._sampler, self._exclusion, self._spec = sampler, exclusion, spec
        self.ahead: deque[Any] = deque()
        self.recent: deque[Any] = deque(maxlen=_RECENT)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        spec = self._spec
        while True:
            index = self.ahead.popleft() if self.ahead else next(self._sampler)
            keys, slots, is_list = self._look_at(index)
            if not slots:
                self.recent.extend(keys[-1:])
                return keys if spec.auto_collation and not hasattr(index, "__len__") else index
            good = Shrunk(keys)
            good.excluded = len(slots)
            for slot in reversed(slots):
                del good[slot]
            self.recent.extend(good[-1:])
            if spec.policy == "skip" and good:
                return good if spec.auto_collation else list(good)
            if spec.policy != "skip" or spec.refill_empty:
                keys = self._replaced(keys.copy(), slots, good)
                return keys if is_list else keys[0]

    def _look_at(self, index: Any) -> tuple[list[Any], list[int], bool]:
        """Its keys, the slots of those that are excluded, and whether it is a list of them."""
        keys = self._spec.keys_in(index)
        if not self._spec.auto_collation and type(index) is list and (slots := self._exclusion.within(index)):
            return index, slots, True
        return keys, self._exclusion.among(keys), self._spec.auto_collation

    def _replaced(self, keys: list[Any], slots: list[int], good: list[Any]) -> list[Any]:
        """The batch's own samples come first: a bucketing sampler's other batches may not stack with it."""
        spares = good or list(self.recent) or self._first_good_keys()
        if not (good or self._spec.auto_collation) and type(spares[0]) is list and type(keys[0]) is not list:
            spares = [key for spare in spares for key in spare]
        for count, slot in enumerate(slots, 1):
            keys[slot] = spares[-count % len(spares)]
        return keys

    def _first_good_keys(self) -> list[Any]:
        for index in self._sampler:
            index = self._spec.keys_in(index) if self._spec.auto_collation else index
            self.ahead.append(index)
            keys, slots, _ = self._look_at(index)
            if good := [key for slot, key in enumerate(keys) if slot not in slots]:
                self.recent.extend(good)
                return good
            if len(self.ahead) > _MAX_WAITING:
                break
        raise ValueError("exclude: every sample that the sampler gives is excluded")
