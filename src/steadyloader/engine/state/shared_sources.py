"""What a dataset shares with other processes and can take records from: queues, pipes, counters, offsets.

A worker that dies takes with it what it had claimed from such a source, and no check can show that it had
claimed nothing. A load that is made only for evidence must not reach one.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import dis
import enum
import io
import itertools
import os
import queue
import select
import socket
import stat
import types
from collections.abc import Iterator
from multiprocessing import synchronize
from typing import Any, NamedTuple

import torch

from ...forensics.attributes import cached_by_class
from ...forksafety import connections
from ...system import libc, sockets, standard_streams
from ...system.close_on_fork import close_on_fork
from ...system.platforms import IS_LINUX
from ...system.signal_handlers import raise_if_from_a_handler, suppress_faults
from . import object_walk

LARGEST_COUNTER = 4096
"""The most bytes that a counter has. More shared memory than this is a table or a cache."""
_C_DATA: Any = ctypes.c_int.__mro__[-2]
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_PROXIES_THAT_GIVE = ("get_nowait", "popleft", "reverse", "set")
"""A method each of a manager's queue, deque, list and value. Its dict is for caches."""
_BARRIERS = {
    "multiprocessing.synchronize.Barrier",
    "multiprocessing.managers.BarrierProxy",
    "streaming.base.shared.barrier.SharedBarrier",
}
_THREADS_QUEUES = (queue.Queue, queue.SimpleQueue)


class Kind(enum.Enum):
    """The kinds of thing that a dataset can share."""

    QUEUE = "a queue"
    PIPE = "a pipe"
    MANAGED = "a manager's object"
    COUNTER = "a counter"
    OFFSET = "the offset of a file"
    CONNECTION = "a connection"
    LOCK = "a lock"


class Source(NamedTuple):
    """One shared thing inside the user's objects."""

    kind: Kind
    path: str
    value: Any
    fd: int = -1
    is_pooled: bool = False

    def __str__(self) -> str:
        return f"{object_walk.without_keys(self.path)}, {self.kind.value} that processes share"

    @property
    def is_a_queue(self) -> bool:
        if self.kind is Kind.MANAGED:
            return hasattr(type(self.value), "put")
        return self.kind in (Kind.QUEUE, Kind.PIPE)

    def reading(self) -> object:
        """Return the present value of a counter or an offset."""
        if self.kind is Kind.COUNTER:
            return libc.view_memory(*memory_of(self.value)).tobytes()
        with contextlib.suppress(OSError):  # the trainer has closed it
            return os.lseek(self.fd, 0, os.SEEK_CUR)
        return None


def find(roots: dict[str, Any]) -> list[Source]:
    """Return the sources under `roots`, but for queues that are only written to.

    Shared memory counts as a counter only where there is a lock to claim it under.
    """
    found: list[Source] = []
    functions: list[types.FunctionType] = []
    with suppress_faults():  # such as another thread changing a container under the walk
        found.extend(_sources(roots, functions))
    queues = (each.path for each in found if each.is_a_queue and each.kind is not Kind.PIPE)
    logs = tuple(path for path in queues if _is_only_put_to(path, functions))
    inside_logs = tuple(f"{log}." for log in logs)
    found = [each for each in found if each.path not in logs and not each.path.startswith(inside_logs)]
    has_a_lock = any(source.kind is Kind.LOCK for source in found)
    left_out = (Kind.LOCK,) if has_a_lock else (Kind.LOCK, Kind.COUNTER)
    return [each for each in found if each.kind not in left_out]


def _is_only_put_to(path: str, functions: list[types.FunctionType]) -> bool:
    """Say whether the user's code calls `put` on the queue of that name, and otherwise only tests it."""
    name = path.rpartition(".")[2].strip("<>")
    uses = set()
    own = (each for each in functions if object_walk.is_the_users(each.__code__.co_filename))
    for code in (code for function in own for code in object_walk.codes_in(function)):
        for step, following in itertools.pairwise(dis.get_instructions(code)):
            is_tested = (
                "JUMP" in following.opname or following.opname == "TO_BOOL" or following.argrepr == "None"
            )
            if step.opname.startswith("LOAD_") and step.argval == name and not is_tested:
                uses.add(following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None)
    return bool(uses) and uses <= {"put", "put_nowait"}


