"""In a worker: account for all that a batch takes from outside the worker's own memory.

Only files that can be named are accounted for. After anything else the batch's inputs are unknown.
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

from ...system import memory, proc, sockets
from ...system.signal_handlers import suppress_faults
from ..state import kept_numbers
from ..state.inputs import Inputs, Stamp, stamp_of, writable_shared_mappings

_LISTINGS = {"os.listdir", "os.scandir"}
_BEYOND_FILES = {
    *("socket.connect", "socket.sendto", "sqlite3.connect"),
    *("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn"),
    *("os.rename", "os.remove", "os.link", "os.mkdir", "fcntl.flock", "fcntl.lockf"),
}
"""The audit events of asking another process, and of claiming something, which must not be done twice."""
_BYTES_READ_TWICE = 16 << 10
"""How much of a file may be read again after its header, as Pillow and numpy do."""
_BYTES_OF_OUR_OWN = 1 << 10
_SMALL_MAPPING = 16 << 20
"""The page tables of larger mappings, such as CUDA's pinned memory, take too long to read at each batch."""


class InputWatch:
    """The inputs of one worker's batches. Its hooks stay for as long as the process does."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._is_in_a_batch = False
        self._mappings = writable_shared_mappings()
        self._inherited = set(proc.descriptors(os.getppid()).values())
        self._held = self._open_files()
        self._dataset: kept_numbers.Look | None = None
        """What the dataset kept before some batch that was not the worker's first."""
        self._is_repeatable = False
        sys.addaudithook(self._on_event)
        for name in ("stat", "lstat", "access"):  # which raise no audit event
            setattr(os, name, self._noting(getattr(os, name)))

    def begin(self, is_first: bool) -> None:
        """Begin a batch. A worker's first may change the dataset, as by opening its files."""
        began = time.perf_counter()
        if not is_first and self._dataset is None:
            self._dataset = kept_numbers.look(self._roots, is_quick=True)
        self._files: dict[str, Stamp | None] = dict(self._held or {})
        self._is_known = self._held is not None
        self._explained_bytes = _BYTES_OF_OUR_OWN
        self._bytes_before = proc.bytes_read(os.getpid())
        self._seconds = time.perf_counter() - began
        self._is_in_a_batch = True

    def end(self) -> Inputs:
        self._is_in_a_batch, began = False, time.perf_counter()
        bytes_after = proc.bytes_read(os.getpid())
        self._held = self._open_files()
        for path, stamp in (self._held or {}).items():
            self._note(path, stamp)
        if self._held is None or self._has_read_unseen(bytes_after):
            self._is_known = False
        if memory.has_touched(os.getpid(), self._mappings):  # a fork begins with none of their pages
            self._is_known = False
        self._mappings = [each for each in self._mappings if each.end - each.start <= _SMALL_MAPPING]
        if self._dataset and not self._is_repeatable:
            self._is_repeatable = self.is_dataset_as_it_was()
            self._is_known &= self._is_repeatable
        seconds = self._seconds + time.perf_counter() - began
        return Inputs(self._files if self._is_known else None, self._is_repeatable, seconds)

    def _has_read_unseen(self, bytes_after: int | None) -> bool:
        """Say whether more was read than the known files hold, as when a native library opens another."""
        if bytes_after is None or self._bytes_before is None:
            return True
        return bytes_after - self._bytes_before > self._explained_bytes

    def is_dataset_as_it_was(self) -> bool:
        """Say whether loading has moved no counter, cursor or cache, so that a batch can be made again."""
        with suppress_faults():  # such as a table's values refusing to be compared
            return self._dataset == kept_numbers.look(self._roots, is_quick=True)
        return False

    def _open_files(self) -> dict[str, Stamp | None] | None:
        """Return the files that are open for reading, or None if the worker has connected to a server."""
        descriptors = proc.descriptors(os.getpid())
        for fd, name in descriptors.items():
            if name.startswith("socket:") and name not in self._inherited and sockets.peer_of(fd):
                return None
        files = proc.files_among(descriptors).items()
        return {path: stamp_of(fd) for fd, path in files if _may_be_read(fd, path)}

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_in_a_batch:
            return
        if event == "open":
            self._on_open(arguments[0], flags=arguments[2])
        elif event in _LISTINGS:
            self._note_path(arguments[0] or os.curdir)
        elif event in _BEYOND_FILES:
            self._is_known = False

    def _on_open(self, path: Any, flags: int) -> None:
        if flags & os.O_ACCMODE == os.O_RDONLY:
            self._note_path(path)
        elif not isinstance(path, int) and flags & (os.O_ACCMODE | os.O_APPEND) != os.O_WRONLY | os.O_APPEND:
            self._is_known = False  # it writes more than a log

    def _noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def noting(path: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._is_in_a_batch:
                self._note_path(path, is_only_asked_about=True)
            return function(path, *arguments, **keywords)

        return noting

    def _note_path(self, path: Any, is_only_asked_about: bool = False) -> None:
        with contextlib.suppress(TypeError, OSError):  # a descriptor, or an error that the call will raise
            name = os.fsdecode(path)
            name = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
            stamp = stamp_of(name)
            if not (is_only_asked_about and stamp and stat.S_ISDIR(stamp.mode)):  # as each parent is
                self._note(name, stamp, is_read=not is_only_asked_about)

    def _note(self, path: str, stamp: Stamp | None, is_read: bool = True) -> None:
        self._files.setdefault(path, stamp)
        if stamp and (stamp.is_too_new or stat.S_ISFIFO(stamp.mode)):
            self._is_known = False
        if stamp and is_read:
            self._explained_bytes += stamp.size + _BYTES_READ_TWICE


def _may_be_read(fd: int, path: str) -> bool:
    if fd <= 2 or path.endswith(" (deleted)"):
        return False
    return int(proc.descriptor_info(fd).get("flags", "0"), 8) & os.O_ACCMODE != os.O_WRONLY
