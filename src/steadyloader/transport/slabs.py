"""Recycled blocks of shared memory: a worker owns them and lends them to the trainer.

Fresh shared memory costs a page fault for every 4 KB on each side, which is most of what makes torch's
loader slow. Reusing a slab avoids that, but the user may keep a batch, or any view of it, for ever. So
nothing is reused on a guess. On either side a slab is in use for as long as its *lease* lives: the buffer
object that tensors and arrays are built on. Views, `.numpy()`, DLPack and autograd all keep that object
alive, and its death is what returns the slab. A lease cannot be followed into another process, so a slab
that was leased during a fork, or that the user has shared, is never used again.
"""

from __future__ import annotations

import functools
import itertools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch

from ..system import file_size, libc
from ..system.platforms import at_fork
from . import pages, shared_storages
from .pages import PagePool, Pages, file_if_affordable, private_lease
from .shared_storages import Span

_MAX_UNSENT = 8
"""The most new slabs that may wait to be sent. Each holds a descriptor until the trainer has it."""
_MAX_MAPPED = 4096
"""The most slabs that the whole trainer maps, well under the kernel's limit of 65,530 mappings."""
_WORTH_A_MESSAGE = 2 << 20

Handle = Any
"""What goes with a message so that the trainer can map some memory: on Linux, a descriptor."""
News = tuple[list[tuple[int, int] | Span], list[int]]
"""What the trainer must map, in the order of the handles, and the ids of the slabs that it must unmap.

Each of the first is a new slab's (id, size), or the place of a storage that was already shared.
"""


class Slab:
    """One block of shared memory, mapped in this process."""

    def __init__(self, slab_id: int, mapping: Pages) -> None:
        self.id, self.mapping = slab_id, mapping
        self.size, self.address, mapping.is_slab = len(mapping), mapping.address, True


class OwnSlab(Slab):
    """A slab in the worker that made it."""

    def __init__(self, slab_id: int, mapping: Pages, handle: Handle) -> None:
        super().__init__(slab_id, mapping)
        self.unsent: Handle | None = handle
        self.last_used = 0
        self._lease: weakref.ref[Any] | None = None
        self._fork_events = pages.fork_events

    def new_lease(self) -> Any:
        lease = self.mapping.new_lease()
        self._lease = weakref.ref(lease)
        return lease

    @property
    def is_unsafe(self) -> bool:
        """Whether another process may be using this slab.

        A process that the dataset has forked may hold a lease of which this one knows nothing.
        """
        return self._fork_events != pages.fork_events or self.mapping.is_shared

    @property
    def is_free(self) -> bool:
        return not self.is_unsafe and (self._lease is None or self._lease() is None)


