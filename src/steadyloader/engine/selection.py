"""Choose between this package's iterators and torch's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import multiprocessing
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .. import options
from ..report.console import warn
from ..report.redaction import printable
from ..system.attribution import caller_in
from ..system.platforms import IS_LINUX
from .integrations import joining
from .obstacles import context_obstacle, context_of, obstacle_to, torchs_obstacle
from .reporting.loader_record import keeps_its_place, loaders, record_of

_OPTIONS_FOR_LINUX = ("autoscale", "max_worker_memory", "stream_standby")

before_iterating: list[Callable[[Any], object]] = []
"""The functions that are called with each loader that is about to be iterated."""


def given_options(loader: Any) -> dict[str, Any]:
    """Return the options given to this package's own class. On another, those names mean something else."""
    return vars(loader) if getattr(type(loader), "takes_steadyloader_options", False) else {}


def make_iterator(
    loader: Any, torchs_own: Callable[[Any], Any], adapter: str | None = None, blank: Any = None
) -> Any:
    """Return a new iterator for a loader. `adapter` names the integration for another library's.

    `blank` is an instance of torch's iterator class that is being constructed, and is to become the result.
    """
    if options.switched_on(options.DISABLE_VARIABLE):
        return torchs_own(loader)
    if record_of(loader).epoch < 0:
        record_of(loader).note_role()
    for callback in before_iterating:
        callback(loader)
    join_frameworks(loader)
    if obstacle := _obstacle_to(loader):
        warn_of_fallback(obstacle)
        return torchs_own(loader)

    library = importlib.import_module(f"{__package__}.integrations.{adapter}") if adapter else None
    if library and not library.can_serve(loader):
        return torchs_own(loader)

    chosen = options.resolve(given_options(loader))
    _read_exclusion_lists(loader, chosen)
    _announce(loader, chosen)
    chosen = without_what_needs_linux(loader, chosen)
    _warn_of_useless_options(loader, chosen)
    context = worker_context(loader, chosen) if loader.num_workers else None
    if context and blank is None:  # it is torch's loader that checks this, and not its iterator
        caller_in(torchs_own, "check_worker_number_rationality").call(loader.check_worker_number_rationality)
    if chosen.autoscale and (reason := _autoscale_obstacle(loader, bool(library))):
        loader_record = record_of(loader)
        if loader_record.is_first_warning("autoscale"):
            _warn_once(
                printable(f"autoscale leaves the loader built at {loader_record.built_at} as it is: {reason}")
            )
        chosen = dataclasses.replace(chosen, autoscale=False)
    if library:
        return library.iterator_for(loader, chosen, context)
    return _own_iterator(loader, chosen, context, blank)


def _own_iterator(loader: Any, chosen: options.Options, context: Any, blank: Any) -> Any:
    """Build the iterator of torch's loader or of this package's. Importing the engine imports torch."""
    from .iterators.checkpointed import CheckpointedEpochs
    from .iterators.in_process import InProcessIterator
    from .iterators.with_workers import MultiProcessIterator
    from .resume.checkpointer import PlaceNotReached, checkpointer_for_a_new_iterator

    def construct(kind: Any, **arguments: Any) -> Any:
        iterator = object.__new__(kind) if blank is None else blank
        iterator.__class__ = kind
        iterator.__init__(loader, chosen, **arguments)
        return iterator

    checkpointer = checkpointer_for_a_new_iterator(loader)
    if context is None:
        return construct(InProcessIterator, checkpointer=checkpointer)
    build = functools.partial(construct, MultiProcessIterator, context=context, new_pool=_pool_for(chosen))
    if checkpointer is None:
        return build()
    with contextlib.suppress(PlaceNotReached):
        return build(epochs=CheckpointedEpochs(checkpointer))
    checkpointer.must_read_again = True
    return build(epochs=CheckpointedEpochs(checkpointer))


def _pool_for(chosen: options.Options) -> Any:
    """Return the class of the pool of workers. Only Linux can import any but the first."""
    if not IS_LINUX:
        from .iterators.policies import FixedPool

        return FixedPool
    if chosen.autoscale:
        from .autoscale.pool import AutoscaledPool

        return AutoscaledPool
    from .read_ahead.pool import EagerPool

    return EagerPool


def _read_exclusion_lists(loader: Any, chosen: options.Options) -> None:
    from .sampling import excluding

    excluded = record_of(loader).memory(excluding.Excluded)
    if not chosen.exclude:
        excluded.exclusion = None
    elif excluded.exclusion is None:
        peers = [each for each in list(loaders.values()) if _lists_of(each) == chosen.exclude]
        is_its_own = "exclude" in given_options(loader)
        replaces = chosen.on_bad_sample != "skip"
        excluding.prepare(loader, chosen.exclude, peers, is_its_own, replaces)


def _announce(loader: Any, chosen: options.Options) -> None:
    """Tell the launcher of a loader before its first epoch, and the user too if asked to."""
    from ..forensics import launcher_link
    from ..forensics.environment import describe_environment

    launcher_link.connect()  # a trainer that is itself a fork has not yet
    loader_record = record_of(loader)
    if loader_record.epoch >= 0:
        return
    if launcher_link.is_connected():
        launcher_link.tell(environment=describe_environment())
        launcher_link.tell(show_locals=[loader_record.number, chosen.show_locals])
    if options.switched_on(options.VERBOSE_VARIABLE):
        dataset, workers = type(loader.dataset).__name__, loader.num_workers
        warn(printable(f"serving {dataset} with {workers} workers, built at {loader_record.built_at}"))


