"""The shared memory in which a trainer shows how its loaders are doing: the layout, and the writer's side.

A process has one memory file, with a page for each of its loaders' latest epochs. Others open it through the
process's descriptor. So it can be read while the trainer is stuck, only by the same user, and it is gone
when the trainer is. One descriptor serves any number of loaders.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import threading
import weakref
from collections import deque
from typing import Any

from ..system import libc
from ..system.close_on_fork import close_on_fork, no_forks
from ..system.platforms import IS_LINUX
from . import progress, recipe_ring

NAME = "steadyloader-status"
VERSION = 1
HEADER = struct.Struct("qqq")
"""The version, the pid, and how many pages have been begun."""

SERIAL, STATE, SINCE, BEGAN, ENDING, EPOCH, BATCHES, ALL_BATCHES, INCIDENTS, THREAD = range(10)
WAITED, FIRST_WAIT, LAST_WAIT = range(10, 13)
"""The cells for seconds in `iter()` and `next()`: all, before the first batch, and after the last."""
IS_FORGOTTEN = 13
"""Whether its loader is gone, or has begun another epoch."""
TEXT_LENGTH, WORKERS = 14, 15
"""WORKERS is one more than the highest id that has had a process."""
BUSY, RECEIVING, BLOCKED = range(3)
"""The values of STATE: outside the loader; inside it; inside it and waiting for a worker."""
OPEN, EXHAUSTED, DROPPED = range(3)
"""The values of ENDING."""

PAGES, MOST_WORKERS = 128, 1024
TEXT_AT, PIDS_AT, PROGRESS_AT = 128, 4096, 4096 + 4 * MOST_WORKERS
PAGE_SIZE = PROGRESS_AT + progress.SIZE
FIRST_PAGE_AT = 4096
RING_AT = FIRST_PAGE_AT + PAGES * PAGE_SIZE
FILE_SIZE = RING_AT + recipe_ring.SIZE


class StatusFile:
    """This process's file. Only the parts that are written take memory."""

    fd = -1
    _latest: weakref.ref[StatusFile] | None = None
    is_wanted = IS_LINUX
    """Whether this process shows its loaders. A worker does not, though its dataset may have a loader."""

    def __init__(self) -> None:
        self.fd = libc.memory_file(FILE_SIZE, NAME)
        self._inode, self.pid = os.fstat(self.fd).st_ino, os.getpid()
        self.memory = memoryview(libc.map_shared(self.fd, FILE_SIZE, populate=False))
        self.free, self._begun = deque(range(PAGES)), 0
        """The longest unused first, so that a reader finds epochs that have just ended."""
        self.ring = recipe_ring.RecipeRing(self.memory[RING_AT:])
        HEADER.pack_into(self.memory, 0, VERSION, self.pid, 0)

    @classmethod
    def own(cls) -> StatusFile:
        """Return this process's file, making it if need be.

        It lasts for as long as something refers to it.
        """
        with no_forks:
            file = cls._latest() if cls._latest else None
            if file is None or file.pid != os.getpid():
                file = close_on_fork(StatusFile())
                cls._latest = weakref.ref(file)
            return file

    def publish(self, cells: memoryview[float]) -> None:
        with no_forks:
            cells[SERIAL] = self._begun = self._begun + 1
            HEADER.pack_into(self.memory, 0, VERSION, self.pid, self._begun)

    def close(self) -> None:
        """Let go of the file in a fork, whose copies of the iterators must not write in its pages."""
        libc.map_zeros_over(libc.address_of(self.memory), FILE_SIZE)
        self.__del__()

    def __del__(self, suppress: Any = contextlib.suppress) -> None:
        fd, self.fd = self.fd, -1
        with suppress(Exception):  # the interpreter may be half gone
            if os.fstat(fd).st_ino == self._inode:  # a script may close all descriptors, and open others
                os.close(fd)


class StatusPage:
    """One epoch of one loader. Where no shared page can be had, it is private memory."""

    _file: StatusFile | None = None

    def __init__(self, description: dict[str, Any]) -> None:
        memory = None
        with contextlib.suppress(OSError, IndexError):
            if StatusFile.is_wanted:
                file = StatusFile.own()
                self._number, self._file = file.free.popleft(), file
                memory = file.memory[FIRST_PAGE_AT + self._number * PAGE_SIZE :][:PAGE_SIZE]
        memory = memory or memoryview(bytearray(PAGE_SIZE))
        memory[:TEXT_AT] = bytes(TEXT_AT)
        self.cells = memory[:TEXT_AT].cast("d")
        self._pids = memory[PIDS_AT:PROGRESS_AT].cast("i")
        self._progress = memory[PROGRESS_AT:]
        if len(text := json.dumps(description).encode()) <= PIDS_AT - TEXT_AT:
            memory[TEXT_AT : TEXT_AT + len(text)] = text
            self.cells[TEXT_LENGTH] = len(text)

    def publish(self) -> None:
        if self._file:
            self._file.publish(self.cells)

    def show_worker(self, worker_id: int, pid: int) -> None:
        """Write a worker's pid, or 0 when it has no process."""
        if worker_id < MOST_WORKERS:
            for unused in range(int(self.cells[WORKERS]), worker_id):
                self._pids[unused] = 0
            self._pids[worker_id] = pid
            self.cells[WORKERS] = max(self.cells[WORKERS], worker_id + 1)

    def own_progress(self) -> progress.Progress:
        """Return a cleared progress page for a loader that has no workers."""
        self._progress[:4096] = bytes(4096)
        return progress.Progress(self._progress)

    def show_thread(self, is_loading: bool) -> None:
        self.cells[THREAD] = threading.get_native_id() if is_loading else 0

    def drop(self, ending: int = ENDING, dropped: int = DROPPED) -> None:
        """Note that no more batches will be asked for. The defaults outlast the module's names at exit."""
        self.cells[ending] = self.cells[ending] or dropped

    def __del__(self, is_forgotten: int = IS_FORGOTTEN) -> None:
        if self._file:
            self.drop()
            self.cells[is_forgotten] = 1
            self._file.free.append(self._number)
