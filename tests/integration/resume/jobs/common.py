"""What the jobs in this folder share. Each is run as `job.py CHECK,... ARGUMENTS...`, on each rank."""

import contextlib
import json
import logging
import os
import random
import sys
import warnings

import numpy as np
import torch
from support import Noisy, Times, worker_id

import steadyloader

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def seed(number):
    for function in (torch.manual_seed, random.seed, np.random.seed):
        function(number)


class Lines(torch.utils.data.IterableDataset):
    """A stream that begins again in each epoch. With `counts_loads`, a file has a byte for each item."""

    def __init__(self, size, counts_loads=False):
        self.size, self.epoch, self.place = size, 0, 0
        self.loads = Times(None, 0) if counts_loads else int

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.place = self.first_place()
        while self.place < self.size:
            self.place += 1
            self.loads()
            yield Noisy()[self.place + 100 * max(worker_id(), 0) + 1000 * self.epoch]
        self.place = 0

    def first_place(self):
        return 0


class StatefulLines(Lines):
    start = 0

    def first_place(self):
        start, self.start = self.start, 0
        return start

    def state_dict(self):
        return {"place": self.start or self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class StaysAtItsEnd(StatefulLines):
    """After an epoch, its state is that epoch's end until the next has begun."""

    def __iter__(self):
        self.place = self.first_place()
        while self.place < self.size:
            self.place += 1
            yield Noisy()[self.place]


@contextlib.contextmanager
def without_steadyloader():
    steadyloader.uninstall()
    os.environ.pop("STEADYLOADER_RESUMABLE", None)
    if types := sys.modules.get("lightning.fabric.utilities.types"):  # which remembers who had a state_dict
        types._Stateful._abc_caches_clear()
    try:
        yield
    finally:
        steadyloader.install(resumable=True)


@contextlib.contextmanager
def warnings_given():
    """Collect steadyloader's warnings instead of printing them."""
    given, logger = [], logging.getLogger("steadyloader")

    def collect(record):
        given.append(record.getMessage())
        return False

    logger.addFilter(collect)
    try:
        yield given
    finally:
        logger.removeFilter(collect)


def model():
    layers = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    return layers.double()


def loss_of(layers, batch):
    return layers(batch.sin()).square().mean()


def log(name, entry):
    with open(f"{name}-{RANK}.log", "a") as file:
        print(json.dumps(entry), file=file)


def main(checks):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for check in sys.argv[1].split(","):
        checks[check](*sys.argv[2:])
