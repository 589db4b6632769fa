"""Tell whether two loads gave the same record, though their augmentations differ.

A sample is taken apart into its *fields*, such as a picture, a label and a file name, before any collate
function has changed it. None of the user's code runs. A field tells records apart if it varies from sample to
sample, is not just the index, and is the same in both loads for more samples than chance explains.
"""

from __future__ import annotations

import itertools
import math
import os
import pathlib
import sys
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ...forensics.attributes import attribute_readers
from ...system.signal_handlers import suppress_faults
from .fingerprint import LEAST_DETAIL, fingerprint_of

Hashes = dict[str, int]
"""The hashes of one sample's fields, by their paths."""

_SCALARS = (int, float, bool, str, bytes)
_MOST_VISITS = 48
_MOST_MEMBERS = 24
_ENOUGH_BITS = 12
"""The evidence that a field must give: with 12 bits, other records would match once in 4,096 times."""
_BITS_OF_A_LONG_VALUE = 12


def fields_of(sample: Any) -> dict[str, Any]:
    """Return a sample's fields by path, the outermost first. What is of no known type is left out."""
    found = {}
    waiting = deque([("sample", sample)])
    for _ in range(_MOST_VISITS):
        if not waiting:
            break
        path, value = waiting.popleft()
        if _is_a_field(value):
            found[path] = value
        else:
            with suppress_faults():  # such as a slot that is not set
                parts = itertools.islice(_parts(value), _MOST_MEMBERS)
                waiting += ((path + step, part) for step, part in parts)
    return found


def _is_a_field(value: Any) -> bool:
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind is list or kind is tuple:
        return len(value) > _MOST_MEMBERS and type(value[0]) in _SCALARS and type(value[-1]) in _SCALARS
    if numpy and (kind is numpy.ndarray or issubclass(kind, numpy.generic)):
        return not value.dtype.hasobject
    return kind in _SCALARS or issubclass(kind, torch.Tensor | pathlib.PurePath)


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if issubclass(type(value), dict):
        return ((f"[{key!r}]", part) for key, part in dict.items(value) if type(key) in _SCALARS)
    if issubclass(type(value), list | tuple):
        base: Any = list if issubclass(type(value), list) else tuple
        return ((f"[{position}]", part) for position, part in enumerate(base.__iter__(value)))
    return ((f".{name}", get(argument)) for name, get, argument in attribute_readers(value))


def hashes_of(sample: Any) -> Hashes:
    hashes = {}
    for path, field in fields_of(sample).items():
        if fingerprint := fingerprint_of((field,), LEAST_DETAIL):
            hashes[path] = fingerprint[-1]
    return hashes


class Reloaded(NamedTuple):
    """A sample that has been loaded again, with what it was the first time."""

    sample: Any
    indices: Sequence[Any]
    """The sampler's key, and what that is past any Subset."""
    expected: Hashes


class Identification:
    """The comparison of samples that have been loaded again, field by field."""

    def __init__(self) -> None:
        self._values: dict[str, list[int]] = {}
        self._different: set[str] = set()
        self._not_the_index: set[str] = set()
        self._long: set[str] = set()
        self._like_an_id: set[str] = set()

    def add(self, reloaded: Reloaded) -> None:
        found = hashes_of(reloaded.sample)
        self._different |= {
            path for path in found | reloaded.expected if found.get(path) != reloaded.expected.get(path)
        }
        for path, field in fields_of(reloaded.sample).items():
            self._values.setdefault(path, []).append(found.get(path, 0))
            value = field.tolist() if hasattr(field, "tolist") and _size_of(field) <= 4096 else field
            if not _is_one_of(value, reloaded.indices):
                self._not_the_index.add(path)
            if isinstance(value, str | bytes | pathlib.PurePath) or _size_of(field) > 1:
                self._long.add(path)
            if isinstance(value, int | str | bytes) and value != os.getpid():
                self._like_an_id.add(path)

    def shows_other_records(self) -> bool:
        """Say whether an id or a text differs, and no field that varies is alike.

        This is for too few samples to prove anything.
        """
        varying = {path for path, values in self._values.items() if len(values) == 1 or len(set(values)) > 1}
        candidates = varying & self._not_the_index
        return bool(candidates & self._like_an_id) and candidates <= self._different

    def telling_fields(self) -> list[str]:
        """Return the fields which show that these are the same records."""
        same = (path for path in self._values if path in self._not_the_index and path not in self._different)
        return [path for path in same if self._bits_of(path) >= _ENOUGH_BITS]

    def _bits_of(self, path: str) -> float:
        """Estimate the evidence in a matching field, from the orders in which its values could have come."""
        counts = Counter(self._values[path]).values()
        orders = math.lgamma(sum(counts) + 1) - sum(math.lgamma(count + 1) for count in counts)
        bits = orders / math.log(2)
        if path in self._long and max(counts) == 1:
            bits += _BITS_OF_A_LONG_VALUE * (len(counts) - 1)
        return bits


def _size_of(field: Any) -> int:
    if hasattr(field, "shape"):
        size: int = math.prod(field.shape)
        return size
    if type(field) in (list, tuple):
        return len(field)
    return 1


def _is_one_of(value: Any, indices: Sequence[Any]) -> bool:
    """Say whether `value` is just an index: also as text, in a list of one, or as part of a tuple key."""
    if type(value) is list and len(value) == 1:
        value = value[0]
    members = [member for index in indices if type(index) in (tuple, list) for member in index]
    if type(value) not in (*_SCALARS, list):
        return False
    return any(value in (index, str(index)) for index in (*indices, *members))
