"""Find the part of an object that does not pickle."""

from __future__ import annotations

import contextlib
import functools
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from .attributes import attribute_readers
from .exceptions import message_of

_SECONDS = 5


def find_unpicklable(
    value: Any, path: str, dump: Callable[[Any], object], error: Exception
) -> tuple[str, Any]:
    """Return the deepest part of `value` on which `dump` fails with `error`, and the path to it."""
    deadline = time.monotonic() + _SECONDS

    def fails_alike(part: Any) -> bool:
        try:
            dump(part)
        except Exception as other:
            return type(other) is type(error) and message_of(other) == message_of(error)
        return False

    def descend(value: Any, path: str, ancestors: frozenset[int]) -> tuple[str, Any] | None:
        points_back = False
        for step, part in parts_of(value) if len(ancestors) < 30 else ():
            if time.monotonic() > deadline:
                return path, value
            if id(part) in ancestors:
                points_back = True
            elif type(part) not in (int, float, str, bytes) and fails_alike(part):
                if found := descend(part, path + step, ancestors | {id(part)}):
                    return found
                points_back = True
        # A part that refers to its owner fails only because the owner does.
        return None if points_back else (path, value)

    return descend(value, path, frozenset({id(value)})) or (path, value)


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in list(value.items()))
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{position}]", item) for position, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    if not isinstance(value, type | types.ModuleType | types.FunctionType):
        for name, get, argument in attribute_readers(value):
            with contextlib.suppress(AttributeError):  # a slot that is not set
                yield f".{name}", get(argument)
