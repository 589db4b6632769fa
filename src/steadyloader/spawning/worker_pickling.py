"""Pickle what a worker starts with for a process that is not a fork, or say what stands in the way."""

from __future__ import annotations

import functools
import io
import os
import pickle
from collections.abc import Callable
from multiprocessing import context as contexts
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any

import torch

from .. import torch_private
from ..forensics.exceptions import message_of
from ..forensics.pickling import find_unpicklable
from ..forksafety import throwaway, worker_start
from ..system import memory
from ..system.platforms import IS_WINDOWS
from . import clean_pickler
from .preparation import Surroundings

_PROBE_SECONDS = 30
_PROBE_BYTES = 2 << 30
_COPIES = 5
"""How many copies of the pickle there are, between the throwaway fork and the probe's own dataset."""


UsersObjects = dict[str, Any]
"""The dataset and its functions, by the name that an error should give each."""
_WINDOWS_HANDLES = (b"multiprocessing.synchronize", b"DupHandle", b"DupSocket")
_FOR_ONE_RECEIVER = (b"rebuild_cuda_tensor", *(_WINDOWS_HANDLES if IS_WINDOWS else ()))
"""The marks of a pickle that is good for only one process."""
_SHARED_LOCKS = (b"multiprocessing.synchronize", b"multiprocessing.managers", b"multiprocessing.connection")


class PicklingFailed(Exception):
    """A part of the dataset or of its functions cannot be sent to a worker."""

    def __init__(self, path: str, kind: str, error: Exception) -> None:
        super().__init__(f"{path} ({kind}) cannot be pickled: {message_of(error)}")
        self.path, self.kind, self.error = path, kind, error


class _CleanPickle:
    """A wrapper that unpickles as the value inside, with the user's modules set up first."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return clean_pickler.loads, (self._pickled,)


class Pickle:
    """The user's objects, pickled during the first `Process.start()` that they are an argument of.

    Locks and descriptors can be pickled only then. The child gets None in their place, and `data` over its
    channel: `start()` would wait for ever on a child that died before reading a large argument.
    """

    def __init__(self, objects: UsersObjects, dumps: Callable[[UsersObjects], bytes]) -> None:
        self._objects, self._dumps = objects, dumps
        self.data = b""
        self._surroundings = Surroundings()
        self._descriptors: list[tuple[int, int | None]] = []
        """The descriptors that the pickle refers to, with their inodes."""
        self._storages: list[torch.UntypedStorage] = []
        """The shared storages that it refers to. torch counts their receivers."""

    def start(self, process: Any, start_method: str) -> None:
        """Start a process that has this as an argument, in the surroundings that the first one had."""
        with self._surroundings.given_to(process, start_method):
            process.start()

    def __reduce__(self) -> tuple[Any, ...]:
        popen: Any = contexts.get_spawning_popen()
        if self.data:
            for fd, _ in self._descriptors:
                popen.duplicate_for_child(fd)
            for storage in self._storages:
                torch_private.count_a_receiver(storage)
        else:
            descriptors = getattr(popen, "_fds", [])  # Windows has none
            earlier = len(descriptors)
            with worker_start.interruptible(), torch_private.noting_pickled_storages() as self._storages:
                self.data = self._dumps(self._objects)
            self._descriptors = [(fd, _inode_of(fd)) for fd in descriptors[earlier:]]
        return type(None), ()

    @property
    def can_be_used_again(self) -> bool:
        are_open = all(_inode_of(fd) == inode for fd, inode in self._descriptors)
        return are_open and not any(name in self.data for name in _FOR_ONE_RECEIVER)

    @functools.cached_property
    def shares_a_lock(self) -> bool:
        """Whether it gives its workers a lock, a queue or a manager in common."""
        return any(name in self.data for name in _SHARED_LOCKS)


def _inode_of(fd: int) -> int | None:
    try:
        return os.fstat(fd).st_ino
    except OSError:
        return None


def pickler_of(context: Any) -> Callable[[UsersObjects], bytes]:
    return getattr(context, "dumps", dumps_for_spawn)


def dumps_for_spawn(objects: UsersObjects) -> bytes:
    return bytes(_naming_the_obstacle(ForkingPickler.dumps, ForkingPickler.dumps, objects))


def dumps_for_clean_start(objects: UsersObjects) -> bytes:
    return pickle.dumps(
        _CleanPickle(_naming_the_obstacle(clean_pickler.dumps, clean_pickler.dumps_one, objects))
    )


def dumps_for_probe(objects: UsersObjects) -> bytes:
    """Pickle the user's objects for a clean interpreter, in a throwaway fork.

    Pickling runs the user's code, and can crash on a truncated mapping.
    """
    room = memory.room()
    limit = min(_PROBE_BYTES, room.free // _COPIES) if room else _PROBE_BYTES

    def work(output: IO[bytes]) -> None:
        contexts.set_spawning_popen(None)  # descriptors cannot be handed on from here
        limited: Any = _Limited(output, limit)
        _naming_the_obstacle(
            lambda value: clean_pickler.dump(value, limited), clean_pickler.dumps_one, objects
        )

    return pickle.dumps(_CleanPickle(throwaway.run(work, _PROBE_SECONDS)))


class _Limited(io.RawIOBase):
    """A file that refuses to grow past a limit."""

    def __init__(self, output: IO[bytes], limit: int) -> None:
        self._output, self._limit = output, limit

    def write(self, data: Any) -> int:
        if self._output.tell() + memoryview(data).nbytes > self._limit:
            raise MemoryError("there is too little memory for a copy of the dataset")
        return self._output.write(data)


def _naming_the_obstacle(
    dumps: Callable[[Any], Any], dumps_part: Callable[[Any], Any], objects: UsersObjects
) -> Any:
    try:
        return dumps(objects)
    except MemoryError:
        raise
    except Exception as error:
        path, culprit = find_unpicklable(objects, "", dumps_part, error)
        if culprit is objects:
            raise
        name, _, rest = path.removeprefix("['").partition("']")
        raise PicklingFailed(name + rest, type(culprit).__name__, error) from None
