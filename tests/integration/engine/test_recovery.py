"""A worker dies, and the epoch goes on with the batches that torch gives undisturbed."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from multiprocessing.process import BaseProcess

import numpy as np
import pytest
import torch
from support import (
    Batched,
    Disturbed,
    Noisy,
    NoisyStream,
    Times,
    epochs,
    error,
    ids,
    kill,
    outline,
    recoveries,
    segfault,
)
from torch.utils import data

from steadyloader import DataLoader, WorkerError


@pytest.mark.slow
@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "dataset", [Noisy(60), Batched(60), NoisyStream((29, 31))], ids=["map", "getitems", "stream"]
)
def test_killed_from_outside(dataset, persistent, method):
    arguments = {"batch_size": 3, "num_workers": 2, "persistent_workers": persistent}
    arguments["shuffle"] = isinstance(dataset, Noisy)
    loader = DataLoader(dataset, multiprocessing_context=method, **arguments)
    assert epochs(Disturbed(loader, {1, 2, 9, 20, 21, 30, 47}), 3) == epochs(
        data.DataLoader(dataset, **arguments), 3
    )
    assert ("external-signal", "retried", None) in outline(loader)
    assert {incident.cause for incident in loader.incidents} == {"external-signal"}


@pytest.mark.uses_torchs_workers
def test_under_spawn():
    loader = DataLoader(
        Noisy(faults={13: Times(segfault)}), 3, num_workers=1, multiprocessing_context="spawn"
    )
    assert epochs(loader) == epochs(data.DataLoader(Noisy(), 3, num_workers=1))
    assert outline(loader) == [("transient", "retried", 13)]


def through_errors(loader):
    torch.manual_seed(0)
    batches, seen = iter(loader), []
    while True:
        try:
            seen.append(next(batches).tolist())
        except ValueError:
            seen.append("error")
        except StopIteration:
            return seen


@pytest.mark.uses_torchs_workers
def test_a_batch_that_raised_still_moved_the_generators():
    ours = DataLoader(Noisy(faults={4: error, 7: Times(kill)}), 3, num_workers=1)
    assert through_errors(ours) == through_errors(data.DataLoader(Noisy(faults={4: error}), 3, num_workers=1))


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize("make", [Noisy, lambda faults: NoisyStream((40,), faults)], ids=["map", "stream"])
def test_batches_discarded_between_epochs_are_redone(make):
    def through(kind, faults):
        loader = kind(make(faults=faults), 2, num_workers=1, persistent_workers=True, prefetch_factor=3)
        torch.manual_seed(0)
        next(iter(loader))
        return epochs(loader)

    late_kill = Times(lambda: (time.sleep(0.2), kill()))
    assert through(DataLoader, {5: late_kill}) == through(data.DataLoader, {})


def seed_from_the_clock(worker):
    torch.manual_seed(time.time_ns())


def test_a_stream_seeded_at_random_by_worker_init_fn_is_replayed():
    loader = DataLoader(
        NoisyStream((12,), {7: Times(kill)}), 2, num_workers=1, worker_init_fn=seed_from_the_clock
    )
    assert ids(loader) == list(range(12))


class Unrepeatable(NoisyStream):
    """Differs in a single element, deep inside a large tensor."""

    def __iter__(self):
        for row in super().__iter__():
            image = torch.zeros(100_000)
            image[77_777] = os.getpid() * (row[0] == 5)
            yield row, image


def test_a_stream_that_replays_differently_raises():
    loader = DataLoader(Unrepeatable((20,), {13: Times(kill)}), 2, num_workers=1, on_bad_sample="skip")
    seen = []
    with pytest.raises(WorkerError) as caught:
        seen.extend(rows for rows, _ in loader)
    assert caught.value.incident.cause == "stream-diverged" and ids(seen) == list(range(12))


def test_a_replay_that_would_take_too_long_raises():
    faults = {1: lambda: time.sleep(0.3), 6: Times(kill)}
    with pytest.raises(WorkerError, match="max_recovery_time"):
        list(DataLoader(NoisyStream((9,), faults), 2, num_workers=1, max_recovery_time=0.2))


def test_a_replay_that_turns_out_too_long_raises(tmp_path):
    def slow_the_second_time():
        time.sleep(100 * (tmp_path / "seen").exists())
        (tmp_path / "seen").touch()

    with pytest.raises(WorkerError, match="max_recovery_time"):
        list(
            DataLoader(
                NoisyStream((9,), {1: slow_the_second_time, 6: Times(kill)}),
                num_workers=1,
                max_recovery_time=1,
            )
        )


class Products(Noisy):
    def __getitem__(self, index):
        product = (super().__getitem__(index).float()[None] @ torch.ones(5, 1)).dtype
        return (
            f"{product} {torch.is_grad_enabled()} {torch.is_inference_mode_enabled()} {torch.ones(1).device}"
        )


def test_a_replacement_does_not_inherit_the_training_steps_modes():
    batches = iter(DataLoader(Products(12, {6: Times(kill)}), None, num_workers=1))
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert set(batches) == {"torch.float32 True False cpu"}


def test_a_death_is_seen_while_a_grandchild_holds_the_descriptors(tmp_path):
    def die_leaving_a_child():
        held = [int(fd) for fd in os.listdir("/proc/self/fd")[3:] if os.path.exists(f"/proc/self/fd/{fd}")]
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], pass_fds=held)
        (tmp_path / "pid").write_text(str(child.pid))
        kill()

    try:
        assert ids(DataLoader(Noisy(8, {3: Times(die_leaving_a_child)}), 2, num_workers=1)) == list(range(8))
    finally:
        orphan = int((tmp_path / "pid").read_text())
        os.kill(orphan, signal.SIGKILL)
        if os.getpid() == 1:  # as in a sandbox, where the orphan has become this process's child
            os.waitpid(orphan, 0)


def test_recovery_when_the_trainer_ignores_sigchld():
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert ids(DataLoader(Noisy(8, {3: Times(kill)}), 2, num_workers=2)) == list(range(8))
    finally:
        signal.signal(signal.SIGCHLD, previous)


def test_deaths_without_progress_come_to_an_end():
    faults = {index: Times(segfault) for index in range(20)}
    with pytest.raises(WorkerError, match="keep dying"):
        list(DataLoader(Noisy(20, faults), 20, num_workers=1, on_bad_sample="skip"))


def test_deaths_with_progress_do_not():
    loader = DataLoader(Noisy(20, {index: Times(kill) for index in range(20)}), num_workers=1)
    assert ids(loader) == list(range(20)) and len(loader.incidents) == 20


def test_two_kills_on_one_sample_do_not_condemn_it():
    loader = DataLoader(Noisy(8, {3: Times(kill, 2)}), 2, num_workers=1, on_bad_sample="skip")
    assert ids(loader) == list(range(8))


def test_a_fork_that_fails_for_a_while(monkeypatch):
    batches = iter(DataLoader(Noisy(12, {7: Times(kill)}), 2, num_workers=1))
    start, refusals = BaseProcess.start, [BlockingIOError(11, "Resource temporarily unavailable")] * 2

    def start_or_refuse(process):
        if refusals:
            raise refusals.pop()
        start(process)

    monkeypatch.setattr(BaseProcess, "start", start_or_refuse)
    assert ids(batches) == list(range(12)) and not refusals


def test_a_stream_that_could_not_be_checked_is_not_called_complete():
    loader = DataLoader(NoisyStream((8,), {2: Times(kill)}), 4, num_workers=1)
    assert ids(loader) == list(range(8)) and recoveries(loader) == ["unchecked"]
    assert "nothing was left out" not in loader.incidents[0].done


def seed_globally(owner):
    if not vars(owner).get("is_seeded"):
        owner.is_seeded = True
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(data.get_worker_info().id)


class SeedsOnFirstUse(Noisy):
    def __getitem__(self, index):
        seed_globally(self)
        return super().__getitem__(index)


class StreamSeedsOnFirstUse(NoisyStream):
    def __iter__(self):
        seed_globally(self)
        return super().__iter__()


class CollateSeedsOnFirstUse:
    def __call__(self, samples):
        seed_globally(self)
        return torch.stack(samples) + torch.rand(())


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize(
    ("dataset", "collate"),
    [
        (SeedsOnFirstUse(60), None),
        (StreamSeedsOnFirstUse((30,)), None),
        (Noisy(60), CollateSeedsOnFirstUse()),
    ],
    ids=["map", "stream", "collate"],
)
def test_seeding_on_first_use_does_not_start_the_augmentations_again(dataset, collate):
    arguments = {"batch_size": 3, "num_workers": 2, "persistent_workers": True, "collate_fn": collate}
    ours = Disturbed(DataLoader(dataset, **arguments), {5, 20, 31})
    assert epochs(ours, 2) == epochs(data.DataLoader(dataset, **arguments), 2)


def test_a_replacement_makes_only_one_batch_again_where_no_random_number_is_drawn():
    loads = multiprocessing.RawArray("i", 12)

    def count(indices):
        loads[indices[0]] += 1
        return indices[0] if indices != [5] or loads[5] > 1 else kill()

    assert list(DataLoader(range(12), num_workers=1, collate_fn=count)) == list(range(12))
    assert list(loads) == [1] * 4 + [3, 2] + [1] * 6
