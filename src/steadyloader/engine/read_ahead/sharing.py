"""Find whether the workers may use memory that the trainer can write, so that it matters when they load."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ...system import libc, memory, proc
from ..state import object_walk, shared_sources

_NO_DATA = (
    f"/memfd:{libc.MEMORY_FILE_NAME}",
    *("/dev/shm/sem.", "/dev/shm/nccl-", "/dev/shm/cuda.shm.", "/dev/nvidia", "/dev/infiniband/"),
)
"""How the paths of the mappings begin that hold no data of the user's."""
_ONLY_INHERITED = ("/dev/shm/torch_", "/dev/shm/pym-", "/dev/zero")
"""How those begin that a worker cannot open later. A process often has some left over from other work."""


def may_reach_the_workers(roots: dict[str, Any], pids: Sequence[int]) -> bool:
    """Say whether this process has shared memory, a queue or a manager that its workers may use.

    What they could open by name counts at once. What they can only have inherited counts if it is among the
    objects under `roots`, or in their page tables: a fork begins with no page of a shared mapping.
    """
    if shared_sources.has_any_of_multiprocessings(roots):
        return True
    if any(_is_shared(place.value) for place in object_walk.walk(roots, with_data=True, is_quick=True)):
        return True
    writable = [mapping for mapping in _shared_mappings(os.getpid()) if "w" in mapping.permissions]
    if not all(mapping.path.startswith(_ONLY_INHERITED) for mapping in writable):
        return True
    inodes = {mapping.inode for mapping in writable}
    for pid in pids if inodes else ():
        if memory.has_touched(pid, [each for each in _shared_mappings(pid) if each.inode in inodes]):
            return True
    return False


def _is_shared(value: Any) -> bool:
    """Say whether a tensor or an array lies in memory that other processes can write."""
    if issubclass(type(value), torch.Tensor):
        return bool(value.layout is torch.strided and value.is_shared())  # as is any on a GPU
    if issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ())):
        return bool(value.flags.writeable) and _is_shared(value.base)
    if type(value) is memoryview:
        return not value.readonly and _is_shared(value.obj)
    if issubclass(type(value), mmap.mmap):
        return not (value.closed or memoryview(value).readonly)
    return issubclass(type(value), ctypes.Array) and "_wrapper" in vars(value)  # multiprocessing's


def _shared_mappings(pid: int) -> list[proc.Mapping]:
    return [mapping for mapping in proc.shared_mappings(pid) if not mapping.path.startswith(_NO_DATA)]
