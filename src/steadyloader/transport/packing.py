"""Turn a batch into a pickle and the memory that it refers to. `unpacking` is the reverse."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from operator import itemgetter
from typing import Any, NamedTuple, cast

import torch
from torch.multiprocessing.reductions import reduce_tensor

from .. import torch_private
from ..system import libc
from .shared_storages import must_stay_shared
from .slabs import SlabPool
from .tensors import LARGE, NAMES, is_on_an_accelerator, is_plain, with_extent

TENSOR, STORAGE, ARRAY = range(3)
INLINE = -1

Layout = tuple[Any, ...]
"""One of TENSOR, STORAGE or ARRAY, then what it takes to rebuild one."""
Member = tuple[int, int, Layout]
"""A part's number, its offset in its region, and its layout."""


class Packed(NamedTuple):
    """A batch of any kind, ready to send."""

    payload: bytearray | int
    """The pickle followed by the small regions, or the id of the slab that holds these."""
    pickle_size: int
    regions: list[tuple[int, int, int, list[Member]]]
    """The slab id (or INLINE), offset in the payload, size and members of each run of bytes."""
    uses_device_memory: bool
    """Whether unpacking reads accelerator memory, which is valid only while the worker lives."""


def part(number: int) -> Any:
    """Stand in the pickle for memory that travels beside it.

    The unpickler substitutes its own function. The storages that were already shared have numbers of their
    own, which are inverted.
    """
    raise NotImplementedError


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def copy_from_worker(rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...]) -> torch.Tensor:
    """Rebuild a CUDA tensor, and copy it into this process's own memory.

    A CUDA tensor is a handle on its worker's memory, and the worker may die or be recycled at any time.
    """
    tensor = rebuild(*arguments)
    borrowed = tensor.detach()
    tensor.data = borrowed.clone()
    torch_private.finish_queued_work(borrowed.device)
    return tensor


@functools.lru_cache(1024)
def _has_hooks(kind: type) -> bool:
    """Whether pickling one of these runs Python code."""
    names = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    has_any = any(type(getattr(kind, name, None)) is types.FunctionType for name in names)
    return has_any and not issubclass(kind, type)


class _Region:
    """A run of bytes. Overlapping views of one storage share one, and so still alias on arrival."""

    __slots__ = ("base", "end", "members", "start")

    def __init__(self, base: int, start: int, end: int, first: Member) -> None:
        """`base` is where the storage begins."""
        self.base, self.start, self.end, self.members = base, start, end, [first]

    def add(self, number: int, start: int, end: int, layout: Layout) -> None:
        """Add a view that begins inside this region."""
        if shift := (self.start - self.base) % 16:  # the views' dtypes may differ
            self.start -= shift
            self.members = [(each, offset + shift, its) for each, offset, its in self.members]
        self.end = max(self.end, end)
        self.members.append((number, start - self.start, layout))


