"""A list that workers do not copy."""

from __future__ import annotations

import array
import io
import operator
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from .forensics.exceptions import message_of
from .system import libc
from .system.signal_handlers import raise_if_from_a_handler

_Item = TypeVar("_Item", covariant=True)
_OFFSET_BYTES = 8


class PackedList(Sequence[_Item]):
    """A read-only list whose items are kept pickled, in one buffer.

    Reading a Python object writes its reference count, so a forked worker that reads a list ends up with a
    copy of it. Reading this one writes nothing. Each reading gives a new object, equal to the item.
    """

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        _refuse_what_iterates_over_keys(items)
        file, offsets = io.BytesIO(), array.array("q", [0])
        for position, item in enumerate(items):
            try:
                _ItemPickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
            except Exception as error:
                raise_if_from_a_handler(error)
                raise TypeError(f"PackedList cannot pickle item {position}: {message_of(error)}") from error
            offsets.append(file.tell())
        self._length, self._offsets_at = len(offsets) - 1, file.tell()
        file.write(offsets)
        # A tensor, since torch shares one with spawned workers, where it would copy any other buffer.
        self._buffer = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> _Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Item]: ...

    def __getitem__(self, index: int | slice) -> _Item | list[_Item]:
        if isinstance(index, slice):
            return [self._item_at(position) for position in range(self._length)[index]]
        position = operator.index(index)
        if not -self._length <= position < self._length:
            raise IndexError("list index out of range")
        return self._item_at(position % self._length)

    def _item_at(self, position: int) -> _Item:
        storage = self._buffer.untyped_storage()
        memory = libc.view_memory(storage.data_ptr(), storage.nbytes())
        start, end = memory[self._offsets_at + _OFFSET_BYTES * position :][: 2 * _OFFSET_BYTES].cast("q")
        item: _Item = pickle.loads(memory[start:end])
        return item

    def __iter__(self) -> Iterator[_Item]:
        return map(self._item_at, range(self._length))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedList | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<PackedList of {self._length:,} items in {self._buffer.numel():,} bytes>"


class _ItemPickler(pickle.Pickler):
    """A pickler that stores a row of a tensor without the rest of that tensor."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout is not torch.strided:
            return NotImplemented
        if value.untyped_storage().nbytes() <= value.numel() * value.element_size():
            return NotImplemented
        own = value.detach().clone().requires_grad_(value.requires_grad)
        return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _refuse_what_iterates_over_keys(items: Any) -> None:
    if isinstance(items, Mapping):
        raise TypeError("PackedList would keep only the keys of a dict: pass its .values() or .items()")
    if isinstance(items, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        raise TypeError('PackedList would keep only the column names of a frame: pass .to_dict("records")')
