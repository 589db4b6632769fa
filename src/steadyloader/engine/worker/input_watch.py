"""In a worker: account for all that a batch takes from outside the worker's own memory.

Only files that can be named are accounted for. An early batch is stopped before whatever else Python sees.
"""

from __future__ import annotations

import contextlib
import os
import random
import re
import stat
import sys
import time
import types
from collections.abc import Callable
from typing import Any

from ... import torch_private
from ...system import libc, memory, proc, sockets
from ...system.signal_handlers import suppress_faults
from ..state.dataset_changes import DatasetChanges
from ..state.inputs import Inputs, Stamp, shallow_stamp_of, stamp_of, writable_shared_mappings
from . import path_lookups
from .native_code import UnknownCode

_LISTINGS = {"os.listdir", "os.scandir", "os.walk", "os.fwalk"}
_EVENTS = (
    "open",
    "os.",
    "socket.connect",
    "socket.sendto",
    "sqlite3.connect",
    "subprocess.",
    "ctypes.dlsym",
    "fcntl.flock",
    "fcntl.lockf",
)
"""How the names begin of the audit events that reach outside. All but reading must not be done twice."""
_BYTES_READ_TWICE = 16 << 10
"""How much of a file may be read again after its header, as Pillow and numpy do."""
_BYTES_OF_OUR_OWN = 1 << 10
_NO_INPUT = re.compile(r"/(lib|share)/locale/|/gconv/| \(deleted\)$")
_SMALL_MAPPING = 16 << 20
"""The page tables of larger mappings, such as CUDA's pinned memory, take too long to read at each batch."""


