"""The memory beneath a batch's tensors, which stays where it is whatever the user does with them.

torch's loader delivers tensors in shared memory, so `share_memory_()` or a multiprocessing queue has
nothing to do. Any other storage they move, freeing the old memory under an earlier `.numpy()`. So our
storages lie in mappings that hold nothing else, and sharing one hands out the file beneath it.

Descriptors are scarce, so some mappings have no such file. Sharing one of those lays a copy under the same
addresses. That would lose the writes of a computation that is running meanwhile, so a background thread,
such as a queue's feeder, sends a copy instead.
"""

from __future__ import annotations

import functools
import io
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import torch

from .. import torch_private
from ..system import file_size, libc, standard_streams
from ..system.platforms import IS_LINUX, IS_WINDOWS, at_fork
from .tensors import item_size

if IS_LINUX:
    import resource

_PAGE = mmap.PAGESIZE
_from_buffer, _storage_id_of = torch.frombuffer, torch_private.identity_of_storage_in
_RECYCLED_PAGES = 16
_ALIGNMENT = 64
_MAX_IDLE = 512
"""The most idle mappings that are kept of each size."""
_MAX_MAPPINGS = 32_768
"""The most mappings to make, which is half of the kernel's usual limit for a process."""

_ARENA = 256 * _PAGE
_MAX_FILES = 256

_by_address: dict[int, weakref.ref[Pages]] = {}
_files: set[weakref.ref[File]] = set()
_sharing = threading.RLock()
has_shared_any = False
"""Whether any of these pages have been shared.

Until then only torch's own storages can be, which is quicker to find out.
"""
fork_events = 0
"""A count that changes during each fork.

Memory that was leased meanwhile may be in use in the other process.
"""


def _count_fork_event() -> None:
    global fork_events
    fork_events += 1


at_fork(before=_count_fork_event, after_in_parent=_count_fork_event)
at_fork(after_in_child=lambda: _sharing._at_fork_reinit())  # type: ignore[attr-defined]


class File(io.FileIO):
    """A descriptor that closes quietly with its last reference, and pickles for another process."""

    __del__ = io.FileIO.close

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        with standard_streams.reserved:
            return _adopt_file, (reduction.DupFd(self.fileno()),)


def _adopt_file(duplicate: Any) -> File:
    with standard_streams.reserved:
        return File(duplicate.detach(), "r+")


def file_if_affordable(open_it: Callable[[], int]) -> File | None:
    """Open a file, or return None if such files already take their small share of the descriptors."""
    if not IS_LINUX:
        return None
    if len(_files) >= min(_MAX_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16):
        return None
    with standard_streams.reserved:
        file = File(open_it(), "r+")
    _files.add(weakref.ref(file, _files.discard))
    return file


class Leasable:
    """Memory that holds one storage, or a page of small ones from one batch. A subclass is a buffer."""

    address: int
    file: File | None = None
    """What is mapped, if that is shared memory whose descriptor was kept."""
    offset = 0
    """Where the mapping begins in that file."""
    is_slab = False
    storage_ids: list[int]
    """The ids of the present lease's storages.

    One that `from_numpy` has built on their memory is not among them.
    """
    is_shared = False
    """The user has given it to another process, so it must never hold another batch."""
    is_borrowed = False
    """Whether it is memory that the user has shared, so that no copy may ever be laid in its place."""
    was_left = False
    """Whether it was retired only because torch moved one of its storages elsewhere."""
    _lease: weakref.ref[Any]

    def new_lease(self: Any) -> Any:
        """Return a buffer to build on, which lives as long as any tensor, array or view made from it."""
        self.storage_ids = []
        lease = libc.exporter_type(len(self)).from_buffer(self)
        lease.pages, self._lease = self, weakref.ref(lease)
        return lease

    def borrow(self, file: File | None) -> None:
        """Mark this as a mapping of memory that another process has shared."""
        global has_shared_any
        has_shared_any = True
        self.file, self.is_shared, self.is_borrowed = file, True, True

    def retire(self) -> None:
        """Let these pages go with their present storage, instead of being recycled."""
        self.is_shared = True
        if (lease := self._lease()) is not None:
            lease.release = None

    def _register(self: Any, address: int) -> None:
        """Let `pages_of` find this memory."""
        self.address, self.storage_ids = address, []
        page = address // _PAGE * _PAGE
        _by_address[page] = weakref.ref(self, functools.partial(_by_address.pop, page))


