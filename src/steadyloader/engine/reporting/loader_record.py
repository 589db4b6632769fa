"""What is known of a loader over its life in one process. Imports no torch."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import weakref
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from ...forensics.stacks import PACKAGE, is_library
from ...report.journal import IncidentLog, Journal
from .counters import Counters
from .roles import role_under_lightning

_ATTRIBUTE = "_steadyloader_record"
LOADED_STATE = "_steadyloader_loaded_state"
"""The attribute with a state that waits for `iter()`. Unlike the record, it goes with a copy or a pickle."""
GIVEN_PREFETCH_FACTOR = "_steadyloader_given_prefetch_factor"
"""The attribute of a loader that was passed a `prefetch_factor`, which may equal torch's default."""

loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The loaders that exist, by number."""
_numbers = itertools.count(1)


_Memory = TypeVar("_Memory")


class LoaderRecord:
    """What one loader's iterators have in common: its name, its incidents and its counters.

    A feature that learns something for later epochs keeps it in a class of its own, through `memory`.
    """

    def __init__(self, built_at: str | None, built_in: list[str], number: int) -> None:
        self.built_at = built_at
        """The file and line at which the loader was built."""
        self.built_in = built_in
        """The function that built it, and those beneath that one which are named for loaders."""
        self.number = number
        """The loader's number, from 1, in the order in which this process built them."""
        self.role: str | None = None
        """Under Lightning: training, validation, test or prediction."""
        self.pid = os.getpid()
        self.journal = Journal()
        self.log = IncidentLog(self.journal)
        self.epoch = -1
        self.counters = Counters()
        self.listeners: list[Any] = []
        """What a command has added to the listeners of each of the loader's supervisors."""
        self._warned_of: set[str] = set()
        self._memories: dict[type, Any] = {}

    def blank_copy(self) -> LoaderRecord:
        copy = LoaderRecord(self.built_at, self.built_in, self.number)
        copy.role = self.role
        return copy

    def note_role(self) -> None:
        """Note what the loader is for, if it is being built or iterated by one of Lightning's loops."""
        self.role = role_under_lightning() or self.role

    def memory(self, kind: type[_Memory]) -> _Memory:
        """Return this loader's one instance of a class, which is made with no arguments on first use."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        memory: _Memory = self._memories[kind]
        return memory

    def memory_if_any(self, kind: type[_Memory]) -> _Memory | None:
        return self._memories.get(kind)

    def is_first_warning(self, subject: str) -> bool:
        """Note that a warning is due, and say whether it should be given: only the first on a subject is."""
        is_first = subject not in self._warned_of
        self._warned_of.add(subject)
        return is_first

    def has_warned_of(self, subjects: set[str]) -> bool:
        """Say whether any of `subjects` has had its warning, which may make another needless."""
        return not subjects.isdisjoint(self._warned_of)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled loader starts afresh, and loads where steadyloader is not installed.
        return type(None), ()


def record_of(loader: Any) -> LoaderRecord:
    """Return the loader's record. One that was built before `install()` is known by its first use."""
    record: LoaderRecord | None = vars(loader).get(_ATTRIBUTE)
    if record is None:
        record = attach_record(LoaderRecord(*_calling_line(loader), next(_numbers)), loader)
        loaders[record.number] = loader
        record.note_role()
    elif record.pid != os.getpid():
        record = attach_record(record.blank_copy(), loader)
    return record


def attach_record(record: LoaderRecord, loader: Any) -> LoaderRecord:
    vars(loader)[_ATTRIBUTE] = record
    return record


def note_prefetch_factor(loader: Any, keywords: dict[str, Any]) -> None:
    """Mark a loader whose constructor is given a `prefetch_factor`."""
    if keywords.get("prefetch_factor") is not None:
        vars(loader)[GIVEN_PREFETCH_FACTOR] = True


def keeps_its_place(loader: Any) -> bool:
    """Say whether a loader has this package's `state_dict()`, which a subclass may extend."""
    methods = [vars(kind).get("state_dict") for kind in type(loader).__mro__]
    packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in methods}
    return "steadyloader" in packages and not packages & {"torchdata", "litdata"}


def copy_loader(loader: Any) -> Any:
    """Make a shallow copy. That of a loader which keeps its place gets a place and workers of its own."""
    other = object.__new__(type(loader))
    vars(other).update(vars(loader))
    if keeps_its_place(loader):
        vars(other).pop(_ATTRIBUTE, None)
        vars(other)["_iterator"] = None
    return other


def _calling_line(loader: Any) -> tuple[str | None, list[str]]:
    """Return the nearest line of the user's own code, or else of a library's, and the functions there."""
    in_library = None
    functions: list[str] = []
    own_methods = _methods_of(type(loader))
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) and code not in own_methods:
            line = f"{code.co_filename}:{frame.f_lineno}"
            if not is_library(code.co_filename):
                return line, [code.co_name, *functions]
            in_library = in_library or line
            if "loader" in code.co_name:
                functions.append(code.co_name)
        frame = frame.f_back
    return in_library, functions


def _methods_of(kind: type) -> set[CodeType]:
    """Return the code of a class's methods, by which a frame is known without a look at its `self`."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    methods = [member for member in members if isinstance(member, FunctionType)]
    undecorated = [inspect.unwrap(method) for method in methods]
    return {method.__code__ for method in (*methods, *undecorated) if isinstance(method, FunctionType)}
