"""This rank's share of the machine."""

from __future__ import annotations

import math
import os
import re
import resource

from ... import torch_private
from ...forensics import status_page
from ...system import cgroups, memory, proc

_RANKS_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_MOST_RANKS_ASSUMED = 8
_DESCRIPTORS_A_WORKER = 16
"""The descriptors to allow for each worker: six in the trainer, and the rest for its slabs and the job."""


def ranks() -> int:
    """Return the ranks on this machine or in this container, as the launcher says, or else by counting.

    The count is right once every rank has begun an epoch, as they have after the first step.
    """
    world_size, _ = torch_private.world_size_and_rank()
    if (told := _ranks_told()) > 1 or world_size == 1:  # one task of Slurm's may have spawned the ranks
        return told or 1
    return min(_trainers_here(), world_size)


def _ranks_told() -> int:
    for name in _RANKS_VARIABLES:
        if number := re.match(r"[1-9]\d*", os.environ.get(name, "")):  # Slurm writes 4(x2) for two nodes
            return int(number[0])
    return 0


def _trainers_here() -> int:
    page = f"/memfd:{status_page.NAME}"
    others = (pid for pid in proc.own_processes() if pid != os.getpid())
    return 1 + sum(any(path.startswith(page) for path in proc.descriptors(pid).values()) for pid in others)


def cores(count: int) -> float:
    """Return this rank's share of the cores, by its affinity and its cgroup's quota, among `count` ranks."""
    own = len(os.sched_getaffinity(0))
    try:  # as under Slurm's or MPI's binding, each rank may have cores of its own
        is_bound = own * count <= len(os.sched_getaffinity(_starter_of_the_ranks()))
    except OSError:
        is_bound = False
    by_affinity = own if is_bound else own / count
    quota = cgroups.cpu_quota(cgroups.own_cgroup("cpu")) or math.inf
    return min(by_affinity, quota / count)


def _starter_of_the_ranks() -> int:
    """Return the pid of the nearest ancestor that is not part of this rank, as `run` or a shell may be."""

    def told_to(pid: int) -> list[str | None]:
        return list(map(proc.environment(pid).get, _RANKS_VARIABLES))

    own, pid = told_to(os.getpid()), os.getppid()
    while any(own) and told_to(pid) == own and (parent := proc.parent(pid)):
        pid = parent
    return pid


def free_bytes(count: int) -> float:
    room = memory.room()
    return room.free / count if room else math.inf


def most_workers(asked: int) -> int:
    """Return the default of `max_workers`. Workers that wait for storage need little of a core.

    It is needed before the other ranks can be counted.
    """
    world_size, _ = torch_private.world_size_and_rank()
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptors = soft_limit / _DESCRIPTORS_A_WORKER
    tasks = cgroups.room_for_tasks() / 4 / (_ranks_told() or min(world_size, _MOST_RANKS_ASSUMED))
    return max(int(min(max(16 * cores(_ranks_told() or 1), 32), 256, descriptors, tasks)), asked)
