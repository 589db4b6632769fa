"""In a worker: account for all that a batch takes from outside the worker's own memory.

Only files that can be named are accounted for. After anything else, the batch may not be repeatable.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from ...system import memory, proc, sockets
from ...system.signal_handlers import suppress_faults
from ..state.dataset_changes import DatasetChanges
from ..state.inputs import Inputs, Stamp, shallow_stamp_of, stamp_of, writable_shared_mappings
from .native_code import UnknownCode

_LISTINGS = {"os.listdir", "os.scandir"}
_BEYOND_FILES = {
    *("socket.connect", "socket.sendto", "sqlite3.connect"),
    *("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn"),
    *("os.rename", "os.remove", "os.link", "os.mkdir", "fcntl.flock", "fcntl.lockf"),
}
"""The audit events of asking another process, and of claiming something, which must not be done twice."""
_EVENTS = {"open", *_LISTINGS, *_BEYOND_FILES}
_BYTES_READ_TWICE = 16 << 10
"""How much of a file may be read again after its header, as Pillow and numpy do."""
_BYTES_OF_OUR_OWN = 1 << 10
_SMALL_MAPPING = 16 << 20
"""The page tables of larger mappings, such as CUDA's pinned memory, take too long to read at each batch."""


class InputWatch:
    """The inputs of one worker's batches. Its hooks stay for as long as the process does."""

    def __init__(self, roots: dict[str, Any]) -> None:
        """A batch is repeatable only if the objects under `roots` stay as they were."""
        self._roots = roots
        self._dataset: DatasetChanges | None = None
        self._has_changed_the_dataset = False
        self._logs: set[str] = set()
        """The files that this worker only writes to."""
        self._is_in_a_batch = False
        self._mappings = writable_shared_mappings()
        self._inherited = set(proc.descriptors(os.getppid()).values())
        self._held = self._open_files()
        self._unknown_code = UnknownCode()
        self._install_hooks()

    def begin(self, is_first: bool) -> None:
        """Start a batch's account. A worker's first batch may change the dataset, as by opening its files."""
        if not (self._dataset or is_first):
            self._look_at_the_dataset()
        self._read: dict[str, Stamp | None] = {}
        self._looked_for: dict[str, Stamp | None] = {}
        self._is_repeatable = True
        self._explained_bytes = _BYTES_OF_OUR_OWN
        self._bytes_before = proc.bytes_read(os.getpid())
        self._is_in_a_batch = True

    def end(self) -> Inputs:
        self._is_in_a_batch, began = False, time.perf_counter()
        bytes_after = proc.bytes_read(os.getpid())
        held_before, self._held = self._held, self._open_files()
        if held_before is None or self._held is None:
            self._is_repeatable = False
        else:
            for path, stamp in (self._held | held_before).items():
                self._note_read(path, stamp)
        has_used_shared_memory = memory.has_touched(os.getpid(), self._mappings)  # a fork begins without
        self._mappings = [each for each in self._mappings if each.end - each.start <= _SMALL_MAPPING]
        if self._dataset:
            self._look_at_the_dataset()

        read = self._read
        looked_for = {path: stamp for path, stamp in self._looked_for.items() if path not in self._logs}
        has_changed_nothing = self._is_repeatable and not self._has_changed_the_dataset
        if has_changed_nothing and not self._may_have_read_unseen(bytes_after):
            return Inputs(read, looked_for, True, has_used_shared_memory, time.perf_counter() - began)
        # What has changed already may be this batch's own doing.
        read = {path: stamp for path, stamp in read.items() if stamp == stamp_of(path)}
        looked_for = {path: stamp for path, stamp in looked_for.items() if stamp == shallow_stamp_of(path)}
        return Inputs(read, looked_for, False, has_used_shared_memory, time.perf_counter() - began)

    def _may_have_read_unseen(self, bytes_after: int | None) -> bool:
        """Say whether an unknown library has run, or more was read than the known files hold."""
        if bytes_after is None or self._bytes_before is None:
            return True
        return bytes_after - self._bytes_before > self._explained_bytes or self._unknown_code.has_run()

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
        """Return the files that are open for reading.

        Return None if the worker has connected to a server, or holds a file that is edited in place.
        """
        descriptors, stamps = proc.descriptors(os.getpid()), {}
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
        if not (self._is_in_a_batch and event in _EVENTS):
            return
        if sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):  # code is no input
            if event == "open" and (stamp := stamp_of(arguments[0])):
                self._explained_bytes += stamp.size
        elif event == "open":
            self._on_open(arguments[0], flags=arguments[2])
        elif event in _LISTINGS:
            self._note_path(arguments[0] or os.curdir, is_read=True)
        else:
            self._is_repeatable = False

    def _on_open(self, path: Any, flags: int) -> None:
        if flags & os.O_ACCMODE == os.O_RDONLY:
            self._note_path(path, is_read=True)
        elif not isinstance(path, int) and flags & (os.O_ACCMODE | os.O_APPEND) != os.O_WRONLY | os.O_APPEND:
            self._is_repeatable = False  # it writes more than a log

    def _install_hooks(self) -> None:
        """Listen to the audit events, and wrap the functions that take a path and raise none."""
        sys.addaudithook(self._on_event)
        for function in (os.stat, os.lstat, os.access):
            noting = self._noting(function, "path", is_read=False)
            noting.__module__ = "os"  # where pickle is to find it
            setattr(os, function.__name__, noting)
            for name in ("dir_fd", "fd", "follow_symlinks", "effective_ids"):
                if function in (functions := getattr(os, f"supports_{name}")):
                    functions.add(noting)
        storage: Any = torch.UntypedStorage
        storage.from_file = staticmethod(self._noting(storage.from_file, "filename", is_read=True))
        torch.from_file = self._noting(torch.from_file, "filename", is_read=True)

    def _noting(self, function: Callable[..., Any], keyword: str, is_read: bool) -> Callable[..., Any]:
        """Wrap a function so that it notes its path, which comes first or under that keyword."""

        @functools.wraps(function)
        def noting(*arguments: Any, **keywords: Any) -> Any:
            if self._is_in_a_batch:
                self._note_path(arguments[0] if arguments else keywords.get(keyword), is_read)
            return function(*arguments, **keywords)

        return noting

    def _note_path(self, path: Any, is_read: bool) -> None:
        with contextlib.suppress(TypeError, OSError):  # a descriptor, or an error that the call will raise
            name = os.fsdecode(path)
            name = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
            if not proc.is_data(name):
                self._explained_bytes += _BYTES_READ_TWICE
            elif is_read:
                self._note_read(name, stamp_of(name))
            else:
                self._looked_for[name] = shallow_stamp_of(name)

    def _note_read(self, path: str, stamp: Stamp | None) -> None:
        """Keep a path's latest stamp, since a dataset may have waited for the file."""
        self._read[path] = stamp
        if stamp:
            self._explained_bytes += stamp.size + _BYTES_READ_TWICE
            self._is_repeatable &= not stat.S_ISFIFO(stamp.mode)
