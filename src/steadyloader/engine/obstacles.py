"""The reasons for which a loader is left to torch."""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import re
from multiprocessing import context as contexts
from typing import Any

from ..system.platforms import IS_LINUX

_PROCESS_TYPES = ("Process", "ForkProcess", "SpawnProcess", "ForkServerProcess")
_KNOWN_ARGUMENTS = frozenset({
    "self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn",
    "pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order",
})  # fmt: skip
_UNKNOWN = object()


def obstacle_to(loader: Any, starts_clean: bool) -> str | None:
    """Return why the engine cannot serve this loader, or None if it can."""
    if obstacle := torchs_obstacle() or _unknown_argument(loader):
        return obstacle
    if not loader.num_workers:
        return None
    if forks_without_linux(context_of(loader)) and not starts_clean:
        return "it serves forked workers only on Linux; use spawn, or --clean-start"
    return context_obstacle(context_of(loader))


def forks_without_linux(context: Any) -> bool:
    """Say whether workers would be forks on a system where no later one could start as the first ones did."""
    return not IS_LINUX and context_obstacle(context) is None and context.get_start_method() == "fork"


def context_of(loader: Any) -> Any:
    return loader.multiprocessing_context or multiprocessing.get_context()


@functools.cache
def torchs_obstacle() -> str | None:
    """Return why the engine cannot run on this torch, or None if it can."""
    import torch

    major = re.match(r"\d*", torch.__version__)
    if not major or int(major[0] or 0) < 2:
        return f"its engine needs torch 2.0 or later, not {torch.__version__}"
    try:
        from .. import torch_private

        torch_private.check_iterators()
    except (ImportError, AttributeError) as error:
        return f"torch {torch.__version__} has changed inside ({error})"
    return None


def context_obstacle(context: Any) -> str | None:
    """Return why a context cannot be served. MONAI, for one, passes one whose processes are threads."""
    known = tuple(getattr(contexts, name) for name in _PROCESS_TYPES if hasattr(contexts, name))
    if isinstance(context.Process, type) and issubclass(context.Process, known):
        return None
    return f"the processes of {type(context).__name__} are not multiprocessing's"


def _unknown_argument(loader: Any) -> str | None:
    """Return words on an argument of a later torch's loader that is not known to be at its default."""
    from torch.utils.data import DataLoader

    for name, default in _new_parameters(DataLoader.__init__).items():
        if_missing = _UNKNOWN if isinstance(loader, DataLoader) else default
        value = getattr(loader, name, getattr(loader, f"_{name}", if_missing))
        if value is not default and not (type(value) is type(default) and value == default):
            return f"it does not know this torch's argument {name}"
    return None


@functools.lru_cache(4)
def _new_parameters(constructor: Any) -> dict[str, Any]:
    """Return the default of each parameter of torch's loader that this release does not know."""
    return {
        name: parameter.default
        for name, parameter in inspect.signature(constructor).parameters.items()
        if name not in _KNOWN_ARGUMENTS and parameter.default is not parameter.empty
    }