class Pages(Leasable, mmap.mmap):
    """A mapping of this package's own."""

    @classmethod
    def private(cls, size: int) -> Pages:
        pages = cls(-1, size, access=mmap.ACCESS_WRITE if IS_WINDOWS else mmap.ACCESS_COPY)
        pages._register(libc.address_of(pages))
        return pages

    @classmethod
    def named(cls, name: str, size: int) -> Pages:
        """Open Windows's shared memory of that name, or else make it."""
        pages = cls(-1, size, tagname=name)  # type: ignore[call-arg]
        pages._register(libc.address_of(pages))
        return pages

    @classmethod
    def of_file(cls, fd: int, size: int, offset: int = 0, populate: bool = True) -> Pages:
        pages = cls.private(size)
        libc.map_over(pages.address, size, fd, populate, offset)
        pages.offset = offset
        return pages

    @property
    def can_be_shared(self) -> bool:
        """Whether it has a file, or `ulimit -f` allows it one. torch's file needs no whole pages."""
        return self.file is not None or (IS_LINUX and len(self) <= file_size.limit())

    def share(self) -> File:
        """Return the file through which another process can map this very memory."""
        global has_shared_any
        has_shared_any = True
        self.was_left = False
        with _sharing:  # two queues' feeder threads may come at once
            self.retire()
            if self.file is None:
                file = File(libc.memory_file(len(self)), "r+")
                libc.move_to_file(self.address, len(self), file.fileno())
                self.file, self.offset = file, 0
            return self.file


def pages_in(storage: torch.UntypedStorage, size: int) -> Any:
    """Return a storage's memory as something that can stand in for `Pages`, and that keeps the storage."""
    pages = _type_for_storages(size).from_address(storage.data_ptr())
    pages.storage = storage
    pages._register(storage.data_ptr())
    return pages


@functools.lru_cache(64)
def _type_for_storages(size: int) -> Any:
    return type("StoragePages", (Leasable, libc.exporter_type(size)), {"can_be_shared": False})


class _Release(weakref.ref[Any]):
    """A weak reference that joins the idle list when its lease dies.

    A callback written in Python would swallow a Ctrl-C.
    """

    __slots__ = ("fork_events", "pages")
    fork_events: int
    pages: Pages


def _new_arena() -> File | None:
    if file_size.limit() < _ARENA:
        return None
    return file_if_affordable(lambda: libc.memory_file(_ARENA))


