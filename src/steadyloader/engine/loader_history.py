"""What is remembered about a loader over its life in one process. Imports no torch."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import weakref
from collections import Counter
from collections.abc import Hashable
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from ..forensics.evidence import Trial
from ..forensics.growth import GrowthWatch
from ..forensics.stacks import PACKAGE, is_library
from ..forensics.stalls import WaitHistory
from ..report.journal import IncidentLog, Journal
from .autoscale.controller import Controller
from .counters import Counters

if TYPE_CHECKING:
    from ..dataset.exclusion import Exclusion
    from ..diagnosis.finding import Finding
    from ..forensics.handles import Handle
    from .protocol import KnownFaults
    from .state.generators import Generators

_ATTRIBUTE = "_steadyloader_history"
LOADED_STATE = "_steadyloader_loaded_state"
"""The attribute with a state that waits for `iter()`. Unlike the history, it goes with a copy or a pickle."""

loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Those that exist, by number."""
_numbers = itertools.count(1)


class LoaderHistory:
    """What one loader's iterators have in common: its incidents, its budget and what was learned."""

    def __init__(self, built_at: str | None, built_in: list[str], number: int) -> None:
        self.built_at, self.built_in = built_at, built_in
        """The file and line, and that function with those beneath it that are named for loaders."""
        self.number = number
        """From 1, in the order in which this process built its loaders."""
        self.pid = os.getpid()
        self.journal = Journal()
        self.log = IncidentLog(self.journal)
        self.epoch = -1
        self.counters = Counters()
        self.warned_of: set[str] = set()
        self.growth = GrowthWatch()
        self.waits = WaitHistory()
        self.read_in_turn: str | None = None
        """An inherited file that a map-style dataset was found to read without seeking."""
        self.tested_files: set[str] = set()
        self.file_tests = 0
        """The inherited files that the dataset was found to read soundly, and how many tests it took."""
        self.takes_states = True
        """Whether an IterableDataset's `state_dict()` is called. Not after a worker has died in it."""
        self.resumes_from_state: bool | None = None
        """Whether an IterableDataset's own state brings it back exactly; None until that has been tried."""
        self.left_out: set[Hashable] = set()
        """The samples that count against the budget. Only `BadSamples` changes it."""
        self.clean_trials: dict[Hashable, Trial] = {}
        """By the stack that they were run for."""
        self.crashers: dict[Hashable, tuple[Hashable, Finding]] = {}
        """By sample: how it ended its worker, and the verdict."""
        self.error_verdicts: dict[Hashable, Finding] = {}
        self.error_looks: Counter[Hashable] = Counter()
        """By an exception's signature: the verdict, and how many samples were rerun for evidence."""
        self.harmless_errors: set[Hashable] = set()
        """The signatures of storage errors after which a retry in place gave what a new worker gave."""
        self.shares_nothing = False
        """Whether the last search found no queue, counter or the like in the dataset."""
        self._generators: Generators | None = None
        self.known: KnownFaults | None = None
        self.handles: list[Handle] | None = None
        self.bookmark: Any = None
        """The `Bookmark` of a loader that has `state_dict()`."""
        self.exclusion: Exclusion | None = None
        self.controller: Controller | None = None

    def blank_copy(self) -> LoaderHistory:
        return LoaderHistory(self.built_at, self.built_in, self.number)

    @property
    def stats(self) -> dict[str, float]:
        return self.counters.as_stats() | {"bad_samples": len(self.left_out)}

    def generators_in(self, roots: dict[str, Any]) -> Generators:
        """For a new epoch. They are remembered only if the dataset takes long to search."""
        from .state.generators import Generators

        found = self._generators
        if found and found.are_those_of(roots):
            found.search_if_affordable()
        else:
            found = Generators(roots, is_quick=True)
        self._generators = found if found.is_costly_to_find else None
        return found

    def first_warning(self, cause: str) -> bool:
        is_first = cause not in self.warned_of
        self.warned_of.add(cause)
        return is_first

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled loader starts afresh, and loads where steadyloader is not installed.
        return type(None), ()


def history_of(loader: Any) -> LoaderHistory:
    """A loader that was built before `install()` is known by the line that first uses it."""
    history: LoaderHistory | None = vars(loader).get(_ATTRIBUTE)
    if history is None:
        history = attach_history(LoaderHistory(*_calling_line(loader), next(_numbers)), loader)
        loaders[history.number] = loader
    elif history.pid != os.getpid():
        history = attach_history(history.blank_copy(), loader)
    return history


def attach_history(history: LoaderHistory, loader: Any) -> LoaderHistory:
    vars(loader)[_ATTRIBUTE] = history
    return history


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
    """The nearest line of the user's own code; failing that, of a library's."""
    in_library, functions = None, list[str]()
    own_methods = _methods_of(type(loader))
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) and code not in own_methods:
            line = f"{code.co_filename}:{frame.f_lineno}"
            if not is_library(code.co_filename):
                return line, [code.co_name, *functions]
            in_library = in_library or line
            functions += [code.co_name] if "loader" in code.co_name else []
        frame = frame.f_back
    return in_library, functions


def _methods_of(kind: type) -> set[CodeType]:
    """Return the code of a class's methods, by which a frame is known without a look at its `self`."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    methods = [member for member in members if isinstance(member, FunctionType)]
    undecorated = [inspect.unwrap(method) for method in methods]
    return {method.__code__ for method in (*methods, *undecorated) if isinstance(method, FunctionType)}
