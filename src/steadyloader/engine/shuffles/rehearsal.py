"""Try the hooks on a few rows, to learn whether this version of the library shuffles as they assume."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy

from ...system.signal_handlers import raise_if_from_a_handler
from . import hooks, places

_ROWS = 400
_ROWS_IN_A_TABLE = 25
_BUFFER = 21
_ROWS_BEFORE_THE_STOP = 370


def passes(library: Any) -> bool:
    """Say whether a hooked shuffle gives the library's rows, and goes on rightly from a late place."""
    try:
        original = library.BufferShuffledExamplesIterable
        hooked = type(original.__name__, (original,), hooks.methods_for(original))
        return all(_is_exact(library, hooked, method) for method in ("__iter__", "_iter_arrow"))
    except Exception as error:
        raise_if_from_a_handler(error)
        return False
    finally:
        hooks.mismatches.clear()


def _is_exact(library: Any, hooked: type, method: str) -> bool:
    """Say whether a `hooked` shuffle that is stopped and resumed gives the library's rows by `method`."""

    def build(kind: type) -> Any:
        if method == "__iter__":
            source = library.ExamplesIterable(_dicts, {})
        else:
            source = library.ArrowExamplesIterable(_tables, {})
        shuffle = kind(source, buffer_size=_BUFFER, generator=numpy.random.default_rng(0))
        shuffle._init_state_dict()
        return shuffle

    def pieces_of(shuffle: Any) -> Iterator[Any]:
        return (piece for _, piece in getattr(shuffle, method)())

    expected = list(pieces_of(build(library.BufferShuffledExamplesIterable)))
    first, second = build(hooked), build(hooked)
    found = list(itertools.islice(pieces_of(first), len(expected) * _ROWS_BEFORE_THE_STOP // _ROWS))
    state = first.state_dict()
    places.make_loadable(state)
    places.keep_only_places(state)
    second.load_state_dict(state)
    return found + list(pieces_of(second)) == expected and not hooks.mismatches


def _dicts() -> Iterator[tuple[int, Any]]:
    for number in range(_ROWS):
        yield number, {"number": number}


def _tables() -> Iterator[tuple[int, Any]]:
    for first in range(0, _ROWS, _ROWS_IN_A_TABLE):
        yield first, sys.modules["pyarrow"].table({"number": range(first, first + _ROWS_IN_A_TABLE)})
