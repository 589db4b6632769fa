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
"""It takes six in the trainer. The rest is for its slabs, and for the job."""


def ranks() -> int:
    """Return the ranks on this machine. If no launcher says, that is all, up to the usual count of GPUs."""
    told = (int(text) for name in _RANKS_VARIABLES if (text := os.environ.get(name, "")).isdecimal())
    return next(told, 0) or min(torch_private.world_size_and_rank()[0], _MOST_RANKS_ASSUMED)


def cores() -> float:
    own, count = len(os.sched_getaffinity(0)), ranks()
    try:  # as under Slurm's or MPI's binding, each rank may have cores of its own
        is_bound = own * count <= len(os.sched_getaffinity(os.getppid()))
    except OSError:
        is_bound = False
    return min(
        own if is_bound else own / count, (cgroups.cpu_quota(cgroups.own_cgroup("cpu")) or math.inf) / count
    )


def free_bytes() -> float:
    return room.free / ranks() if (room := memory.room()) else math.inf


def most_workers(asked: int) -> int:
    """Return the default of `max_workers`. Workers that wait for storage need little of a core."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0] / _DESCRIPTORS_A_WORKER
    limits = (max(16 * cores(), 32), 256, descriptors, cgroups.room_for_tasks() / 4 / ranks())
    return max(int(min(limits)), asked)