class _PartPickler(ForkingPickler):
    """A pickler that leaves out the memory of tensors and arrays, and uses torch's reducers for all else."""

    def __init__(self, file: io.BytesIO, slabs: SlabPool | None, reduced: dict[int, Any] | None) -> None:
        super().__init__(file)
        self._slabs, self._reduced = slabs, reduced
        self._shared_numbers: dict[int, int] = {}  # by the storage's identity
        self.parts: list[tuple[int, int, int, int, int, Layout]] = []
        self.owners: list[object] = []
        self.uses_device_memory = False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor and is_plain(value) and self.dispatch_table.get(kind) is reduce_tensor:
            return self._tensor(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if is_on_an_accelerator(value):
                self.uses_device_memory = True
                return copy_from_worker, self.dispatch_table[kind](value)
        elif kind is torch.UntypedStorage:
            if value.device.type == "cpu":
                return self._storage(value)
        elif kind in self.dispatch_table:
            pass
        elif issubclass(kind, torch.Tensor):
            return self._subclass(value)
        elif kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            return self._array(value)
        elif self._reduced is not None and _has_hooks(cast(type, kind)):
            return self._remembered(value, self._reduced)
        return NotImplemented

    def _remembered(self, value: Any, memory: dict[int, Any]) -> Any:
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if not isinstance(reduced, tuple):
            return reduced
        items = [None if each is None else list(each) for each in reduced[3:5]]
        memory[id(value)] = (*reduced[:3], *items, None, None, None, value)  # which keeps its id
        return (*reduced[:3], *(None if each is None else iter(each) for each in items), *reduced[5:])

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        storage = tensor.untyped_storage()
        if self._slabs and must_stay_shared(storage):
            return reduce_tensor(tensor)  # a view of its whole storage
        if tensor.is_contiguous():
            extent = tensor.numel() * tensor.element_size()
        else:
            tensor, extent = with_extent(tensor)
            storage = tensor.untyped_storage()
        layout = (TENSOR, NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride())
        identity = torch_private.storage_identity(storage)
        return self._part(storage, identity, storage.data_ptr(), tensor.data_ptr(), extent, layout)

    def _storage(self, storage: torch.UntypedStorage) -> Any:
        if not (self._slabs and must_stay_shared(storage)):
            identity, start = torch_private.storage_identity(storage), storage.data_ptr()
            return self._part(storage, identity, start, start, storage.nbytes(), (STORAGE,))
        if not self._slabs.can_pass_on(storage):
            return torch_private.reduce_by_name(storage)
        identity = torch_private.storage_identity(storage)
        if identity not in self._shared_numbers:
            self.owners.append(storage)
            self._shared_numbers[identity] = self._slabs.pass_on(storage)
        return part, (~self._shared_numbers[identity],)

    def _subclass(self, tensor: torch.Tensor) -> Any:
        """Reduce a tensor as its subclass does, but without the rest of the storage that it is a view of."""
        reduced: Any = tensor.__reduce_ex__(4)
        if reduced[0] is torch_private.rebuild_subclass:
            rebuild, kind, arguments, state = reduced[1]
            if rebuild is torch_private.rebuild_plain_tensor:
                return reduced[0], (_same, kind, (rebuild(*arguments),), state)
        return reduced

    def _array(self, array: Any) -> Any:
        if self._slabs and not self._slabs.carries_arrays:
            return NotImplemented
        if array.nbytes < LARGE or array.dtype.hasobject or not array.dtype.isnative:
            return NotImplemented
        if not (array.flags.c_contiguous or array.flags.f_contiguous):
            array = array.copy()
        layout = (ARRAY, array.dtype, array.shape, "C" if array.flags.c_contiguous else "F")
        # No base: pickled arrays never alias, so one is not lent in place beside its tensor.
        return self._part(array, id(array), 0, array.ctypes.data, array.nbytes, layout)

    def _part(self, owner: object, identity: int, base: int, start: int, size: int, layout: Layout) -> Any:
        number = len(self.parts)
        self.owners.append(owner)
        self.parts.append((identity, start, start + size, base, number, layout))
        return part, (number,)

    def regions(self) -> list[_Region]:
        regions: list[_Region] = []
        previous = None
        for identity, start, end, base, number, layout in sorted(self.parts, key=itemgetter(0, 1)):
            if identity == previous and start < regions[-1].end:
                regions[-1].add(number, start, end, layout)
            else:
                regions.append(_Region(base, start, end, (number, 0, layout)))
            previous = identity
        return regions


def pack(
    batch: Any, slabs: SlabPool | None = None, max_inline: int = 0, reduced: dict[int, Any] | None = None
) -> Packed:
    """Turn a batch into a pickle and the regions of memory that it refers to.

    Without `slabs`, everything travels by value. `reduced` receives what pickling hooks return, by id.
    """
    file = io.BytesIO()
    pickler = _PartPickler(file, slabs, reduced)
    pickler.dump(batch)
    size = pickle_size = file.tell()
    placed, small = [], []
    for region in pickler.regions():
        length = region.end - region.start
        if slabs and length >= LARGE and (slab_id := _place_in_slab(region, slabs)) >= 0:
            placed.append((slab_id, 0, length, region.members))
        else:
            small.append((size, region.start, length))
            placed.append((INLINE, size, length, region.members))
            size += length

    payload: bytearray | int
    if slabs and size > max_inline and (slab := slabs.take(size)):
        slabs.lend(slab)
        memoryview(slab.mapping).cast("B")[:pickle_size] = file.getbuffer()
        payload, address = slab.id, slab.address
    else:
        payload = bytearray(size)
        payload[:pickle_size] = file.getbuffer()
        address = libc.address_of(payload) if small else 0
    for offset, start, length in small:
        libc.copy_memory(address + offset, start, length)
    return Packed(payload, pickle_size, placed, pickler.uses_device_memory)


def _place_in_slab(region: _Region, slabs: SlabPool) -> int:
    """Lend a slab that holds only this region, and return its id; or INLINE if none is to be had cheaply.

    With a slab to itself, keeping this region keeps no other.
    """
    slab = slabs.starting_at(region.base) if region.start == region.base else None  # collated there
    if slab is None:
        if (slab := slabs.take_if_cheap(region.end - region.start)) is None:
            return INLINE
        libc.copy_memory(slab.address, region.start, region.end - region.start)
    slabs.lend(slab)
    return slab.id
