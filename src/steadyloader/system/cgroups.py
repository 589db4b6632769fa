"""This process's cgroups, of either version, and their limits on memory, processor time and tasks."""

from __future__ import annotations

import functools
import math
import os
from typing import NamedTuple

from . import proc
from .platforms import IS_LINUX

if IS_LINUX:
    import resource

_NO_LIMIT = 1 << 60


class Cgroup(NamedTuple):
    """The cgroup of this process for one controller."""

    version: int
    folders: tuple[str, ...]
    """The cgroup's own folder and then its ancestors', as far as they can be seen."""

    def oom_kills(self) -> int | None:
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        counts = (proc.fields(os.path.join(folder, name)).get("oom_kill") for folder in self.folders)
        return next((int(count) for count in counts if count), None)

    def kills_whole_group(self) -> bool:
        """Whether one process's death for lack of memory takes all the others, as on Kubernetes 1.28+."""
        return any((proc.read(f"{folder}/memory.oom.group") or "").strip() == "1" for folder in self.folders)

    def tightest(self) -> tuple[int, int] | None:
        """Return the lowest limit above this process, and the bytes under it that cannot be reclaimed."""
        name = "memory.max" if self.version == 2 else "memory.limit_in_bytes"
        texts = {folder: (proc.read(os.path.join(folder, name)) or "").strip() for folder in self.folders}
        limits = [
            (int(text), folder) for folder, text in texts.items() if text.isdigit() and int(text) < _NO_LIMIT
        ]
        if not limits:
            return None
        limit, folder = min(limits)
        usage = proc.fields(os.path.join(folder, "memory.stat"))
        kinds = ("anon", "shmem") if self.version == 2 else ("total_rss", "total_shmem")
        return limit, sum(int(usage.get(kind, 0)) for kind in kinds)


def find_cgroup(membership: str, mounts: str, controller: str = "memory") -> Cgroup | None:
    """Return a controller's cgroup, given the text of /proc/self/cgroup and /proc/self/mountinfo."""
    groups = [line.split(":", 2) for line in membership.splitlines() if line.count(":") >= 2]
    paths = {
        1 if controllers else 2: path
        for _, controllers, path in groups
        if not controllers or controller in controllers.split(",")
    }
    if not paths:
        return None
    version = min(paths)  # on a mixed system the first version keeps the controller
    for line in mounts.splitlines():
        own, _, filesystem = (part.split() for part in line.partition(" - "))
        wanted = filesystem[:1] == ["cgroup2"] if version == 2 else controller in filesystem[-1].split(",")
        if wanted and filesystem[0].startswith("cgroup"):
            # In a container the mount may be the cgroup itself, whatever path the host knows it by.
            steps = os.path.relpath(paths[version], own[3]).split("/")
            steps = [] if steps[0] in (".", "..") else steps
            return Cgroup(
                version, tuple(os.path.join(own[4], *steps[:depth]) for depth in range(len(steps), -1, -1))
            )
    return None


@functools.cache
def own_cgroup(controller: str = "memory") -> Cgroup | None:
    membership, mounts = (proc.read(f"/proc/self/{name}") or "" for name in ("cgroup", "mountinfo"))
    return find_cgroup(membership, mounts, controller)


def cpu_quota(cgroup: Cgroup | None) -> float | None:
    """Return the lowest quota of that cgroup and those above it, in cores; or None if there is none."""
    quota = math.inf
    for folder in cgroup.folders if cgroup else ():
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(proc.read(os.path.join(folder, name)) or "" for name in names).split()
        if len(words) == 2 and all(map(str.isdecimal, words)):
            quota = min(quota, int(words[0]) / int(words[1]))
    return None if quota == math.inf else round(quota, 2)


def usable_cores() -> float:
    return min(len(os.sched_getaffinity(0)), cpu_quota(own_cgroup("cpu")) or math.inf)


def room_for_tasks() -> float:
    """Return how many more threads and processes can start.

    It errs low: the user's limit is set against all of the machine's tasks.
    """
    rooms, cgroup = [math.inf], own_cgroup("pids")
    if (users_limit := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        on_the_machine = (proc.read("/proc/loadavg") or "/0").partition("/")[2].split()[0]
        rooms.append(users_limit - int(on_the_machine))
    for folder in cgroup.folders if cgroup else ():
        if (limit := (proc.read(f"{folder}/pids.max") or "").strip()).isdigit():
            rooms.append(int(limit) - int(proc.read(f"{folder}/pids.current") or 0))
    return min(rooms)
