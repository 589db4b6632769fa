"""A cleaned log that can be searched whatever happened to its spacing and punctuation."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...forensics.clues import Clue, squash
from .cleaning import EXCEPTION, Line

A_MESSAGE = 250
"""How many letters and digits of an error's message may follow its first line."""
_A_WRAP = 60
_MOST_LINES_IN_EXCERPT = 6


class Hit(NamedTuple):
    """One place in the log where a clue was found.

    `start` and `end` count the letters and digits before it.
    """

    start: int
    end: int
    text: str
    lines: range
    """The indices of the transcript's lines that it lies in."""


class Transcript:
    """A log's text, searchable whatever its spacing, prefixes and line breaks."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines = lines
        squashed = [squash(line.text) for line in lines]
        self._squashed = "".join(squashed)
        self._starts = [0, *itertools.accumulate(map(len, squashed))]
        self._written = "\n".join(line.text for line in lines)
        self._written_starts = [0, *itertools.accumulate(len(line.text) + 1 for line in lines)]
        self._hits: dict[Clue, list[Hit]] = {}

    def find(self, clue: Clue, start: int = 0, end: float = float("inf")) -> list[Hit]:
        """Return the clue's hits that begin in this stretch, in order. Each clue is searched for once."""
        if clue not in self._hits:
            self._hits[clue] = sorted(self._search(clue), key=_start)
        hits = self._hits[clue]
        first = bisect.bisect_left(hits, start, key=_start)
        past_last = bisect.bisect_left(hits, end, key=_start)
        return hits[first:past_last]

    def within(self, hit: Hit, *clues: Clue) -> bool:
        """Say whether one of the clues begins inside the hit."""
        return any(self.find(clue, hit.start, hit.end) for clue in clues)

    def before(self, hit: Hit, clue: Clue, reach: int) -> list[Hit]:
        """Return the clue's hits among the `reach` letters and digits before a hit."""
        return self.find(clue, hit.start - reach, hit.start)

    def around(self, hit: Hit, clue: Clue, reach: int) -> list[Hit]:
        """Return the clue's hits inside a hit, or at most `reach` letters and digits away from it."""
        return self.find(clue, hit.start - reach, hit.end + reach)

    def whole_line(self, index: int) -> Hit:
        return Hit(
            self._starts[index], self._starts[index + 1], self.lines[index].text, range(index, index + 1)
        )

    @functools.cached_property
    def exceptions(self) -> list[Hit]:
        """The lines that name an exception, as the last line of a traceback does."""
        named = [bool(EXCEPTION.match(line.text)) for line in self.lines]
        hits = []
        for index, line in enumerate(self.lines):
            if named[index]:
                hits.append(self.whole_line(index))
            elif " " not in line.text and named[index + 1 : index + 2] == [False]:
                # The line may have been wrapped inside the exception's name.
                rest = self.whole_line(index + 1)
                if EXCEPTION.match(joined := line.text + rest.text):
                    hits.append(Hit(self._starts[index], rest.end, joined, range(index, index + 2)))
        return hits

    @property
    def is_excerpt(self) -> bool:
        """Whether the log is only a few lines. Someone chose those, so they are about the failure."""
        return 0 < len(self.lines) <= _MOST_LINES_IN_EXCERPT

    def everything(self) -> Hit:
        """Return the whole log as one hit."""
        return Hit(0, len(self._squashed), self._written, range(len(self.lines)))

    def raised(self, clue: Clue) -> list[Hit]:
        """Return the clue's hits in the messages of exceptions.

        This is for wordings that healthy runs print too, as warnings or as errors that they handle.
        """
        if self.is_excerpt and not self.exceptions:
            return self.find(clue)
        return [hit for error in self.exceptions for hit in self.find(clue, error.start, error.end + _A_WRAP)]

    def _search(self, clue: Clue) -> list[Hit]:
        hits = [
            Hit(*found.span(), found[0], _lines_of(found, self._starts))
            for pattern in clue.phrases
            for found in pattern.finditer(self._squashed)
        ]
        for found in clue.line.finditer(self._written) if clue.line else ():
            lines = _lines_of(found, self._written_starts)
            hits.append(Hit(self._starts[lines.start], self._starts[lines.stop], found[0], lines))
        return hits


def _start(hit: Hit) -> int:
    return hit.start


def _lines_of(found: re.Match[str], starts: list[int]) -> range:
    return range(bisect.bisect(starts, found.start()) - 1, bisect.bisect(starts, found.end() - 1))
