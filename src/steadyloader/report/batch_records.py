"""Open batch records. They are data: nothing in them is executed or unpickled.

A record is a file of JSON lines: a header, and then for each epoch a line that says how it was loaded,
followed by a line for each of its batches. A `step-failed` incident has such lines for the last few.
"""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .decoding import as_text
from .reading import BadReport

FORMAT, KIND = 1, "batch-record"
HEADER = {"format": FORMAT, "kind": KIND}
FOLDER = "batches"
"""The folder of the records, inside that of the reports."""

_NUMBER_OF_A_BATCH = re.compile(r'\{"batch":(\d{1,18}),')
_MOST_ITEMS = 1 << 24
_NOTHING = type(None)
_OF_AN_EPOCH: dict[str, Any] = {
    **dict.fromkeys(("epoch", "rank", "world_size", "workers", "workers_epoch", "resumed_at"), int),
    **dict.fromkeys(("is_stream", "is_batched", "refill_empty"), bool),
    **dict.fromkeys(("process", "policy", "fingerprints"), str),
    "time": (int, float),
    **dict.fromkeys(("base_seed", "shared_seed", "dataset_epoch"), (int, _NOTHING)),
    "loader": dict,
}
_OF_A_LOADER: dict[str, Any] = {"number": int, "dataset": str, "built_at": (str, _NOTHING), "built_in": list}
_OF_A_BATCH: dict[str, Any] = {
    "batch": int,
    **dict.fromkeys(("keys", "fingerprint"), list),
    **dict.fromkeys(("worker", "seed", "from", "size", "excluded", "position", "count"), (int, _NOTHING)),
    **dict.fromkeys(("indices", "slots", "crashing", "redrawn", "item_keys"), (list, _NOTHING)),
    **dict.fromkeys(("states", "start_states"), (dict, _NOTHING)),
}


@dataclass
class RecordedEpoch:
    """Some of the batches of one epoch of one loader, in one process."""

    line: dict[str, Any]
    batches: list[dict[str, Any]] = field(default_factory=list)
    last: int = -1
    """The number of its last batch, which may not be among `batches`."""


def files_at(path: str) -> list[str]:
    """Return the records in a folder, or beside a report, or the path itself if it is a record."""
    if not os.path.isdir(path):
        if _has_a_header(path):
            return [path]
        return sorted(glob.glob(os.path.join(glob.escape(os.path.dirname(path)), FOLDER, "*.jsonl")))
    pattern = os.path.join(glob.escape(path), "*.jsonl")
    inside = os.path.join(glob.escape(path), FOLDER, "*.jsonl")
    return sorted([*filter(_has_a_header, glob.glob(pattern)), *glob.glob(inside)])


def _has_a_header(path: str) -> bool:
    with as_text(open(path, "rb")) as file:
        return f'"{KIND}"' in file.readline(200)


def read(path: str, first: int, last: int) -> list[RecordedEpoch]:
    """Return a record's epochs, each with its batches from `first` to `last`. Raises BadReport or OSError."""
    with as_text(open(path, "rb")) as file:
        return epochs_in(_parsed(file, first, last, path), path)


def _parsed(lines: Iterable[str], first: int, last: int, path: str) -> Iterator[Any]:
    """Yield each line's value, but only the number of a batch that is not wanted: there may be millions."""
    for count, line in enumerate(lines, 1):
        is_whole = line.endswith("\n")
        known = _NUMBER_OF_A_BATCH.match(line)
        if known and is_whole and not first <= int(known[1]) <= last:
            yield int(known[1])
        elif line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                if is_whole:
                    raise BadReport(f"{path} is damaged at line {count}") from None
                return  # a kill has torn the last line
            number = value.get("batch") if isinstance(value, dict) else None
            yield number if type(number) is int and not first <= number <= last else value


def epochs_in(values: Iterable[Any], source: str) -> list[RecordedEpoch]:
    """Gather a record's lines by epoch. Raises BadReport if they are damaged, or of a newer format."""
    values = iter(values)
    header: Any = next(values, HEADER)
    if not isinstance(header, dict) or header.get("kind") != KIND or type(header.get("format")) is not int:
        raise BadReport(f"{source} is damaged: it does not begin as a record of batches does")
    if header["format"] > FORMAT:
        raise BadReport(f"{source} has format {header['format']}, which needs a newer steadyloader")
    epochs: list[RecordedEpoch] = []
    for value in values:
        if type(value) is int and epochs:
            epochs[-1].last = value
        elif _is_an_epoch(value):
            epochs.append(RecordedEpoch(value))
        elif epochs and _is_a_batch(value, epochs[-1].line):
            epochs[-1].batches.append(value)
            epochs[-1].last = value["batch"]
        else:
            place = f"after batch {epochs[-1].last}" if epochs and epochs[-1].last >= 0 else "near its start"
            raise BadReport(f"{source} is damaged {place}")
    return epochs


def _has(value: Any, types: Mapping[str, Any]) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(name), kind) for name, kind in types.items())


def _is_an_epoch(value: Any) -> bool:
    return _has(value, _OF_AN_EPOCH) and _has(value["loader"], _OF_A_LOADER)


def _is_a_batch(value: Any, epoch: Mapping[str, Any]) -> bool:
    if not _has(value, _OF_A_BATCH) or "worker" not in value:
        return False
    if any(part is None for name, part in value.items() if name in _OF_A_BATCH and name != "worker"):
        return False
    if not all(type(part) is int for part in value["fingerprint"]):
        return False
    if epoch["is_stream"]:
        return bool(value.get("position", -1) >= 0 and 0 < value.get("count", 0) <= _MOST_ITEMS)
    count = len(value["keys"])
    slots = [*value.get("slots", ()), *value.get("crashing", ()), *value.get("redrawn", ())]
    return (
        "position" not in value
        and all(map(_is_a_key, value["keys"]))
        and all(type(slot) is int and 0 <= slot < count for slot in slots)
        and len(value.get("indices", value["keys"])) == count
        and 0 <= value.get("size", count) <= count
    )


def _is_a_key(value: Any) -> bool:
    if isinstance(value, dict):
        return "described" in value or isinstance(value.get("literal"), str)
    return isinstance(value, int | str | list)
