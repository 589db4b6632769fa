"""Wrap a framework's functions: all of a set, or none if one is missing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]
"""It is given the framework's own function, and then that function's arguments."""


def wrap(wrappers: dict[tuple[Any, str], Wrapper]) -> None:
    """Put each wrapper around the function of that name in that class or module. Raises AttributeError."""
    originals = {place: getattr(*place) for place in wrappers}
    for (owner, name), wrapper in wrappers.items():
        setattr(owner, name, _around(originals[owner, name], wrapper))


def _around(original: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return wrapped
