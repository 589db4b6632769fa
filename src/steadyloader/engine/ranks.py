"""Whether this process has to keep in step with other ranks."""

from __future__ import annotations

import os

import torch.distributed

# The innermost starter comes first: torchrun or mpirun may itself be a task of srun. SLURM_NTASKS is left
# out, because a batch script has it too, though it is one process.
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def has_other_ranks() -> bool:
    """Say whether the job has several ranks, by the process group or, without one, by its starter.

    A rank may make its group after its first `iter()`, or communicate through Horovod or MPI.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size() > 1
    for name in _SIZE_VARIABLES:
        size = os.environ.get(name, "")
        if size.isdecimal():
            return int(size) > 1
    return False
