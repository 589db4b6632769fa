"""A batch's fingerprint: a few numbers that tell whether another process has made the same batch.

There is one hash for each part of the batch, so that a report can say which part differs. They depend on
nothing that varies between equal batches: addresses, the hash seed, or which equal parts are one object.
Every batch gets one, so it must be cheap. Small values are hashed whole, and large ones by a strided sample;
`detail` says how much is read. Nothing here recurses, and a broadcast tensor costs no more than its memory.
"""

from __future__ import annotations

import contextlib
import copyreg
import marshal
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import xxhash

from ...forensics.attributes import attribute_readers
from ...system import libc
from ...system.signal_handlers import raise_if_from_a_handler
from ...transport.flat import Flat

Fingerprint = tuple[int, ...]
"""The detail, and then each part's hash. Empty for a batch that could not be read, which matches nothing."""

DIGEST_KIND = "1"
"""The version of how fingerprints are made. Change it with them: stored ones then cannot be compared."""
FULL_DETAIL = 1024
"""The members that are read of a list, and the KiB of a tensor that are read whole."""
LEAST_DETAIL = 2
UNREADABLE = -1

_SCALARS = frozenset({int, float, complex, bool, str, type(None)})
_WITHOUT_IDENTITY = 2
"""The last version of marshal's format that does not record which objects are identical."""
_MAX_FIELDS = 8
"""A list up to this long may be a record's fields, of which none can stand for the others."""
_MAX_DEPTH = 100_000
_MAX_OBJECTS = 256
_hash = xxhash.xxh3_64_intdigest


def fingerprint_of(batch: Any, detail: int = FULL_DETAIL, reduced: Mapping[int, Any] = {}) -> Fingerprint:
    """Return the fingerprint of `batch`, or an empty one if it cannot be read.

    `reduced` has what objects have already told pickle, by id: their hooks must not run twice.
    """
    return _fingerprint(batch, detail, _Hasher(detail, reduced))


def fingerprint_of_attributes(batch: Any, detail: int) -> Fingerprint:
    """Return a fingerprint that knows objects by their attributes, for a batch that is never pickled."""
    return _fingerprint(batch, detail, _AttributeHasher(detail, {}))


def _fingerprint(batch: Any, detail: int, hasher: _Hasher) -> Fingerprint:
    try:
        hashes = [detail]
        for part in _parts(batch, detail):
            if type(part) is torch.Tensor and (quick := _hash_of_plain(part, detail)) is not None:
                hashes.append(quick)
            else:
                hashes.append(hasher.hash(part))
        return tuple(hashes)
    except Exception as error:
        raise_if_from_a_handler(error)
        return ()


def fingerprint_of_packed(batch: Any, packed: object, detail: int, reduced: Mapping[int, Any]) -> Fingerprint:
    """Return what `fingerprint_of` would. The usual batch is read from its message, which is quicker."""
    if type(packed) is not Flat or not 0 < len(packed.layouts) <= _MAX_FIELDS:
        return fingerprint_of(batch, detail, reduced)
    hashes, small, read, parts = [detail], memoryview(packed.small), 0, list[Any]()
    for slab_id, size, _, shape, _ in packed.layouts:
        if slab_id < 0:
            memory = small[read : (read := read + size)]
        else:
            parts = parts or _parts(batch, detail)
            memory = libc.view_memory(parts[len(hashes) - 1].data_ptr(), size)
        hashes.append(_hash_of_memory(memory, detail) ^ hash(shape))
    return tuple(hashes)


def differing_parts(batch: Any, found: Fingerprint, expected: Fingerprint) -> list[str]:
    """Return the paths of the parts of `batch`, whose fingerprint is `found`, that are not as `expected`."""
    if len(found) != len(expected):
        return ["the shape of the batch"]
    names: list[str] = []
    _parts(batch, found[0], names)
    return [name for name, ours, theirs in zip(names, found[1:], expected[1:], strict=True) if ours != theirs]


def chained(digest: int, fingerprint: Fingerprint) -> int:
    """Return a stream's digest after one more batch. It is UNREADABLE from the first with no fingerprint."""
    return _combine((digest, fingerprint)) if fingerprint and digest != UNREADABLE else UNREADABLE


