"""Slabs for systems without memory files.

On Windows a slab is a named mapping, which the system frees with its last user. Elsewhere it is one of
torch's shared storages, as is any memory that the dataset had shared already.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from .. import torch_private
from ..system import windows
from ..system.platforms import IS_WINDOWS
from .pages import Pages, pages_in
from .shared_storages import Span
from .slabs import Handle, SlabLeases, SlabPool


class _Shared:
    """A shared storage, which pickles as it is shared. torch's reducer goes by the present strategy."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        return torch_private.reduce_as_shared(self._storage)


class PortableSlabPool(SlabPool):
    """A worker's slabs, whose handles are names or storages."""

    carries_arrays = False
    """They could not be kept from the trainer's forks, as torch's arrays are."""

    def _new_memory(self, size: int) -> tuple[Pages, Handle]:
        if IS_WINDOWS:
            name = f"steadyloader-{os.urandom(16).hex()}"
            return Pages.named(name, size), name
        storage = torch_private.new_shared_storage(size)
        return pages_in(storage, size), _Shared(storage)

    def release(self, handle: Handle) -> None:
        """Do nothing: a name or a storage goes with its last reference."""

    def can_pass_on(self, storage: torch.UntypedStorage) -> bool:
        return True

    def pass_on(self, storage: torch.UntypedStorage) -> int:
        self._shared.append((_Shared(storage), Span(0, 0, storage.nbytes())))
        return len(self._shared) - 1


class PortableSlabLeases(SlabLeases):
    """The trainer's side of one worker's `PortableSlabPool`."""

    def _shared_storage(self, handle: torch.UntypedStorage, span: Span) -> torch.UntypedStorage:
        return handle

    def _mapping(self, handle: Handle, size: int) -> Pages:
        if IS_WINDOWS:
            with windows.existing_mapping(handle):  # or, after the worker's death, one of zeros would be made
                return Pages.named(handle, size)
        torch_private.forget_the_sender(handle)
        mapping: Pages = pages_in(handle, size)
        return mapping
