"""Find a dataset's readers, clients and event loops: the libraries' objects that do not pickle."""

from __future__ import annotations

import inspect
import itertools
import linecache
import re
import time
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..system.signal_handlers import raise_if_from_a_handler
from .pickling import parts_of
from .stacks import is_library

_SECONDS = 5
_MAX_OBJECTS = 2000
_MAX_MEMBERS = 50
_PLAIN = (int, float, str, bytes, bool, type(None), type, types.FunctionType, types.ModuleType)
_MADE_FOR_FORKS = ("multiprocessing", "torch", "numpy", "logging")


class Handle(NamedTuple):
    """An attribute that cannot be pickled."""

    path: str
    kind: str
    is_in_use: bool = False
    """Whether its name is on a line that failed."""


def find(roots: Mapping[str, Any], dump: Callable[[Any], object]) -> list[Handle]:
    """Return the libraries' objects under `roots` on which `dump` fails.

    It runs the user's pickling hooks, so it needs a throwaway process unless they have run before.
    """
    found = []
    for path, value in _libraries_objects(roots):
        try:
            if _package_of(value) not in _MADE_FOR_FORKS:
                dump(value)
        except Exception as error:
            raise_if_from_a_handler(error)
            found.append(Handle(path, type(value).__name__))
    return found


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _libraries_objects(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    seen, deadline = dict[int, Any](), time.monotonic() + _SECONDS
    queue = deque(roots.items())
    while queue and len(seen) < _MAX_OBJECTS and time.monotonic() < deadline:
        path, value = queue.popleft()
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen[id(value)] = value
        if path in roots or _is_made_of_the_users_parts(value):
            queue.extend(
                (path + step, part) for step, part in itertools.islice(parts_of(value), _MAX_MEMBERS)
            )
        else:
            yield path, value


def _is_made_of_the_users_parts(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, dict | list | tuple) or any(base.__name__ == "Dataset" for base in kind.__mro__):
        return True
    methods = [member for member in vars(kind).values() if inspect.isfunction(member)]
    return any(not is_library(method.__code__.co_filename) for method in methods)


def ranked(handles: Iterable[Handle], stack: Iterable[Mapping[str, Any]]) -> list[Handle]:
    """Return the handles that are named on or just above the stack's lines, or all of them if none is."""
    near = [(frame["file"], frame["line"] - back) for frame in stack for back in range(4)]
    names = set(re.findall(r"\.(\w+)", "".join(linecache.getline(*place) for place in near)))
    handles = [h._replace(is_in_use=h.path.rpartition(".")[2].partition("[")[0] in names) for h in handles]
    return [handle for handle in handles if handle.is_in_use] or handles
