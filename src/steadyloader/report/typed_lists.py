"""Read a list of samples that a person has typed, or saved from a spreadsheet."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from .reading import BadReport

_LOADER = re.compile(r"loader\s*:\s*(.+)", re.IGNORECASE)
_INDEX = re.compile(r"(?:(?:sample|index)\s+)?\+?(\d{1,18})(?:\.0+)?", re.IGNORECASE)
_HEADING = re.compile(r"samples?|index|indices", re.IGNORECASE)


class TypedList(NamedTuple):
    """Indices for one loader, which are those that reports show: past any Subset."""

    file: str
    loader: str | None
    """The selector of the loader that it is for, if it says."""
    indices: frozenset[int]


def parse(lines: Iterable[str], file: str) -> list[TypedList]:
    """Return a list for each `loader:` line, and one for the indices before the first. Raises BadReport."""
    sections: dict[str | None, set[int]] = {}
    loader = None
    for number, line in enumerate(lines, 1):
        # What stands around a value in a list, a table or a pasted line.
        text = line.partition("#")[0].replace("\ufeff", "").strip().strip(",;").strip().strip("\"'").strip()
        if match := _INDEX.fullmatch(text):
            sections.setdefault(loader, set()).add(int(match[1]))
        elif match := _LOADER.fullmatch(text):
            loader = match[1]
        elif text and not _HEADING.fullmatch(text):
            raise BadReport(
                f"{file} is no result or report, and its line {number} is no index: {text[:60]!r}. "
                "Give one whole number on each line, and begin a comment with #"
            )
    return [TypedList(file, loader, frozenset(indices)) for loader, indices in sections.items()]
