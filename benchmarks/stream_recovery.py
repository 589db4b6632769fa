"""How long an IterableDataset takes to come back early and late in its stream, and what a standby costs."""

import logging
import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

import steadyloader

BATCH, EARLY, LATE = 32, 2.0, 40.0
"""Items, and seconds into the stream."""
BUFFER, ITEM_BYTES, SECONDS = 2000, 50_000, 60


class Counting(torch.utils.data.IterableDataset):
    """Endless. Its worker is killed once, after that many seconds."""

    done = 0

    def __init__(self, dies_after):
        self.dies_after, self.died_at = dies_after, multiprocessing.RawValue("d", 0)

    def __iter__(self):
        began = time.monotonic()
        while True:
            time.sleep(0.001)
            if not self.died_at.value and time.monotonic() > began + self.dies_after:
                self.died_at.value = time.monotonic()
                os.kill(os.getpid(), signal.SIGKILL)
            self.done += 1
            yield self.done


class Stateful(Counting):
    def state_dict(self):
        return self.done

    def load_state_dict(self, state):
        self.done = state


def seconds_to_recover(dataset, **options):
    loader = steadyloader.DataLoader(dataset, BATCH, num_workers=1, report_dir=False, **options)
    batches = iter(loader)
    while not loader.incidents:
        next(batches)
    assert loader.incidents[0].evidence["recovery"] == "verified"
    return time.monotonic() - dataset.died_at.value


class Shuffled(torch.utils.data.IterableDataset):
    """A shuffle buffer of 100 MB that turns over all the time, so that a standby costs all that it can."""

    def __iter__(self):
        buffer = [random.randbytes(ITEM_BYTES) for _ in range(BUFFER)]
        while True:
            place = random.randrange(BUFFER)
            item, buffer[place] = buffer[place], random.randbytes(ITEM_BYTES)
            yield torch.frombuffer(bytearray(item), dtype=torch.uint8)


def rate_and_memory(stream_standby, core):
    """Batches a second, and the private memory of the worker and of its standbys."""
    os.sched_setaffinity(0, {core})
    batches = iter(steadyloader.DataLoader(Shuffled(), BATCH, num_workers=1, stream_standby=stream_standby))
    next(batches)
    worker, began, count = psutil.Process(batches._workers[0].pid), time.monotonic(), 0
    while time.monotonic() < began + SECONDS:
        count += next(batches) is not None
    sizes = [process.memory_full_info().uss for process in (worker, *worker.children())]
    return count / SECONDS, sizes[0], sum(sizes[1:])


def main():
    logging.getLogger("steadyloader").setLevel(logging.ERROR)
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)
    ways = {"state": (Stateful, {}), "standby": (Counting, {"stream_standby": True}), "start": (Counting, {})}
    for way, (kind, options) in ways.items():
        # The same time after a standby was made, on which its recovery depends.
        early, late = (seconds_to_recover(kind(after), **options) for after in (EARLY, LATE + EARLY))
        print(
            f"from its {way}: {early:.2f} s after {EARLY:g} s, {late:.2f} s after {LATE + EARLY:g} s",
            flush=True,
        )
    cores = sorted(os.sched_getaffinity(0))[:2]
    for order in (cores, cores[::-1]):
        # At the same time, since a shared machine's speed drifts by more than the difference.
        with ProcessPoolExecutor(2) as pool:
            (without, _, _), (rate, worker, standby) = pool.map(rate_and_memory, (False, True), order)
        print(
            f"with a standby: {rate / without:.3f}x; worker {worker >> 20} MiB, standby {standby >> 20} MiB"
        )


if __name__ == "__main__":
    main()
