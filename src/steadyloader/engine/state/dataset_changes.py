"""Find what the trainer has changed in the dataset since the workers took their copies.

A change counts only if the code that loads samples reads that attribute and does not set it itself, as it
would a cache or a handle that it opens on first use. Shared memory never counts: the workers see it.
"""

from __future__ import annotations

import collections
import enum
import itertools
import os
import pathlib
import re
import reprlib
import sys
import time
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...forensics.attributes import cached_by_class
from . import object_walk
from .fingerprint import fingerprint_of
from .loading_code import LoadingCode

_SCALARS = (str, bytes, int, float, bool, type(None), range)
_MAPPINGS = (dict, collections.Counter, collections.defaultdict, collections.OrderedDict)
_SEQUENCES = (list, tuple, collections.deque)
_SHARED = ("multiprocessing", "threading", "queue", "logging", "concurrent", "torch.multiprocessing")
_MEMBERS_READ = 32
_ARRAY_DETAIL = 64
_CHARACTERS_READ = 4096
_SHARE_OF_TIME = 0.01
_LOOKS_AT_ANY_COST = 3


class Change(NamedTuple):
    """One value that is no longer what the workers have."""

    path: str
    before: str
    after: str


class _Value(NamedTuple):
    """Enough of an object to tell that it has changed."""

    shown: str
    digest: object = None
    is_content: bool = False
    """Whether it can change with no assignment to an attribute."""
    identity: int | None = None
    """The object's id, to go by where its contents were not read."""
    length: int | None = None

    def differs_from(self, other: _Value) -> bool:
        if self.identity and other.identity and None in (self.digest, other.digest):
            return self.identity != other.identity
        return (self.shown, self.digest, self.is_content) != (other.shown, other.digest, other.is_content)


class DatasetChanges:
    """The user's objects as they were at one moment."""

    def __init__(self, roots: dict[str, Any], reads_any_array: bool = False, is_quick: bool = False) -> None:
        """Arrays that do not own their memory are read only with `reads_any_array`."""
        self._roots, self._reads_any_array = roots, reads_any_array
        self._is_quick = is_quick
        self._looks = 0
        self._next_look = 0.0
        self._before, _ = self._values()

    @property
    def is_due(self) -> bool:
        """Say whether it is time to look for changes. With very short epochs, it is not at each."""
        return self._looks < _LOOKS_AT_ANY_COST or time.monotonic() > self._next_look

    def find(self) -> list[Change]:
        """Return the changes since this object was made that could affect loading."""
        began = time.monotonic()
        now, objects = self._values()
        before = {path: self._before.get(path, now[path]) for path in now}
        changed = [path for path, value in now.items() if before[path].differs_from(value)]
        code = LoadingCode(objects) if changed else None
        changes = [
            Change(path, before[path].shown, now[path].shown)
            for path in changed
            if code and self._matters(path, now[path].is_content and before[path].is_content, code)
        ]
        self._looks += 1
        self._next_look = began + (time.monotonic() - began) / _SHARE_OF_TIME
        return changes

    def edited(self, with_growth: bool) -> list[str]:
        """Return the paths of all the values that have changed. Filling and growing is what a cache does."""
        now, _ = self._values()
        kept = {path: value for path, value in now.items() if not object_walk.is_generator(value.digest)}
        changed = [path for path, value in kept.items() if self._before.get(path, value).differs_from(value)]
        return [
            path for path in changed if with_growth or not _has_only_gained(self._before[path], now[path])
        ]

    def _matters(self, path: str, is_content: bool, code: LoadingCode) -> bool:
        """Say whether the loading code reads the value at `path`, and does not set it itself."""
        root, *names = re.findall(r"[^.<>]+", re.sub(r"\[.*?\]", "", path))
        if root not in ("dataset", "collate_fn") and root in sys.modules:
            while names[1:] and f"{root}.{names[0]}" in sys.modules:
                root += f".{names.pop(0)}"
            if root == "__main__" and names[0] not in code.globals:  # it only shares an attribute's name
                return False
        used = code.attributes | code.globals
        owners, last_name = names[:-1], set(names[-1:])
        last_key = set(re.findall(r"\['(\w+)'\]", path)[-1:])
        if not all(name in used or name.startswith("_") for name in owners):
            return False
        if not (last_name <= used and last_key <= code.constants | code.attributes):
            return False
        is_assigned = not code.assigned.isdisjoint(names)
        is_mutated = is_content and not code.mutated.isdisjoint(last_name)
        return not (is_assigned or is_mutated)

    def _values(self) -> tuple[dict[str, _Value], dict[str, Any]]:
        """Walk the user's objects, and return the summary of each value and the objects, both by path."""
        values: dict[str, _Value] = {}
        objects: dict[str, Any] = {}
        shared: tuple[str, ...] = ()
        for place in object_walk.walk(self._roots, with_data=True, is_quick=self._is_quick):
            path, value = place.path, place.value
            if str(type(value).__module__).startswith(_SHARED):
                shared += (f"{path}.",)
            elif not path.startswith(shared):
                values |= {path + step: part for step, part in _values_in(value, self._reads_any_array)}
                objects[path] = value
        return values, objects


