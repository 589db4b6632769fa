"""What noting each batch costs, what `record` adds, and how long `replay` takes to make a batch again.

The first is far below the noise between two epochs. So the calls that do it are timed where they run, and set
against the processor time of the trainer and its workers, and against the epoch's time on the clock.
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from fingerprint_cost import processor_seconds
from throughput import cost
from workloads import WORKLOADS, Computed

import steadyloader
from steadyloader.engine.recipes.trail import Trail

ROUNDS = 7
NAMES = ("rows", "tokens", "images", "detection", "jpeg", "short_epochs")
COMMAND = [sys.executable, "-m", "steadyloader"]
spent = [0.0]


def timed(method):
    @functools.wraps(method)
    def measure(*arguments, **keywords):
        began = time.perf_counter()
        method(*arguments, **keywords)
        spent[0] += time.perf_counter() - began

    return measure


def time_the_trail():
    for name in ("__init__", "start_epoch", "on_hand_over", "on_exhaustion", "on_drop"):
        setattr(Trail, name, timed(getattr(Trail, name)))


def shares(name):
    workload = WORKLOADS[name]()
    loader = steadyloader.DataLoader(workload.dataset, num_workers=2, **workload.settings)
    rounds = []
    for _ in range(ROUNDS):
        spent[0], before = 0, processor_seconds()
        seconds, _ = cost(loader, workload)
        rounds.append((spent[0] / (processor_seconds() - before), spent[0] / seconds))
    return "{:.1%}, {:.1%}".format(*map(statistics.median, zip(*rounds, strict=True)))


def plain(_, index):
    return torch.full((4,), index)


def augmented(_, index):
    return index + torch.rand(4)


def cost_of_a_record(make, workers, batches=3000):
    with tempfile.TemporaryDirectory() as folder:
        dataset = Computed(32 * batches, make)
        loader = steadyloader.DataLoader(
            dataset, 32, True, num_workers=workers, record=True, report_dir=folder
        )
        spent[0] = 0
        for _ in loader:
            torch.rand(())  # as dropout would
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.jsonl"))
    return f"{spent[0] / batches * 1e6:.0f} microseconds and {size / batches:,.0f} bytes a batch"


def train():
    for _ in torch.utils.data.DataLoader(Computed(4 * 100_001, augmented), 4, True, num_workers=2):
        pass


def times_to_replay():
    with tempfile.TemporaryDirectory() as folder:
        job = [__file__, "train"]
        subprocess.run([*COMMAND, "run", "--record", "--report-dir", folder, *job], check=True)
        for number in (1000, 100_000):
            began = time.perf_counter()
            replay = [*COMMAND, "replay", f"--batch={number}", folder, *job]
            assert "verified" in subprocess.run(replay, check=True, capture_output=True, text=True).stdout
            print(f"replay of batch {number:,}: {time.perf_counter() - began:.1f} s", flush=True)


def main():
    torch.set_num_threads(1)
    if sys.argv[1:] == ["train"]:
        train()
        return
    time_the_trail()
    print(
        f"| {sys.argv[1] if sys.argv[1:] else 'The class'} | {' | '.join(map(shares, NAMES))} |", flush=True
    )
    if sys.argv[1:]:
        return
    subprocess.run([*COMMAND, "run", __file__, "Under `run`"], check=True)
    for make, workers in ((plain, 2), (augmented, 2), (augmented, 0)):
        print(f"record, {make.__name__}, {workers} workers: {cost_of_a_record(make, workers)}", flush=True)
    times_to_replay()


if __name__ == "__main__":
    main()
