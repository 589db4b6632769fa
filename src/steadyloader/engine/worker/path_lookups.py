"""In a worker: hear of each path that Python looks up without opening it, which raises no audit event."""

from __future__ import annotations

import functools
import os
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

_NAMES = ("stat", "lstat", "access", "readlink")
_callbacks: list[Callable[[Any], None]] = []
"""Kept out of the wrappers' closures, where it would pass for state of a dataset that calls one."""


def listen(callback: Callable[[Any], None]) -> None:
    """Wrap those functions of `os`, also where another module has imported them, for the process's life."""
    _callbacks.append(callback)
    modules = [each for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    namespaces = [vars(each) for each in modules if each is not sys.modules["posix"]]  # which imports use
    for name in _NAMES:
        function = getattr(os, name)
        wrapper = _wrap(function)
        for namespace in namespaces:
            if namespace.get(name) is function:
                namespace[name] = wrapper
    if sys.version_info < (3, 11):
        pathlib._normal_accessor.stat = os.stat  # type: ignore[attr-defined]


def _wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(path: Any, *arguments: Any, **keywords: Any) -> Any:
        for callback in _callbacks:
            callback(path)
        return function(path, *arguments, **keywords)

    wrapper.__module__ = "os"  # where pickle is to find it
    for functions in (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        if function in functions:
            functions.add(wrapper)
    return wrapper
