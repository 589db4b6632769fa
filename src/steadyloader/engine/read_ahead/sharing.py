"""Find whether the workers use memory that the trainer can write, so that it matters when a sample is loaded.

The kernel knows, whoever holds that memory: a fork begins with no page of a shared mapping in its page table.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...system import libc, memory, proc

_NO_DATA = (
    f"/memfd:{libc.MEMORY_FILE_NAME}",
    *("/dev/shm/sem.", "/dev/shm/nccl-", "/dev/shm/cuda.shm.", "/dev/nvidia", "/dev/infiniband/"),
)
"""How the paths of the mappings begin that hold no data of the user's."""
_MOST_MAPPINGS, _MOST_BYTES = 16, 64 << 20
"""With more than this in a worker, a look before each batch would cost too much."""


class SharedMemory:
    """The mappings that the trainer can write, and that its workers have too."""

    def __init__(self) -> None:
        own = _shared_mappings(os.getpid())
        self._inodes = {mapping.inode for mapping in own if "w" in mapping.permissions}
        self._in_workers: dict[int, list[proc.Mapping]] = {}

    @property
    def exists(self) -> bool:
        return bool(self._inodes)

    def may_be_used_by(self, pids: Sequence[int]) -> bool:
        """Say whether any of those workers has touched it, or has too much of it to tell."""
        for pid in pids if self._inodes else ():
            if pid not in self._in_workers:
                self._in_workers[pid] = [each for each in _shared_mappings(pid) if each.inode in self._inodes]
            mappings = self._in_workers[pid]
            size = sum(mapping.end - mapping.start for mapping in mappings)
            if len(mappings) > _MOST_MAPPINGS or size > _MOST_BYTES or memory.has_touched(pid, mappings):
                return True
        return False


def _shared_mappings(pid: int) -> list[proc.Mapping]:
    return [mapping for mapping in proc.shared_mappings(pid) if not mapping.path.startswith(_NO_DATA)]
