"""A temporary file that a child process can be given on any system, and that goes with its last user."""

from __future__ import annotations

import io
import os
import tempfile
from multiprocessing import reduction
from typing import Any

from .platforms import IS_WINDOWS


class SharedFile:
    """An unbuffered file, which pickles as an argument of `Process`."""

    def __init__(self, file: Any = None) -> None:
        self.file: Any = file or tempfile.TemporaryFile(prefix="steadyloader-", buffering=0)  # noqa: SIM115

    def fileno(self) -> int:
        return int(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if IS_WINDOWS:
            return _open_by_name, (self.file.name,)
        return _adopt, (reduction.DupFd(self.fileno()),)


def _open_by_name(name: str) -> SharedFile:
    flags = os.O_RDWR | os.O_BINARY | os.O_TEMPORARY  # type: ignore[attr-defined]
    return SharedFile(io.FileIO(os.open(name, flags), "r+"))


def _adopt(duplicate: Any) -> SharedFile:
    fd = duplicate.detach()
    os.set_inheritable(fd, False)
    return SharedFile(io.FileIO(fd, "r+"))
