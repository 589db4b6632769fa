"""Slabs that torch itself shares, for systems without memory files. Their handles are torch's storages."""

from __future__ import annotations

from typing import Any

import torch

from .. import torch_private
from .pages import Pages, pages_in
from .shared_storages import Span
from .slabs import Handle, SlabLeases, SlabPool


class _Shared:
    """A shared storage, which pickles as it is shared. torch's reducer goes by the present strategy."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        return torch_private.reduce_as_shared(self._storage)


class TorchSlabPool(SlabPool):
    """A worker's slabs, in torch's shared storages."""

    carries_arrays = False
    """They could not be kept from the trainer's forks, as torch's arrays are."""

    def _new_memory(self, size: int) -> tuple[Pages, Handle]:
        storage = torch_private.new_shared_storage(size)
        return pages_in(storage, size), _Shared(storage)

    def release(self, handle: Handle) -> None:
        """Do nothing: a storage goes with its last reference."""

    def can_pass_on(self, storage: torch.UntypedStorage) -> bool:
        return True

    def pass_on(self, storage: torch.UntypedStorage) -> int:
        self._shared.append((_Shared(storage), Span(0, 0, storage.nbytes())))
        return len(self._shared) - 1


class TorchSlabLeases(SlabLeases):
    """The trainer's side of one worker's `TorchSlabPool`."""

    def _shared_storage(self, handle: torch.UntypedStorage, span: Span) -> torch.UntypedStorage:
        return handle

    def _mapping(self, handle: torch.UntypedStorage, size: int) -> Pages:
        torch_private.forget_the_sender(handle)
        mapping: Pages = pages_in(handle, size)
        return mapping
