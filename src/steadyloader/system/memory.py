"""The memory that this process's cgroup and machine have, and the kills for lack of it."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from . import proc
from .cgroups import own_cgroup

_EXCLUSIVE_BIT = 56
_TOP_BYTE = 7 if sys.byteorder == "little" else 0
_IS_PRESENT_OR_SWAPPED, _IS_A_FILES = 0xC0, 0x20
"""Flags in the top byte of a pagemap's entry."""
_BYTES_AT_ONCE = 256 << 20
_STRAY_PAGES = 4
"""So many pages may have been written for the sake of other objects in them."""


class Room(NamedTuple):
    """A limit on memory, and how much of it is in use."""

    limit: int
    used: int
    source: str

    @property
    def free(self) -> int:
        return self.limit - self.used


def room() -> Room | None:
    """Return the memory of the cgroup or of the machine, whichever has less free."""
    rooms = []
    machine = {name: int(value.split()[0]) << 10 for name, value in proc.fields("/proc/meminfo").items()}
    if "MemAvailable" in machine:
        rooms.append(Room(machine["MemTotal"], machine["MemTotal"] - machine["MemAvailable"], "machine"))
    if (cgroup := own_cgroup()) and (tightest := cgroup.tightest()):
        rooms.append(Room(*tightest, f"cgroup v{cgroup.version}"))
    return min(rooms, key=lambda candidate: candidate.free, default=None)


def private_memory(pid: int) -> int | None:
    """Return the bytes that would come free if that process ended, leaving out files and slabs."""
    return _private(proc.fields(f"/proc/{pid}/smaps_rollup"))


def held_and_freed(pid: int) -> tuple[int, int]:
    """Return a process's private memory, and how far its resident memory is below its peak.

    Each is 0 if it cannot be seen.
    """
    sizes, peak = proc.fields(f"/proc/{pid}/smaps_rollup"), proc.status(pid).get("VmHWM")
    freed = int(peak.split()[0]) - int(sizes["Rss"].split()[0]) if peak and "Rss" in sizes else 0
    return _private(sizes) or 0, max(freed, 0) << 10


def _private(sizes: dict[str, str]) -> int | None:
    # Each is an upper bound: one also has unsaved file pages, the other a share of the trainer's.
    bounds = [int(sizes[name].split()[0]) << 10 for name in ("Private_Dirty", "Pss_Anon") if name in sizes]
    return min(bounds, default=None)


def resident(pid: int, *kinds: str) -> int:
    """Return a process's resident bytes of these kinds, or all where the kernel does not tell them apart."""
    status = proc.status(pid)
    sizes = [status[kind] for kind in kinds if kind in status] or [status.get("VmRSS", "0")]
    return sum(int(size.split()[0]) << 10 for size in sizes)


def proportional_memory(pid: int) -> int | None:
    """Return a process's PSS, in which each page is divided among the processes that have it."""
    size = proc.fields(f"/proc/{pid}/smaps_rollup").get("Pss")
    return int(size.split()[0]) << 10 if size else None


def anonymous_memory(pid: int) -> int | None:
    """Return a process's anonymous memory, with what it shares with its parent.

    It is slow, but gVisor has it.
    """
    sizes = re.findall(r"^Anonymous: +(\d+)", proc.read(f"/proc/{pid}/smaps") or "", re.MULTILINE)
    return sum(map(int, sizes)) << 10 if sizes else None


def share_copied(pid: int, addresses: Sequence[int]) -> float:
    """Return the share of these addresses that lie in pages which a fork has copied.

    It is 0 if that cannot be seen.
    """
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/pagemap", "rb", buffering=0) as file:
        entries = (os.pread(file.fileno(), 8, address // mmap.PAGESIZE * 8) for address in addresses)
        copied = sum(memoryview(entry).cast("Q")[0] >> _EXCLUSIVE_BIT & 1 for entry in entries)
        return copied / len(addresses) if copied > _STRAY_PAGES else 0
    return 0


def has_touched(pid: int, mappings: Sequence[proc.Mapping]) -> bool:
    """Say whether a process has any page of these mappings in its page table, or the kernel will not tell."""
    try:
        return bool(mappings and _page_flags(pid, mappings))
    except OSError:
        return proc.is_alive(pid)


def has_edited(pid: int, mapping: proc.Mapping) -> bool:
    """Say whether a private mapping has a page that is no longer its file's, or the kernel will not tell."""
    try:
        return any(not flags & _IS_A_FILES for flags in _page_flags(pid, [mapping]))
    except OSError:
        return True


def _page_flags(pid: int, mappings: Sequence[proc.Mapping]) -> set[int]:
    """Return the top bytes of the pagemap's entries, for the pages that are present or swapped out."""
    found: set[int] = set()
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as file:
        for start, end, *_ in mappings:
            for address in range(start, end, _BYTES_AT_ONCE):
                pages = min(end - address, _BYTES_AT_ONCE) // mmap.PAGESIZE
                entries = os.pread(file.fileno(), 8 * pages, address // mmap.PAGESIZE * 8)
                found.update(entries[_TOP_BYTE::8].strip(b"\0"))
    return {flags for flags in found if flags & _IS_PRESENT_OR_SWAPPED}


def set_oom_score(score: int) -> int:
    """Set this process's `oom_score_adj`, where the kernel has one, and return what it was."""
    with (
        contextlib.suppress(OSError, ValueError),
        open("/proc/self/oom_score_adj", "r+b", buffering=0) as file,
    ):
        earlier = int(file.read())
        os.pwrite(file.fileno(), b"%d" % score, 0)
        return earlier
    return 0


def oom_kills_whole_group() -> bool:
    cgroup = own_cgroup()
    return cgroup is not None and cgroup.kills_whole_group()


def oom_kills() -> int | None:
    """Return the cgroup's count of out-of-memory kills.

    The machine's count also has other jobs' kills, so it is the last resort.
    """
    cgroup = own_cgroup()
    count = cgroup.oom_kills() if cgroup else None
    if count is None and (text := proc.fields("/proc/vmstat").get("oom_kill")):
        return int(text)
    return count


class OomCounter:
    """Recent readings of the kernel's count of out-of-memory kills, to explain one process's death."""

    _explained = 0
    """The count up to which kills are known to be of earlier workers."""
    _INTERVAL, _SECONDS_SHARED = 10, 0.1
    _latest: tuple[float, int | None] = (0, None)
    """The time and the count of the latest reading. Workers that start together share their first."""

    def __init__(self) -> None:
        if (now := time.monotonic()) > OomCounter._latest[0] + self._SECONDS_SHARED:
            OomCounter._latest = now, oom_kills()
        self._readings = deque([OomCounter._latest], maxlen=2)

    def worker_is_alive(self) -> None:
        # Two readings, since a large process takes a while to die after it has been counted.
        if time.monotonic() - self._readings[-1][0] > self._INTERVAL:
            self._readings.append((time.monotonic(), oom_kills()))

    def claim_kill(self) -> bool | None:
        """Say whether there was a kill that no earlier death accounts for, and count it as this one's.

        The result is None if there is no count to go by.
        """
        before, now = self._readings[0][1], oom_kills()
        if before is None or now is None:
            return None
        before = max(before, OomCounter._explained)
        if now > before:
            OomCounter._explained = before + 1
        return now > before
