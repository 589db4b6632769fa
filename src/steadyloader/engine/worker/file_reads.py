"""In a worker: how the dataset reads the files that were opened before the fork."""

from __future__ import annotations

import os

from ...forksafety import offsets
from ...system import proc
from ..protocol import FilesMoved

_CHECKED_AFTER_EVERY_BATCH = 16


class FileReads:
    """The first two moves that this worker makes in those files."""

    def __init__(self, info_read: set[str]) -> None:
        self._info_read = info_read
        self._offsets: dict[str, int] = {}
        self._moves_to_tell = 2 if offsets.reopened else 0
        self._batches = 0
        self._bytes_before = proc.bytes_read(os.getpid()) if offsets.reopened else None

    def after_batch(self) -> FilesMoved | None:
        self._batches += 1
        is_due = len(offsets.reopened) <= _CHECKED_AFTER_EVERY_BATCH or self._batches.bit_count() == 1
        if not (self._moves_to_tell and is_due) or (now := offsets.moved()) == self._offsets:
            return None
        moved = {path: offset for path, offset in now.items() if offset != self._offsets.get(path)}
        self._offsets, self._moves_to_tell = now, self._moves_to_tell - 1
        may_shard = bool(self._info_read & {"id", "dataset"})
        return FilesMoved(moved, self._moves_to_tell == 1, may_shard, self._has_jumped())

    def _has_jumped(self) -> bool:
        now, starts = proc.bytes_read(os.getpid()), {file.path: file.offset for file in offsets.reopened}
        longest = float("inf") if now is None or self._bytes_before is None else now - self._bytes_before
        steps = [offset - starts[path] for path, offset in self._offsets.items() if offset >= 0]
        return bool(steps) and not any(0 < step <= longest for step in steps)
