"""How much a worker grows in one epoch over a million dicts, and what reading one costs."""

import multiprocessing
import os
import random
import time

import psutil
import torch

import steadyloader
from steadyloader.system import memory

ROWS = 1_000_000


def rows():
    return ({"path": f"/data/train/{n:07}.jpg", "label": n % 1000, "box": [n, n + 1]} for n in range(ROWS))


def private_memory(samples):
    return memory.private_memory(os.getpid())


def growth(table):
    """The most that either worker has gained since it had started, with what it has copied."""
    order = torch.randperm(ROWS).numpy()  # not a list, whose pages the trainer would leave to the workers
    batches = (order[start : start + 1000].tolist() for start in range(0, ROWS, 1000))
    sizes = list(
        steadyloader.DataLoader(table, batch_sampler=batches, num_workers=2, collate_fn=private_memory)
    )
    return max(sizes[-2:]) - min(sizes[:2])


def microseconds(table):
    positions = random.sample(range(ROWS), 100_000)
    began = time.process_time()
    for position in positions:
        table[position]["label"]
    return (time.process_time() - began) / len(positions) * 1e6


def main():
    multiprocessing.set_start_method("fork")
    found = {}
    for kind in (steadyloader.PackedList, list):
        before = psutil.Process().memory_info().rss
        table = kind(rows())
        found[kind.__name__] = psutil.Process().memory_info().rss - before, growth(table), microseconds(table)
        del table
    print("| | Size | A worker grows by | Of the list's size | Reading an item |")
    for name, (size, grown, reading) in found.items():
        share = grown / found["list"][0]
        print(f"| `{name}` | {size >> 20} MiB | {grown >> 20} MiB | {share:.1%} | {reading:.1f} µs |")


if __name__ == "__main__":
    main()
