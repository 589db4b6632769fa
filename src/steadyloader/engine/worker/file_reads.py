"""In a worker: how the dataset reads the files that were opened before the fork."""

from __future__ import annotations

import os

from ...forksafety import offsets
from ...system import proc
from ..protocol import FilesMoved

_FILES_FOR_A_BATCH = 16
"""Look at the files after every batch if there are fewer than this, and otherwise after only some."""


class FileReads:
    """The moves that this worker makes in those files: its first two, and its first in each file."""

    def __init__(self, info_read: set[str]) -> None:
        self._info_read = info_read
        self._offsets: dict[str, int] = {}
        self._batches = self._told = 0
        self._bytes_before = proc.bytes_read(os.getpid()) if offsets.reopened else None

    def after_batch(self) -> FilesMoved | None:
        """Return a notice if the batch has made a move that the trainer should hear of."""
        self._batches += 1
        if not offsets.reopened or (self._told >= 2 and len(self._offsets) == len(offsets.reopened)):
            return None
        batches_between = len(offsets.reopened) // _FILES_FOR_A_BATCH + 1
        if self._batches % batches_between and self._batches.bit_count() > 1:
            return None
        now = offsets.moved()
        moved = {path: offset for path, offset in now.items() if offset != self._offsets.get(path)}
        if self._told >= 2:
            moved = {path: offset for path, offset in moved.items() if path not in self._offsets}
        self._offsets |= now
        if not moved:
            return None
        self._told += 1
        may_shard = bool(self._info_read & {"id", "dataset"})
        return FilesMoved(moved, self._told, may_shard, self._jumped_in(moved))

    def _jumped_in(self, moved: dict[str, int]) -> frozenset[str]:
        """Return the files in which this worker has gone back, or further than its reads would take it."""
        now = proc.bytes_read(os.getpid())
        starts = {file.path: file.offset for file in offsets.reopened}
        longest = float("inf")
        if now is not None and self._bytes_before is not None:
            longest = now - self._bytes_before
        steps = {path: offset - starts[path] for path, offset in moved.items() if offset >= 0}
        return frozenset(path for path, step in steps.items() if not 0 < step <= longest)
