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

from ...system import references
from ..state import inputs

Callback = Callable[[Any, bool], None]
"""It is given the path, and whether the caller can see that path's size and times."""

_FUNCTIONS = ("stat", "lstat", "access", "readlink", "statvfs", "pathconf")
_ENTRY_METHODS = ("stat", "is_dir", "is_file")
_WANT_ONLY_THE_TYPE = {"genericpath", "posixpath", "pathlib", "glob", "importlib"}
"""The modules of `exists`, `realpath` and the like. Only their `stat` and `get...` functions tell more."""
_callbacks: list[Callback] = []
_originals: dict[str, Any] = {}
"""These two are kept out of the wrappers, where they would pass for state of a dataset that calls one."""


def listen(callback: Callback) -> bool:
    """Wrap Python's lookups for the process's life, and say whether no way around the wrappers is left.

    There is one if anything else still refers to a function itself, such as an attribute of the dataset.
    """
    _callbacks.append(callback)
    return _wrap_all()


@functools.cache
def _wrap_all() -> bool:
    if any(getattr(os, name) is not getattr(sys.modules["posix"], name) for name in _FUNCTIONS):
        return False  # the program has wrapped one itself
    for name in _ENTRY_METHODS:
        _wrap_entry_method(name)
    for name in _FUNCTIONS:
        _wrap_function(name)
    return references.are_held_only_by([_originals], list(_originals.values())) and _has_no_entries()


def _has_no_entries() -> bool:
    """Say whether this process has no `DirEntry`, whose methods could have been bound before the wrappers.

    Each entry refers to its class, as do the class's own parts and the modules that know it.
    """
    parts = [os.DirEntry.__mro__, *vars(os.DirEntry).values(), *_originals.values()]
    modules = [sys.modules["posix"], *references.namespaces_with("DirEntry", os.DirEntry)]
    return references.are_held_only_by(parts + modules, [os.DirEntry])


def _wrap_entry_method(name: str) -> None:
    qualified_name = f"DirEntry.{name}"

    def wrapper(entry: os.DirEntry[Any], **keywords: Any) -> Any:
        if name == "stat" or entry.is_symlink():  # the type of any other came with the listing
            for callback in _callbacks:
                callback(entry, name == "stat")
        return _originals[qualified_name](entry, **keywords)

    wrapper.__name__, wrapper.__qualname__ = name, qualified_name
    wrapper.__module__ = "os"  # where pickle is to find it
    _originals[qualified_name] = getattr(os.DirEntry, name)
    setattr(os.DirEntry, name, wrapper)


def _wrap_function(name: str) -> None:
    """Put a wrapper wherever the standard library keeps a function of `os`, or a module has imported it."""
    function = _originals[name] = getattr(os, name)
    wrapper = _Lookup(name)
    for namespace in references.namespaces_with(name, function):
        namespace[name] = wrapper
    for holder in getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None):
        if getattr(holder, name, None) is function:  # in Python 3.10 and 3.13
            setattr(holder, name, wrapper)
    for functions in (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        if function in functions:
            functions.remove(function)
            functions.add(wrapper)


class _Lookup:
    """A stand-in for a function of `os`. Like that, it does not become a method when a class holds it."""

    def __init__(self, name: str) -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__ = "os"  # where pickle is to find it

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, path: Any, *arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_globals is not vars(inputs):
            sees_times = self.__name__.endswith("stat") and _sees_times(caller)
            for callback in _callbacks:
                callback(path, sees_times)
        return _originals[self.__name__](path, *arguments, **keywords)


def _sees_times(caller: types.FrameType) -> bool:
    while caller.f_code.co_name in ("stat", "lstat") and caller.f_back:
        caller = caller.f_back
    module = str(caller.f_globals.get("__name__")).partition(".")[0]
    return module not in _WANT_ONLY_THE_TYPE or caller.f_code.co_name.startswith("get")
