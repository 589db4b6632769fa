"""Reading further ahead than torch, and loading before the last fork, must change nothing else."""

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import random
import time
import types
from multiprocessing import shared_memory

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from straggling import SIZE, STEPS_TO_GET_AHEAD, WINDOW, WORKERS, Straggling, batches_ahead, tasks_after
from support import Noisy, Times, epochs, segfault, wait_for
from torch.utils import data

import steadyloader
from steadyloader.engine.read_ahead import policy

pytestmark = [pytest.mark.uses_torchs_workers, pytest.mark.usefixtures("_no_leftover_mappings")]


def test_workers_get_further_ahead_once_one_has_held_the_others_up():
    dataset = Straggling()
    iterator = iter(steadyloader.DataLoader(dataset, num_workers=WORKERS))
    ahead = tasks_after(iterator, STEPS_TO_GET_AHEAD)
    assert ahead == dataset.loads - STEPS_TO_GET_AHEAD == WORKERS * policy.MOST_FOR_A_WORKER - 1


def test_a_loader_that_keeps_up_reads_no_further_than_torch():
    iterator = iter(steadyloader.DataLoader(Noisy(SIZE), num_workers=WORKERS))
    iterator._supervisor.finish_prefetching()
    assert tasks_after(iterator, 10) == WINDOW


def test_a_wait_that_taking_turns_on_the_cores_explains_is_no_reason(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(1000 * os.cpu_count()))
    assert batches_ahead(steadyloader.DataLoader(Straggling(), num_workers=WORKERS)) == WINDOW


def test_extra_batches_stay_within_their_bytes(monkeypatch):
    monkeypatch.setattr(policy, "MOST_BYTES", 7 << 19)
    loader = steadyloader.DataLoader(
        Straggling(), num_workers=WORKERS, collate_fn=lambda _: torch.zeros(1 << 20, dtype=torch.uint8)
    )
    assert batches_ahead(loader) == WINDOW + 3 - 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"sampler": list(range(SIZE))},
        {"sampler": data.SubsetRandomSampler(list(range(SIZE)))},
        {"sampler": data.RandomSampler(range(SIZE), True, generator=torch.Generator())},
        {"batch_sampler": data.BatchSampler(data.SequentialSampler(range(SIZE)), 1, False)},
        {"batch_size": None, "sampler": data.BatchSampler(data.SequentialSampler(range(SIZE)), 1, False)},
    ],
    ids=[
        "prefetch_factor",
        "persistent",
        "list",
        "subset",
        "replacement",
        "batch_sampler",
        "sampler of batches",
    ],
)
def test_where_it_could_be_seen_it_is_not_done(arguments):
    assert batches_ahead(steadyloader.DataLoader(Straggling(), num_workers=WORKERS, **arguments)) == WINDOW


SAMPLERS = {
    "sequential": lambda dataset, generator: data.SequentialSampler(dataset),
    "random": lambda dataset, generator: data.RandomSampler(dataset, generator=generator),
    "longer": lambda dataset, generator: data.RandomSampler(dataset, False, SIZE + 30, generator),
    "replacement": lambda dataset, generator: data.RandomSampler(dataset, True, generator=generator),
    "weighted": lambda dataset, generator: data.WeightedRandomSampler([1.0] * SIZE, SIZE, True, generator),
    "subset": lambda dataset, generator: data.SubsetRandomSampler(range(SIZE), generator),
    "distributed": lambda dataset, generator: data.DistributedSampler(dataset, 1, 0),
}


@settings(max_examples=20)
@given(
    st.sampled_from(list(SAMPLERS)),
    st.booleans(),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
    st.sampled_from([1, 6, 18, 23, 70, 75]),
)
def test_a_break_and_a_generator_that_the_loop_shares(sampler, has_generator, batch_size, is_persistent, cut):
    def through(kind):
        torch.manual_seed(0)
        dataset, generator = Straggling(), torch.Generator().manual_seed(1) if has_generator else None
        loader = kind(
            dataset,
            batch_size,
            sampler=SAMPLERS[sampler](dataset, generator),
            num_workers=WORKERS,
            generator=generator,
            persistent_workers=is_persistent,
        )
        return [
            (batch.tolist(), torch.rand((), generator=generator).item())
            for steps in (cut, 2 * SIZE)
            for _, batch in zip(range(steps), loader, strict=False)
        ]

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


