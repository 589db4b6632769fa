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

from ...forensics.attributes import cached_by_class
from . import object_walk
from .object_walk import Kind, Place

_MOST_FIELDS = 64
_SIZED = (list, dict, set, deque)


class Look(NamedTuple):
    """What a dataset kept at one moment, by path."""

    numbers: dict[str, float]
    lengths: dict[str, int]
    places: dict[str, object]
    """In its files and iterators."""


def look(roots: dict[str, Any], is_quick: bool = False) -> Look:
    found = Look({}, {}, {})
    with contextlib.suppress(Exception):  # such as another thread changing a container under the walk
        for place in object_walk.walk(roots, with_data=True, is_quick=is_quick):
            if _is_the_datasets_own(place):
                path, value = place.path, place.value
                found.numbers.update((path + step, number) for step, number in _numbers_in(value))
                if type(value) in _SIZED:
                    found.lengths[path] = len(value)
                elif hasattr(type(value), "__next__"):
                    found.places[path] = _place_in(value)
    return found


def counters(*looks: Look) -> list[str]:
    """Those that moved between the last two looks, each of which came after the same load.

    A float may be a timer, so it must have moved just as far between the two before.
    """
    *_, before, after = looks
    moved = [path for path, number in after.numbers.items() if before.numbers.get(path, number) != number]
    used_up = [path for path, length in after.lengths.items() if length < before.lengths.get(path, 0)]
    return [path for path in moved if _is_a_count([each.numbers.get(path) for each in looks])] + used_up


def cursors(before: Look, after: Look) -> list[str]:
    """The files and iterators that may have moved on. They matter only if the data has changed too."""
    return [path for path, place in after.places.items() if before.places.get(path) != place]


def _is_a_count(values: list[Any]) -> bool:
    if isinstance(values[-1], int):
        return True
    if len(values) < 3 or None in values:
        return False
    return math.isclose(values[-1] - values[-2], values[-2] - values[-3], rel_tol=1e-3)


def _is_the_datasets_own(place: Place) -> bool:
    holder = place.parent
    while holder and holder.kind is Kind.CONTAINER:
        holder = holder.parent
    if holder is None or holder.parent is None or place.step == "{}":  # a root's, or a global
        return True
    return _holds_the_users_values(type(holder.value))


@cached_by_class
def _holds_the_users_values(kind: Any) -> bool:
    if issubclass(kind, torch.utils.data.Dataset) or kind.__name__ in ("function", "SimpleNamespace"):
        return True
    return kind.__module__ == "__main__" or any(map(object_walk.own_methods, kind.__mro__))


def _numbers_in(value: Any) -> Iterator[tuple[str, float]]:
    if type(value) is itertools.count:
        yield "", hash(repr(value))
    elif issubclass(type(value), dict) and dict.__len__(value) <= _MOST_FIELDS:
        fields = ((key, item) for key, item in dict.items(value) if type(key) is str)
        yield from ((f"[{key!r}]", item) for key, item in fields if type(item) in (int, float))
    elif type(value) is list and len(value) == 1 and type(value[0]) in (int, float):
        yield "[0]", value[0]
    elif type(value) in (int, float):
        yield "", value
    elif type(value).__module__ == "numpy" and isinstance(value, numbers.Real):
        yield "", value.item()  # type: ignore[attr-defined]
    elif type(value) is torch.Tensor and value.numel() == 1 and value.is_cpu and not value.is_shared():
        yield "", value.item()


def _place_in(iterator: Any) -> object:
    """Where that cannot be told, something that equals nothing else."""
    if isinstance(iterator, io.IOBase):
        if iterator.closed or not iterator.readable():
            return None
        with contextlib.suppress(OSError):  # a pipe, or a text file that is being iterated
            return iterator.tell()
    return object()
