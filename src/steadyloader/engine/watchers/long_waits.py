"""Warn when a rank may wait for its loader for longer than the other ranks will wait for it."""

from __future__ import annotations

import math
from typing import Any

from ... import torch_private
from ...dataset import indices
from ...options import Options
from ...report.console import warn
from ..fetch_spec import spec_class
from ..state.snapshots import StreamPosition

_USABLE_SHARE = 0.9
"""The share of the process group's timeout that a wait may take.

The rest is for starting new workers and a clean interpreter.
"""
_DEFAULT_RECOVERY_TIME = Options().max_recovery_time

_warned_of: set[str] = set()
"""The options that this process has warned of. All of its loaders have the same process group."""


def check_options(loader: Any, options: Options) -> None:
    """Warn of a wait that the user has chosen and that does not fit. Call it before each epoch."""
    timeout = _timeout_to_check()
    if timeout is None:
        return
    usable = timeout * _USABLE_SHARE
    if options.sample_timeout and loader.num_workers:
        count = timeouts_for_a_verdict(loader)
        if options.sample_timeout > usable / count:
            seconds = count * options.sample_timeout
            problem = f"a sample that hangs costs {count} times sample_timeout, or {seconds:g} s"
            _warn_once("sample_timeout", problem, timeout, usable / count)
    if options.max_recovery_time != _DEFAULT_RECOVERY_TIME and options.max_recovery_time > usable:
        problem = f"max_recovery_time lets a rank wait for its loader for {options.max_recovery_time:g} s"
        _warn_once("max_recovery_time", problem, timeout, usable)


def check_stream(position: StreamPosition | None, options: Options) -> None:
    """Warn when a worker has read so much of its stream that a new one would be too slow to catch up.

    That is the only warning for the default `max_recovery_time`, which most jobs never come near.
    """
    if position is None or options.stream_standby or position.has_checkable_state:
        return
    timeout = _timeout_to_check()
    if timeout is None:
        return
    usable = timeout * _USABLE_SHARE
    if usable < position.seconds <= options.max_recovery_time:
        problem = (
            f"if a worker died now, a new one would read its stream again for {position.seconds:.3g} s, "
            "which stream_standby would spare it"
        )
        _warn_once("max_recovery_time", problem, timeout, usable)


def timeouts_for_a_verdict(loader: Any) -> int:
    """Return how many times `sample_timeout` passes before a sample that hangs has been judged.

    It hangs in its worker, in a new worker and in a clean interpreter. `__getitems__` has a timeout for each
    of its samples in the first two, and one more run finds the sample.
    """
    is_batched = spec_class(loader).loads_by_index and loader.batch_sampler is not None
    if not is_batched or indices.one_at_a_time(loader.dataset):
        return 3
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    if not isinstance(batch_size, int):
        batch_size = 1
    return 2 * batch_size + 2


def _timeout_to_check() -> float | None:
    """Return the process group's timeout on rank 0, which warns for all, if there are other ranks."""
    world_size, rank = torch_private.world_size_and_rank()
    return torch_private.collective_timeout() if world_size > 1 and rank == 0 else None


def _warn_once(option: str, problem: str, timeout: float, fitting: float) -> None:
    """Warn of `problem` once for each option, and suggest `fitting`, rounded down to two digits."""
    if option in _warned_of:
        return
    _warned_of.add(option)
    step = 10.0 ** (math.floor(math.log10(fitting)) - 1)
    rounded = math.floor(fitting / step) * step
    warn(
        f"{problem}. The other ranks may give up first, as the process group's timeout is {timeout:g} s. "
        f"Set {option} to {rounded:g} or less, or give init_process_group a longer timeout"
    )