def _has_only_gained(before: _Value, after: _Value) -> bool:
    if before.length is not None and after.length is not None:
        return after.length > before.length
    return before.shown == "None"


def _scalar(value: Any, is_content: bool) -> _Value:
    """Summarise a scalar. A text is not shown: it may be a secret, or gigabytes long."""
    if isinstance(value, str | bytes):
        digest = len(value), hash(value[:: len(value) // _CHARACTERS_READ + 1])
        return _Value(f"a {type(value).__name__}", digest, is_content)
    return _Value(reprlib.repr(value), hash(value) if value == value else None, is_content)


def _values_in(value: Any, reads_any_array: bool) -> Iterator[tuple[str, _Value]]:
    """Yield summaries of `value` and of some scalars in it, each with the step that leads to it."""
    kind = type(value)
    if kind in _SCALARS:
        yield "", _scalar(value, is_content=False)
    elif kind in (*_MAPPINGS, *_SEQUENCES, set, frozenset):
        yield "", _Value(f"a {kind.__name__} of {len(value):,}", None, True, length=len(value))
        for key, member in _some_members(value):
            if type(member) in _SCALARS and type(key) in _SCALARS:
                yield f"[{key!r}]", _scalar(member, is_content=True)
    elif kind is torch.Tensor or kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        digest = fingerprint_of([value], _ARRAY_DETAIL) if reads_any_array or _is_private(value) else None
        yield "", _Value("a tensor" if kind is torch.Tensor else "an array", digest, True, id(value))
    elif issubclass(kind, pathlib.PurePath):
        yield "", _Value("a path", os.fspath(value))
    elif issubclass(kind, enum.Enum):
        yield "", _Value(str(value._name_))
    elif kind.__name__ in ("DataFrame", "Series", "Table"):
        yield "", _Value(f"a {kind.__name__}", identity=id(value))
    elif kind.__module__ == "numpy" and hasattr(kind, "item") and not hasattr(kind, "__len__"):
        yield "", _scalar(value.item(), is_content=False)
    elif kind is types.FunctionType:
        yield "", _Value(value.__qualname__)
    else:
        yield "", _Value(f"a {kind.__name__}", value if object_walk.is_generator(value) else None)
        yield from _class_defaults(kind)


@cached_by_class
def _class_defaults(kind: Any) -> list[tuple[str, _Value]]:
    """Summarise a class's public scalars, such as `epoch = 0`.

    The walk comes to the object's own attributes later, which replace these.
    """
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return [
        (f".{name}", _scalar(member, is_content=False))
        for name, member in members.items()
        if type(member) in _SCALARS and not name.startswith("_")
    ]


def _some_members(container: Any) -> Iterator[tuple[Any, Any]]:
    if type(container) in _MAPPINGS:
        return itertools.islice(container.items(), 4 * _MEMBERS_READ)
    places = range(0, len(container), len(container) // _MEMBERS_READ + 1)
    return ((place, container[place]) for place in places if type(container) in _SEQUENCES)


def _is_private(array: Any) -> bool:
    """Say whether an array or tensor owns plain memory that no other process shares.

    Memory that it does not own may be shared, or a mapped file that is costly to read.
    """
    if type(array) is torch.Tensor:
        is_plain = array.layout is torch.strided and array.is_cpu and not array.is_nested
        return (
            is_plain
            and array.is_contiguous()
            and not array.is_shared()
            and getattr(array.untyped_storage(), "resizable", lambda: True)()  # torch 2.0 does not tell
        )
    owner = array.base if type(array.base) is type(array) else array
    return bool(owner.flags.owndata and array.flags.forc and not array.dtype.hasobject)
