"""What a batch was made from, so that the trainer can tell later whether it would still be the same."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

from ...system import libc, proc

_NO_DATA = (
    f"/memfd:{libc.MEMORY_FILE_NAME}",
    *("/dev/shm/sem.", "/dev/shm/nccl-", "/dev/shm/cuda.shm.", "/dev/nvidia", "/dev/infiniband/"),
)
"""How the paths of the mappings begin that hold no data of the user's."""


class Stamp(NamedTuple):
    """What tells one version of a file or a folder from another."""

    mode: int
    inode: int
    size: int
    changed_at: int


def stamp_of(file: str | int, follow_symlinks: bool = True) -> Stamp | None:
    """Return the stamp of a path or a descriptor, or None if there is no such file."""
    try:
        status = os.stat(file, follow_symlinks=follow_symlinks)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns)


def shallow_stamp_of(path: str) -> Stamp | None:
    """Return the stamp of a path that is not opened. That of a folder leaves out what the folder holds."""
    stamp = stamp_of(path) or stamp_of(path, follow_symlinks=False)
    return stamp._replace(size=0, changed_at=0) if stamp and stat.S_ISDIR(stamp.mode) else stamp


class Inputs(NamedTuple):
    """A worker's notice of what lay outside its own memory, and went into a batch."""

    read: dict[str, Stamp | None]
    """Each file and listed folder, as it was just before it was read."""
    looked_for: dict[str, Stamp | None]
    """The `shallow_stamp_of` each path."""
    is_complete: bool
    """Whether the batch has used and changed nothing else outside."""
    is_repeatable: bool
    """Whether a new worker could go on from here, and show it by making this batch again."""
    has_used_shared_memory: bool
    seconds: float
    """What it cost the worker to find this out."""

    def changed(self) -> str | None:
        """Name an input that may no longer be what it was, if there is one."""
        if self.has_used_shared_memory:
            return "shared memory"
        for path, stamp in self.read.items():
            if stamp_of(path) != stamp:
                return repr(path)
        for path, stamp in self.looked_for.items():
            if shallow_stamp_of(path) != stamp:
                return repr(path)
        return None


def writable_shared_mappings() -> list[proc.Mapping]:
    """Return the memory that this process shares with others, and that may hold the user's data."""
    mappings = proc.shared_mappings(os.getpid())
    return [each for each in mappings if "w" in each.permissions and not each.path.startswith(_NO_DATA)]