class InputWatch:
    """The inputs of one worker's batches. Its hooks stay for as long as the process does."""

    def __init__(self, roots: dict[str, Any]) -> None:
        """`roots` has the objects in which a change is one of the dataset."""
        self._roots = roots
        self._dataset: DatasetChanges | None = None
        self._has_changed_the_dataset = self._is_unseeded = False
        self._logs: set[str] = set()
        """The files that this worker only writes to."""
        self._is_in_a_batch = False
        self._mappings = writable_shared_mappings()
        self._inherited = set(proc.descriptors(os.getppid()).values())
        self._mapped_files = _mapped_files()
        self._held = self._open_files()
        sys.addaudithook(self._on_event)
        random._urandom = self._urandom  # type: ignore[attr-defined]
        self._hears_every_lookup = path_lookups.listen(self._on_lookup)
        torch_private.before_opening_by_name(self._before_losing_track)
        self._look_at_the_dataset()  # with the wrappers in place
        self._unknown_code = UnknownCode(self._before_losing_track)

    def begin(self, stop: Callable[[], None] | None) -> None:
        """Start a batch's account. `stop` is called before anything that the account could not hold."""
        self._stop = stop
        self._read: dict[str, Stamp | None] = {}
        self._looked_for: dict[str, Stamp | None] = {}
        self._is_complete = self._hears_every_lookup
        self._explained_bytes = _BYTES_OF_OUR_OWN
        self._bytes_before = proc.bytes_read(os.getpid())
        self._note_held_files()
        self._is_in_a_batch = True

    def pause(self) -> None:
        """Note and stop nothing more, until the next batch begins."""
        self._is_in_a_batch = False

    def end(self) -> Inputs:
        self.pause()
        began = time.perf_counter()
        bytes_after = proc.bytes_read(os.getpid())
        self._held = self._open_files()
        self._note_held_files()
        has_used_shared_memory = memory.has_touched(os.getpid(), self._mappings)  # a fork begins without
        self._mappings = [each for each in self._mappings if each.end - each.start <= _SMALL_MAPPING]
        self._look_at_the_dataset()

        read, looked_for = self._read.copy(), self._looked_for.copy()  # another thread may be adding one
        return Inputs(
            read,
            {path: stamp for path, stamp in looked_for.items() if path not in self._logs},
            self._is_complete and not self._may_have_read_unseen(bytes_after),
            not (self._has_changed_the_dataset or self._is_unseeded),
            has_used_shared_memory,
            time.perf_counter() - began,
        )

    def _note_held_files(self) -> None:
        self._is_complete &= self._held is not None
        for path, stamp in (self._held or {}).items():
            if path not in self._read:
                self._note_open(path, stamp)

    def _may_have_read_unseen(self, bytes_after: int | None) -> bool:
        """Say whether an unknown library has run by now, or the batch read more than its known files hold."""
        if self._unknown_code.has_run():
            return True
        if bytes_after is None or self._bytes_before is None:
            return True
        return bytes_after - self._bytes_before > self._explained_bytes

    def _look_at_the_dataset(self) -> None:
        """Find whether this worker has come to keep something that a new one would lack."""
        if self._has_changed_the_dataset:
            return
        self._has_changed_the_dataset = True
        with suppress_faults():  # such as another thread changing a container under the walk
            if self._dataset is None:
                self._dataset = DatasetChanges(self._roots, is_quick=True)
            elif self._dataset.edited(with_growth=True):
                return
            self._has_changed_the_dataset = False

    def _open_files(self) -> dict[str, Stamp | None] | None:
        """Return the files that are mapped, or open for reading.

        Return None if the worker has connected to a server, or holds a file that is edited in place.
        """
        descriptors = proc.descriptors(os.getpid())
        stamps = {path: stamp_of(path) for path in self._mapped_files}
        for fd, name in descriptors.items():
            if name.startswith("socket:") and name not in self._inherited and sockets.peer_of(fd):
                return None
        for fd, path in proc.files_among(descriptors).items():
            if fd <= 2 or path.endswith(" (deleted)"):
                continue
            flags = int(proc.descriptor_info(fd).get("flags", "0"), 8)
            if flags & os.O_ACCMODE == os.O_RDONLY:
                stamps[path] = stamp_of(fd)
            elif flags & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR:
                return None
            else:
                self._logs.add(path)
        return stamps

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not (self._is_in_a_batch and event.startswith(_EVENTS)):
            return
        if _is_for_the_import_cache(event, arguments, sys._getframe(1)):
            if event == "open" and (stamp := stamp_of(arguments[0])):
                self._explained_bytes += stamp.size
        elif event == "open":
            self._on_open(arguments[0], flags=arguments[2])
        elif event in _LISTINGS:
            if name := self._name_of(arguments[0] or os.curdir):
                self._read.setdefault(name, stamp_of(name))
        elif not _is_for_a_new_slab(event, arguments):
            self._before_losing_track()

    def _on_open(self, path: Any, flags: int) -> None:
        if flags & os.O_ACCMODE == os.O_RDONLY:
            if name := self._name_of(path):
                self._note_open(name, stamp_of(name))
        elif not isinstance(path, int) and flags & (os.O_ACCMODE | os.O_APPEND) != os.O_WRONLY | os.O_APPEND:
            self._before_losing_track()  # it writes more than a log

    def _on_lookup(self, path: Any, sees_times: bool) -> None:
        if not (self._is_in_a_batch and (name := self._name_of(path))) or name.endswith("/__pycache__"):
            return
        if name not in self._looked_for:
            self._looked_for[name] = shallow_stamp_of(name)
        stamp = self._looked_for[name]
        if sees_times and stamp and stat.S_ISDIR(stamp.mode):  # which change with what it holds
            self._read.setdefault(name, stamp_of(name))

    def _urandom(self, size: int) -> bytes:
        """Stand in for the source of `secrets`, from which numpy's unseeded generators begin."""
        self._is_unseeded = True
        return os.urandom(size)

    def _name_of(self, path: Any) -> str | None:
        """Return a file's absolute path, or None for a descriptor or for one of the kernel's files."""
        with contextlib.suppress(TypeError, OSError):  # a descriptor, or an error that the call will raise
            name = os.fsdecode(path)
            name = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
            if proc.is_data(name):
                return name
            self._explained_bytes += _BYTES_READ_TWICE
        return None

    def _note_open(self, path: str, stamp: Stamp | None) -> None:
        self._read.setdefault(path, stamp)
        if stamp:
            self._explained_bytes += stamp.size + _BYTES_READ_TWICE
            if not stat.S_ISREG(stamp.mode):  # a pipe, or a folder whose descriptor opens other files
                self._before_losing_track()

    def _before_losing_track(self) -> None:
        self._is_complete = False  # first, since another thread may be ending the batch
        if self._is_in_a_batch and self._stop:
            self._stop()


def _is_for_the_import_cache(event: str, arguments: tuple[Any, ...], caller: types.FrameType) -> bool:
    """Say whether importlib is listing a folder, or using bytecode. A module's source is an input."""
    if not caller.f_code.co_filename.startswith("<frozen importlib"):
        return False
    return event != "open" or ".pyc" in str(arguments[0])


def _is_for_a_new_slab(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "ctypes.dlsym":
        return libc.is_ours(arguments[0])
    return event == "os.truncate" and isinstance(arguments[0], int)


def _mapped_files() -> set[str]:
    """Return the files that this process maps for their data. It may have closed their descriptors."""
    mappings = proc.mappings(os.getpid())
    paths = {each.path for each in mappings} - {each.path for each in mappings if "x" in each.permissions}
    paths -= {each.path for each in mappings if each.permissions == "rw-s"}  # which is shared memory
    return {path for path in paths if proc.is_data(path) and not _NO_INPUT.search(path)}