class PagePool:
    """Recycled memory for small storages and for copies. Its contents are left over from an earlier use."""

    def __init__(self, uses_files: bool) -> None:
        self._uses_files = uses_files
        self._idle: list[deque[_Release]] = [deque(maxlen=_MAX_IDLE) for _ in range(_RECYCLED_PAGES + 1)]
        """The idle mappings, by their number of pages."""
        self._arena: File | None = None
        self._used = _ARENA

    def lease(self, size: int) -> Any:
        count = -(-size // _PAGE)
        idle = self._idle[count] if count <= _RECYCLED_PAGES else deque()
        try:
            release = idle.pop()
            while release.fork_events != fork_events and release.pages.file is not None:
                release = idle.pop()
            pages = release.pages
        except IndexError:
            if len(_by_address) >= _MAX_MAPPINGS:  # torch's loader fails a little further on
                lease = libc.exporter_type(size)()
                lease.pages = None
                return lease
            pages = self._new_pages(count * _PAGE)
        lease = pages.new_lease()
        lease.release = release = _Release(lease, idle.append)
        release.pages, release.fork_events = pages, fork_events
        return lease

    def _new_pages(self, size: int) -> Pages:
        if not self._uses_files or size > _RECYCLED_PAGES * _PAGE:
            return Pages.private(size)
        if self._used + size > _ARENA or self._arena is None:
            self._arena, self._used = _new_arena(), 0
        if (arena := self._arena) is None:
            return Pages.private(size)
        pages = Pages.of_file(arena.fileno(), size, self._used)
        pages.file, self._used = arena, self._used + size
        return pages

    def close(self) -> None:
        """Drop the idle mappings. Each lease that is still out goes with its memory."""
        idle, self._idle = self._idle, [deque(maxlen=0)] * len(self._idle)
        self._arena, self._uses_files = None, False
        for releases in idle:
            releases.__init__(maxlen=0)  # type: ignore[misc]  # the leases that are out refer to it


private_lease = PagePool(uses_files=False).lease


class Copier:
    """The memory for one batch's small parts. Keeping a part keeps at most a page more, as in torch."""

    def __init__(self, lease: Callable[[int], Any] = private_lease) -> None:
        self._new_lease, self._used = lease, _PAGE

    def place(self, data: memoryview) -> tuple[Any, int]:
        """Copy the data into leased memory, and return the lease and the copy's offset in it."""
        size, offset = len(data), self._used
        if size > _PAGE // 2:
            lease, offset = self._new_lease(size), 0
        elif offset + size > _PAGE:
            lease, offset = self._new_lease(_PAGE), 0
            self._lease, self._used = lease, size + -size % _ALIGNMENT
        else:
            lease, self._used = self._lease, offset + size + -size % _ALIGNMENT
        pages = lease.pages
        (memoryview(lease).cast("B") if pages is None else pages)[offset : offset + size] = data
        return lease, offset


def tensor_in(lease: Any, offset: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a flat tensor on `size` bytes of the lease, which begin in its first page."""
    tensor = _from_buffer(lease, dtype=dtype, count=size // item_size(dtype), offset=offset)
    if (pages := lease.pages) is None:
        torch_private.keep_alive(lease, tensor.untyped_storage())
    else:
        pages.storage_ids.append(_storage_id_of(tensor))
    return tensor


def storage_on(lease: Any, offset: int, size: int) -> torch.UntypedStorage:
    return tensor_in(lease, offset, size, torch.uint8).untyped_storage()


def pages_of(storage: torch.UntypedStorage) -> Pages | None:
    """Find the mapping of ours that this storage was built on."""
    if storage.device.type != "cpu":
        return None
    reference = _by_address.get(storage.data_ptr() // _PAGE * _PAGE)
    pages = None if reference is None else reference()
    is_ours = pages is not None and torch_private.storage_identity(storage) in pages.storage_ids
    return pages if is_ours else None


def _share(storage: torch.UntypedStorage, torchs_own: Callable[[], Any]) -> Any:
    if (pages := pages_of(storage)) is None:
        return torchs_own()
    if pages.is_borrowed:
        return storage
    if not pages.can_be_shared:
        return torchs_own()
    pages.share()
    return storage


def _move(storage: torch.UntypedStorage, torchs_own: Callable[[], Any]) -> Any:
    """Let torch move a storage into shared memory, while earlier views of it keep their memory."""
    if (pages := pages_of(storage)) is not None:
        pages.was_left |= not pages.is_shared
        pages.retire()
        torch_private.keep_alive(pages, storage)
    return torchs_own()


def _is_shared(storage: torch.UntypedStorage, torchs_own: Callable[[], Any]) -> Any:
    if (pages := pages_of(storage)) is None:
        return torchs_own()
    return pages.is_borrowed or (pages.is_shared and pages.file is not None and not pages.was_left)


def _reduce(storage: torch.UntypedStorage, torchs_own: Callable[[], Any]) -> Any:
    if (pages := pages_of(storage)) is None:
        return torchs_own()
    if pages.is_borrowed and pages.file is None:
        return torch_private.reduce_storage(storage.clone())
    if not pages.can_be_shared:
        return torchs_own()
    # Under the `file_system` strategy the receiver may outlive this process, which hands out descriptors.
    if torch.multiprocessing.get_sharing_strategy() == "file_system" and not storage.is_shared():
        return torchs_own()
    if pages.file is None and threading.current_thread().daemon:
        return torch_private.reduce_storage(storage.clone())
    # The file is pickled as an object, so once however many storages lie in it.
    file = pages.share()
    return _rebuild, (file, pages.offset, len(pages), storage.data_ptr() - pages.address, storage.nbytes())


def _rebuild(file: File, offset: int, length: int, start: int, size: int) -> torch.UntypedStorage:
    pages = Pages.of_file(file.fileno(), length, offset)
    pages.borrow(file)
    return storage_on(pages.new_lease(), start, size)


torch_private.wrap_storage_sharing(_share, _move, _is_shared, _reduce)
