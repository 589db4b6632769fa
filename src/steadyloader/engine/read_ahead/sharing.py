"""Find whether the workers hold anything that the trainer can write to, so that it matters when they load."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Any

import torch

from ..state import object_walk, shared_sources
from ..state.inputs import writable_shared_mappings

_ONLY_INHERITED = ("/dev/shm/torch_", "/dev/shm/pym-", "/dev/zero")
"""How the paths begin of the mappings that a worker cannot open later. Other work often leaves some."""


def may_reach_the_workers(roots: dict[str, Any]) -> bool:
    """Say whether this process has shared memory, a queue or a connection that its workers may use.

    What they could open by name counts at once. What they can only have inherited counts if it is among the
    objects under `roots`; if it is elsewhere, a worker that reads it finds it in its page tables.
    """
    if shared_sources.has_any_of_multiprocessings(roots) or shared_sources.find(roots):
        return True
    if any(_is_shared(place.value) for place in object_walk.walk(roots, with_data=True, is_quick=True)):
        return True
    return not all(mapping.path.startswith(_ONLY_INHERITED) for mapping in writable_shared_mappings())


def _is_shared(value: Any) -> bool:
    """Say whether a tensor, an array or a store holds what other processes can write."""
    if issubclass(type(value), getattr(torch.distributed, "Store", ())):
        return True
    if issubclass(type(value), torch.Tensor):
        has_memory = value.layout is torch.strided and not torch.nn.parameter.is_lazy(value)
        return bool(has_memory and value.is_shared())  # as is any on a GPU
    if issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ())):
        return bool(value.flags.writeable) and _is_shared(value.base)
    if type(value) is memoryview:
        return not value.readonly and _is_shared(value.obj)
    if issubclass(type(value), mmap.mmap):
        return not (value.closed or memoryview(value).readonly)
    return issubclass(type(value), ctypes.Array) and "_wrapper" in vars(value)  # multiprocessing's
