"""Give this process the seeds and the identity of one of torch's workers. `replay` does so too."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe

from ... import torch_private

InitFunction = Callable[[int], None] | None


def become_worker(
    worker_id: int,
    num_workers: int,
    base_seed: int,
    shared_seed: int | None,
    dataset: Any,
    notes_who_asks: bool = False,
) -> set[str]:
    """Seed this process and set its `get_worker_info()`: all that comes before `worker_init_fn`.

    With `notes_who_asks`, the set that is returned collects the fields of that info which get read.
    """
    torch.set_num_threads(1)
    seed = base_seed + worker_id
    random.seed(seed)
    _seed_torch(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(torch_private.numpy_seed(base_seed, worker_id))
    if isinstance(dataset, IterDataPipe) and shared_seed is not None:
        torch_private.seed_datapipe(dataset, shared_seed)
    return torch_private.set_worker_info(worker_id, num_workers, seed, dataset, notes_who_asks)


def with_sharding(worker_init_fn: InitFunction, dataset: Any, world_size: int, rank: int) -> InitFunction:
    """Wrap `worker_init_fn` so that a datapipe is first divided among all ranks' workers, as torch does."""
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        return functools.partial(torch_private.shard_then_init, worker_init_fn, world_size, rank)
    return worker_init_fn


def _seed_torch(seed: int) -> None:
    # For each kind of device that has not started, torch formats the whole stack, reading its source files.
    had_limit = hasattr(sys, "tracebacklimit")
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    torch.manual_seed(seed)
    if had_limit:
        sys.tracebacklimit = limit
    else:
        del sys.tracebacklimit
