"""Differential tests: torch's loader is the oracle."""

import multiprocessing
import random
import sys

import numpy as np
import pytest
import torch
import with_state
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Batched, Noisy, NoisyStream, epochs, run, write_script
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import steadyloader
from steadyloader.system.platforms import IS_LINUX

pytestmark = pytest.mark.uses_torchs_workers

DATASETS = {
    "plain": Noisy,
    "getitems": Batched,
    "subset": lambda size: data.Subset(data.Subset(Noisy(size + 3), range(1, size + 2)), range(size)),
    "subset of getitems": lambda size: data.Subset(Batched(size + 1), range(1, size + 1)),
    "concat": lambda size: data.ConcatDataset([Noisy(1), Noisy(size)]),
}


def noisy_collate(samples):
    return data.default_collate(samples) + torch.rand(()) if isinstance(samples, list) else samples * 2


def reseed(worker):
    random.seed(torch.initial_seed() % 1000 + worker)
    np.random.normal()


@st.composite
def common_settings(draw):
    chosen = {
        "num_workers": draw(st.integers(0, 3)),
        "collate_fn": draw(st.sampled_from([None, noisy_collate])),
        "batch_size": draw(st.sampled_from([None, 1, 2, 5])),
    }
    if chosen["batch_size"]:
        chosen["drop_last"] = draw(st.booleans())
    if chosen["num_workers"]:
        chosen["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        chosen["persistent_workers"] = draw(st.booleans())
        chosen["worker_init_fn"] = draw(st.sampled_from([None, reseed]))
    return chosen


def sampling(kind, size, generator, chosen):
    if kind == "batches":
        lists = data.BatchSampler(data.RandomSampler(range(size), generator=generator), 3, False)
        return chosen | {"batch_sampler": lists, "batch_size": 1, "drop_last": False}
    return (
        chosen
        | {
            "sequential": {},
            "shuffled": {"shuffle": True},
            "weighted": {"sampler": data.WeightedRandomSampler([1.0] * size, 9, generator=generator)},
            "distributed": {"sampler": data.DistributedSampler(range(size), 2, 1)},
        }[kind]
    )


def history(loader, first_epoch_batches):
    """A first epoch that is cut short, then two whole ones."""
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)
    cut = [batch.tolist() for _, batch in zip(range(first_epoch_batches), loader, strict=False)]
    state = torch.get_rng_state().tolist()
    return cut, state, epochs(loader, 2), loader.generator and loader.generator.get_state().tolist()


@settings(max_examples=40 if IS_LINUX else 10)  # elsewhere each worker starts a manager for torch
@given(
    common_settings(),
    st.sampled_from(list(DATASETS)),
    st.sampled_from(["sequential", "shuffled", "weighted", "distributed", "batches"]),
    st.integers(1, 20),
    st.booleans(),
    st.integers(0, 4),
)
def test_map_style(chosen, dataset, sampler, size, own_generator, cut):
    def through(kind):
        generator = torch.Generator().manual_seed(5) if own_generator else None
        arguments = sampling(sampler, size, generator, chosen)
        return history(kind(DATASETS[dataset](size), generator=generator, **arguments), cut)

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


