"""The option `exclude`: take listed samples out of the sampler's indices, before any worker sees them."""

from __future__ import annotations

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...dataset import indices
from ...dataset.exclusion import Exclusion
from ...report import exclusion_lists
from ...report.console import warn
from ...report.exclusion_lists import Listing, Owner
from ...report.redaction import printable
from ...transport.unpacking import Shrunk
from ..fetch_spec import FetchSpec
from ..ranks import has_other_ranks
from ..reporting.loader_record import LoaderRecord, record_of
from .list_matching import lists_for
from .typed_matching import listing_for

_MAX_WAITING = 100_000
_RECENT = 256
NOTHING_LEFT = object()

_matched: dict[tuple[str, ...], set[Owner]] = {}
"""For each set of lists, the datasets in them that some loader of this process has turned out to have."""


@dataclass
class Excluded:
    """The samples that one loader's lists exclude; None until the lists have been read, or without any."""

    exclusion: Exclusion | None = None


def prepare(loader: Any, paths: tuple[str, ...], peers: list[Any], is_its_own: bool, replaces: bool) -> None:
    """Read a loader's lists before its first epoch, and say what they exclude.

    `peers` are the loaders with the same lists. It raises ValueError for a stale list.
    """
    listings, typed_lists = _listings(paths, tuple(map(_version, paths)))
    loader_record = record_of(loader)
    own = lists_for(loader, listings, peers, _matched.setdefault(paths, set()), is_its_own)
    typed = [listing_for(loader, each, peers, is_its_own) for each in typed_lists]
    exclusion = Exclusion(loader.dataset, [*own.values(), *filter(None, typed)])
    loader_record.memory(Excluded).exclusion = exclusion
    inner = indices.past_subsets(loader.dataset)
    if line := _account(exclusion, own, inner is not loader.dataset, replaces or has_other_ranks()):
        warn(printable(f"exclude: {line} ({type(inner).__name__}, built at {loader_record.built_at})"))


def _version(path: str) -> object:
    """Return something that changes when the file does, so that it is then read again."""
    try:
        status = os.stat(path)
    except OSError:  # reading it gives the error
        return None
    return status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=4)
def _listings(paths: tuple[str, ...], versions: object) -> exclusion_lists.Lists:
    return exclusion_lists.read(paths)


def _account(exclusion: Exclusion, listings: dict[Owner, Listing], is_subset: bool, replaces: bool) -> str:
    """Return a line that tells the user what the lists exclude, and what they cannot. It may be empty."""
    parts = []
    if exclusion.count:
        noun = "sample" if exclusion.count == 1 else "samples"
        parts.append(f"{exclusion.count:,} listed {noun} will not be loaded")
    if exclusion.count and replaces:
        parts.append("other samples take their places, also in an evaluation")
    if exclusion.unmatched:
        parts.append(f"{exclusion.unmatched:,} cannot be matched with the members of this ConcatDataset")
    if items := sum(listing.stream_items for listing in listings.values()):
        parts.append(f"{items:,} listed items are of a stream, which cannot step over an item")
    if is_subset and any(listing.indices and not owner.is_inner_size for owner, listing in listings.items()):
        parts.append("the list does not have the whole dataset's size, so a change of that cannot be noticed")
    return "; ".join(parts)


def excluder_for(loader_record: LoaderRecord, spec: FetchSpec) -> Excluder | None:
    """Return a new epoch's excluder, or None if the loader has nothing to exclude."""
    exclusion = loader_record.memory(Excluded).exclusion
    if exclusion and exclusion.count:
        return Excluder(exclusion, spec)
    return None


LookAhead = Callable[[], Iterator[Any]]
"""A function that gives the sampler's coming indices, which will still have their turn."""


class Excluder:
    """The filter that drops or replaces the excluded keys in each of one epoch's indices."""

    def __init__(self, exclusion: Exclusion, spec: FetchSpec) -> None:
        self._exclusion, self._spec = exclusion, spec
        self.spares: deque[Any] = deque(maxlen=_RECENT)
        """A good key from each recent index, to take the place of an excluded one."""

    def kept(self, index: Any, look_ahead: LookAhead) -> Any:
        """Return the index without its excluded keys, or `NOTHING_LEFT` if it is to be dropped."""
        spec = self._spec
        keys, slots, is_list = self._look_at(index)
        if not slots:
            self.spares.extend(keys[-1:])
            is_used_up = spec.auto_collation and not hasattr(index, "__len__")  # such as a generator
            return keys if is_used_up else index
        good = Shrunk(keys)
        good.excluded = len(slots)
        for slot in reversed(slots):
            del good[slot]
        self.spares.extend(good[-1:])
        if spec.policy == "skip" and good:
            return good if spec.auto_collation else list(good)
        if spec.policy == "skip" and not spec.refill_empty:
            return NOTHING_LEFT
        keys = self._replaced(keys.copy(), slots, good, look_ahead)
        return keys if is_list else keys[0]

    def _look_at(self, index: Any) -> tuple[list[Any], list[int], bool]:
        """Return an index's keys, the slots of those that are excluded, and whether it is a list of them."""
        keys = self._spec.keys_in(index)
        if not self._spec.auto_collation and type(index) is list:  # the dataset takes a whole batch's keys
            slots = self._exclusion.within(index)
            if slots:
                return index, slots, True
        return keys, self._exclusion.among(keys), self._spec.auto_collation

    def _replaced(
        self, keys: list[Any], slots: list[int], good: list[Any], look_ahead: LookAhead
    ) -> list[Any]:
        """Put good keys in `slots`: the batch's own first, since another bucket's samples may not stack."""
        spares = good or list(self.spares) or self._first_good_keys(look_ahead)
        if not (good or self._spec.auto_collation) and type(spares[0]) is list and type(keys[0]) is not list:
            spares = [key for spare in spares for key in spare]
        for count, slot in enumerate(slots, 1):
            keys[slot] = spares[-count % len(spares)]
        return keys

    def _first_good_keys(self, look_ahead: LookAhead) -> list[Any]:
        """Look ahead for keys that are not excluded, for when none has come yet."""
        for index in itertools.islice(look_ahead(), _MAX_WAITING):
            keys, slots, _ = self._look_at(index)
            if good := [key for slot, key in enumerate(keys) if slot not in slots]:
                self.spares.extend(good)
                return good
        raise ValueError("exclude: every sample that the sampler gives is excluded")
