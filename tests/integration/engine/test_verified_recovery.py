"""A replacement of a map-style worker says whether it makes its predecessor's batches, and is right."""

import multiprocessing
import random
import time

import numpy as np
import pytest
import torch
from support import Disturbed, Noisy, Times, epochs, ids, kill, outline, recoveries, segfault
from torch.utils import data

from steadyloader import DataLoader

pytestmark = pytest.mark.uses_torchs_workers


class SeedsOnFirstUse(Noisy):
    """As optical-flow datasets do."""

    is_seeded = False

    def __getitem__(self, index):
        if not self.is_seeded:
            self.is_seeded = True
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(data.get_worker_info().id + self.size)
        return super().__getitem__(index)


class OwnsOneFromFirstUse(Noisy):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(data.get_worker_info().seed)
        return super().__getitem__(index) + self.rng.random() / 2


@pytest.mark.parametrize("steps", [{1}, {7, 8, 15}, {20, 21}], ids=["first", "middle", "between epochs"])
@pytest.mark.parametrize(
    "dataset",
    [
        Noisy(60),
        SeedsOnFirstUse(60),
        OwnsOneFromFirstUse(60),
        data.ConcatDataset([SeedsOnFirstUse(3), SeedsOnFirstUse(54), SeedsOnFirstUse(3)]),
    ],
    ids=["plain", "global", "own", "concat"],
)
def test_seeding_on_first_use_is_recovered_exactly(dataset, steps):
    arguments = {"batch_size": 3, "num_workers": 2, "persistent_workers": True, "shuffle": True}
    loader = DataLoader(dataset, **arguments)
    assert epochs(Disturbed(loader, steps), 3) == epochs(data.DataLoader(dataset, **arguments), 3)
    assert "differs" not in recoveries(loader) and ("verified" in recoveries(loader) or steps == {1})


@pytest.mark.parametrize("kind", [SeedsOnFirstUse, OwnsOneFromFirstUse])
def test_the_last_batch_may_be_the_one_that_seeded(kind):
    loader = DataLoader(kind(12, {4: Times(kill)}), 3, num_workers=1)
    assert epochs(loader) == epochs(data.DataLoader(kind(12), 3, num_workers=1))
    assert recoveries(loader) == ["verified"]


def test_a_member_that_only_the_first_batch_used_does_not_seed_again():
    def through(kind, faults):
        dataset = data.ConcatDataset([SeedsOnFirstUse(2), SeedsOnFirstUse(8, faults)])
        return epochs(kind(dataset, batch_sampler=[[0, 2], [3, 4], [5, 6], [7, 8], [1, 9]], num_workers=1))

    assert through(DataLoader, {5: Times(kill)}) == through(data.DataLoader, {})


class SeedsEachEpoch(Noisy):
    seen = rng = None

    def __init__(self, is_global):
        super().__init__(60)
        self.epoch, self.is_global = multiprocessing.RawValue("i", 0), is_global

    def __getitem__(self, index):
        if self.seen != self.epoch.value:
            self.seen = self.epoch.value
            self.rng = np.random.default_rng([self.seen, data.get_worker_info().id])
            if self.is_global:
                random.seed(self.rng.random())
        return super().__getitem__(index) + self.rng.random() / 2


@pytest.mark.needs_linux
@pytest.mark.parametrize("is_global", [False, True])
def test_seeding_at_each_epoch_is_recovered_exactly(is_global):
    def through(kind, steps):
        dataset, seen = SeedsEachEpoch(is_global), []
        loader = Disturbed(kind(dataset, 3, num_workers=2, persistent_workers=True), steps)
        for dataset.epoch.value in range(3):
            seen += epochs(loader)
        return seen

    assert through(DataLoader, {9, 20, 21, 30, 40}) == through(data.DataLoader, ())


class Mosaics(Noisy):
    """Partners come from the samples that this worker has loaded, as in YOLO."""

    buffer = ()

    def __getitem__(self, index):
        self.buffer = [*self.buffer[-63:], index]
        return {"row": super().__getitem__(index), "partners": torch.tensor(random.choices(self.buffer, k=3))}


def test_what_a_worker_kept_for_itself_differs_and_the_part_is_named():
    loader = DataLoader(Mosaics(80, {60: Times(kill)}), 4, num_workers=1)
    assert ids(batch["row"] for batch in loader) == list(range(80))
    (incident,) = loader.incidents
    assert incident.evidence["recovery"] == "differs"
    assert incident.evidence["differing_parts"] == ["batch['partners']"]
    assert "nothing was left out" not in incident.done and "differs: " in str(incident)


class LeakyMosaics(Mosaics):
    def __getitem__(self, index):
        vars(self).setdefault("leak", []).append(np.ones(1 << 17))
        return super().__getitem__(index)


@pytest.mark.needs_linux
def test_recycling_that_differs_warns_that_augmentations_may_repeat():
    loader = DataLoader(LeakyMosaics(200), 4, num_workers=1, max_worker_memory="80MB")
    assert ids(batch["row"] for batch in loader) == list(range(200))
    first = loader.incidents[0]
    assert (first.action, first.evidence["recovery"]) == (
        "recycled",
        "differs",
    ) and "may repeat" in first.done


def test_a_death_before_any_batch_is_unchecked():
    loader = DataLoader(Noisy(8, {1: Times(kill)}), 2, num_workers=1)
    assert ids(loader) == list(range(8)) and recoveries(loader) == ["unchecked"]


def test_a_worker_seeded_from_the_clock_is_verified_by_its_first_batch():
    def seed(worker):
        random.seed(time.time_ns())

    loader = DataLoader(Noisy(8, {3: Times(kill)}), 2, num_workers=1, worker_init_fn=seed)
    assert ids(loader) == list(range(8)) and recoveries(loader) == ["verified"]


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_skipped_crash_says_whether_the_recovery_was_verified():
    loader = DataLoader(Noisy(12, {7: segfault}), 2, num_workers=1, on_bad_sample="skip")
    assert 7 not in ids(loader) and recoveries(loader) == ["verified"]


def test_a_check_that_crashes_is_dropped_and_blames_no_sample(tmp_path):
    def crash_from_the_second_time():
        if (tmp_path / "seen").exists():
            segfault()
        (tmp_path / "seen").touch()

    dataset = Noisy(12, {5: crash_from_the_second_time, 7: Times(kill)})
    loader = DataLoader(dataset, 2, num_workers=1, on_bad_sample="skip")
    assert ids(loader) == list(range(12)) and set(recoveries(loader)) == {"unchecked"}
    assert outline(loader)[1:] == [("transient", "retried", None)] * 2


class Counted:
    calls = 0

    def __getstate__(self):
        Counted.calls += 1
        return {"call": Counted.calls}


@pytest.mark.parametrize("is_iterable", [False, True])
def test_a_fingerprint_does_not_run_pickling_hooks_again(is_iterable):
    dataset = data.datapipes.iter.IterableWrapper(range(4)) if is_iterable else range(4)
    loader = DataLoader(dataset, num_workers=1, collate_fn=lambda samples: Counted())
    assert [batch.call for batch in loader] == [1, 2, 3, 4]
