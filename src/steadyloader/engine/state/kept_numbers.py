"""Find the counters and cursors that loading moves in a dataset, by what the same load changes each time.

A flag, a process id or the key of a cache stays put once the load has been made. A number that moves again
holds the worker's history, which a new worker lacks. Only the user's own objects and datasets count: a
library's client may count its requests.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import numbers
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...system.signal_handlers import suppress_faults
from . import object_walk
from .fingerprint import fingerprint_of

_MOST_FIELDS = 64
_MOST_ENTRIES = 5_000_000
_QUICK_ENTRIES = 100_000
_WHOLE = 1 << 16
"""The detail at which a fingerprint reads all of such an array."""
_SIZED = (list, dict, set, deque)


class Look(NamedTuple):
    """What a dataset kept at one moment, by path."""

    numbers: dict[str, float]
    lengths: dict[str, int]
    tables: dict[str, Any]
    """A copy of each list, dict or array of whole numbers."""
    places: dict[str, object]
    """The position in each of its files and iterators, and the hash of each table that others may edit."""


def look(roots: dict[str, Any], is_quick: bool = False) -> Look:
    """Record the numbers, lengths, tables and positions that the user's objects hold now."""
    found = Look({}, {}, {}, {})
    most_entries = _QUICK_ENTRIES if is_quick else _MOST_ENTRIES
    with suppress_faults():  # such as another thread changing a container under the walk
        for place in object_walk.walk(roots, with_data=True, is_quick=is_quick):
            if place.is_the_users:
                path, value = place.path, place.value
                found.numbers.update((path + step, number) for step, number in _numbers_in(value))
                table = _copy_of_table(value, most_entries)
                if table is not None:
                    found.tables[path] = table
                if issubclass(type(value), _SIZED):
                    found.lengths[path] = len(value)
                elif hasattr(type(value), "__next__"):
                    found.places[path] = _place_in(value)
                elif table is None and type(value) is torch.Tensor:
                    found.places[path] = _hash_of_tensor(value, most_entries)
    return found


def counters(*looks: Look) -> list[str]:
    """Return the paths of the counters that moved between the last two looks, each after the same load.

    A float may be a timer, so it must have moved just as far between the two before.
    """
    *_, before, after = looks
    moved = [path for path, number in after.numbers.items() if before.numbers.get(path, number) != number]
    used_up = [path for path, length in after.lengths.items() if length < before.lengths.get(path, 0)]
    edited = [path for path, table in after.tables.items() if _was_edited(before.tables.get(path), table)]
    counts = [path for path in moved if _is_a_count([each.numbers.get(path) for each in looks])]
    return list(dict.fromkeys(map(object_walk.without_keys, [*edited, *counts, *used_up])))


def cursors(before: Look, after: Look) -> list[str]:
    """Return the places that may have moved on. They matter only if the data has changed too."""
    moved = (path for path, place in after.places.items() if before.places.get(path) != place)
    return list(map(object_walk.without_keys, moved))


def _copy_of_table(value: Any, most: int) -> Any:
    """Copy or hash a table of at most `most` whole numbers. Returns None for anything else.

    Bytes are left out, since they are often a picture that is decoded into the same place.
    """
    if issubclass(type(value), dict):
        is_of_numbers = 0 < dict.__len__(value) <= most and type(next(iter(dict.values(value)))) is int
        return dict(dict.items(value)) if is_of_numbers else None
    if type(value) is list:
        return value.copy() if 0 < len(value) <= most and type(value[0]) is int else None
    if type(value) is torch.Tensor:
        digest = _hash_of_tensor(value, most)
        return None if digest is None or value.is_shared() else [digest]
    if type(value).__module__ == "numpy" and type(value).__name__ == "ndarray":
        is_of_numbers = value.dtype.kind in "iu" and value.itemsize > 1 and _is_private(value)
        return [hash(fingerprint_of([value], _WHOLE))] if is_of_numbers and value.size <= most else None
    return None


def _hash_of_tensor(tensor: torch.Tensor, most: int) -> int | None:
    is_of_numbers = tensor.dtype in (torch.int16, torch.int32, torch.int64)
    is_readable = tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() <= most
    return hash(fingerprint_of([tensor], _WHOLE)) if is_of_numbers and is_readable else None


def _is_private(array: Any) -> bool:
    """Say whether an array's memory is this process's own. An unpickled one's is a bytes object."""
    while hasattr(array, "base") and array.base is not None:
        array = array.base
    if type(array) is memoryview:
        array = array.obj
    return type(array) in (bytes, bytearray) or type(array).__name__ == "ndarray"


def _was_edited(before: Any, after: Any) -> bool:
    """Say whether a number in a table has changed. A list that has grown is only a cache or a buffer."""
    if type(before) is dict and type(after) is dict:
        return any(type(number) is int and after.get(key, number) != number for key, number in before.items())
    if type(before) is not list or len(before) != len(after):
        return False
    return any(type(one) is int and one != other for one, other in zip(before, after, strict=True))


def _is_a_count(values: list[Any]) -> bool:
    """Say whether a number that took these values counts: it is an integer, or moves in equal steps."""
    if isinstance(values[-1], int):
        return True
    if len(values) < 3 or None in values:
        return False
    return math.isclose(values[-1] - values[-2], values[-2] - values[-3], rel_tol=1e-3)


def _numbers_in(value: Any) -> Iterator[tuple[str, float]]:
    if type(value) is itertools.count:
        yield "", hash(repr(value))
    elif issubclass(type(value), dict) and dict.__len__(value) <= _MOST_FIELDS:
        fields = ((key, item) for key, item in dict.items(value) if type(key) is str)
        yield from ((f"[{key!r}]", item) for key, item in fields if type(item) in (int, float))
    elif type(value) in (int, float):
        yield "", value
    elif type(value).__module__ == "numpy" and isinstance(value, numbers.Real):
        yield "", value.item()  # type: ignore[attr-defined]
    elif type(value) is torch.Tensor and value.numel() == 1 and value.is_cpu and not value.is_shared():
        yield "", value.item()


def _place_in(iterator: Any) -> object:
    """Return the position of a file or iterator. Where that cannot be told, it equals nothing else."""
    if isinstance(iterator, io.IOBase):
        if iterator.closed or not iterator.readable():
            return None
        with contextlib.suppress(OSError):  # a pipe, or a text file that is being iterated
            return iterator.tell()
    return object()
