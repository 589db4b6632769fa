"""The portable backend beside torch's own spawned workers, on Linux with its names hidden as on macOS."""

import functools
import os
import statistics
import sys
from pathlib import Path

import torch
from throughput import cost
from workloads import WORKLOADS

import steadyloader

PAIRS = 3


def speed(name, is_persistent):
    """Return how many times torch's throughput ours is. Persistent workers leave their start out."""
    workload = WORKLOADS[name]()
    if not is_persistent:
        workload.epochs = 1
    settings = workload.settings | {"multiprocessing_context": "spawn", "persistent_workers": is_persistent}
    theirs, ours = (
        functools.partial(cost, kind(workload.dataset, num_workers=2, **settings), workload)
        for kind in (torch.utils.data.DataLoader, steadyloader.DataLoader)
    )
    if is_persistent:
        theirs()
        ours()
    return statistics.median(theirs()[0] / ours()[0] for _ in range(PAIRS))


def main():
    if sys.platform == "linux":
        hiding = {"HIDE_LINUX": "1", "PYTHONPATH": str(Path(__file__).parents[1] / "tests")}
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | hiding)
    torch.set_num_threads(1)
    print("| Workload | With the workers' start | Persistent workers |\n|---|---|---|")
    for name in sys.argv[1:] or WORKLOADS:
        print(f"| `{name}` | {speed(name, False):.2f} | {speed(name, True):.2f} |", flush=True)


if __name__ == "__main__":
    main()
