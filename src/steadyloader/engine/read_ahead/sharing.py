"""Find whether the training loop can reach into running workers, and so tell when a sample is loaded."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ...system import memory
from ..state import object_walk


def has_a_link_to_the_trainer(roots: dict[str, Any], worker_pids: Sequence[int]) -> bool:
    """Say whether the workers have shared memory, a queue or a manager's object in common with this process.

    The objects under `roots` show what is used only now and then. The kernel shows what no walk comes to.
    """
    places = object_walk.walk(roots, with_data=True, is_quick=True)
    return any(_is_shared(place.value) for place in places) or memory.is_shared_with_any(worker_pids)


def is_multiprocessings(value: Any) -> bool:
    return any(str(kind.__module__).startswith("multiprocessing.") for kind in type(value).__mro__)


def _is_shared(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(type(value), numpy.ndarray):
        return bool(value.flags.writeable) and _is_shared(value.base)
    if type(value) is memoryview:
        return not value.readonly and _is_shared(value.obj)
    if issubclass(type(value), mmap.mmap):
        return not (value.closed or memoryview(value).readonly)
    if issubclass(type(value), ctypes.Array):
        return "_wrapper" in vars(value)  # its block of multiprocessing's shared heap
    if issubclass(type(value), torch.Tensor):
        return bool(value.layout is torch.strided and value.is_shared())  # as is any on a GPU
    return is_multiprocessings(value)
