"""Carry the state of the user's own modules, such as a global `cfg`, into a fresh interpreter.

The worker imports a module as usual and then gets the trainer's values for its globals and class
attributes. Sending whole modules by value instead would break on any lock or compiled function in
them, and would give lazy imports and the batches' classes a second, stale copy.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..forensics.stacks import PACKAGE, is_library
from ..report.console import warn
from ..report.redaction import environment_secrets, printable, redact_text

Path = tuple[str, ...]
_PATCHABLE_DUNDERS = ("__getitem__", "__getitems__", "__iter__", "__len__", "__call__")
_FUNCTIONS = (types.FunctionType, staticmethod, classmethod)
_HEAP_TYPE = 1 << 9


class Value(NamedTuple):
    """The trainer's value of one global or class attribute."""

    identity: int
    """The value's id in the trainer, by which two names for one object stay so."""
    pickled: bytes | None


Snapshot = dict[str, dict[Path, Value]]


def _own_modules() -> Iterator[tuple[str, types.ModuleType]]:
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if not isinstance(file, str) or name.partition(".")[0] in ("__main__", "__mp_main__"):
            continue
        if file.endswith(".py") and not is_library(file) and not file.startswith(PACKAGE):
            yield name, module


def _can_be_imported(name: str, module: types.ModuleType) -> bool:
    if getattr(module.__spec__, "_initializing", False):  # it is running the training: it has no guard
        return False
    parent = name.rpartition(".")[0]
    path = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if spec := finder.find_spec(name, path):
                return spec.origin == module.__file__
    return False


def that_cannot_be_imported() -> list[types.ModuleType]:
    """Return the user's modules that cannot be imported, such as a configuration loaded from a path."""
    return [m for name, m in _own_modules() if name == m.__name__ and not _can_be_imported(name, m)]


def _state(owner: Any, module_name: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each attribute of a module or class.

    Classes and functions that importing defines are left out, and their own attributes count instead.
    """
    for name, value in list(vars(owner).items()):
        if (name.startswith("__") and name not in _PATCHABLE_DUNDERS) or name == "_abc_impl":
            continue
        if isinstance(value, types.ModuleType) and value.__name__ == f"{module_name}.{name}":
            continue
        here = (*path, name)
        is_code = isinstance(value, (type, *_FUNCTIONS))
        origin = is_code and (getattr(value, "__module__", None), getattr(value, "__qualname__", None))
        if origin == (module_name, ".".join(here)):
            yield from _state(value, module_name, here)
        elif is_code or not (path and hasattr(type(value), "__get__")):
            yield here, value


def snapshot(
    dumps: Callable[[Any], bytes], skipped: list[types.ModuleType]
) -> tuple[Snapshot, dict[int, Path]]:
    """Return the pickled state of the user's modules, and where to find the objects in it.

    The latter has the module and path of each object that other pickles should refer to, by its id.
    """
    taken: Snapshot = {}
    homes: dict[int, Path] = {}
    for name, module in _own_modules():
        values = taken[name] = {}
        for path, value in () if module in skipped else _state(module, name):
            try:
                values[path] = Value(id(value), dumps(value))
            except Exception:
                # A lock or a handle is best made afresh. What may hold settings deserves a word.
                if isinstance(value, dict | list) or hasattr(value, "__dict__"):
                    values[path] = Value(id(value), None)
            else:
                if _can_be_refilled(value):
                    homes.setdefault(id(value), (name, *path))
    return taken, homes


def find(home: Path) -> Any:
    return functools.reduce(getattr, home[1:], importlib.import_module(home[0]))


def _can_be_refilled(value: Any) -> bool:
    """Whether all its state is in its items and its `__dict__`."""
    containers = (dict, collections.OrderedDict, list, set, types.SimpleNamespace)
    bases = [base for base in type(value).__mro__[:-1] if base not in containers]
    is_plain = all(
        base.__flags__ & _HEAP_TYPE and "__module__" in vars(base) and not vars(base).get("__slots__")
        for base in bases
    )
    has_state = isinstance(value, containers) or (
        hasattr(value, "__dict__") and not is_library(_file_of(type(value)))
    )
    return is_plain and (has_state or type(value).__name__ == "Namespace")


def _file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or (
        "" if kind.__module__ == "__main__" else "<frozen "
    )


def _refill(target: Any, source: Any) -> None:
    """Give an object the contents of another, in place.

    Default arguments and closures took the object while the module was imported.
    """
    base: Any = next((b for b in (collections.OrderedDict, dict, set, list) if isinstance(target, b)), None)
    if base:
        base.clear(target)
        (list.extend if base is list else base.update)(target, source)
    if hasattr(target, "__dict__") and vars(target) is not target:
        vars(target).clear()
        vars(target).update(vars(source))


class _Restorer:
    """A finder that leaves the finding to the others."""

    def __init__(self, taken: Snapshot, dumps: Callable[[Any], bytes], loads: Callable[[bytes], Any]) -> None:
        self._waiting, self._dumps, self._loads = taken, dumps, loads
        self._restored: dict[int, Any] = {}  # by the trainer's id
        self._depth = 0
        self._imported: list[tuple[types.ModuleType, dict[Path, Value]]] = []
        self._claimed: set[int] = set()  # by this process's

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._waiting:
            return None
        values = self._waiting.pop(name)  # or this finder would be asked again
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._waiting[name] = values
        if spec is not None and spec.loader is not None:
            run_module = spec.loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                self._depth += 1
                try:
                    run_module(module)
                    self._imported.append((module, values))
                finally:
                    self._depth -= 1
                if not self._depth:  # a registry may hold classes of a module that is still being imported
                    self._restore_imported()

            spec.loader = copy.copy(spec.loader)
            vars(spec.loader)["exec_module"] = exec_module
        return spec

    def _restore_imported(self) -> None:
        imported, self._imported = self._imported, []
        for module, values in imported:
            for path, value in values.items():
                self._restore(module, path, value)

    def _restore(self, module: types.ModuleType, path: Path, value: Value) -> None:
        try:
            owner = functools.reduce(lambda holder, name: vars(holder)[name], path[:-1], module)
            present = vars(owner).get(path[-1], self)
            if value.identity not in self._restored:
                wanted = self._restored[value.identity] = self._brought_up_to_date(present, value.pickled)
                self._claimed.add(id(wanted))
            if self._restored[value.identity] is not present:
                setattr(owner, path[-1], self._restored[value.identity])
        except Exception as error:
            where = ".".join((module.__name__, *path))
            problem = f"clean start: {where} is as importing makes it, not as the trainer has it ({error})"
            warn(printable(redact_text(problem, environment_secrets())))

    def _brought_up_to_date(self, present: Any, pickled: bytes | None) -> Any:
        if pickled is None:
            raise ValueError("it does not pickle")
        with contextlib.suppress(Exception):
            if present is not self and self._dumps(present) == pickled:
                return present  # sentinels and registries keep their identity
        wanted = self._loads(pickled)
        is_free = wanted is not present and id(present) not in self._claimed
        if not (is_free and type(wanted) is type(present) and _can_be_refilled(present)):
            return wanted
        _refill(present, wanted)
        return present


def restore_on_import(taken: Snapshot, dumps: Callable[[Any], bytes], loads: Callable[[bytes], Any]) -> None:
    sys.meta_path.insert(0, _Restorer(taken, dumps, loads))
