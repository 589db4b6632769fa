"""Reduce each field of some samples to its size and its least and greatest value."""

from __future__ import annotations

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ...forensics.attributes import attribute_readers
from ...system.signal_handlers import suppress_faults
from .comparison import REAL, WHOLE, Column

_MAX_DEPTH, _MAX_FIELDS, _MAX_ITEMS = 6, 64, 4096
_MOST_FIELDS_OF_A_SEQUENCE = 8
_SMALL = 4096
"""Tensors of up to so many values are measured together, which is quicker."""


def measure(samples: Sequence[Any]) -> list[Column]:
    return list(_columns("batch", list(samples), list(range(len(samples))), 0))


def fields_of(value: Any, depth: int) -> Mapping[Any, Any] | None:
    """Return the members of a value that each have a meaning of their own, or None if it has no such."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        is_a_record = len(kinds) > 1 or not (depth or kinds <= {int, str}) or isinstance(value, tuple)
        is_a_row = kinds <= {int, float} and isinstance(value, list)
        if is_a_record and not is_a_row and len(value) <= _MOST_FIELDS_OF_A_SEQUENCE:
            return dict(enumerate(value))
        return None
    if as_array(value) is not None or is_a_picture(value) or callable(value):
        return None
    attributes = {}
    for name, read, argument in attribute_readers(value):
        with suppress_faults():
            attributes[_Attribute(name)] = read(argument)
    return attributes or None


class _Attribute(str):
    """The name of an attribute, among the keys of a value's fields."""


def path_to(path: str, key: Any) -> str:
    return f"{path}.{key}" if type(key) is _Attribute else f"{path}[{key!r:.60}]"


def as_array(value: Any) -> Any:
    """Return a tensor, or a value as one of numpy's arrays, or None if it is neither."""
    if isinstance(value, torch.Tensor):
        return value
    numpy = sys.modules.get("numpy")
    if numpy and (isinstance(value, numpy.ndarray | numpy.generic) or hasattr(type(value), "to_numpy")):
        return numpy.asarray(value)
    return None