class Steered(data.SequentialSampler):
    offset = 0

    def __iter__(self):
        return ((index + self.offset) % SIZE for index in range(SIZE))


@pytest.mark.parametrize("what", ["own sampler", "list", "subset's list", "dataset's length"])
def test_a_sampler_that_the_loop_steers(what):
    def through(kind):
        torch.manual_seed(0)
        dataset, keys, seen = Straggling(), list(range(SIZE)), []
        samplers = {
            "own sampler": Steered(dataset),
            "list": keys,
            "subset's list": data.SubsetRandomSampler(keys),
        }
        sampler = samplers.get(what) or data.RandomSampler(dataset)
        for step, batch in enumerate(kind(dataset, sampler=sampler, num_workers=WORKERS)):
            seen.append(batch.tolist())
            sampler.__dict__.update(offset=step) if what == "own sampler" else keys.reverse()
            dataset.size += step == SIZE - 8
        return seen

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("shuffle", "step"), [(False, 0), (False, 30), (False, 39), (True, 8), (True, 25)])
def test_a_batch_size_that_the_loop_changes(shuffle, step, drop_last):
    def through(kind):
        torch.manual_seed(0)
        loader, seen = kind(Straggling(), 2, shuffle, num_workers=WORKERS, drop_last=drop_last), []
        for number, batch in enumerate(loader):
            seen.append(batch.tolist())
            if number >= step:
                loader.batch_sampler.batch_size = 4 + 4 * (number > step + 1)
        assert not getattr(loader, "incidents", [])
        return seen

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


def test_a_prefetch_factor_is_kept_to_on_torchs_own_class_too():
    steadyloader.install()
    assert batches_ahead(data.DataLoader(Straggling(), num_workers=WORKERS, prefetch_factor=2)) == WINDOW
    assert batches_ahead(data.DataLoader(Straggling(), num_workers=WORKERS)) > WINDOW


class ReadsLate(Straggling):
    def __getitem__(self, index):
        return super().__getitem__(index), self.late[0].item() if index >= 15 else 0


@pytest.mark.parametrize("batch_size", [None, 1])
def test_shared_memory_that_only_a_later_sample_reads(batch_size):
    def through(kind):
        torch.manual_seed(0)
        dataset, seen = ReadsLate(size=30), []
        dataset.late = torch.zeros(1).share_memory_()
        for step, (row, late) in enumerate(kind(dataset, batch_size, num_workers=WORKERS)):
            seen.append((row.tolist(), float(late)))
            time.sleep(0.02)
            dataset.late.fill_(step >= 8)
        return seen

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


def in_a_library(value):
    """Hide a value from the walk over the dataset, which does not enter a library's module."""
    module = types.ModuleType("library")
    module.value = value
    return module


@contextlib.contextmanager
def channel_of(kind):
    """Give a function with which a worker reads, and one with which the loop writes."""
    if kind == "tensor":
        tensor = torch.zeros(1).share_memory_()
        yield lambda: tensor.item(), tensor.fill_
    elif kind == "value":
        value = multiprocessing.Value("i")
        yield lambda: value.value, lambda step: setattr(value, "value", step)
    elif kind == "array":
        array = np.frombuffer(multiprocessing.RawArray(ctypes.c_double, 1))
        yield lambda: array[0], array.fill
    elif kind == "memmap":
        mapped = np.memmap("mapped", float, "w+", shape=1)
        yield lambda: mapped[0], mapped.fill
    elif kind == "manager":
        with multiprocessing.Manager() as manager:
            table = manager.dict(step=0)
            yield lambda: table["step"], lambda step: table.update(step=step)
    elif kind == "hidden":
        hidden = in_a_library(mmap.mmap(-1, 1))
        yield lambda: hidden.value[0], lambda step: hidden.value.__setitem__(0, step)
    else:
        with contextlib.closing(shared_memory.SharedMemory(create=True, size=1)) as block:
            yield Attached(block.name), lambda step: block.buf.__setitem__(0, step)
            block.unlink()


