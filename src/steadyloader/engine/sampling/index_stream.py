"""One epoch's indices, on their way from the sampler to the workers.

    sampler ── draw ──► held ── exclude, freeze ──► ahead ── pull ──► the schedule
               counted                                       numbered and remembered

An index is *drawn* from the sampler, and *pulled* from here. Usually both happen in one call. It waits in
`held` if it was drawn only to be looked at, and in `ahead` if it was needed early for its substitutes.
Whatever else has to follow the sampler is an `IndexWatcher`.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import marshal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from ...system.signal_handlers import raise_if_from_a_handler
from ..state.fingerprint import fingerprint_of
from .excluding import NOTHING_LEFT, Excluder

_RECALLED = 32
_MAX_LOOK_AHEAD = 1024


class IndexWatcher:
    """A listener to a stream's sampler. A subclass overrides what it needs."""

    def before_drawing(self, drawn: int) -> None:
        """Note that the sampler, which has given `drawn` indices, is about to be asked for another."""

    def after_drawing(self, drawn: int) -> None:
        """Note that the sampler has been asked. `drawn` is unchanged if it has ended or raised."""

    def after_excluding(self) -> None:
        """Note that one more index is fit to be pulled."""


class IndexMark(NamedTuple):
    """What a stream has to be told, besides its sampler's position, to go on from a checkpoint."""

    pulled: int
    ahead: Sequence[Any] = ()
    opening: Sequence[Any] = ()
    """The epoch's first indices, from which substitutes are taken."""
    recent: Sequence[Any] = ()
    """The latest indices, from which substitutes are taken too."""
    spares: Sequence[Any] | None = None
    """The keys that take the place of excluded ones; None if nothing is excluded."""

    def converted(self, convert: Callable[[Any], Any]) -> IndexMark:
        """Return this mark with each index in another form, such as packed."""
        return self._replace(
            ahead=list(map(convert, self.ahead)),
            opening=list(map(convert, self.opening)),
            recent=list(map(convert, self.recent)),
        )


def chained_digest(digest: int, index: Any) -> int:
    """Return the digest of a run of indices, given that of all but the last."""
    try:
        data = marshal.dumps(index, 2)
    except ValueError:
        data = marshal.dumps(fingerprint_of(index), 2)
    return xxhash.xxh3_64_intdigest(data, digest)


def digest_of_first(count: int, indices: Iterator[Any]) -> int:
    digest = 0
    for index in itertools.islice(indices, count):
        digest = chained_digest(digest, index)
    return digest


