"""What a batch was made from, so that the trainer can tell later whether it would still be the same."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from ...system import libc, proc

_NO_DATA = (
    f"/memfd:{libc.MEMORY_FILE_NAME}",
    *("/dev/shm/sem.", "/dev/shm/nccl-", "/dev/shm/cuda.shm.", "/dev/nvidia", "/dev/infiniband/"),
)
"""How the paths of the mappings begin that hold no data of the user's."""
_SECOND = 10**9
_CLOCK_TICK = _SECOND // 50
"""The longest that the kernel's clock for files stands still, with a margin."""

_stat = os.stat
"""The function itself, which a worker wraps."""


class Stamp(NamedTuple):
    """What tells one version of a file or a folder from another."""

    mode: int
    inode: int
    size: int
    changed_at: int

    @property
    def is_too_new(self) -> bool:
        """Say whether a change made now could get the same time. Some file systems count whole seconds."""
        granularity = _CLOCK_TICK if self.changed_at % _SECOND else 2 * _SECOND
        return abs(time.time_ns() - self.changed_at) < granularity


def stamp_of(file: str | int) -> Stamp | None:
    """Return the stamp of a path or a descriptor, or None if there is no such file."""
    try:
        status = _stat(file)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns)


class Inputs(NamedTuple):
    """A worker's notice of what lay outside its own memory, and went into a batch."""

    files: dict[str, Stamp | None] | None
    """Each file as it was before it was read. None if the batch may depend on anything else too."""
    is_repeatable: bool
    """Whether this worker has seen a batch leave the dataset as it was."""
    seconds: float
    """What it cost the worker to find this out."""

    def are_unchanged(self) -> bool:
        return self.files is not None and all(stamp_of(path) == was for path, was in self.files.items())


def writable_shared_mappings() -> list[proc.Mapping]:
    """Return the memory that this process shares with others, and that may hold the user's data."""
    mappings = proc.shared_mappings(os.getpid())
    return [each for each in mappings if "w" in each.permissions and not each.path.startswith(_NO_DATA)]