def _parts(batch: Any, detail: int, names: list[str] | None = None) -> list[Any]:
    """Return the batch's members, and in place of each that is a dict, its values. `names` gets the paths."""
    kind = type(batch)
    members: Iterable[tuple[Any, Any]]
    if kind is dict:
        members = batch.items()
    elif (kind is list or kind is tuple) and batch and type(batch[0]) not in _SCALARS:
        members = enumerate(batch) if len(batch) <= _MAX_FIELDS else _some_of(batch, detail)
    else:
        members = [(..., batch)]
    parts: list[Any] = []
    for key, member in members:
        if type(member) is dict and member:
            parts += member.values()
            if names is not None:
                names += [f"batch[{key!r}][{inner!r}]" for inner in member]
        else:
            parts.append(member)
            if names is not None:
                names.append("batch" if key is ... else f"batch[{key!r}]")
    return parts


def _some_of(members: list[Any] | tuple[Any, ...], detail: int) -> list[tuple[int, Any]]:
    """Pick about `detail` members with their positions. The last is one, so that a change of length shows."""
    last = len(members) - 1
    return [(n, members[n]) for n in (*range(0, last, -(-last // (detail - 1))), last)]


def _combine(values: list[Any] | tuple[Any, ...]) -> int:
    return _hash(marshal.dumps(values, _WITHOUT_IDENTITY))


def _hash_of_memory(memory: memoryview, detail: int) -> int:
    size = len(memory)
    if size <= (detail + 16) << 10:
        return _hash(memory)
    words = memory[: size & ~7].cast("Q")
    step = len(words) // (4 * detail + 32) | 1  # odd, or it might read only one column of padding
    return _hash(words[::step].tobytes() + memory[-64:]) ^ size


def _hash_of_plain(tensor: torch.Tensor, detail: int) -> int | None:
    """Hash a tensor whose memory can be read as it lies. Returns None for any other."""
    if not (tensor.layout is torch.strided and tensor.is_cpu) or tensor.is_nested or tensor.is_quantized:
        return None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    memory = libc.view_memory(tensor.data_ptr(), tensor.numel() * tensor.element_size())
    return _hash_of_memory(memory, detail) ^ hash(tensor.shape)  # a hash of ints is not salted


class _Hasher:
    """The hash of any object, by what pickle would store. What its parts share is read once."""

    def __init__(self, detail: int, reduced: Mapping[int, Any]) -> None:
        self._detail, self._reduced = detail, reduced
        self._known: dict[int, tuple[int, Any]] = {}  # by id, with the object so that its id is not reused

    def hash(self, root: Any) -> int:
        known = self._known
        stack: list[tuple[Any, Iterator[Any], list[Any]]] = [(None, iter([root]), [])]
        while True:
            owner, parts, hashes = stack[-1]
            for part in parts:
                if type(part) in _SCALARS:
                    hashes.append(part)
                elif id(part) in known:
                    hashes.append(known[id(part)][0])
                else:
                    known[id(part)] = 0, part  # what a cycle meets
                    stack.append((part, iter(self._contents(part)), []))
                    break
            else:
                stack.pop()
                if isinstance(owner, set | frozenset):
                    hashes = sorted(_combine([member]) for member in hashes)
                combined = _combine([type(owner).__name__, hashes])
                if not stack:
                    return combined
                known[id(owner)] = combined, owner
                stack[-1][2].append(combined)
            if len(stack) > _MAX_DEPTH:
                raise RecursionError("an object makes new parts without end")

    def _contents(self, value: Any) -> Iterable[Any]:
        """Return the values whose hashes make up that of `value`."""
        kind, detail = type(value), self._detail
        if kind is list or kind is tuple:
            if len(value) > _MAX_FIELDS:
                count = 64 * detail if type(value[0]) in _SCALARS else detail
                value = [len(value), *value[:: -(-len(value) // count)], value[-1]]
            return [_combine(value)] if _SCALARS.issuperset(map(type, value)) else value
        if kind is dict:
            return [*value, *value.values()]
        if isinstance(value, set | frozenset):
            return value
        if isinstance(value, torch.Tensor):
            return self._of_tensor(value)
        if kind is bytes or kind is bytearray or kind is pickle.PickleBuffer:
            return [_hash_of_memory(pickle.PickleBuffer(value).raw(), detail)]
        if isinstance(value, type | types.FunctionType):
            return [value.__qualname__]
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.dtype.hasobject:
            return [value.dtype.str, value.shape, _hash_of_memory(_memory_of_array(value), detail)]
        return self._as_pickled(value)

    def _as_pickled(self, value: Any) -> list[Any]:
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = self._reduced.get(id(value)) or (reducer(value) if reducer else value.__reduce_ex__(4))
        except (TypeError, RuntimeError):  # a handle, which only multiprocessing's reducers can carry
            return []
        if isinstance(reduced, str):
            return [reduced]
        arguments, state, items, pairs = (*reduced[1:5], None, None, None)[:4]
        return [arguments, state, list(items or ()), dict(pairs or ())]

    def _of_tensor(self, tensor: torch.Tensor) -> list[Any]:
        if type(tensor) is not torch.Tensor:
            if tensor.is_nested or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return [value for value in vars(tensor).values() if isinstance(value, torch.Tensor)]
            return [tensor.as_subclass(torch.Tensor)]
        if (quick := _hash_of_plain(tensor, self._detail)) is not None:
            return [str(tensor.dtype), *tensor.shape, quick]
        if tensor.is_nested:
            return list(tensor.unbind())
        if not tensor.is_cpu and (tensor.is_meta or self._detail < FULL_DETAIL):  # a copy is not cheap
            return [tuple(tensor.shape)]
        if tensor.is_quantized:
            return [tensor.dequantize()]
        if tensor.is_sparse:
            return [tuple(tensor.shape), tensor._indices(), tensor._values()]
        if tensor.layout is not torch.strided:
            return [tensor.to_dense() if tensor.is_mkldnn else tensor.to_sparse_coo()]
        dense = _without_repeats(tensor.detach())
        if not dense.is_contiguous():  # as it lies, if it is only permuted
            dense = dense.permute(sorted(range(dense.dim()), key=dense.stride, reverse=True))
        dense = dense.cpu().resolve_conj().resolve_neg().contiguous()
        return [str(tensor.dtype), *tensor.shape, _hash_of_plain(dense, self._detail)]


class _AttributeHasher(_Hasher):
    """A hasher that calls no hook of pickle's. It gives up early: objects may lead to the dataset."""

    _objects = 0

    def _as_pickled(self, value: Any) -> list[Any]:
        self._objects += 1
        if self._objects > _MAX_OBJECTS or len(self._known) > 16 * _MAX_OBJECTS:
            raise RecursionError("the batch has too many objects")
        if isinstance(value, dict):
            return [dict(dict.items(value))]
        if isinstance(value, list | tuple):
            return [list(value)]
        if isinstance(value, getattr(sys.modules.get("numpy"), "generic", ())):
            return [bytes(memoryview(value))]  # type: ignore[arg-type]
        attributes = {}
        for name, read, argument in attribute_readers(value):
            with contextlib.suppress(AttributeError):  # an empty slot
                attributes[name] = read(argument)
        return [{name: member for name, member in attributes.items() if not callable(member)}]


def _memory_of_array(array: Any) -> memoryview:
    if 0 in array.strides:  # broadcast
        array = array[tuple(slice(None if step else 1) for step in array.strides)]
    return memoryview(array.ravel("K").view("u1")) if array.nbytes else memoryview(b"")


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view without the repeats of `expand()` and `unfold()`, which show memory many times over."""
    if tensor.is_contiguous():
        return tensor
    steps = tensor.stride()
    tensor = tensor.as_strided(
        [n if step else min(n, 1) for n, step in zip(tensor.shape, steps, strict=True)], steps
    )
    extent = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, steps, strict=True))
    return tensor.as_strided([extent], [1]) if tensor.numel() > extent > 0 else tensor
