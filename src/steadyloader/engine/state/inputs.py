"""What a batch was made from, so that the trainer can tell later whether it would still be the same."""

from __future__ import annotations

import os
from typing import NamedTuple

from ...system import libc, proc

_NO_DATA = (
    f"/memfd:{libc.MEMORY_FILE_NAME}",
    *("/dev/shm/sem.", "/dev/shm/nccl-", "/dev/shm/cuda.shm.", "/dev/nvidia", "/dev/infiniband/"),
)
"""How the paths of the mappings begin that hold no data of the user's."""

_stat = os.stat
"""The function itself, which a worker wraps."""


class Stamp(NamedTuple):
    """What tells one version of a file or a folder from another."""

    mode: int
    inode: int
    size: int
    changed_at: int


def stamp_of(file: str | int) -> Stamp | None:
    """Return the stamp of a path or a descriptor, or None if there is no such file."""
    try:
        status = _stat(file)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns)


class Inputs(NamedTuple):
    """A worker's notice of what lay outside its own memory, and went into a batch."""

    files: dict[str, Stamp | None]
    """Each file and listed folder, as it was just before it was read or looked for."""
    folders: dict[str, int]
    """The inode of each folder that was only looked for."""
    is_complete: bool
    """Whether the batch has used nothing else. If it has, none is listed: it must not be made twice."""
    has_used_shared_memory: bool
    seconds: float
    """What it cost the worker to find this out."""

    def may_have_changed(self) -> bool:
        if self.has_used_shared_memory:
            return True
        if any(stamp_of(path) != stamp for path, stamp in self.files.items()):
            return True
        return any(not (now := stamp_of(path)) or now.inode != inode for path, inode in self.folders.items())


def writable_shared_mappings() -> list[proc.Mapping]:
    """Return the memory that this process shares with others, and that may hold the user's data."""
    mappings = proc.shared_mappings(os.getpid())
    return [each for each in mappings if "w" in each.permissions and not each.path.startswith(_NO_DATA)]