def without_what_needs_linux(loader: Any, chosen: options.Options) -> options.Options:
    """Return the options that this system can follow, and warn once of each that it cannot."""
    for name in () if IS_LINUX else _OPTIONS_FOR_LINUX:
        if getattr(chosen, name):
            if loader.num_workers:
                _warn_once(f"{name} needs Linux, and has no effect here")
            chosen = dataclasses.replace(chosen, **{name: getattr(options.Options, name)})
    return chosen


def _warn_of_useless_options(loader: Any, chosen: options.Options) -> None:
    from .fetch_spec import can_recycle
    from .watchers import long_waits
    from .worker import memory_limit

    is_first_epoch = record_of(loader).epoch < 0
    if is_first_epoch:
        for warning in options.misspelt_variables(os.environ):
            warn(warning)
    if chosen.max_worker_memory and loader.num_workers:
        if is_first_epoch and not can_recycle(loader.dataset):
            warn("max_worker_memory has no effect on an IterableDataset that has no state_dict()")
        elif problem := memory_limit.shortcoming():
            _warn_once(problem)
    long_waits.check_options(loader, chosen)
    if is_first_epoch and chosen.sample_timeout and not loader.num_workers:
        warn("sample_timeout has no effect on a loader with num_workers=0")


def _autoscale_obstacle(loader: Any, is_another_librarys: bool) -> str | None:
    """Return why autoscale cannot serve this loader, or None if it can."""
    from .fetch_spec import spec_class
    from .worker.dataset_state import is_stateful

    if not spec_class(loader).loads_by_index:
        return "each worker of an IterableDataset has its own stream"
    if not loader.num_workers:
        return "it has no workers"
    if is_another_librarys:
        return f"the checkpoints of {type(loader).__name__} depend on the number of workers"
    if keeps_its_place(loader) and is_stateful(loader.dataset):
        return "each worker has its own state_dict() of the dataset"
    return None


def state_dict(loader: Any) -> dict[str, Any]:
    """Return the loader's place, after the last batch that it handed over. `torch.save` can store it."""
    if _cannot_keep_a_place(loader):
        return {}
    from .resume.checkpointer import checkpointer_of

    return checkpointer_of(loader).state_dict(loader)


def load_state_dict(loader: Any, state_dict: Mapping[str, Any]) -> None:
    """Make the next `iter()` go on from that place. Raises ValueError if it is not for this loader."""
    if not _cannot_keep_a_place(loader):
        from .resume.checkpointer import checkpointer_of

        checkpointer_of(loader).load_state_dict(loader, state_dict)


def join_frameworks(loader: Any) -> None:
    """Hook into the frameworks that may save this loader's place, if any has been imported."""
    if options.switched_on(options.DISABLE_VARIABLE) or torchs_obstacle():
        return
    if keeps_its_place(loader):
        joining.join()
    elif hasattr(loader, "next_iter_state"):  # torchdata's, whose state only Accelerate shares among ranks
        joining.join((joining.ACCELERATE,))


def _cannot_keep_a_place(loader: Any) -> bool:
    """Say whether torch's own iterator will serve this loader, and if so warn that it keeps no place."""
    if options.switched_on(options.DISABLE_VARIABLE) or _obstacle_to(loader):
        _warn_once("torch's own loader is in use, which keeps no place: a resumed epoch starts over")
        return True
    return False


def _obstacle_to(loader: Any) -> str | None:
    return obstacle_to(loader, starts_clean=options.resolve(given_options(loader)).clean_start)


def _lists_of(loader: Any) -> tuple[str, ...]:
    return options.resolve(given_options(loader)).exclude


def worker_context(loader: Any, chosen: options.Options) -> Any:
    """Return the context from which the loader's workers are started."""
    from ..spawning.clean_start import CleanContext
    from ..spawning.worker_pickling import dumps_for_clean_start

    if chosen.clean_start:
        return CleanContext(dumps_for_clean_start)
    return multiprocessing.get_context() if context_obstacle(context_of(loader)) else context_of(loader)


def note_iterator(iterator: Any, loader: Any) -> None:
    """Warn when a loader builds an iterator of a class of its own, which no hook reaches."""
    is_ours = any(kind.__module__.startswith(f"{__package__}.") for kind in type(iterator).__mro__)
    is_ours |= type(iterator).__name__ == "_StatefulSingleProcessDataLoaderIter"  # torchdata's, inside ours
    is_ours |= type(iterator).__module__ == "torch.utils.data.dataloader"  # which was left to torch
    if is_ours or options.switched_on(options.DISABLE_VARIABLE) or torchs_obstacle():
        return
    for callback in before_iterating:
        callback(loader)
    if not _obstacle_to(loader):
        _warn_once(f"{type(loader).__name__} builds its own iterator, so steadyloader cannot protect it")


_warn_once = functools.cache(warn)


@functools.cache
def warn_of_fallback(obstacle: str) -> None:
    warnings.warn(f"steadyloader is using torch's own loader: {obstacle}", RuntimeWarning, stacklevel=4)