class SlabPool:
    """A worker's slabs, both those that it holds and those that it has lent. They are memory files."""

    carries_arrays = True

    def __init__(self, prefetch: int) -> None:
        self._ids = itertools.count()
        self._in_worker: dict[int, OwnSlab] = {}  # by address
        self._lent: dict[int, OwnSlab] = {}  # by id
        self._outgoing: list[OwnSlab] = []
        self._shared: list[tuple[Handle, Span]] = []
        self._batches = 0
        self._max_idle_batches = 2 * prefetch + 8
        self.look_for_returns: Callable[[], object] = lambda: None
        """A function that is called before a slab is made, which costs more than filling it several times."""

    def take(self, size: int) -> OwnSlab | None:
        """Return a free slab, or None if `ulimit -f` forbids its size.

        It stays free until it is leased or lent.
        """
        return self._find_free(size) or self._create(size)

    def take_if_cheap(self, size: int) -> OwnSlab | None:
        """Return a slab as `take` does, but None also if this batch has made many new slabs already."""
        if slab := self._find_free(size):
            return slab
        unsent = (s.unsent is not None for s in itertools.chain(self._in_worker.values(), self._outgoing))
        return self._create(size) if sum(unsent) < _MAX_UNSENT else None

    def _find_free(self, size: int) -> OwnSlab | None:
        if slab := self._best_fit(size):
            return slab
        self.look_for_returns()
        return self._best_fit(size)

    def _best_fit(self, size: int) -> OwnSlab | None:
        best = None
        for slab in self._in_worker.values():
            if size <= slab.size <= 2 * size + mmap.PAGESIZE and (best is None or slab.size < best.size):
                best = slab if slab.is_free else best
        if best is not None:
            best.last_used = self._batches
        return best

    def _create(self, size: int) -> OwnSlab | None:
        # Once sizes are seen to vary, rounding up by at most an eighth lets batches share slabs.
        varies = any(
            size / 2 < slab.size < size for slab in (*self._in_worker.values(), *self._lent.values())
        )
        step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0) if varies else 0)
        rounded = -(-size // step) * step
        if rounded > file_size.limit():
            return None
        slab = OwnSlab(next(self._ids), *self._new_memory(rounded))
        slab.last_used = self._batches
        self._in_worker[slab.address] = slab
        return slab

    def _new_memory(self, size: int) -> tuple[Pages, Handle]:
        fd = libc.memory_file(size)
        try:
            mapping = Pages.of_file(fd, size, populate=False)
            libc.populate_for_writing(mapping)
            return mapping, fd
        except BaseException:
            os.close(fd)
            raise

    def release(self, handle: Handle) -> None:
        """Free a handle that has been sent, or never will be."""
        os.close(handle)

    def starting_at(self, address: int) -> OwnSlab | None:
        """Return the slab at this address, unless the trainer or a process of the user's has it."""
        slab = self._in_worker.get(address)
        return None if slab is None or slab.mapping.is_shared else slab

    def lend(self, slab: OwnSlab) -> None:
        self._lent[slab.id] = self._in_worker.pop(slab.address)
        self._outgoing.append(slab)

    def can_pass_on(self, storage: torch.UntypedStorage) -> bool:
        return shared_storages.file_beneath(storage) is not None

    def pass_on(self, storage: torch.UntypedStorage) -> int:
        """Send a storage that was already shared with this batch. Returns its number among the batch's."""
        fd, span = cast(tuple[int, Span], shared_storages.file_beneath(storage))
        self._shared.append((os.dup(fd), span))  # the storage may be gone by then
        return len(self._shared) - 1

    @property
    def outgoing_bytes(self) -> int:
        total = 0
        for slab in self._outgoing:
            total += slab.size
        for _, span in self._shared:
            total += span.size
        return total

    def cancel_leases(self) -> None:
        """Take back what was lent for a batch that will not be sent after all."""
        self.take_back([slab.id for slab in self._outgoing])
        self._outgoing.clear()
        while self._shared:
            self.release(self._shared.pop()[0])

    def take_back(self, slab_ids: Iterable[int]) -> None:
        """Take back slabs that the trainer has let go of.

        An inverted id means that the slab must never be used again.
        """
        for slab_id in slab_ids:
            if slab_id < 0:
                del self._lent[~slab_id]
            else:
                slab = self._lent.pop(slab_id)
                slab.last_used = self._batches
                self._in_worker[slab.address] = slab

    def end_batch(self) -> tuple[News, list[Handle]]:
        """Return the news to send with this batch, and its handles for the caller to release."""
        self._batches += 1
        new: list[tuple[int, int] | Span] = []
        handles = []
        for slab in self._outgoing:
            if slab.unsent is not None:
                new.append((slab.id, slab.size))
                handles.append(slab.unsent)
                slab.unsent = None
        self._outgoing.clear()
        for handle, span in self._shared:
            new.append(span)
            handles.append(handle)
        self._shared.clear()
        return (new, self._trim()), handles

    def _trim(self) -> list[int]:
        """Give up idle slabs, or batches of varying size would gather them without bound."""
        oldest = self._batches - self._max_idle_batches
        idle = [slab for slab in self._in_worker.values() if slab.last_used < oldest or slab.is_unsafe]
        for slab in idle:
            del self._in_worker[slab.address]  # a lease keeps the memory itself alive
            if slab.unsent is not None:
                self.release(slab.unsent)
        return [slab.id for slab in idle if slab.unsent is None]


_mapped: dict[int, weakref.ref[Pages]] = {}
"""The slabs that the trainer has mapped, by their addresses."""
_array_leases: dict[int, Callable[[], Any]] = {}


def keep_from_forks(lease: Any) -> None:
    """Note a slab that holds arrays, so that a fork's writes to it do not reach the trainer.

    torch delivers arrays in private memory.
    """
    if lease.pages is None or not lease.pages.is_slab:
        return
    _array_leases[id(lease)] = weakref.ref(lease)
    if len(_array_leases) % 256 == 0:
        for key in [key for key, reference in list(_array_leases.items()) if reference() is None]:
            _array_leases.pop(key, None)


def _before_fork() -> None:
    leases = [
        lease for key in list(_array_leases) if (lease := _array_leases.pop(key, type(None))()) is not None
    ]
    for lease in leases:
        libc.make_private(libc.address_of(lease), len(lease))


at_fork(before=_before_fork)


class _LeaseRef(weakref.ref[Any]):
    """A weak reference to the trainer's lease on a slab."""

    __slots__ = ("fork_events", "slab_id")
    fork_events: int
    slab_id: int


class SlabLeases:
    """The trainer's mappings of one worker's slabs. One thread may take leases as another returns them."""

    def __init__(self, prefetch: int) -> None:
        self.slabs: dict[int, Slab] = {}
        self.small_parts = PagePool(uses_files=True)
        self.shared: list[torch.UntypedStorage] = []
        """The storages of the latest batch that were already shared, until it is unpacked."""
        self._leases: dict[int, _LeaseRef] = {}
        self._ended: deque[_LeaseRef] = deque()
        self._unused: deque[int] = deque()
        self._max_leases = 32 + 16 * prefetch
        self._batches_in_use = prefetch + 2
        self._most_per_batch = 0
        self.are_large = False
        """Whether slabs are worth a message of their own to return."""

    def update(self, news: News, handles: Sequence[Handle]) -> None:
        new, trimmed = news
        for slab_id in trimmed:
            del self.slabs[slab_id]
        self.shared = []
        for entry, handle in zip(new, handles, strict=True):
            if isinstance(entry, Span):
                self.shared.append(self._shared_storage(handle, entry))
                continue
            slab_id, size = entry
            slab = self.slabs[slab_id] = Slab(slab_id, self._mapping(handle, size))
            self.are_large |= size >= _WORTH_A_MESSAGE
            _mapped[slab.address] = weakref.ref(slab.mapping, functools.partial(_mapped.pop, slab.address))

    def _shared_storage(self, handle: Handle, span: Span) -> torch.UntypedStorage:
        return shared_storages.mapped(handle, span)

    def _mapping(self, handle: Handle, size: int) -> Pages:
        mapping = Pages.of_file(handle, size)
        mapping.file = file_if_affordable(functools.partial(os.dup, handle))
        return mapping

    def expect(self, slabs_in_batch: int) -> None:
        """Allow for batches of this many slabs, which need more leases before the user has kept any."""
        self._most_per_batch = max(self._most_per_batch, slabs_in_batch)

    def lease_or_copy(self, slab_id: int, size: int) -> Any:
        """Return a lease on the slab.

        When the user keeps very many, it is on a copy of the first `size` bytes instead.
        """
        slab = self.slabs[slab_id]
        allowed = max(self._max_leases, self._batches_in_use * self._most_per_batch)
        if len(self._leases) - len(self._ended) >= allowed or len(_mapped) > _MAX_MAPPED:
            lease = private_lease(size)
            libc.copy_memory(lease, slab.address, size)
            self.give_back(slab_id)
            return lease
        lease = slab.mapping.new_lease()
        # A callback written in Python would swallow a Ctrl-C that lands in it.
        reference = self._leases[slab_id] = _LeaseRef(lease, self._ended.append)
        reference.slab_id, reference.fork_events = slab_id, pages.fork_events
        return lease

    def give_back(self, slab_id: int) -> None:
        """Return a slab that was never leased, once all that is needed has been copied from it."""
        self._unused.append(slab_id)

    def returns(self) -> list[int]:
        """Return the ids of the slabs that are no longer in use, for `SlabPool.take_back`."""
        returned = []
        while self._unused:
            returned.append(self._unused.popleft())
        while self._ended:
            reference = self._ended.popleft()
            del self._leases[reference.slab_id]
            if (
                reference.fork_events == pages.fork_events
                and not self.slabs[reference.slab_id].mapping.is_shared
            ):
                returned.append(reference.slab_id)
            else:  # another process may still be reading that batch
                del self.slabs[reference.slab_id]
                returned.append(~reference.slab_id)
        return returned

    def close(self) -> None:
        """Unmap all but the leased slabs, each of which goes with its lease."""
        self.slabs.clear()
        self.shared = []
        self.small_parts.close()
        self._leases.clear()
