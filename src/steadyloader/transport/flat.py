"""The usual batch, a dict or list of separate, contiguous tensors, carried with much less work.

It arrives exactly as `packing` would deliver it.
"""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import reduce_tensor

from ..system import libc
from .pages import Copier, tensor_in
from .shared_storages import must_stay_shared
from .slabs import SlabLeases, SlabPool
from .tensors import DTYPES, LARGE, NAMES, is_plain

_BY_VALUE = -1
_CONTAINERS = (list, tuple, torch.Tensor)
_reducers: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


class Flat(NamedTuple):
    """A batch of plain tensors in one container, ready to send."""

    form: list[str] | int
    """A dict's keys, or the number of another container."""
    small: bytes
    """The contents of the tensors that are not in slabs."""
    layouts: list[tuple[int, int, str, tuple[int, ...], tuple[int, ...]]]
    """Each tensor's slab, size, dtype, shape and strides."""


def pack_flat(batch: Any, slabs: SlabPool, max_inline: int) -> Flat | None:
    """Pack a flat batch for sending, or return None for any other kind of batch."""
    kind = type(batch)
    form: Any
    if kind is dict:
        form, tensors = list(batch), batch.values()
        if not {str}.issuperset(map(type, form)):
            return None
    elif kind in _CONTAINERS:
        form, tensors = _CONTAINERS.index(kind), [batch] if kind is torch.Tensor else batch
    else:
        return None
    if _reducers.get(torch.Tensor) is not reduce_tensor:
        return None

    layouts, spans, lent, inline = [], [], [], 0
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or not (is_plain(tensor) and tensor.is_contiguous()):
            return None
        start, size, slab_id = tensor.data_ptr(), tensor.numel() * tensor.element_size(), _BY_VALUE
        if size < LARGE:
            if must_stay_shared(tensor.untyped_storage()):
                return None
            inline += size
        elif slab := slabs.starting_at(start):  # collated there, and not shared since
            lent.append(slab)
            slab_id = slab.id
        else:
            return None
        if inline > max_inline or tensor.is_conj() or tensor.is_neg():
            return None
        spans.append((start, size, slab_id))
        layouts.append((slab_id, size, NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride()))
    end = 0
    for start, size, _ in sorted(spans):
        if start < end:  # views that must still alias on arrival
            return None
        end = start + size

    for slab in lent:
        slabs.lend(slab)
    small = b"".join([libc.view_memory(start, size) for start, size, slab_id in spans if slab_id < 0])
    return Flat(form, small, layouts)


def unpack_flat(flat: Flat, leases: SlabLeases) -> Any:
    if torch.is_inference_mode_enabled():
        # The batch is unpacked ahead of its turn, which may come outside that mode.
        with torch.inference_mode(False):
            return unpack_flat(flat, leases)
    form, small, layouts = flat
    tensors, data, read, copier = [], memoryview(small), 0, Copier(leases.small_parts.lease)
    for slab_id, size, dtype, shape, strides in layouts:
        if not size:
            tensors.append(torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device="cpu"))
            continue
        if slab_id >= 0:
            lease, offset = leases.lease_or_copy(slab_id, size), 0
        else:
            lease, offset = copier.place(data[read : (read := read + size)])
        tensor = tensor_in(lease, offset, size, DTYPES[dtype])
        tensors.append(tensor if strides == (1,) else tensor.as_strided_(shape, strides))
    if isinstance(form, list):
        return dict(zip(form, tensors, strict=True))
    return tensors[0] if _CONTAINERS[form] is torch.Tensor else _CONTAINERS[form](tensors)
