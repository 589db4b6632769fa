"""In a worker: hear of each path that Python looks up without opening it, which raises no audit event."""

from __future__ import annotations

import functools
import glob
import os
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

from ..state.inputs import stamp_of

_FUNCTIONS = ("stat", "lstat", "access", "readlink")
_UNHEARD = ("<frozen importlib", stamp_of.__code__.co_filename)
"""How the names begin of the source files whose lookups are for no batch."""
_callbacks: list[Callable[[Any], None]] = []
_originals: dict[str, Any] = {}
"""These two are kept out of the wrappers' closures, where they would pass for state of a dataset."""


def listen(callback: Callable[[Any], None]) -> bool:
    """Wrap Python's lookups for the process's life, and say whether no way around the wrappers is left.

    There is one if anything else still refers to a function itself, such as an attribute of the dataset.
    """
    _callbacks.append(callback)
    return _wrap_all()


@functools.cache
def _wrap_all() -> bool:
    entry: Any = os.DirEntry
    try:
        entry.stat = _wrap(entry.stat)
        entry.is_dir = _wrap(entry.is_dir, only_if=entry.is_symlink)  # any other's type came with the listing
        entry.is_file = _wrap(entry.is_file, only_if=entry.is_symlink)
    except TypeError:  # this Python's class cannot be changed
        return False
    for name in _FUNCTIONS:
        _replace(name)
    _originals["unused"] = object()
    counts = {name: sys.getrefcount(_originals[name]) for name in _originals}
    return all(counts[name] == counts["unused"] for name in _FUNCTIONS)


def _replace(name: str) -> None:
    """Put a wrapper wherever the standard library keeps a function of `os`, or a module has imported it."""
    function = getattr(os, name)
    wrapper = _wrap(function)
    wrapper.__module__ = "os"  # where pickle is to find it
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and vars(module).get(name) is function:
            setattr(module, name, wrapper)
    for holder in getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None):
        if getattr(holder, name, None) is function:  # in Python 3.10 and 3.13
            setattr(holder, name, staticmethod(wrapper))
    for functions in (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        if function in functions:
            functions.remove(function)
            functions.add(wrapper)


def _wrap(function: Callable[..., Any], only_if: Callable[[Any], bool] | None = None) -> Callable[..., Any]:
    key = function.__qualname__
    _originals[key] = function

    @functools.wraps(function)
    def wrapper(path: Any, *arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_code.co_filename
        if not caller.startswith(_UNHEARD) and (only_if is None or only_if(path)):
            for callback in _callbacks:
                callback(path)
        return _originals[key](path, *arguments, **keywords)

    del wrapper.__wrapped__
    return wrapper
