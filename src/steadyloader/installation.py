"""`install()`: put the engine behind every torch DataLoader in this process.

A module named `install` would hide that function, as an attribute of the package.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from . import options
from .engine.foreign_loaders import ForeignLoader
from .engine.reporting.loader_record import copy_loader, note_prefetch_factor, record_of
from .engine.selection import (
    join_frameworks,
    load_state_dict,
    make_iterator,
    note_iterator,
    state_dict,
    warn_of_fallback,
)
from .options import UNSET, Loss, Paths, Policy
from .report.incident import Incident
from .system.attribution import caller_at

_patches: list[tuple[type, str, Any, Any]] = []
"""The class, the name, what was there and what was put there."""
_active = False
_ITERATORS = {"_MultiProcessingDataLoaderIter": True, "_SingleProcessDataLoaderIter": False}
"""The names of torch's iterator classes, with whether each has workers."""
_ADAPTERS = {("torchdata", "StatefulDataLoader"): "torchdata", ("litdata", "StreamingDataLoader"): "litdata"}


def install(
    *,
    on_bad_sample: Policy = UNSET,
    max_bad_samples: float | None = UNSET,
    sample_timeout: float | None = UNSET,
    max_worker_memory: int | str | None = UNSET,
    max_recovery_time: float = UNSET,
    clean_start: bool = UNSET,
    report_dir: str | os.PathLike[str] | bool = UNSET,
    on_incident: Callable[[Incident], object] | None = UNSET,
    on_stream_loss: Loss = UNSET,
    stream_standby: bool = UNSET,
    exclude: Paths = UNSET,
    autoscale: bool = UNSET,
    max_workers: int | None = UNSET,
    on_state_loss: Loss = UNSET,
    show_locals: bool = UNSET,
    record: bool = UNSET,
    resumable: bool = UNSET,
) -> None:
    """Serve every torch DataLoader, whoever builds it and whenever, from its next `iter()` on.

    The options are those of `steadyloader.DataLoader`, and replace those of an earlier call.
    `resumable` gives every loader `state_dict` and `load_state_dict`.
    """
    given = options.check_arguments(locals())
    options.installed.clear()
    options.installed.update(given)

    from torch.utils.data import DataLoader

    patch(DataLoader)


def uninstall() -> None:
    """Give new iterators back to torch. Those that exist go on as they are."""
    global _active
    _active = False
    options.installed.clear()
    _take_back(lambda entry: True)


def _take_back(is_meant: Callable[[tuple[type, str, Any, Any]], bool]) -> None:
    for entry in list(filter(is_meant, _patches)):
        loader_class, name, original, ours = entry
        # Under someone else's later patch, ours stays in place and passes calls through.
        if vars(loader_class).get(name) is ours:
            _patches.remove(entry)
            if original is None:
                delattr(loader_class, name)
            else:
                setattr(loader_class, name, original)


def patch(loader_class: Any) -> None:
    """Put the engine behind torch's DataLoader class.

    It uses nothing of torch but this class, so that it can run while torch is being imported.
    """
    global _active
    if not hasattr(loader_class, "_get_iterator"):
        warn_of_fallback("this torch's DataLoader has changed inside")
        return
    _active = True
    stock_setattr, stock_get_iterator = loader_class.__setattr__, loader_class._get_iterator

    stock_init = loader_class.__init__

    @functools.wraps(stock_init)
    def init(self: Any, *arguments: Any, **keywords: Any) -> None:
        if _active:
            record_of(self)
            note_prefetch_factor(self, keywords)
        caller_at(sys._getframe(1)).call(functools.partial(stock_init, self, *arguments, **keywords))

    init.__signature__ = inspect.signature(stock_init)  # type: ignore[attr-defined]

    # Some subclasses, such as torchdata's, have a copy of torch's `__init__` in place of a call.
    @functools.wraps(stock_setattr)
    def set_attribute(self: Any, name: str, value: Any) -> None:
        stock_setattr(self, name, value)
        if _active and name == "_iterator":  # the last that `__init__` sets
            record_of(self)
            join_frameworks(self)

    @functools.wraps(stock_get_iterator)
    def get_iterator(self: Any) -> Any:
        return make_iterator(self, stock_get_iterator) if _active else stock_get_iterator(self)

    base_iterator = vars(sys.modules[loader_class.__module__]).get("_BaseDataLoaderIter")
    stock_iterator_init = getattr(base_iterator, "__init__")  # noqa: B009

    @functools.wraps(stock_iterator_init)
    def iterator_init(self: Any, loader: Any) -> None:
        if _active:
            note_iterator(self, loader)
        caller_at(sys._getframe(1)).call(stock_iterator_init, self, loader)

    def init_subclass(subclass: Any, /, **arguments: Any) -> None:
        super(loader_class, subclass).__init_subclass__(**arguments)
        if _active:
            _adapt(subclass)

    _put(loader_class, "__init__", init)
    _put(loader_class, "__setattr__", set_attribute)
    _put(loader_class, "_get_iterator", get_iterator)
    _put(loader_class, "incidents", Incidents())
    _put(loader_class, "stats", Stats())
    _put(loader_class, "recent_batches", RecentBatches())
    _put(loader_class, "__init_subclass__", classmethod(init_subclass))
    _put(base_iterator, "__init__", iterator_init)
    for name, has_workers in _ITERATORS.items():
        if iterator_class := vars(sys.modules[loader_class.__module__]).get(name):
            _serve_direct_calls(iterator_class, has_workers, loader_class)
    for subclass in loader_class.__subclasses__():
        _adapt(subclass)
    methods = {"state_dict": state_dict, "load_state_dict": load_state_dict, "__copy__": copy_loader}
    for name, method in methods.items():
        if options.is_resumable():
            _put(loader_class, name, method)
        else:
            _take_back(lambda entry: entry[:2] == (loader_class, name))  # noqa: B023