def _sources(roots: dict[str, Any], functions: list[types.FunctionType]) -> Iterator[Source]:
    """Yield each shared thing under `roots`, and add to `functions` those that the walk comes to."""
    for place in object_walk.walk(roots, with_data=True, is_quick=True):
        if type(place.value) is types.FunctionType:
            functions.append(place.value)
        value = place.value
        kind = _kind_by_class(type(value))
        fd = -1
        if kind is Kind.CONNECTION:
            kind, fd = _kind_by_descriptor(value)
        if kind is Kind.COUNTER and not _is_small_and_shared(value):
            continue
        if kind:
            is_pooled = fd >= 0 and _is_in_a_pool(place)
            yield Source(kind, place.path.removesuffix("._obj"), value, fd, is_pooled)


def _is_in_a_pool(place: object_walk.Place | None) -> bool:
    while place and not connections.is_a_pool(place.value):
        place = place.parent
    return place is not None


@cached_by_class
def _kind_by_class(kind: Any) -> Kind | None:
    """Return the kind of source that an object of this class may be, or None.

    CONNECTION stands for whatever tells its descriptor without running the user's code.
    """
    names = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    if names & {"multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue"}:
        return Kind.QUEUE
    if "multiprocessing.managers.BaseProxy" in names:
        return Kind.MANAGED if any(hasattr(kind, name) for name in _PROXIES_THAT_GIVE) else None
    if kind.__name__.endswith("Lock") and kind.__module__ not in ("_thread", "threading", "asyncio.locks"):
        return Kind.LOCK  # multiprocessing's, or one on a file
    if issubclass(kind, _C_DATA) or kind is torch.Tensor:
        return Kind.COUNTER
    if "multiprocessing.connection._ConnectionBase" in names or issubclass(kind, socket.socket):
        return Kind.CONNECTION
    fileno = getattr(kind, "fileno", None)
    if type(fileno) is types.FunctionType:  # such as a database driver's
        is_a_librarys = not object_walk.is_the_users(fileno.__code__.co_filename)
        return Kind.CONNECTION if is_a_librarys and "Connection" in kind.__name__ else None
    is_native = type(fileno) is types.MethodDescriptorType
    return Kind.CONNECTION if is_native and (kind in _FILES or not issubclass(kind, io.IOBase)) else None


def _kind_by_descriptor(value: Any) -> tuple[Kind | None, int]:
    """Return the kind of source that an open file, pipe or socket is, if any, and its descriptor."""
    try:
        fd = value.fileno()
        is_multiprocessings = type(value).__module__ == "multiprocessing.connection"
        if is_multiprocessings:
            return Kind.PIPE if value.readable else None, fd
        if type(value) not in _FILES:
            return Kind.CONNECTION if sockets.peer_of(fd) else None, fd
        if not value.readable():
            return None, fd
        if value.writable():
            return Kind.OFFSET, fd
        is_a_pipe = not value.seekable() and stat.S_ISFIFO(os.fstat(fd).st_mode)
        return Kind.PIPE if is_a_pipe else None, fd
    except Exception as error:  # it is closed, or its `fileno` is something else
        raise_if_from_a_handler(error)
        return None, -1


def memory_of(value: Any) -> tuple[int, int]:
    if type(value) is torch.Tensor:
        return value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    return ctypes.addressof(value), ctypes.sizeof(value)


def _is_small_and_shared(value: Any) -> bool:
    if type(value) is torch.Tensor:
        is_shared = value.is_cpu and value.layout is torch.strided and value.is_shared()
    else:
        is_shared = hasattr(value, "_wrapper")  # multiprocessing's block of its shared heap
    return is_shared and memory_of(value)[1] <= LARGEST_COUNTER


