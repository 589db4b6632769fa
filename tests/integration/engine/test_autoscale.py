"""Under autoscale the batches depend on the seed alone, and the workers follow the work."""

import copy
import functools
import itertools
import json
import multiprocessing
import os
import random
import time
from unittest import mock

import numpy as np
import pytest
import torch
from autoscaling import Augmented, autoscaled, stepping
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    Noisy,
    NoisyStream,
    Times,
    command,
    epochs,
    error,
    ids,
    kill,
    needs,
    noise,
    outline,
    recoveries,
    reports,
    run_script,
    segfault,
    worker_id,
    write_script,
)
from torch.utils import data

from steadyloader import DataLoader, StatefulDataLoader, torch_private
from steadyloader.engine.autoscale import autoscaler
from steadyloader.engine.autoscale.controller import Controller
from steadyloader.system import memory


class OwnsGenerators(Augmented):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.sources = np.random.default_rng(), random.Random(), np.random.RandomState()

    def draw(self):
        return [source.random() for source in self.sources]


class SeedsOnFirstUse(Augmented):
    rng = None

    def draw(self):
        if self.rng is None:
            self.rng = np.random.default_rng(os.getpid())
            random.seed(worker_id())
        return [self.rng.random(), *noise()[1:]]


class UsesTheWorkersSeed(Augmented):
    def draw(self):
        info = data.get_worker_info()
        assert 0 <= info.id < info.num_workers and info.dataset is self
        return [info.seed % 1000, torch.initial_seed() % 1000, random.random()]


