"""Rebuild what `packing` took apart."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from ..system import libc
from .packing import ARRAY, INLINE, STORAGE, TENSOR, Layout, Member, Packed, pack, part
from .pages import Copier, storage_on, tensor_in
from .slabs import SlabLeases, keep_from_forks
from .tensors import DTYPES, new_storage, tensor_on

BUILTIN, _SHRUNK, _PACKED = b"p", b"s", b"k"
"""The last byte of a packed index. With the first, it is a pickle of Python's own types alone."""
_PLAIN_TYPES = frozenset({int, str, type(None)})


class _PartUnpickler(pickle.Unpickler):
    """An unpickler that puts the rebuilt tensors and arrays back in their places."""

    parts: dict[int, Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == part.__name__ and module == part.__module__:
            return self.parts.__getitem__
        return super().find_class(module, name)


def unpack(packed: Packed | tuple[Any, ...], leases: SlabLeases | None = None) -> Any:
    if torch.is_inference_mode_enabled():
        # The batch is unpacked ahead of its turn, which may come outside that mode.
        with torch.inference_mode(False):
            return unpack(packed, leases)

    payload, pickle_size, regions, _ = packed
    if isinstance(payload, int):
        assert leases is not None
        memory = memoryview(leases.slabs[payload].mapping).cast("B")
    else:
        memory = memoryview(payload)

    parts: dict[int, Any] = {}
    if leases and leases.shared:
        parts = {~number: storage for number, storage in enumerate(leases.shared)}
        leases.shared = []
    place, in_slabs = (Copier(leases.small_parts.lease) if leases else Copier()).place, 0
    for slab_id, offset, size, members in regions:
        number, _, layout = members[0]
        if slab_id != INLINE:
            assert leases is not None
            leases.expect(in_slabs := in_slabs + 1)
            lease, offset = leases.lease_or_copy(slab_id, size), 0
        elif layout[0] == ARRAY:
            array = parts[number] = _array(layout)
            libc.copy_memory(array.ctypes.data, libc.address_of(memory) + offset, size)
            continue
        elif size:
            lease, offset = place(memory[offset : offset + size])
        else:
            _build_on(parts, members, new_storage(0))
            continue
        if layout[0] == TENSOR and len(members) == 1:
            _, dtype, shape, strides = layout
            tensor = tensor_in(lease, offset, size, DTYPES[dtype])
            parts[number] = tensor if strides == (1,) else tensor.as_strided_(shape, strides)
        elif layout[0] == ARRAY:
            keep_from_forks(lease)
            parts[number] = _array(layout, buffer=lease)
        else:
            _build_on(parts, members, storage_on(lease, offset, size))

    unpickler = _PartUnpickler(io.BytesIO(memory[:pickle_size]))
    if isinstance(payload, int) and leases:
        leases.give_back(payload)
    unpickler.parts = parts
    return unpickler.load()


def _build_on(parts: dict[int, Any], members: list[Member], storage: torch.UntypedStorage) -> None:
    for number, offset, layout in members:
        parts[number] = (
            storage if layout[0] == STORAGE else tensor_on(storage, offset, DTYPES[layout[1]], *layout[2:])
        )


def _array(layout: Layout, **memory: Any) -> Any:
    import numpy

    _, dtype, shape, order = layout
    return numpy.ndarray(shape, dtype, order=order, **memory)


class Shrunk(list[Any]):
    """A batch's keys without the excluded ones. Its worker refills it if the collate function needs that."""

    excluded = 0


def pack_index(index: Any) -> bytes:
    """Return a sampler's index as bytes, safe from a sampler that reuses its list."""
    if type(index) in _PLAIN_TYPES or (
        type(index) in (list, Shrunk) and _PLAIN_TYPES.issuperset(map(type, index))
    ):
        return pickle.dumps(index) + (_SHRUNK if type(index) is Shrunk else BUILTIN)
    return pickle.dumps(pack(index)) + _PACKED


def unpack_index(frozen: bytes) -> Any:
    value = pickle.loads(frozen)  # stops before the trailing tag
    return unpack(value) if frozen.endswith(_PACKED) else value
