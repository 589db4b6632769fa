"""The sampler's indices for one epoch, with a short memory from which to draw substitutes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

_RECALLED = 32
_MAX_LOOK_AHEAD = 1024


class SamplerReader:
    """The sampler's iterator for one epoch, with a memory of its first and latest indices."""

    def __init__(
        self,
        indices: Iterator[Any],
        window: int,
        pack_index: Callable[[Any], Any],
        keys_of: Callable[[Any], list[Any]],
    ) -> None:
        """`keys_of` lists the samples in a packed index."""
        self._indices, self._freeze, self._keys_of = indices, pack_index, keys_of
        self._opening: list[Any] = []
        self._recent: deque[Any] = deque(maxlen=window + 1 + _RECALLED)
        self._ahead: deque[Any] = deque()
        self.pulled = 0
        self.was_cut_short = False
        """Whether an exception ended a look ahead, and with it perhaps the sampler's generator."""

    def pull(self) -> tuple[int, Any]:
        """The next index, packed, with its number. Raises StopIteration at the end."""
        index = self._ahead.popleft() if self._ahead else self._freeze(next(self._indices))
        self._recent.append(index)
        if self.pulled == len(self._opening) < _RECALLED:
            self._opening.append(index)
        self.pulled += 1
        return self.pulled - 1, index

    def substitutes(self, number: int, page: int) -> list[Any] | None:
        """Other samples from this sampler for the batch `number`; None when there are no more.

        They depend on the sampler alone, not on timing. The first page looks back. Only later
        pages look ahead, since pulling early can change what a sampler gives.
        """
        if page == 0:
            earlier = [
                *range(number - 1, max(number - 1 - _RECALLED, -1), -1),
                *range(min(number - _RECALLED, _RECALLED)),
            ]
            batches = [self._keys_of(index) for n in earlier if (index := self._recall(n)) is not None]
            return [key for keys in batches for key in keys[: max(_RECALLED // len(batches), 1)]]
        if page > _MAX_LOOK_AHEAD or self.was_cut_short:
            return None
        self.was_cut_short = True
        try:
            while number + page >= self.pulled + len(self._ahead):
                self._ahead.append(self._freeze(next(self._indices)))
        except StopIteration:
            self._indices = iter(())  # a sampler that rewinds itself would run again
            self.was_cut_short = False
            return None
        self.was_cut_short = False
        index = self._recall(number + page)
        return [] if index is None else self._keys_of(index)

    def memory(self, with_substitutes: bool) -> dict[str, Any]:
        """Its indices are packed."""
        earlier = {"opening": list(self._opening), "recent": list(self._recent)} if with_substitutes else {}
        return {"pulled": self.pulled, "ahead": list(self._ahead), "opening": [], "recent": [], **earlier}

    def remember(self, memory: dict[str, Any]) -> None:
        self.pulled, self._opening, self._ahead = memory["pulled"], memory["opening"], deque(memory["ahead"])
        self._recent.extend(memory["recent"])

    def _recall(self, number: int) -> Any:
        if number >= self.pulled:
            return self._ahead[number - self.pulled]
        if number >= self.pulled - len(self._recent):
            return self._recent[number - self.pulled]
        return self._opening[number] if number < len(self._opening) else None