def concatenated(size, faults=None):
    return data.ConcatDataset([SeedsOnFirstUse(size // 2, faults), SeedsOnFirstUse(size - size // 2)])


DATASETS = st.sampled_from([Augmented, OwnsGenerators, SeedsOnFirstUse, UsesTheWorkersSeed, concatenated])


@pytest.mark.slow
@settings(max_examples=25)
@given(DATASETS, st.integers(4, 40), st.sampled_from([None, 3]), st.integers(2, 5), st.booleans(), st.data())
def test_equal_batches_over_worker_counts_and_kills(dataset, size, batch_size, workers, persistent, drawn):
    def build(count, faults):
        return autoscaled(
            dataset(size, faults), count, batch_size, shuffle=True, persistent_workers=persistent
        )

    faults = {index: Times(kill) for index in drawn.draw(st.sets(st.integers(0, size - 1), max_size=1))}
    expected = epochs(build(1, {}), 2)
    assert epochs(loader := build(workers, faults), 2) == expected
    assert {incident.action for incident in loader.incidents} <= {"retried"}
    assert "differs" not in recoveries(loader)


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("own_generator", [False, True])
def test_the_order_and_the_trainers_generator_are_torchs_and_no_number_repeats(persistent, own_generator):
    def run(kind, **options):
        generator = torch.Generator().manual_seed(1) if own_generator else None
        arguments = {"num_workers": 3, "persistent_workers": persistent, "generator": generator}
        return epochs(kind(OwnsGenerators(60), 2, True, **arguments, **options), 3)

    theirs, ours = run(data.DataLoader), run(DataLoader, autoscale=True)
    assert [([row[0] for row in rows], state) for rows, state in ours] == [
        ([row[0] for row in rows], state) for rows, state in theirs
    ]
    numbers = [number for rows, _ in ours for row in rows for number in row[1:]]
    assert len(set(numbers)) == len(numbers)


@pytest.mark.parametrize("persistent", [False, True])
def test_slow_storage_gets_workers_which_are_kept_for_the_next_epoch(persistent):
    torch.manual_seed(0)
    loader = autoscaled(SeedsOnFirstUse(400, seconds=0.05), 1, persistent_workers=persistent, max_workers=6)
    batches = [batch.tolist() for batch in stepping(loader)]
    assert loader.stats["workers"] == 6 and not loader.incidents
    second = iter(loader)
    assert sum(worker.is_alive() for worker in second._workers) == 6
    torch.manual_seed(0)
    assert batches == [batch.tolist() for batch in autoscaled(SeedsOnFirstUse(400), 2)]


def test_idle_workers_are_let_go_down_to_the_count_that_was_asked_for():
    dataset = Augmented(10_000, dict.fromkeys(range(600), functools.partial(time.sleep, 0.02)))
    batches, seen, counts = iter(loader := autoscaled(dataset, 3)), [], []
    while len(seen) < 600 or loader.stats["workers"] > 2 or counts[-1] > 3:
        seen += ids([next(batches)])
        counts.append(sum(worker.is_alive() for worker in batches._workers))
        time.sleep(0.005 if len(seen) < 600 else 0.02)
    seen += ids(itertools.islice(stepping(batches, 0.02), 25))
    assert max(counts) > 3 == sum(worker.is_alive() for worker in batches._workers)
    assert seen + ids(batches) == list(range(10_000)) and not loader.incidents


def test_a_buffer_that_a_sample_needs_for_a_moment_counts_for_memory(monkeypatch):
    def count(megabytes):
        dataset = Augmented(160, dict.fromkeys(range(0, 160, 20), lambda: b"x" * (megabytes << 20)), 0.02)
        loader = autoscaled(dataset, 1)
        assert ids(stepping(loader)) == list(range(160))
        return loader.stats["workers"]

    monkeypatch.setattr(memory, "room", lambda: memory.Room(300 << 20, 0, "machine"))
    assert count(200) == 1 < count(0)


def test_a_kill_is_verified():
    loader = autoscaled(SeedsOnFirstUse(40, {31: Times(segfault)}), 2)
    assert epochs(loader) == epochs(autoscaled(SeedsOnFirstUse(40), 3))
    assert recoveries(loader) == ["verified"]


@pytest.mark.slow
@pytest.mark.usefixtures("_no_clean_probe")
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_bad_samples_and_exclusions(policy):
    def build(workers, **options):
        dataset = SeedsOnFirstUse(40, {0: segfault, 7: error, 30: segfault})
        return autoscaled(dataset, workers, 4, on_bad_sample=policy, **options)

    batches = epochs(loader := build(1), 2)
    assert {index for _, _, index in outline(loader)} == {0, 7, 30}
    assert {row[0] for rows, _ in batches for row in rows} == set(range(40)) - {0, 7, 30}
    assert epochs(build(3, report_dir=False), 2) == batches
    one, three = (build(count, exclude="steadyloader-reports") for count in (1, 3))
    assert epochs(one) == epochs(three) and not three.incidents


@pytest.mark.slow
@settings(max_examples=20)
@given(
    DATASETS,
    st.booleans(),
    st.dictionaries(st.integers(1, 24), st.integers(1, 4), min_size=1, max_size=3),
)
def test_a_resume_with_another_worker_count_is_exact(dataset, persistent, workers_from):
    def build(workers):
        arguments = {"shuffle": True, "persistent_workers": persistent}
        return autoscaled(dataset(20), workers, kind=StatefulDataLoader, **arguments)

    def train(stops):
        torch.manual_seed(0)
        loader, seen = build(2), []
        while len(seen) < 30:
            for batch in loader:
                seen.append(batch.tolist())
                if len(seen) in stops:
                    state, generator = copy.deepcopy(loader.state_dict()), torch.get_rng_state()
                    assert not loader.incidents
                    (loader := build(stops[len(seen)])).load_state_dict(state)
                    torch.set_rng_state(generator)
                    break
        assert not loader.incidents
        return seen

    assert train(workers_from) == train({})


@pytest.mark.parametrize("saved_with", [False, True])
def test_a_state_from_the_other_mode_keeps_its_place_and_says_so(saved_with):
    before, after = (
        StatefulDataLoader(Augmented(), 2, num_workers=2, autoscale=mode)
        for mode in (saved_with, not saved_with)
    )
    seen = ids(itertools.islice(batches := iter(before), 5))
    after.load_state_dict(before.state_dict())
    del batches
    assert seen + ids(after) == list(range(24))
    assert outline(after) == [("resume-differs", "warned", None)]


class Counts(Augmented):
    count = 0

    def draw(self):
        self.count += 1
        return [self.count]


def test_a_dataset_with_hidden_state_is_told_of():
    assert len(list(loader := autoscaled(Counts(60), 2))) == 30
    assert outline(loader) == [("autoscale-differs", "warned", None)]


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize(("dataset", "workers"), [(NoisyStream(), 2), (Augmented(), 0)])
def test_a_stream_or_a_loader_without_workers_is_left_as_it_is(dataset, workers, caplog):
    loader = autoscaled(dataset, workers)
    assert epochs(loader, 2) == epochs(data.DataLoader(dataset, 2, num_workers=workers), 2)
    assert caplog.text.count("autoscale leaves") == 1


class DrawsAsItGoes(data.Sampler):
    def __iter__(self):
        return (int(torch.randint(200, ())) for _ in range(200))


@pytest.mark.uses_torchs_workers
def test_a_sampler_that_shares_the_trainers_generator_keeps_torchs_order():
    def order(kind, **options):
        torch.manual_seed(0)
        loader = kind(Augmented(200, seconds=0.005), 2, sampler=DrawsAsItGoes(), num_workers=1, **options)
        return [(ids([batch]), torch.rand(()).item()) for batch in loader]

    assert order(DataLoader, autoscale=True) == order(data.DataLoader)


class HasACursor(data.Sampler):
    place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.place % 100


def test_an_epoch_that_is_broken_off_with_a_samplers_cursor_further_on_is_told_of(caplog):
    loader = autoscaled(Augmented(100, seconds=0.01), 1, sampler=(sampler := HasACursor()))
    for number, _ in enumerate(stepping(loader), 1):
        if sampler.place > 2 * (number + 3):
            break
    before = sampler.place
    assert len(list(itertools.islice(loader, 50))) == 50 and sampler.place == before + 2 * (50 + 2)
    assert caplog.text.count("its order may differ") == 1


def test_a_samplers_error_comes_where_it_does_in_torch():
    def indices():
        yield from range(300)
        raise KeyError("the sampler's")

    def count(**options):
        seen = []
        with pytest.raises(KeyError, match="sampler"):
            seen += stepping(
                DataLoader(Augmented(300, seconds=0.005), 2, sampler=indices(), num_workers=1, **options)
            )
        return len(seen)

    assert count(autoscale=True) == count()


@pytest.mark.parametrize("limit", ["list", "slow list", "queue"])
def test_a_worker_init_fn_with_one_thing_for_each_worker_does_no_harm(limit):
    devices = multiprocessing.SimpleQueue()
    set_up = {
        "list": lambda worker: [0][worker],
        "slow list": lambda worker: time.sleep(3 * worker) or [0][worker],
        "queue": lambda _: devices.get(),
    }[limit]
    loader = autoscaled(Augmented(80, seconds=0.01), 1, worker_init_fn=set_up)
    for _ in range(2):
        devices.put(0)
        assert ids(stepping(loader)) == list(range(80)) and not loader.incidents
    devices.close()


class Pinnable:
    def __init__(self, samples):
        self.rows, self.is_pinned = torch.stack(samples), False

    def pin_memory(self):
        self.is_pinned = True
        return self


def test_added_and_replaced_workers_batches_are_pinned_too(accelerator):
    def rows(loader):
        torch.manual_seed(0)
        batches = list(stepping(loader))
        return torch.cat([batch.rows for batch in batches]).tolist(), {batch.is_pinned for batch in batches}

    expected, _ = rows(autoscaled(Augmented(300), 1, collate_fn=Pinnable))
    dataset = Augmented(300, {250: Times(kill)}, seconds=0.01)
    assert rows(loader := autoscaled(dataset, 1, collate_fn=Pinnable, pin_memory=True)) == (expected, {True})
    assert loader.stats["workers"] > 1 and recoveries(loader) == ["verified"]


def test_the_load_that_is_thrown_away_does_not_count_for_the_timeout():
    assert ids(autoscaled(Augmented(1, seconds=2), 1, 1, timeout=3.5)) == [0]


@pytest.mark.parametrize("seed", range(3))
def test_workers_that_come_and_go_and_die_at_random(seed, monkeypatch):
    expected, chance = epochs(autoscaled(SeedsOnFirstUse(200), 1, shuffle=True)), random.Random(seed)

    def decide(controller, *_):
        controller.workers, controller.window = chance.randint(1, 6), chance.choice([6, 40])

    monkeypatch.setattr(Controller, "observe", decide)
    monkeypatch.setattr(autoscaler, "TICK", 0)
    faults = {index: Times(kill) for index in chance.sample(range(200), 12)}
    assert epochs(autoscaled(SeedsOnFirstUse(200, faults, 0.002), 3, shuffle=True)) == expected


def test_ranks_that_read_the_same_shard_get_the_same_batches():
    def noise_of(rank, shard):
        sampler = data.DistributedSampler(range(8), 2, shard)
        with mock.patch.object(torch_private, "world_size_and_rank", return_value=(4, rank)):
            return [
                row[1:] for rows, _ in epochs(autoscaled(Augmented(8), 1, sampler=sampler)) for row in rows
            ]

    assert noise_of(0, 0) == noise_of(1, 0) != noise_of(2, 1)


def test_a_sampler_that_draws_only_now_and_then_is_told_of(caplog):
    class ShufflesEachBucket:
        def __iter__(self):
            return (index for _ in range(3) for index in torch.randperm(100).tolist())

    list(stepping(autoscaled(Augmented(100, seconds=0.01), 1, sampler=ShufflesEachBucket())))
    assert caplog.text.count("draws from a global generator") == 1


@pytest.mark.parametrize("options", [{"multiprocessing_context": "forkserver"}, {"in_order": False}])
def test_other_settings_give_the_same_batches(options):
    if "in_order" in options and not hasattr(data.DataLoader([]), "in_order"):
        pytest.skip("needs in_order")
    dataset = data.Subset(Noisy(30), range(30))
    one, other = (
        sorted([row[:1] + row[2:] for row in rows] for rows, _ in epochs(autoscaled(dataset, 2, **each)))
        for each in ({}, options)
    )
    assert one == other


@needs("albumentations")
def test_albumentations_own_generators(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    class Pictures(Augmented):
        transform = albumentations.Compose([albumentations.RandomCrop(4, 4), albumentations.GaussNoise(p=1)])

        def draw(self):
            return self.transform(image=np.arange(243, dtype=np.uint8).reshape(9, 9, 3))["image"].ravel()

    batches = epochs(loader := autoscaled(Pictures(40), 3), 2)
    assert batches == epochs(autoscaled(Pictures(40), 1), 2) and not loader.incidents
    assert len({tuple(row[1:]) for rows, _ in batches for row in rows}) == 80


SLOW_STORAGE = """
    import os, subprocess, sys, time, torch
    class Remote:
        def __len__(self): return 100_000
        def __getitem__(self, index):
            time.sleep(0.1)
            return index
    loader = torch.utils.data.DataLoader(Remote(), num_workers=1)
    for batch in loader:
        time.sleep(0.02)
"""


def test_the_flag_and_status():
    status, output = run_script(
        SLOW_STORAGE
        + """
        if loader.stats["workers"] == 5:
            subprocess.run([sys.executable, "-m", "steadyloader", "status", "--json", str(os.getpid())])
            break
        """,
        "--autoscale",
        "--max-workers=5",
    )
    (loader,) = json.loads(output)["loaders"]
    assert status == 0 and [worker["id"] for worker in loader["workers"]] == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_profile_advises_it_and_works_with_it():
    def profile(*flags):
        output = command("profile", "--json", "--seconds=5", *flags, write_script(SLOW_STORAGE))[1]
        return json.loads(output)["loaders"][0]

    without, scaled = profile(), profile("--autoscale")
    assert "--autoscale" in without["advice"] and "--autoscale" not in scaled["advice"]
    assert scaled["num_workers"] >= 5 and scaled["lines"][0]["function"] == "__getitem__"


def test_replay_draws_the_same_numbers():
    source = """
        import random, torch
        class Unlucky:
            def __len__(self): return 40
            def __getitem__(self, index):
                number = random.random()
                if index == 21:
                    raise ValueError(f"drew {number}")
                return index
        list(torch.utils.data.DataLoader(Unlucky(), 4, num_workers=2))
    """
    assert run_script(source, "--autoscale")[0] == 1
    (report,) = reports()
    _, output, errors = command("replay", "steadyloader-reports", "train.py")
    assert report["evidence"]["error"]["message"] in output + errors