class Attached:
    def __init__(self, name):
        self.name, self.block = name, None

    def __call__(self):
        self.block = self.block or shared_memory.SharedMemory(self.name)
        return self.block.buf[0]


@pytest.mark.parametrize("channel", ["tensor", "value", "array", "memmap", "manager", "hidden", "by name"])
def test_what_the_loop_writes_in_shared_memory_arrives_as_soon_as_in_torch(channel):
    def through(kind):
        write(0)
        torch.manual_seed(0)
        dataset, seen = Straggling(read, size=30), []
        for step, batch in enumerate(kind(dataset, num_workers=WORKERS), 1):
            seen.append(batch.tolist())
            wait_for(lambda: dataset.loads >= min(step + WINDOW, 30))  # noqa: B023
            write(step)
        return seen

    with channel_of(channel) as (read, write):
        assert through(steadyloader.DataLoader) == through(data.DataLoader)


def test_a_file_that_a_worker_could_map_later_counts_at_once():
    mapped = np.memmap("labels", float, "w+", shape=1)
    assert batches_ahead(steadyloader.DataLoader(Straggling(), num_workers=WORKERS)) == WINDOW + mapped[0]


def test_shared_memory_that_workers_never_touch_is_no_obstacle():
    lock, tensor = multiprocessing.RLock(), torch.zeros(1).share_memory_()  # as tqdm's, and a model's
    np.save("table", np.zeros(1 << 18))
    table = np.load("table.npy", mmap_mode="r")
    with lock:
        loader = steadyloader.DataLoader(Straggling(lambda: table[0]), num_workers=WORKERS)
        assert batches_ahead(loader) > WINDOW + tensor.item()


def test_a_crash_and_a_resume_while_far_ahead():
    expected = epochs(data.DataLoader(Straggling(), shuffle=True, num_workers=WORKERS))
    crashing = Straggling(faults={41: Times(segfault)})
    loader = steadyloader.DataLoader(crashing, shuffle=True, num_workers=WORKERS)
    assert epochs(loader) == expected and len(loader.incidents) == 1

    first, second = (steadyloader.StatefulDataLoader(Straggling(), shuffle=True, num_workers=2) for _ in "12")
    iterator = iter(first)
    assert tasks_after(iterator, STEPS_TO_GET_AHEAD) > WINDOW
    second.load_state_dict(first.state_dict())
    resumed = iter(second)
    assert len(resumed._supervisor.schedule.tasks) == WINDOW
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in iterator]


def test_the_first_worker_loads_while_the_others_are_forked(monkeypatch):
    dataset, fork, loads_at_forks = Straggling(), os.fork, []

    def fork_after_a_load():
        if loads_at_forks:
            wait_for(lambda: dataset.loads)
        loads_at_forks.append(dataset.loads)
        return fork()

    monkeypatch.setattr(os, "fork", fork_after_a_load)
    assert len(list(steadyloader.DataLoader(dataset, 20, shuffle=True, num_workers=3))) == 4
    assert [bool(loads) for loads in loads_at_forks] == [False, True, True, True]


class ShufflesWhenMeasured:
    def __init__(self):
        self.rows = np.arange(12)

    def __len__(self):
        np.random.shuffle(self.rows)
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Draws:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand((), generator=self.generator)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("dataset", ["its length", "the generator"])
def test_workers_are_forked_first_where_the_sampler_changes_the_dataset(dataset, shuffle):
    def through(kind):
        random.seed(0)
        np.random.seed(0)
        if dataset == "its length":
            return epochs(kind(ShufflesWhenMeasured(), 2, shuffle, num_workers=2), 2)
        generator = torch.Generator().manual_seed(3)
        return epochs(kind(Draws(generator), 2, shuffle, num_workers=2, generator=generator), 2)

    assert through(steadyloader.DataLoader) == through(data.DataLoader)