class IndexStream:
    """The sampler's indices for one epoch, without excluded keys, and with a memory for substitutes."""

    def __init__(
        self,
        indices: Iterator[Any],
        freeze: Callable[[Any], Any],
        keys_of: Callable[[Any], list[Any]],
        window: int = 0,
        excluder: Excluder | None = None,
        is_batched: bool = True,
    ) -> None:
        """Wrap the sampler's iterator, `indices`.

        `freeze` makes an index safe from a sampler that reuses it, and `keys_of` lists the keys in a frozen
        index. `window` is the most indices that can be pulled and not yet handed over.
        """
        self.indices = indices
        """The sampler's own iterator."""
        self._freeze, self._keys_of = freeze, keys_of
        self._excluder, self._is_batched = excluder, is_batched
        self.watchers: list[IndexWatcher] = []
        self.is_tracked = False
        """Whether a checkpoint may need `digest` and `is_exhausted`, which are otherwise not kept."""
        self.drawn = self.digest = self.pulled = 0
        self.is_exhausted = False
        """Whether the sampler is asked no more. torch asks again, and one that rewinds itself runs again."""
        self.may_have_lost_one = False
        """Whether an exception has ended a look ahead, and with it perhaps the sampler's generator."""
        self.held: deque[Any] = deque()
        self._ahead: deque[Any] = deque()
        self._opening: list[Any] = []
        self._recent: deque[Any] = deque(maxlen=window + 1 + _RECALLED)
        self._has_ended_early = False
        self._early_error: Exception | None = None

    # Pulling

    def pull(self) -> tuple[int, Any]:
        """Return the next index, frozen, with its number. It raises StopIteration at the end."""
        if self._early_error:
            self._raise_early_error()
        index = self._ahead.popleft() if self._ahead else self._produce()
        self._recent.append(index)
        if self.pulled == len(self._opening) < _RECALLED:
            self._opening.append(index)
        self.pulled += 1
        return self.pulled - 1, index

    def pull_early(self) -> tuple[int, Any] | None:
        """Pull sooner than torch would. Return None at the end, or at an error, which waits for `pull`."""
        if self._has_ended_early or self._early_error:
            return None
        try:
            return self.pull()
        except StopIteration:
            self._has_ended_early = True
        except Exception as error:
            raise_if_from_a_handler(error)
            self._early_error = error
        return None

    def put_back(self, frozen: Sequence[Any]) -> None:
        """Undo the latest pulls, so that the next ones give those indices again."""
        self.pulled -= len(frozen)
        del self._opening[self.pulled :]
        for _ in range(min(len(frozen), len(self._recent))):  # a checkpoint may not have kept them
            self._recent.pop()
        self._ahead.extendleft(reversed(frozen))

    def rebatch(self, rebatched: Callable[[list[Any], Iterator[Any]], Iterator[Any]]) -> None:
        """Go on with what `rebatched` makes of the keys that wait here, and of the sampler's rest."""
        if not self._ahead:
            return
        keys = [key for index in self._ahead for key in self._keys_of(index)]
        keys += [key for index in self.held for key in index]
        self.indices, self.is_exhausted = rebatched(keys, self.indices), False
        self._ahead.clear()
        self.held.clear()

    def _raise_early_error(self) -> None:
        try:
            raise self._early_error  # type: ignore[misc]
        finally:
            self._early_error = None

    def _produce(self) -> Any:
        """Return the next index that has something left after exclusion, frozen."""
        while True:
            index = self.held.popleft() if self.held else self.draw()
            if self._excluder:
                index = self._excluder.kept(index, self._coming)
            if index is not NOTHING_LEFT:
                break
        for watcher in self.watchers:
            watcher.after_excluding()
        return self._freeze(index)

    # Drawing

    def draw(self) -> Any:
        """Ask the sampler for an index. Unless the caller passes that on, it is skipped."""
        if self.is_exhausted:
            raise StopIteration
        for watcher in self.watchers:
            watcher.before_drawing(self.drawn)
        try:
            index = next(self.indices)
            if self.is_tracked:
                self.digest = chained_digest(self.digest, index)
            self.drawn += 1
        except StopIteration:
            self.is_exhausted = self.is_tracked
            raise
        finally:
            for watcher in self.watchers:
                watcher.after_drawing(self.drawn)
        return index

    def skip_to(self, drawn: int) -> None:
        """Throw indices away until the sampler has given so many, or has ended."""
        with contextlib.suppress(StopIteration):
            while self.drawn < drawn:
                self.draw()

    def hold_one(self) -> None:
        """Make the sampler give its next index now, if it has one. That index still has its turn."""
        with contextlib.suppress(StopIteration):
            self.held.append(copy.copy(self.draw()))

    def _coming(self) -> Iterator[Any]:
        """Yield the sampler's coming indices, and hold each for its turn."""
        for position in itertools.count():
            if position == len(self.held):
                try:
                    index = self.draw()
                except StopIteration:
                    return
                self.held.append(list(index) if self._is_batched else index)
            yield self.held[position]

    # Substitutes for bad samples

    def substitutes(self, number: int, page: int) -> list[Any] | None:
        """Return a page of other keys from this sampler for the batch `number`, or None after the last page.

        They depend on the sampler alone, not on timing. The first page looks back. Only later
        pages look ahead, since pulling early can change what a sampler gives.
        """
        if page == 0:
            return self._keys_before(number)
        if page > _MAX_LOOK_AHEAD or self.may_have_lost_one:
            return None
        self.may_have_lost_one = True
        try:
            while number + page >= self.pulled + len(self._ahead):
                self._ahead.append(self._produce())
        except StopIteration:
            self.is_exhausted = True
            self.may_have_lost_one = False
            return None
        self.may_have_lost_one = False
        index = self._recall(number + page)
        if index is None:
            return []
        return self._keys_of(index)

    def _keys_before(self, number: int) -> list[Any]:
        """Return a few keys from each of the latest batches before that one, and from the epoch's first."""
        latest = range(number - 1, max(number - 1 - _RECALLED, -1), -1)
        first = range(min(number - _RECALLED, _RECALLED))
        recalled = [self._recall(earlier) for earlier in (*latest, *first)]
        batches = [self._keys_of(index) for index in recalled if index is not None]
        keys = []
        for batch in batches:
            keys += batch[: max(_RECALLED // len(batches), 1)]
        return keys

    def _recall(self, number: int) -> Any:
        """Return the index with that number, or None if it has been forgotten."""
        if number >= self.pulled:
            return self._ahead[number - self.pulled]
        if number >= self.pulled - len(self._recent):
            return self._recent[number - self.pulled]
        if number < len(self._opening):
            return self._opening[number]
        return None

    # Checkpoints

    def mark(self, with_substitutes: bool) -> IndexMark:
        """Return what `seek` needs. The indices for substitutes are large, and of use only to skip."""
        spares = list(self._excluder.spares) if self._excluder else None
        if not with_substitutes:
            return IndexMark(self.pulled, list(self._ahead), spares=spares)
        return IndexMark(self.pulled, list(self._ahead), list(self._opening), list(self._recent), spares)

    def seek(self, mark: IndexMark) -> None:
        """Go on from a mark, with a sampler that has been brought to the same position."""
        self.pulled = mark.pulled
        self._opening = list(mark.opening)
        self._ahead = deque(mark.ahead)
        self._recent.extend(mark.recent)
        if self._excluder:
            self._excluder.spares.extend(mark.spares or ())
