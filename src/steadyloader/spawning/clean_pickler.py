"""Pickle a dataset for a fresh interpreter so that it arrives as a fork would have had it."""

from __future__ import annotations

import contextlib
import functools
import io
import marshal
import mmap
import os
import pickle
import sys
import types
from collections import ChainMap
from collections.abc import Mapping
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any, ClassVar

import cloudpickle
import torch

from ..system import libc, proc
from ..system.platforms import IS_LINUX, IS_WINDOWS
from ..transport.tensors import new_storage, tensor_on
from . import user_modules


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that sends the script's own code by value, mapped files by path, and no handles."""

    dispatch_table: ClassVar = ChainMap(ForkingPickler._extra_reducers, cloudpickle.Pickler.dispatch_table)  # type: ignore[attr-defined]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.by_value: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise TypeError("cannot pickle an open file")  # cloudpickle would send a copy of its text
        if kind is types.CodeType:  # cloudpickle would drop the file name that stacks need
            return marshal.loads, (marshal.dumps(value),)
        if kind is functools._lru_cache_wrapper and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            if not (value.is_shared() and context.get_spawning_popen()):  # sharing it would fill /dev/shm
                return _storage_from, (libc.view_memory(value.data_ptr(), value.nbytes()).tobytes(),)
        elif kind.__module__ == "numpy" and kind.__name__ in ("ndarray", "memmap"):
            return _by_path(value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type | types.FunctionType):
            self.by_value.append(value)
            if isinstance(value, type) and "__slots__" in vars(value):
                _keep_slots(value, reduced)
        return reduced


class _ReferringPickler(_Pickler):
    """A pickler that refers to the globals of the user's modules, so that there is one of each."""

    homes: Mapping[int, user_modules.Path]

    def persistent_id(self, value: Any) -> user_modules.Path | None:
        return self.homes.get(id(value))


class _Unpickler(pickle.Unpickler):
    """An unpickler that looks those globals up."""

    def persistent_load(self, home: user_modules.Path) -> Any:
        return user_modules.find(home)


def _keep_slots(kind: type, reduced: tuple[Any, ...]) -> None:
    """Give a class that goes by value its `__slots__`.

    cloudpickle builds it without them, and its instances then pickle in a form that the trainer's class
    cannot take.
    """
    for namespace in (argument for argument in reduced[1] if type(argument) is dict):
        namespace["__slots__"] = vars(kind)["__slots__"]


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _storage_from(content: bytes) -> torch.UntypedStorage:
    storage = new_storage(len(content))
    libc.copy_memory(storage.data_ptr(), content, len(content))
    return storage


def _by_path(array: Any) -> Any:
    """Reduce an array that is mapped or shared to a reference, or return NotImplemented for any other.

    Pickling a mapped array would read the whole file.
    """
    root = array
    while hasattr(root.base, "base"):
        root = root.base
    if isinstance(root.base, torch.Tensor) and root.base.is_shared():
        start = array.ctypes.data - root.base.untyped_storage().data_ptr()
        return _shared_array, (root.base.untyped_storage(), array.shape, array.dtype, start, array.strides)
    path = getattr(root, "filename", None) if isinstance(root.base, mmap.mmap) else None
    if not path or root.mode == "c" or not _is_still_at(path, root.ctypes.data):
        return NotImplemented
    whole = (path, "r" if root.mode == "r" else "r+", root.offset, root.nbytes)
    return _mapped_array, (
        type(array),
        whole,
        array.shape,
        array.dtype,
        array.ctypes.data - root.ctypes.data,
        array.strides,
    )


def _is_still_at(path: Any, address: int) -> bool:
    """Say whether the file that is mapped at an address still has this path.

    On Linux a replaced one shows as deleted. Windows lets nobody replace it, and other systems do not tell.
    """
    if not IS_LINUX:
        return IS_WINDOWS
    mapping = proc.mapping_at(proc.mappings(os.getpid()), address)
    return mapping is not None and mapping.path == os.path.realpath(path)


def _shared_array(storage: torch.UntypedStorage, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    import numpy

    whole = tensor_on(storage, 0, torch.uint8, (storage.nbytes(),), (1,)).numpy()
    return numpy.ndarray(shape, dtype, whole, start, strides)


def _mapped_array(kind: Any, whole: tuple[Any, ...], shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    import numpy

    path, mode, offset, size = whole
    if os.path.getsize(path) < offset + size:  # numpy would pad a writable file with zeros
        raise ValueError(f"{path} is now shorter than its mapping")
    mapped = numpy.memmap(path, numpy.uint8, mode, offset, (size,))
    array = numpy.ndarray.__new__(kind, shape, dtype, mapped, start, strides)
    if kind is numpy.memmap:
        vars(array).update(vars(mapped))
    return array


def dump_one(value: Any, file: IO[bytes], homes: Mapping[int, user_modules.Path] | None = None) -> None:
    """Pickle the value, and then the names under which the trainer knows what went by value."""
    pickler = _ReferringPickler(file) if homes else _Pickler(file)
    pickler.homes = homes or {}
    pickler.dump(value)
    pickler.dump([item for item in pickler.by_value if _is_known_by_its_name(item)])


def _is_known_by_its_name(item: Any) -> bool:
    return getattr(sys.modules.get(item.__module__), item.__qualname__, None) is item


def load_one(file: IO[bytes]) -> Any:
    unpickler = _Unpickler(file)
    value = unpickler.load()
    # So that a batch made of such classes pickles by name, and arrives as the trainer's own classes.
    for item in unpickler.load():
        module = sys.modules.setdefault(item.__module__, types.ModuleType(item.__module__))
        vars(module).setdefault(item.__qualname__, item)
    return value


def dumps_one(value: Any) -> bytes:
    file = io.BytesIO()
    dump_one(value, file)
    return file.getvalue()


def loads_one(data: bytes) -> Any:
    return load_one(io.BytesIO(data))


def dump(value: Any, file: IO[bytes]) -> None:
    """Pickle the present state of the user's own modules, and then the value."""
    with contextlib.ExitStack() as stack:
        by_value = user_modules.that_cannot_be_imported()
        for module in by_value:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        taken, homes = user_modules.snapshot(dumps_one, by_value)
        pickle.dump(taken, file)
        dump_one(value, file, homes)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    dump(value, file)
    return file.getvalue()


def loads(data: bytes) -> Any:
    file = io.BytesIO(data)
    user_modules.restore_on_import(pickle.load(file), dumps_one, loads_one)
    return load_one(file)