@settings(max_examples=20)
@given(common_settings(), st.lists(st.integers(0, 12), min_size=1, max_size=3))
def test_streams(chosen, lengths):
    ours, theirs = (
        kind(NoisyStream(lengths), **chosen) for kind in (steadyloader.DataLoader, data.DataLoader)
    )
    assert epochs(ours, 3) == epochs(theirs, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", with_state.KINDS)
@settings(max_examples=8)
@given(
    st.integers(0, 2),
    st.sampled_from([1, 3, 8]),
    st.booleans(),
    st.dictionaries(st.integers(0, with_state.SIZE - 1), st.sampled_from(["kill", "error"]), max_size=3),
)
def test_datasets_with_state_give_torchs_records_or_an_error(
    kind, workers, batch_size, is_persistent, faults
):
    if kind is with_state.EditsInPlace and multiprocessing.get_start_method() != "fork":
        pytest.skip("pickling shares its labels, so what a worker has edited outlives it")
    problem, has_survived = with_state.problem_with(
        with_state.Plan(kind, workers, batch_size, is_persistent, faults)
    )
    assert problem is None and (has_survived or faults)


@pytest.mark.parametrize("persistent", [False, True])
def test_datapipes_are_seeded_and_sharded(persistent):
    def through(kind):
        pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
        return epochs(kind(pipe, 3, shuffle=True, num_workers=2, persistent_workers=persistent), 3)

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("dataset", [Noisy(), NoisyStream()], ids=["map", "stream"])
def test_start_methods(method, dataset):
    arguments = {"batch_size": 4, "num_workers": 2, "worker_init_fn": reseed, "persistent_workers": True}
    ours = steadyloader.DataLoader(dataset, multiprocessing_context=method, **arguments)
    assert epochs(ours, 2) == epochs(data.DataLoader(dataset, **arguments), 2)


class Logged:
    def __init__(self):
        self.log = []

    def __iter__(self):
        self.log.append("iter")
        return (self.log.append(i) or [i] for i in range(9))


@pytest.mark.parametrize("persistent", [False, True])
def test_the_sampler_is_read_at_the_same_moments(persistent):
    def through(kind):
        sampler = Logged()
        loader = kind(Noisy(), batch_sampler=sampler, num_workers=2, persistent_workers=persistent)
        for _ in range(2):
            for _ in loader:
                sampler.log.append("batch")
        return sampler.log

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


class Lookup:
    def __getitem__(self, key):
        return f"{type(key).__name__} {key}"


def test_indices_are_passed_as_they_came():
    keys = ["a", (1, 2), np.int32(3), torch.arange(6)[2:4], None, slice(1, 2)]
    loader = steadyloader.DataLoader(Lookup(), batch_size=None, sampler=keys, num_workers=2)
    assert list(loader) == [Lookup()[key] for key in keys]


TABLES = {
    "plain": data.TensorDataset(torch.rand(12, 3, 2), torch.arange(12), torch.rand(12) > 0.5),
    "strided": data.TensorDataset(torch.rand(12, 3, 4, 4).contiguous(memory_format=torch.channels_last)),
    "large": data.TensorDataset(torch.rand(12, 20_000)),
    "empty rows": data.TensorDataset(torch.rand(12, 0)),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("table", TABLES)
def test_rows_of_a_tensor_dataset(table, workers):
    def through(kind):
        dataset = data.Subset(TABLES[table], range(11, 0, -1))
        lists = [[3, 1, 1], [-1, 0], [np.int64(2)], (4, 5)]
        loaders = [
            kind(each, batch_sampler=lists, num_workers=workers) for each in (dataset, dataset.dataset)
        ]
        return [[(t.tolist(), t.dtype, t.stride()) for t in batch] for loader in loaders for batch in loader]

    assert through(steadyloader.DataLoader) == through(data.DataLoader)
    loader = steadyloader.DataLoader(
        TABLES[table], 2, sampler=[0, 99], num_workers=workers, on_bad_sample="skip"
    )
    assert [len(batch[0]) for batch in loader] == [1]


def test_the_default_start_method_whichever_it_is():
    script = """
        from torch.utils.data import DataLoader
        from support import Noisy, Times, epochs, kill
        import steadyloader

        if __name__ == "__main__":
            theirs = epochs(DataLoader(Noisy(), 4, shuffle=True, num_workers=1))
            steadyloader.install(report_dir=False)
            killing = Noisy(faults={13: Times(kill)})
            assert epochs(DataLoader(killing, 4, shuffle=True, num_workers=1)) == theirs
    """
    status, output = run([sys.executable, write_script(script, "guarded.py")])
    assert status == 0 and "was killed" in output, output
