"""Find the large containers of Python objects in a dataset, which forked workers may be copying.

A fork shares the trainer's memory until it writes in it, and reading a Python object writes its reference
count. So a worker that only reads a list of a million paths ends up with its own copy of them all.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...forensics.attributes import attribute_readers
from . import object_walk

_FEWEST_MEMBERS = 1000
_SMALLEST = 2 << 20
_MEMBERS_SIZED = 64
_ADDRESSES = 1024


class Table(NamedTuple):
    """A large list, tuple, dict or array of Python objects."""

    path: str
    bytes: int
    """An estimate of its size, with all that its members hold."""
    addresses: list[int]
    """The addresses of some of its members."""
    is_a_list: bool
    """Whether it is read by position alone, so that a `PackedList` can take its place."""


def find(roots: dict[str, Any]) -> list[Table]:
    """Return the largest tables under `roots`, at most eight and the largest first."""
    tables: list[Table] = []
    for place in object_walk.walk(roots, with_data=True):
        path, value = place.path, place.value
        for step, count, members in _containers_in(value):
            if count >= _FEWEST_MEMBERS and not any(path.startswith(f"{table.path}[") for table in tables):
                some = list(members)
                sized = some[:: len(some) // _MEMBERS_SIZED + 1]
                seen: set[int] = set()
                size = sum(_size(member, seen) for member in sized) * count // len(sized)
                if size >= _SMALLEST:
                    tables.append(
                        Table(path + step, size, list(map(id, some)), issubclass(type(value), list | tuple))
                    )
    return sorted(tables, key=lambda table: -table.bytes)[:8]


def _containers_in(value: Any) -> Iterator[tuple[str, int, Iterable[Any]]]:
    """Yield the path's last step, the length and some members of each container that `value` is or has.

    Only as many members are read as are needed: going through a list would write in every one.
    """
    kind = type(value)
    if base := next((base for base in (list, tuple) if issubclass(kind, base)), None):
        count = base.__len__(value)
        yield "", count, base.__getitem__(value, slice(None, None, count // _ADDRESSES + 1))
    elif issubclass(kind, dict):
        count, pairs = dict.__len__(value), dict.items(value)
        start = itertools.islice(pairs, 0, 64 * _ADDRESSES, min(count // _ADDRESSES + 1, 64))
        yield "", count, [key if _is_shared(member) else member for key, member in start]
    elif kind is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype == object:
        yield "", value.size, list(value.flat[:: value.size // _ADDRESSES + 1])
    elif kind is getattr(sys.modules.get("pandas"), "DataFrame", None):
        for name, column in value.items():
            if column.dtype == object or getattr(column.dtype, "storage", None) == "python":
                yield f"[{name!r}]", len(column), list(column.array[:: len(column) // _ADDRESSES + 1])


def _is_shared(member: Any) -> bool:
    """Say whether the interpreter has just one object for this value, as it has for small integers."""
    return member is None or (type(member) in (int, bool) and -5 <= member <= 256)


def _size(value: Any, seen: set[int], depth: int = 0) -> int:
    """Estimate the bytes that a fork copies when it reads `value`, but for the objects in `seen`."""
    if _is_shared(value) or id(value) in seen or depth > 4:
        return 0
    seen.add(id(value))
    kind = type(value)
    if kind is dict:
        parts = [*value, *value.values()]
    elif issubclass(kind, list | tuple):
        parts = list(value)
    elif kind in (str, bytes, int, float):
        return min(sys.getsizeof(value), 4096)  # only the page with its count is written
    else:
        readers = itertools.islice(attribute_readers(value), 32)
        size = int(kind.__basicsize__)
        if kind.__dictoffset__:
            size += sum(_size(get(at), seen, depth + 1) for _, get, at in readers)
        return size
    size = sys.getsizeof(value)
    if parts:
        sized = parts[:64]
        size += sum(_size(part, seen, depth + 1) for part in sized) * len(parts) // len(sized)
    return size
