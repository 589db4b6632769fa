"""Give a forked worker its own offset in each file that was opened for reading before the fork.

With one offset between them, workers move it under each other and read wrong data without an error.
A file that is also open for writing stays shared, as in torch. So do all files of a loader's only worker,
which may be meant to read on from one epoch to the next.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Callable
from typing import NamedTuple

from ..report.console import warn
from ..report.redaction import printable
from ..system import kernel, proc
from ..system.platforms import IS_LINUX

if IS_LINUX:
    import fcntl

_FEW_FILES = 32
"""With more files than this, it is quicker to list all the machine's locks than to ask about each."""


class OpenFile(NamedTuple):
    """A file that the trainer has open for reading, with its offset at the fork."""

    fd: int
    offset: int
    path: str


def files_to_reopen(descriptors: dict[int, str]) -> list[OpenFile]:
    """Return the files that are open for reading, with their offsets.

    Call it in the trainer just before the fork: afterwards the trainer may read on.
    """
    kernel.offers()  # once here, not in each worker
    found = []
    for fd, path in proc.files_among(descriptors).items():
        try:
            if fd > 2 and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                found.append(OpenFile(fd, os.lseek(fd, 0, os.SEEK_CUR), path))
        except OSError:
            continue
    return found


def _may_hold_a_lock(fd: int) -> bool:
    """Say whether a lock may be held through this descriptor.

    A lock belongs to the open file: through a new one, the worker would wait for the trainer's.
    """
    if kernel.offers().file_locks:
        return proc.holds_a_lock(fd)
    with open(proc.descriptor_path(fd), "rb", buffering=0) as again:
        for _ in range(5):  # another worker may be trying the same
            try:
                fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.002)
                continue
            except OSError:  # this file system has no such locks
                pass
            return False
    return True


def can_be_reopened(fd: int, is_locked: Callable[[int], bool] = lambda inode: True) -> bool:
    """Say whether this is a regular file that is open for reading and holds no lock.

    `is_locked` may rule out that anyone holds a lock on the file.
    """
    try:
        is_for_reading = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    except OSError:  # it has been closed
        return False
    if not (is_for_reading and stat.S_ISREG((status := os.fstat(fd)).st_mode)):
        return False
    return not (is_locked(status.st_ino) and _may_hold_a_lock(fd))


reopened: list[OpenFile] = []
"""The files that have been reopened in this process."""
_shared: dict[str, int] = {}
"""A descriptor with the trainer's offset, by path, in each of those that somebody has moved since the fork.
"""


def reopen(files: list[OpenFile]) -> None:
    reopened.clear()
    locked = proc.locked_inodes() if len(files) > _FEW_FILES and kernel.offers().file_locks else None

    def is_locked(inode: int) -> bool:
        return locked is None or inode in locked

    for file in files:
        try:
            if can_be_reopened(file.fd, is_locked) and _reopen(file):
                reopened.append(file)
        except OSError as error:
            problem = f"workers share one offset in {file.path}, which cannot be reopened: {error.strerror}"
            warn(printable(problem))


def _reopen(file: OpenFile) -> bool:
    link = proc.descriptor_path(file.fd)
    if os.lseek(file.fd, 0, os.SEEK_CUR) != file.offset:
        if os.readlink(link) != file.path:  # another thread closed it before the fork
            return False
        if file.path not in _shared:
            _shared[file.path] = os.dup(file.fd)
    own = os.open(link, fcntl.fcntl(file.fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW)
    try:
        if file.offset:
            os.lseek(own, file.offset, os.SEEK_SET)
        os.dup2(own, file.fd, os.get_inheritable(file.fd))
    finally:
        os.close(own)
    return True


def shift(whence: int) -> None:
    """Move each reopened file to one byte past `whence`, for an experiment.

    Only a reader that does not seek will notice. Its moves are followed through other descriptors, since it
    may close these.
    """
    reopened[:] = [OpenFile(os.dup(fd), os.lseek(fd, 1, whence), path) for fd, _, path in reopened]


def share_moves() -> None:
    """Move the trainer's offsets along with this worker's.

    That is for the replacement of a loader's only worker, which did the same.
    """
    for file in reopened if _shared else ():
        with contextlib.suppress(OSError, KeyError):
            if (offset := os.lseek(file.fd, 0, os.SEEK_CUR)) != file.offset:
                os.lseek(_shared[file.path], offset, os.SEEK_SET)


def moved() -> dict[str, int]:
    """Return this process's offset in each reopened file that it has read in; -1 if at the end, or closed."""
    found = {}
    for fd, start, path in reopened:
        try:
            if (offset := os.lseek(fd, 0, os.SEEK_CUR)) != start:
                found[path] = offset if offset < os.fstat(fd).st_size else -1
        except OSError:
            found[path] = -1
    return found