def _serve_direct_calls(iterator_class: Any, has_workers: bool, loader_class: Any) -> None:
    """Put the engine behind one of torch's iterator classes, for a loader that calls it, as fastai's does."""
    stock_init = iterator_class.__init__

    @functools.wraps(stock_init)
    def init(self: Any, loader: Any, *more: Any, **keywords: Any) -> None:
        caller = caller_at(sys._getframe(1))

        def as_torch_would(_: Any) -> None:
            caller.call(functools.partial(stock_init, self, loader, *more, **keywords))

        is_plain = _active and type(self) is iterator_class and not (more or keywords)
        # A call from torch itself, or from a library with an adapter, comes after the choice has been made.
        is_chosen = sys._getframe(1).f_globals is vars(sys.modules[iterator_class.__module__])
        is_chosen |= any(map(_adapter_for, type(loader).__mro__))
        if not is_plain or is_chosen or bool(getattr(loader, "num_workers", 0)) != has_workers:
            as_torch_would(loader)
        elif isinstance(loader, loader_class):
            make_iterator(loader, as_torch_would, blank=self)
        else:
            make_iterator(ForeignLoader(loader), as_torch_would, blank=self)

    _put(iterator_class, "__init__", init)


def _adapter_for(kind: type) -> str | None:
    return _ADAPTERS.get((kind.__module__.partition(".")[0], kind.__name__))


def _adapt(subclass: Any) -> None:
    """Put the engine behind a known subclass that builds its own iterators."""
    if not (adapter := _adapter_for(subclass)):
        return
    stock_get_iterator = subclass._get_iterator

    @functools.wraps(stock_get_iterator)
    def get_iterator(self: Any) -> Any:
        return make_iterator(self, stock_get_iterator, adapter) if _active else stock_get_iterator(self)

    _put(subclass, "_get_iterator", get_iterator)


def _put(owner: Any, name: str, ours: Any) -> None:
    if owner and not any(entry[:2] == (owner, name) for entry in _patches):
        _patches.append((owner, name, vars(owner).get(name), ours))
        setattr(owner, name, ours)


class Incidents:
    """The attribute `loader.incidents`. A property would stop a subclass from using that name itself."""

    def __get__(self, loader: Any, owner: type | None = None) -> list[Incident]:
        return [] if loader is None else record_of(loader).journal.incidents


class Stats:
    """The attribute `loader.stats`: a new flat dict of numbers at each reading."""

    def __get__(self, loader: Any, owner: type | None = None) -> dict[str, float]:
        if loader is None:
            return {}
        return record_of(_served(loader)).counters.as_stats()


class RecentBatches:
    """The attribute `loader.recent_batches`: a new list of the last batches' samples at each reading."""

    def __get__(self, loader: Any, owner: type | None = None) -> list[dict[str, Any]]:
        if loader is None:
            return []
        from .engine.recipes.recent import recent_batches_of

        return recent_batches_of(_served(loader))


def _served(loader: Any) -> Any:
    """Return the loader that the engine serves. Accelerate's wraps another."""
    return vars(loader).get("base_dataloader", loader)
