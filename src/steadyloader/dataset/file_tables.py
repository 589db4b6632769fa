"""Find out which file an index means, from the tables that a dataset keeps. No sample is loaded.

A table is an attribute with one row for each sample: a list, packed or not, a tuple, an array or a frame.
"""

from __future__ import annotations

import contextlib
import itertools
import pathlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import Subset

from ..forensics.attributes import attribute_readers
from ..packed_list import PackedList
from ..report.file_names import is_a_file_name
from ..system.signal_handlers import suppress_faults
from . import indices

_MAX_ATTRIBUTES = 200
_MAX_COLUMNS = 32
_MAX_WRAPPERS = 3


class Cell(NamedTuple):
    """A string in a sample's row, with those of the same column in the rows before and after it."""

    text: str
    neighbours: list[str]


def cells_of(dataset: Any, sample: dict[str, Any]) -> list[Cell]:
    """Return the strings that the dataset's tables hold for the `sample` of an incident."""
    cells: list[Cell] = []
    with suppress_faults():  # tables are the user's, and may be of any make
        member = indices.member_with(indices.past_subsets(dataset), sample["index"])
        index = (sample.get("part") or sample)["index"]
        if type(index) in (int, float):  # a tool may have rewritten a list's 3 as 3.0
            cells += _cells(member, int(index), len(member), _MAX_WRAPPERS)
    return cells


def files_of(dataset: Any, sample: dict[str, Any]) -> list[str]:
    """Return the file names that the dataset's tables hold for the `sample` of an incident."""
    names = [cell.text for cell in cells_of(dataset, sample) if is_a_file_name(cell.text)]
    return list(dict.fromkeys(names))[:3]


def _cells(dataset: Any, index: int, size: int, wrappers_left: int) -> Iterator[Cell]:
    if isinstance(dataset, Subset):
        inner: Any = dataset.dataset
        if len(dataset.indices) == size:
            yield from _cells(inner, int(dataset.indices[index]), len(inner), wrappers_left)
        return
    for value in _attributes(dataset):
        rows = _rows_of(value)
        if rows is None:
            is_a_dataset = hasattr(type(value), "__getitem__") and hasattr(value, "__dict__")
            if wrappers_left and is_a_dataset:
                yield from _cells(value, index, size, wrappers_left - 1)
        elif indices.size_of(value) == size:
            others = [_columns(rows[other]) for other in (index - 1, index + 1) if 0 <= other < size]
            for column, text in _columns(rows[index]).items():
                yield Cell(text, [row[column] for row in others if column in row])


def _attributes(value: Any) -> Iterator[Any]:
    for _, get, argument in itertools.islice(attribute_readers(value), _MAX_ATTRIBUTES):
        with contextlib.suppress(AttributeError):  # a slot that is not set
            yield get(argument)


def _rows_of(value: Any) -> Any:
    """Return what gives a table's rows by position, or None: indexing anything else could load a sample."""
    kind = type(value)
    if kind is list or kind is tuple or kind is PackedList:
        return value
    library = kind.__module__.partition(".")[0]
    if library == "numpy" and kind.__name__ == "ndarray" and value.dtype.kind in "OSU":
        return value
    if library == "pandas" and kind.__name__ in ("DataFrame", "Series"):
        return value.iloc
    return None


def _columns(row: Any) -> dict[int, str]:
    """Return a row's strings by their positions."""
    if isinstance(row, str | bytes | pathlib.PurePath):
        values = [row]
    elif isinstance(row, dict):
        values = list(itertools.islice(dict.values(row), _MAX_COLUMNS))
    elif isinstance(row, tuple) or _rows_of(row) is not None:
        values = list(itertools.islice(row, _MAX_COLUMNS))
    else:
        values = list(itertools.islice(_attributes(row), _MAX_COLUMNS))
    texts = {}
    for column, value in enumerate(values):
        if isinstance(value, bytes) and len(value) <= 4096:
            texts[column] = value.decode(errors="replace")
        elif isinstance(value, str | pathlib.PurePath):
            texts[column] = str(value)
    return texts
