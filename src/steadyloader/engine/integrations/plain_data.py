"""Keep a dataset's or sampler's own objects from making a framework's checkpoint unfit for `weights_only`.

Each value that is not plain data becomes a dict with its bytes in a tensor. So the checkpoint always opens,
and whether that value may be unpickled is a question for the resume alone.
"""

from __future__ import annotations

import io
import pickle
from collections import deque
from typing import Any

import torch

_KIND = "steadyloader_kind"
_PLAIN = frozenset({int, float, bool, str, type(None), torch.Tensor})
_LONGEST_INT_BITS = 2000
"""Pickle writes a longer one in a way that `weights_only` does not know."""
_COLLECTIONS: dict[str, Any] = {"set": set, "frozenset": frozenset}


def write(value: Any) -> Any:
    """Return the value as dicts, lists, tuples, numbers, strings and tensors."""
    kind = type(value)
    if kind is int and value.bit_length() > _LONGEST_INT_BITS:
        return {_KIND: "int", "value": hex(value)}
    if kind in _PLAIN:
        return value
    if kind in (list, tuple):
        return kind(map(write, value))
    if kind is dict and _KIND not in value and {str, int}.issuperset(map(type, value)):
        return {key: write(member) for key, member in value.items()}
    if kind is dict:
        return {_KIND: "dict", "value": write(list(value.items()))}
    if kind in _COLLECTIONS.values():
        return {_KIND: kind.__name__, "value": write(list(value))}
    if kind is deque:
        return {_KIND: "deque", "value": write(list(value)), "maxlen": value.maxlen}
    if kind is bytes:
        return {_KIND: "bytes", "value": value.decode("latin-1")}
    return _as_a_file(value)


def _as_a_file(value: Any) -> dict[str, Any]:
    file = io.BytesIO()
    if type(value).__module__ == "numpy" and hasattr(value, "dtype") and not value.dtype.hasobject:
        import numpy

        kind = "array" if type(value) is numpy.ndarray else "scalar"
        numpy.save(file, value)
    else:
        kind = "object"
        torch.save(value, file)
    return {_KIND: kind, "value": torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)}


def read(plain: Any, weights_only: bool) -> Any:
    """Undo `write`. Raises ValueError for an object that `weights_only` forbids."""
    kind = type(plain)
    if kind in (list, tuple):
        return kind(read(member, weights_only) for member in plain)
    if kind is not dict:
        return plain
    members = {key: read(member, weights_only) for key, member in plain.items()}
    if _KIND not in members:
        return members
    name, value = members[_KIND], members["value"]
    if name == "int":
        return int(value, 16)
    if name == "dict":
        return dict(value)
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](value)
    if name == "deque":
        return deque(value, members["maxlen"])
    if name == "bytes":
        return value.encode("latin-1")
    return _from_a_file(name, io.BytesIO(bytes(value.tolist())), weights_only)


def _from_a_file(kind: str, file: io.BytesIO, weights_only: bool) -> Any:
    if kind != "object":
        import numpy

        array = numpy.load(file, allow_pickle=False)
        return array if kind == "array" else array[()]
    try:
        return torch.load(file, weights_only=weights_only)
    except pickle.UnpicklingError:
        raise ValueError(
            "a dataset's or sampler's state holds an object that weights_only forbids: keep plain data "
            "there, or allow its class with torch.serialization.add_safe_globals"
        ) from None
