"""Make a worker's collate function stack straight into slabs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_private
from ..system import libc
from .pages import private_lease, storage_on, tensor_in
from .shared_storages import mark_as_scratch
from .slabs import SlabPool
from .tensors import LARGE, is_plain


def is_standard(functions: dict[Any, Any]) -> bool:
    """Whether tensors, and tuples of them, are collated as torch does it."""
    modules = (__name__, torch_private.collate_tensors.__module__)
    return all(getattr(function, "__module__", None) in modules for function in functions.values())


def collate_into(slabs: SlabPool) -> None:
    """Make collation use these slabs for the rest of this process's life.

    A fork that goes on as a worker calls this again.
    """
    server = os.getpid(), threading.get_ident()

    def slab_for(size: int) -> Any:
        """Return a lease on a slab, or None if other memory has to do.

        The pool has no lock, and a dataset may collate in threads or forks of its own.
        """
        if size < LARGE or (os.getpid(), threading.get_ident()) != server:
            return None
        slab = slabs.take_if_cheap(size)
        return None if slab is None else slab.new_lease()

    def lease_for(size: int) -> Any:
        return private_lease(size) if (lease := slab_for(size)) is None else lease

    def allocate(size: int, torchs_own: Callable[[], torch.UntypedStorage]) -> torch.UntypedStorage:
        if (lease := slab_for(size)) is None:
            storage = torchs_own()
            mark_as_scratch(storage)
            return storage
        libc.fill_memory(lease, 0, size)  # as torch's is: the caller may not write all of it
        return storage_on(lease, 0, size)

    def stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if type(first) is not torch.Tensor or not is_plain(first):
            return torch_private.collate_tensors(batch, collate_fn_map=collate_fn_map)
        # With `out`, as in torch's workers, the first sample decides the dtype.
        shape = (len(batch), *first.shape)
        size = len(batch) * first.numel() * first.element_size()
        out = (
            tensor_in(lease_for(size), 0, size, first.dtype).resize_(shape)
            if size
            else first.new_empty(shape)
        )
        return torch.stack(batch, 0, out=out)

    torch_private.redirect_shared_storage(allocate)
    present = torch_private.collate_functions.get(torch.Tensor)
    if present is torch_private.collate_tensors or getattr(present, "__module__", None) == __name__:
        torch_private.collate_functions[torch.Tensor] = stack