def is_a_picture(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _columns(path: str, values: list[Any], owners: list[int], depth: int) -> Iterator[Column]:
    """Measure the values at one path. `owners` has the position of each one's sample."""
    for places in _grouped(list(map(type, values))):
        with suppress_faults():  # the user's objects may raise anything when examined
            yield from _of_one_type(path, _picked(values, places), _picked(owners, places), depth)


def _grouped(kinds: list[Any]) -> list[Sequence[int]]:
    """Return the places that have each of the kinds."""
    if len(set(kinds)) == 1:
        return [range(len(kinds))]
    groups = defaultdict(list)
    for place, kind in enumerate(kinds):
        groups[kind].append(place)
    return list(groups.values())


def _picked(values: list[Any], places: Sequence[int]) -> list[Any]:
    return values if len(places) == len(values) else [values[place] for place in places]


def _of_one_type(path: str, values: list[Any], owners: list[int], depth: int) -> Iterator[Column]:
    first = values[0]
    if first is None or isinstance(first, bool):
        return
    if isinstance(first, int | float):
        plain = list(map(int if isinstance(first, int) else float, values))
        yield _column(path, WHOLE if isinstance(first, int) else REAL, owners, None, plain, plain)
    elif isinstance(first, str | bytes):
        unit = "characters" if isinstance(first, str) else "bytes"
        yield _column(path, unit, owners, list(map(len, values)), None, None)
    elif is_a_picture(first):
        yield _column(path, "pixels", owners, [math.prod(value.size) for value in values], None, None)
    elif as_array(first) is not None:
        arrays = values if isinstance(first, torch.Tensor) else list(map(as_array, values))
        for places in _grouped([array.dtype for array in arrays]):
            yield from _of_arrays(path, _picked(arrays, places), _picked(owners, places))
    elif depth < _MAX_DEPTH:
        yield from _of_containers(path, values, owners, depth)


def _of_containers(path: str, values: list[Any], owners: list[int], depth: int) -> Iterator[Column]:
    members: dict[Any, tuple[list[Any], list[int]]] = defaultdict(lambda: ([], []))
    lists, owners_of_lists = [], []
    for value, owner in zip(values, owners, strict=True):
        fields = value if type(value) is dict else fields_of(value, depth)
        if fields is not None:
            for key, member in itertools.islice(fields.items(), _MAX_FIELDS):
                found = members[key]
                found[0].append(member)
                found[1].append(owner)
        elif isinstance(value, list | tuple):
            lists.append(value)
            owners_of_lists.append(owner)
    for key, found in itertools.islice(members.items(), _MAX_FIELDS):
        yield from _columns(path_to(path, key), *found, depth + 1)
    if lists:
        yield from _of_lists(path, lists, owners_of_lists, depth)


def _of_lists(path: str, lists: list[Any], owners: list[int], depth: int) -> Iterator[Column]:
    """Measure lists whose items are all of a kind, such as tokens or a picture's boxes."""
    yield _column(path, "items", owners, list(map(len, lists)), None, None)
    rows: dict[str, list[tuple[int, Any, Any]]] = {WHOLE: [], REAL: []}
    items: list[Any] = []
    owners_of_items: list[int] = []
    for value, owner in zip(lists, owners, strict=True):
        kinds = set(map(type, value))
        if kinds == {int}:
            rows[WHOLE].append((owner, min(value), max(value)))
        elif kinds and kinds <= {int, float}:
            numbers = [math.nan] if any(map(math.isnan, value)) else value
            rows[REAL].append((owner, min(numbers), max(numbers)))
        else:
            items += value[:_MAX_ITEMS]
            owners_of_items += [owner] * min(len(value), _MAX_ITEMS)
    for kind, found in rows.items():
        if found:
            whose, lows, highs = map(list, zip(*found, strict=True))
            yield _column(path, kind, whose, None, lows, highs)
    if items:
        yield from _columns(f"{path}[...]", items, owners_of_items, depth + 1)


def _of_arrays(path: str, arrays: list[Any], owners: list[int]) -> Iterator[Column]:
    shapes = [array.shape for array in arrays]
    sizes = list(map(math.prod, shapes))
    if any(shapes):
        yield _column(path, "values", owners, sizes, None, None)
    filled = [place for place, size in enumerate(sizes) if size]
    if not filled or not (kind := kind_of(arrays[0])):
        return
    arrays, owners = _picked(arrays, filled), _picked(owners, filled)
    if isinstance(arrays[0], torch.Tensor) and sizes[0] <= _SMALL and len(set(shapes)) == 1:
        table = torch.stack(arrays).reshape(len(arrays), -1)
        lows, highs = table.amin(1).tolist(), table.amax(1).tolist()
    else:
        lows, highs = map(list, zip(*map(range_of, arrays), strict=True))
    yield _column(path, kind, owners, None, lows, highs if max(sizes) > 1 else lows)


def kind_of(array: Any) -> str | None:
    """Say whether an array holds whole or real numbers, or neither."""
    if isinstance(array, torch.Tensor):
        if array.is_floating_point():
            return REAL
        return None if array.is_complex() or array.dtype is torch.bool else WHOLE
    return {"f": REAL, "i": WHOLE, "u": WHOLE}.get(array.dtype.kind)


def range_of(array: Any) -> tuple[Any, Any]:
    """Return the least and the greatest value. Both are NaN if any is."""
    return array.min().item(), array.max().item()


def _column(path: str, kind: str, owners: list[int], sizes: Any, lows: Any, highs: Any) -> Column:
    """Make a column with one row for each sample. A single number has the same list as lows and highs."""
    if sizes is not None:
        lows = highs = sizes
    is_single = lows is highs and "[...]" not in path
    if "[...]" in path:
        ranges: dict[int, tuple[Any, Any]] = {}
        for owner, low, high in zip(owners, lows, highs, strict=True):
            least, greatest = ranges.get(owner, (low, high))
            ranges[owner] = (low, high) if low != low else (min(least, low), max(greatest, high))
        owners = list(ranges)
        lows, highs = map(list, zip(*ranges.values(), strict=True))
    return Column(path, kind, is_single, owners, lows, highs)
