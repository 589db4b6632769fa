"""Differential tests of what programs do with their data. torch's loader is the oracle."""

import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import steadyloader
from steadyloader.system.platforms import IS_LINUX

pytestmark = [pytest.mark.uses_torchs_workers, pytest.mark.filterwarnings("ignore:TypedStorage")]

HABITS = ["seeds lazily", "makes a generator lazily", "recurses", "uses threads", "keeps its samples"]
WAYS = ["map", "stream", "recycled"] if IS_LINUX else ["map", "stream"]  # max_worker_memory needs Linux


class Habitual:
    def __init__(self, habits, width, leak):
        self.habits, self.width, self.leak = habits, width, leak
        self.rng, self.is_seeded, self.kept = None, False, []

    def __len__(self):
        return 24

    def __getitem__(self, index, depth=0):
        worker = data.get_worker_info().id
        if "seeds lazily" in self.habits and not self.is_seeded:
            self.is_seeded = True
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(worker)
        if "makes a generator lazily" in self.habits and self.rng is None:
            self.rng = np.random.default_rng(worker)
        if "recurses" in self.habits and depth < 300:
            return self.__getitem__(index, depth + 1)
        draws = [
            random.random(),
            np.random.rand(),
            float(torch.rand(())),
            self.rng.random() if self.rng else 0,
        ]
        if "uses threads" in self.habits:
            with ThreadPoolExecutor(1) as pool:
                draws.append(pool.submit(random.random).result())
        sample = torch.full((self.width,), index + sum(draws))
        self.kept.append((sample if "keeps its samples" in self.habits else None, b"x" * self.leak))
        return sample


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(10 + data.get_worker_info().id))


def through_a_queue(tensor):
    """What another process would get."""
    queue = multiprocessing.SimpleQueue()
    queue.put(tensor)
    try:
        return queue.get()
    finally:
        queue.close()


def pad(samples):
    first = samples[0]
    out = first.new(first._typed_storage()._new_shared(len(samples) * len(first))).view(len(samples), -1)
    for row, sample in zip(out, samples, strict=True):
        length = random.randrange(len(sample))
        row[:length] = sample[:length]
    return [out]


def keep(samples, kept=[]):  # noqa: B006
    kept.append(data.default_collate(samples))
    return [kept[-1]]


def share_then_mutate(samples):
    batch = data.default_collate(samples)
    array = batch.numpy()
    batch.share_memory_()
    array += 1
    return [batch]


def in_a_thread(samples):
    made = []
    thread = threading.Thread(target=lambda: made.append(data.default_collate(samples)))
    thread.start()
    thread.join()
    return made


COLLATE = {
    "stack": lambda samples: [data.default_collate(samples)],
    "list": list,
    "views": lambda samples: [(batch := data.default_collate(samples))[1:], batch],
    "mutate": lambda samples: [data.default_collate(samples).mul_(2)],
    "pad": pad,
    "keep": keep,
    "share": share_then_mutate,
    "thread": in_a_thread,
}
STEPS = {
    "keep": lambda tensor, kept: kept.append(tensor),
    "keep an array": lambda tensor, kept: kept.append(tensor.numpy()),
    "keep by DLPack": lambda tensor, kept: kept.append(torch.from_dlpack(tensor)),
    "keep a part": lambda tensor, kept: kept.append(tensor[-1:]),
    "mutate": lambda tensor, kept: tensor.add_(1),
    "share": lambda tensor, kept: tensor.share_memory_(),
    "queue": lambda tensor, kept: kept.append(through_a_queue(tensor)),
    "mutate through a queue": lambda tensor, kept: through_a_queue(tensor).mul_(2),
}
if not IS_LINUX:  # where sharing a tensor moves it away from an earlier array of it
    del STEPS["keep an array"], STEPS["keep by DLPack"]


@pytest.mark.slow
@pytest.mark.timeout(600)
@settings(max_examples=50 if IS_LINUX else 15)
@given(
    habits=st.sets(st.sampled_from(HABITS)),
    width=st.sampled_from([3, 20_000]),
    collate=st.sampled_from(list(COLLATE)),
    steps=st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4),
    way=st.sampled_from(WAYS),
    workers=st.integers(1, 2),
    persistent=st.booleans(),
)
def test_whatever_the_program_does(habits, width, collate, steps, way, workers, persistent):
    def through(kind, leak=0, **options):
        torch.manual_seed(0)
        dataset = Habitual(habits, width, leak)
        loader = kind(
            Stream(dataset) if way == "stream" else dataset,
            batch_size=2,
            num_workers=workers,
            collate_fn=COLLATE[collate],
            persistent_workers=persistent,
            **options,
        )
        kept = []
        for _ in range(2):
            for batch in loader:
                for step in steps:
                    STEPS[step](batch[-1], kept)
                kept.append(batch[0].clone())
        return [np.asarray(item).tobytes() for item in kept], loader

    recycling = {"leak": 6 << 20, "max_worker_memory": "60MiB"} if way == "recycled" else {}
    ours, loader = through(steadyloader.DataLoader, **recycling)
    actions = {incident.action for incident in loader.incidents if incident.cause != "duplicate-rng"}
    del loader
    assert ours == through(data.DataLoader)[0]
    assert actions == ({"recycled"} if recycling else set())