class SharedSources:
    """In the trainer: the sources that one iterator's workers were given, and which of them are in use."""

    def __init__(self, roots: dict[str, Any], can_wait: bool = False) -> None:
        """Find the sources under `roots`, and start watching the connections among them.

        `can_wait` puts the search off until a worker is lost, for a large dataset that has had none.
        """
        self._unsearched = roots if can_wait else {}
        found = [] if can_wait else find(roots)
        self.are_none = not found
        self._open = [each for each in found if each.kind in (Kind.QUEUE, Kind.PIPE, Kind.MANAGED)]
        self._moving = [each for each in found if each.kind in (Kind.COUNTER, Kind.OFFSET)]
        self._connections = {
            s.fd: s for s in reversed(found) if s.kind is Kind.CONNECTION and not s.is_pooled
        }
        self._used: dict[int, Source] = {}
        self._traffic: select.epoll | None = None
        if not IS_LINUX:  # where their traffic cannot be seen
            self._used = dict(self._connections)
        elif self._connections:
            # A reply that a worker has read already still shows, as news of a socket that is writable.
            with standard_streams.reserved:
                self._traffic = select.epoll()
            close_on_fork(self)
            for fd in self._connections:
                self._traffic.register(fd, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
            self._traffic.poll(0)
        self.start_epoch()

    def start_epoch(self) -> None:
        """Read the counters and offsets anew.

        What the loop sets between epochs, such as the epoch's number, is nothing to take from.
        """
        self._at_start = [source.reading() for source in self._moving]

    def taken_from(self) -> Source | None:
        """Return a source from which a worker may have claimed records in this epoch, if there is one."""
        if self._unsearched:
            return next(iter(find(self._unsearched)), None)
        readings = zip(self._moving, self._at_start, strict=True)
        moved = (source for source, reading in readings if source.reading() != reading)
        return next(iter(self._open), None) or next(moved, None)

    def a_queue(self) -> Source | None:
        """Return a source whose records are gone once they are read, if there is one.

        With such a source no check shows what a dead worker had.
        """
        sources = find(self._unsearched) if self._unsearched else self._open
        return next((source for source in sources if source.is_a_queue), None)

    def connections_in_use(self) -> list[Source]:
        """Return the connections that have had any traffic since this object was made."""
        if self._traffic and not self._traffic.closed:
            self._used |= {fd: self._connections[fd] for fd, _ in self._traffic.poll(0)}
        return list(self._used.values())

    def close(self) -> None:
        if self._traffic:
            self._traffic.close()


def connection_in(roots: dict[str, Any]) -> str | None:
    """Return the path of a connection or a pipe under `roots`, if there is one.

    A pool of HTTP connections does not count, since it closes any that has met an error.
    """
    for source in find(roots):
        if source.kind in (Kind.CONNECTION, Kind.PIPE) and not source.is_pooled:
            return object_walk.without_keys(source.path)
    return None


def obstacle_to_retrying(roots: dict[str, Any]) -> str | None:
    """Return why one more load could take a record or wait for ever, or None if it could not.

    This is asked after a storage error, in the process that met it.
    """
    for source in find(roots):
        if source.is_a_queue and source.kind is not Kind.PIPE:
            return f"another load could take a record from {source}"
    with suppress_faults():
        for place in object_walk.walk(roots, is_quick=True):
            if place.is_the_users and (type(place.value) in _THREADS_QUEUES or _is_held(place.value)):
                return f"another load could wait for ever on {object_walk.without_keys(place.path)}"
    return None


def _is_held(lock: Any) -> bool:
    return (type(lock) is _thread.LockType and lock.locked()) or _is_shared_and_held(lock)


def _is_shared_and_held(lock: Any) -> bool:
    return type(lock) is synchronize.Lock and bool(lock._semlock._is_mine())  # type: ignore[attr-defined]


def holds_a_shared_lock(roots: dict[str, Any]) -> bool:
    """Say whether this process holds a lock that workers share, on which a new one would wait for ever."""
    with suppress_faults():
        return any(_is_shared_and_held(place.value) for place in object_walk.walk(roots, is_quick=True))
    return False


def barrier_in(roots: dict[str, Any]) -> str | None:
    """Return the path of a barrier at which processes meet, if it is multiprocessing's or mosaicml's."""
    with suppress_faults():
        for place in object_walk.walk(roots, is_quick=True):
            kinds = type(place.value).__mro__
            if place.parent and any(f"{kind.__module__}.{kind.__name__}" in _BARRIERS for kind in kinds):
                return object_walk.without_keys(place.path)
    return None


def has_any_of_multiprocessings(roots: dict[str, Any]) -> bool:
    """Say whether there is an object of multiprocessing's under `roots`, such as a queue or a proxy."""
    kinds = (kind for place in object_walk.walk(roots, is_quick=True) for kind in type(place.value).__mro__)
    return any(str(kind.__module__).startswith("multiprocessing.") for kind in kinds)
