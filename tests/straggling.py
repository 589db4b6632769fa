"""A dataset that makes a loader read ahead, and ways to see how far it does."""

import os
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from support import noise, wait_for
from torch.utils import data

SIZE, WORKERS, WINDOW = 80, 2, 4
STEPS_TO_GET_AHEAD = 6
"""The workers first show, on batches that are not early, that their batches can be checked."""


class Straggling:
    """Worker 0 is slow over its first sample, once the trainer waits. Each load leaves a byte in a file."""

    def __init__(self, read=int, size=SIZE, faults=None):
        self.read, self.size, self.faults = read, size, faults or {}
        self.log, self.is_warm = Path(f"loads-{os.urandom(4).hex()}").absolute(), False
        self.log.touch()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        info, index = data.get_worker_info(), np.ravel(index)[0]
        if info.id == 0 and not self.is_warm:
            wait_for(lambda: psutil.Process().parent().status() == psutil.STATUS_SLEEPING)
            time.sleep(0.3)
        self.is_warm = True
        self.faults.get(index, int)()
        row = torch.tensor([index, info.id, self.read(), *noise()], dtype=torch.float64)
        with self.log.open("ab") as log:
            log.write(b".")
        return row

    @property
    def loads(self):
        return self.log.stat().st_size


def tasks_after(iterator, steps):
    """Take so many slow steps, and return how many further batches the loader has asked for by then."""
    for _ in range(steps):
        next(iterator)
        iterator._supervisor.finish_prefetching()
    iterator._supervisor.finish_prefetching()
    return len(iterator._supervisor.schedule.tasks)


def batches_ahead(loader):
    return tasks_after(iter(loader), STEPS_TO_GET_AHEAD)
