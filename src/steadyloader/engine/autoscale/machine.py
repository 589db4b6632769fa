"""This rank's share of the machine."""

from __future__ import annotations

import math
import os
import resource

from ... import torch_private
from ...system import cgroups, memory

_RANKS_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_MOST_RANKS_ASSUMED = 8
_DESCRIPTORS_A_WORKER = 16
"""The descriptors to allow for each worker: six in the trainer, and the rest for its slabs and the job."""


def ranks() -> int:
    """Return the ranks on this machine. If no launcher says, that is all, up to the usual count of GPUs."""
    told = 0
    for name in _RANKS_VARIABLES:
        text = os.environ.get(name, "")
        if text.isdecimal():
            told = int(text)
            break
    if told:
        return told
    world_size, _ = torch_private.world_size_and_rank()
    return min(world_size, _MOST_RANKS_ASSUMED)


def cores() -> float:
    """Return this rank's share of the cores, by its affinity and its cgroup's quota."""
    own = len(os.sched_getaffinity(0))
    count = ranks()
    try:  # as under Slurm's or MPI's binding, each rank may have cores of its own
        is_bound = own * count <= len(os.sched_getaffinity(os.getppid()))
    except OSError:
        is_bound = False
    by_affinity = own if is_bound else own / count
    quota = cgroups.cpu_quota(cgroups.own_cgroup("cpu")) or math.inf
    return min(by_affinity, quota / count)


def free_bytes() -> float:
    room = memory.room()
    return room.free / ranks() if room else math.inf


def most_workers(asked: int) -> int:
    """Return the default of `max_workers`. Workers that wait for storage need little of a core."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptors = soft_limit / _DESCRIPTORS_A_WORKER
    limits = (max(16 * cores(), 32), 256, descriptors, cgroups.room_for_tasks() / 4 / ranks())
    return max(int(min(limits)), asked)
