"""What a process that makes no progress is waiting for, as far as its threads' system calls show."""

from __future__ import annotations

import contextlib
import enum
import os
import struct
from typing import NamedTuple

from . import proc

_CALLS = {
    "x86_64": {
        "read": (0, 19, 45, 47), "poll": (7, 271), "semop": (65, 220), "sleep": (35, 230, 23, 270),
        "wait": (61, 247), "select": (23, 270),
    },
    "aarch64": {
        "read": (63, 65, 207, 212), "poll": (73,), "semop": (192, 193), "sleep": (101, 115, 72),
        "wait": (260, 95), "select": (72,),
    },
}.get(proc.MACHINE, {})  # fmt: skip
_MAX_POLLED = 64


class Wait(enum.Enum):
    """What a stalled process waits for. Each value is text to follow "is waiting"."""

    LOCK = "on a lock or queue that is shared between processes"
    PIPE = "on a pipe, queue or manager that is shared between processes"
    POLLING = "in a loop of short sleeps"
    IDLE = "without using a processor, perhaps on the lock or queue that the workers share"
    UNKNOWN = "on something that this kernel does not show"

    @property
    def is_shared(self) -> bool:
        return self in (Wait.LOCK, Wait.PIPE)

    @property
    def may_be_shared(self) -> bool:
        return self.is_shared or self is Wait.IDLE


class Waiting(NamedTuple):
    """A wait, and which object it is for."""

    kind: Wait
    inode: int | None = None
    """The inode of the shared memory or the pipe."""


def wait_of(pid: int, earlier: list[proc.Thread], threads: list[proc.Thread]) -> Waiting | None:
    """Return what a process waits for, if another worker could have been holding that; otherwise None."""
    if not threads or any(thread.state != "S" for thread in threads):
        return None
    main = threads[0]
    if main.syscall is None or not _CALLS:
        return Waiting(Wait.UNKNOWN)
    for thread in threads if main.waits_for_a_thread else [main]:
        if waiting := shared_wait(pid, thread):
            return waiting
    has_woken = bool(earlier) and earlier[0].switches != main.switches
    return Waiting(Wait.POLLING) if has_woken and _is_in(main, "sleep") else None


def reason_to_block(pid: int) -> str | None:
    """Return why a process's main thread does not run: "sleep", "lock", "process", "storage"; or None.

    "storage" is any file or socket. None is for a pipe, and for whatever the kernel does not show.
    """
    thread = proc.main_thread(pid)
    if thread.state == "D":
        return "storage"
    if not (thread.syscall and _CALLS):
        return None
    if thread.futex is not None:
        return "lock"
    if _is_in(thread, "wait"):
        return "process"
    selects_descriptors = _is_in(thread, "select") and thread.syscall[1]
    if _is_in(thread, "sleep") and not selects_descriptors:
        return "sleep"
    targets = [proc.descriptors(pid).get(fd, "") for fd in _descriptors_awaited(pid, thread)]
    return "storage" if any(target.startswith(("/", "socket:")) for target in targets) else None


def shared_objects(pid: int) -> frozenset[int]:
    """Return the inodes of the shared memory and the pipes that a fork of this process has too."""
    memory = {mapping.inode for mapping in proc.mappings(pid) if "s" in mapping.permissions}
    pipes = {int(target[6:-1]) for target in proc.descriptors(pid).values() if target.startswith("pipe:")}
    return frozenset(memory | pipes)


def _is_in(thread: proc.Thread, call: str) -> bool:
    return bool(thread.syscall and thread.syscall[0] in _CALLS[call])


def shared_wait(pid: int, thread: proc.Thread) -> Waiting | None:
    if not (thread.syscall and _CALLS):
        return None
    if thread.futex is not None:
        mapping = proc.mapping_at(proc.mappings(pid), thread.futex)
        return Waiting(Wait.LOCK, mapping.inode) if mapping and "s" in mapping.permissions else None
    if _is_in(thread, "semop"):
        return Waiting(Wait.LOCK)
    fds = _descriptors_awaited(pid, thread)
    shared = next(filter(_is_shared, (proc.descriptors(pid).get(fd, "") for fd in fds)), None)
    return None if shared is None else Waiting(Wait.PIPE, int(shared.partition("[")[2][:-1]))


def _descriptors_awaited(pid: int, thread: proc.Thread) -> list[int]:
    assert thread.syscall
    if _is_in(thread, "read"):
        return [thread.syscall[1]]
    if _is_in(thread, "poll"):
        with contextlib.suppress(OSError, proc.Unreadable), proc.memory_of(pid) as memory:
            entries = memory.read(thread.syscall[1], 8 * min(thread.syscall[2], _MAX_POLLED))
            return [fd for (fd,) in struct.iter_unpack("i4x", entries)]
    return []


def _is_shared(target: str) -> bool:
    """Say whether a descriptor's target is a local socket, or a pipe that the trainer has too.

    A pipe from a decoder that the dataset runs is not.
    """
    if target.startswith("socket:["):
        local = {line.split()[6] for line in (proc.read("/proc/net/unix") or "").splitlines()[1:]}
        return target[8:-1] in local
    return target.startswith("pipe:") and target in proc.descriptors(os.getpid()).values()
