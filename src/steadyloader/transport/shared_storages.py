"""Carry a storage that was already in shared memory as that very memory, so that both sides see writes.

Such a storage lies in a file. Its descriptor goes with the batch's message, so it arrives whatever becomes of
the worker. The trainer maps the file once for as long as any batch uses it, and can keep it
without a descriptor.

Under the `file_system` strategy a job may have more storages than descriptors. Those go by name, as in torch.
"""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import torch

from .. import torch_private
from . import pages
from .pages import Pages

_IS_SCRATCH = "steadyloader_is_scratch"


class Span(NamedTuple):
    """Where a storage lies in its file."""

    offset: int
    """The offset of its first page in the file."""
    start: int
    """The bytes from there to the storage's first byte."""
    size: int


def mark_as_scratch(storage: torch.UntypedStorage) -> None:
    """Let this storage travel as a copy: a collate function made it shared only to save torch a copy."""
    setattr(storage, _IS_SCRATCH, True)


def must_stay_shared(storage: torch.UntypedStorage) -> bool:
    """Say whether a CPU storage has to arrive as the same memory. It is asked of every tensor in a batch."""
    if not (pages.has_shared_any or torch_private.is_shared_by_torch(storage)):
        return False
    if hasattr(storage, _IS_SCRATCH) or not (storage.is_shared() and storage.nbytes()):
        return False
    return file_beneath(storage) is not None or torch_private.is_shared_by_name(storage)


def file_beneath(storage: torch.UntypedStorage) -> tuple[int, Span] | None:
    """Find the descriptor that a shared storage keeps, if it keeps one, and the storage's place in it."""
    if (ours := pages.pages_of(storage)) is not None:
        if ours.file is None:
            return None
        return ours.file.fileno(), Span(ours.offset, storage.data_ptr() - ours.address, storage.nbytes())
    fd = torch_private.descriptor_of(storage)
    return None if fd is None else (fd, Span(0, 0, storage.nbytes()))


def mapped(fd: int, span: Span) -> torch.UntypedStorage:
    """Return a storage on that part of the file: the one from an earlier batch, if it is still in use."""
    file = os.fstat(fd)
    key = (file.st_dev, file.st_ino, *span)
    storage = torch_private.remembered_storage(key)
    if storage is not None and pages.pages_of(storage) is not None:
        return storage
    # A batch may be a few rows of a huge table, so its pages are left to be touched.
    mapping = Pages.of_file(fd, span.start + span.size, span.offset, populate=False)
    mapping.borrow(pages.file_if_affordable(functools.partial(os.dup, fd)))
    storage = pages.storage_on(mapping.new_lease(), span.start, span.size)
    torch_private.remember_storage(key, storage)
    return storage
