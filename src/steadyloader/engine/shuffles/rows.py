"""The two forms in which rows pass through a Hugging Face stream: one dict each, or Arrow tables of many."""

from __future__ import annotations

import sys
from typing import Any, Protocol

import numpy
import torch

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})


class Form(Protocol):
    """What a shuffle's follower needs to know of a *piece*, which is a row or a table."""

    def size(self, piece: Any) -> int:
        """Count the rows in a piece."""

    def first_row(self, piece: Any) -> Any:
        """Give those values of a piece's first row that can be read without running the user's code."""

    def blanks(self, count: int, like: Any) -> list[Any]:
        """Make pieces with `count` empty rows in all, which can share a buffer with `like`."""


class Dicts:
    """The form in which each piece is one row."""

    def size(self, piece: Any) -> int:
        return 1

    def first_row(self, piece: Any) -> Any:
        return _plain_part(piece)

    def blanks(self, count: int, like: Any) -> list[Any]:
        return [None] * count


class Tables:
    """The form in which each piece is an Arrow table."""

    def size(self, piece: Any) -> int:
        return len(piece)

    def first_row(self, piece: Any) -> Any:
        return _plain_part(piece.slice(0, 1).to_pylist()[0])

    def blanks(self, count: int, like: Any) -> list[Any]:
        arrow = sys.modules["pyarrow"]
        columns = [arrow.nulls(count, field.type) for field in like.schema]
        return [arrow.Table.from_arrays(columns, schema=like.schema)]


def _plain_part(value: Any) -> Any:
    """Return `value` with None in place of whatever could run the user's code when it is read."""
    kind = type(value)
    if kind is dict:
        return [_plain_part(member) for member in value.values()]
    if kind is list and _SCALARS.issuperset(map(type, value)):
        return value
    if kind is numpy.ndarray and not value.dtype.hasobject:
        return value
    if kind is torch.Tensor or kind in _SCALARS:
        return value
    return None
