"""Shared memory through which the saboteur asks for a moment, and a process says that it is there."""

import functools
import mmap
import os
import time

MOMENTS = (
    "any",
    "start-up",
    "recovery",
    "worker_init_fn",
    "sample",
    "packing",
    "sending",
    "experiment",
    "exit",
)
WANTED, CALLER, BATCHES, FAULTS, BUDGET, WOKEN, EXPERIMENT_IS_NEAR = range(7)
VARIABLE = "SOAK_BOARD"


@functools.cache
def cells():
    with open(os.environ[VARIABLE], "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def reach(moment, pid=None):
    """If the saboteur waits for this moment, stay in it until it has struck."""
    board = cells()
    if board[WANTED] == MOMENTS.index(moment) and not board[CALLER]:
        board[CALLER] = pid or os.getpid()
        deadline = time.monotonic() + 0.05
        while board[CALLER] and time.monotonic() < deadline:
            time.sleep(0.001)
