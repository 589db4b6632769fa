"""Open stored reports. They are data: nothing in them is executed or unpickled."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .decoding import as_text
from .incident import FORMAT, Incident

SCAN_FORMAT = 1
BATCHES_FORMAT = 1
_MOST_DAMAGED_NAMED = 10
_REQUIRED = ("cause", "confidence", "action")
_TYPES: dict[str, type] = {
    **dict.fromkeys((*_REQUIRED, "signal", "summary", "done", "advice", "time"), str),
    **dict.fromkeys(("sample", "evidence", "worker", "loader", "environment", "replay"), dict),
    "tested": list,
    "epoch": int,
    "format": int,
}


class BadReport(ValueError):
    """A report cannot be used. The message says which file, and what is wrong with it."""


class Entry(NamedTuple):
    """A stored incident, with the place that it was read from."""

    incident: Incident
    file: str
    line: int


class Reading:
    """The incidents of some files, read as they are asked for. It can be iterated once."""

    def __init__(self, files: Iterable[tuple[str, Iterable[str]]]) -> None:
        """Take the name and the lines of each file."""
        self._files = files
        self.damaged: list[str] = []
        """The file and number of the first lines that are no incident, such as one torn by a kill."""
        self.damaged_count = 0

    def __iter__(self) -> Iterator[Entry]:
        for name, lines in self._files:
            for number, line in enumerate(lines, 1):
                if incident := parse(line, name):
                    yield Entry(incident, name, number)
                elif line.strip():
                    self.damaged_count += 1
                    if len(self.damaged) < _MOST_DAMAGED_NAMED:
                        self.damaged.append(f"{name}:{number}")


def parse(line: str, file: str = "the report") -> Incident | None:
    """Return the incident in a line, or None if it has none. Raises BadReport if its format is newer."""
    try:
        record: Any = json.loads(line.lstrip("\ufeff"))  # `cat` leaves each file's byte-order mark in place
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or not all(record.get(name) for name in ("format", *_REQUIRED)):
        return None
    given = {name: value for name, value in record.items() if value is not None}
    if isinstance(given["format"], int) and given["format"] > FORMAT:
        raise BadReport(f"{file} has format {given['format']}, which needs a newer steadyloader")
    if not all(isinstance(given[name], kind) for name, kind in _TYPES.items() if name in given):
        return None
    return Incident.from_dict(given)


def read_incidents(path: str) -> Reading:
    """Return the incidents of a report, or of all in a folder. Iterating may raise OSError or BadReport."""
    if os.path.isdir(path):
        names = sorted(glob.glob(os.path.join(glob.escape(path), "*.jsonl")))
    else:
        names = [path]
    return Reading((name, _lines(name)) for name in names)


def _lines(name: str) -> Iterator[str]:
    with as_text(open(name, "rb")) as file:
        yield from file
