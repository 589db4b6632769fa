"""The bad-sample policies."""

import copy
import errno
import itertools
import random

import numpy as np
import pytest
import torch
from support import (
    LAUNCHER,
    Batched,
    Noisy,
    NoisyStream,
    Times,
    epochs,
    error,
    ids,
    kill,
    outline,
    reports,
    run,
    segfault,
    write_script,
)
from torch.utils import data

from steadyloader import DataLoader, WorkerError
from steadyloader.engine.worker import storage_errors

pytestmark = pytest.mark.usefixtures("_no_clean_probe")
WAYS = pytest.mark.parametrize(("fault", "workers"), [(error, 0), (error, 2), (segfault, 2)])


@pytest.fixture(autouse=True)
def _short_back_off(monkeypatch):
    monkeypatch.setattr(storage_errors, "BACK_OFF", (0.001,) * len(storage_errors.BACK_OFF))


@pytest.mark.slow
@pytest.mark.uses_torchs_workers
@WAYS
@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("dataset", [Noisy, Batched])
def test_the_result_is_torchs_for_the_indices_that_remain(dataset, policy, fault, workers):
    loader = DataLoader(
        dataset(16, dict.fromkeys([4, 6, 15], fault)), 4, num_workers=workers, on_bad_sample=policy
    )
    result = epochs(loader)
    lists = [[int(row[0]) for row in batch] for batch, _ in result]
    if policy == "skip":
        assert lists == [[0, 1, 2, 3], [5, 7], [8, 9, 10, 11], [12, 13, 14]]
    else:
        assert lists == [[0, 1, 2, 3], [5, 5, 7, 7], [8, 9, 10, 11], [12, 13, 14, 12]]
    if fault is segfault or dataset is Batched:  # a sample that raises keeps the numbers that it drew
        assert result == epochs(data.DataLoader(dataset(16), batch_sampler=lists, num_workers=workers))
    cause = "bad-sample" if fault is error else "native-crash-on-sample"
    action = "skipped" if policy == "skip" else "replaced"
    assert outline(loader) == [(cause, action, index) for index in (4, 6, 15)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Noisy, Batched])
def test_an_exception_is_raised_in_its_turn_and_names_the_sample(dataset, workers):
    loader = DataLoader(data.Subset(dataset(20, {15: error}), range(10, 20)), 4, num_workers=workers)
    batches = iter(loader)
    assert ids([next(batches)]) == [10, 11, 12, 13]
    with pytest.raises(ValueError, match="broken record") as caught:
        next(batches)
    assert ids(batches) == [18, 19]
    assert loader.incidents[0].sample == {"index": 15, "sampler_index": 5}
    if workers or hasattr(caught.value, "add_note"):
        assert caught.match("Sample 15 raises ValueError")


def test_a_crash_is_named_behind_random_split():
    part, _ = data.random_split(Noisy(16, {13: segfault}), [16, 0])
    loader = DataLoader(part, 4, num_workers=2, on_bad_sample="skip")
    assert sorted(ids(loader)) == [index for index in range(16) if index != 13]
    assert loader.incidents[0].sample == {"index": 13, "sampler_index": part.indices.index(13)}


def test_a_sample_is_named_inside_a_concatenation():
    loader = DataLoader(data.ConcatDataset([Noisy(5), Batched(5, {2: error})]), on_bad_sample="skip")
    list(loader)
    assert loader.incidents[0].sample == {
        "index": 7,
        "sampler_index": 7,
        "part": {"dataset": "Batched", "index": 2},
    }


@WAYS
def test_a_replacement_never_comes_from_outside_the_sampler(fault, workers):
    def once():
        dataset = Noisy(100, dict.fromkeys([10, 20, 60], fault))
        return ids(
            DataLoader(dataset, sampler=[10, 20, 30, 50, 60], num_workers=workers, on_bad_sample="replace")
        )

    assert once() == [30, 30, 30, 50, 50]


def test_a_replaced_batch_is_the_same_after_a_kill():
    def once(faults):
        return epochs(DataLoader(Noisy(12, {5: error} | faults), num_workers=2, on_bad_sample="replace"))

    assert once({4: Times(kill, 2)}) == once({})


@WAYS
@pytest.mark.parametrize("batch_size", [None, 1, 2])
def test_an_emptied_batch_is_dropped(batch_size, fault, workers):
    loader = DataLoader(Noisy(6, {0: fault, 1: fault}), batch_size, num_workers=workers, on_bad_sample="skip")
    assert ids(torch.atleast_2d(batch) for batch in loader) == [2, 3, 4, 5]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_emptied_batch_of_an_endless_sampler_is_refilled(workers):
    sampler = itertools.cycle([[0], [1], [2]])
    loader = DataLoader(
        Noisy(3, {1: error}), batch_sampler=sampler, num_workers=workers, on_bad_sample="skip"
    )
    assert ids(itertools.islice(loader, 6)) == [0, 0, 2, 0, 0, 2]
    assert outline(loader) == [("bad-sample", "replaced", 1)] * 2


@WAYS
def test_the_budget_counts_distinct_samples_over_the_loaders_life(fault, workers):
    dataset = Noisy(12, {1: fault, 6: fault})
    loader = DataLoader(dataset, 4, num_workers=workers, on_bad_sample="skip", max_bad_samples=2)
    assert len(ids(loader)) == len(ids(loader)) == 10
    dataset.faults[9] = fault
    with pytest.raises(WorkerError, match="budget of 2") as caught:
        list(loader)
    assert (caught.value.incident.sample["index"], caught.value.incident.action) == (9, "raised")


def test_every_epoch_tries_a_bad_sample_again():
    dataset = Noisy(4, {1: segfault})
    loader = DataLoader(dataset, 4, num_workers=1, on_bad_sample="skip")
    assert ids(loader) == [0, 2, 3]
    dataset.faults.clear()
    assert ids(loader) == [0, 1, 2, 3]


@pytest.mark.slow
@WAYS
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_fault_in_a_rare_augmentation_costs_no_sample(batch_size, fault, workers):
    def rarely():
        if random.random() < 0.1:
            fault()

    def once():
        dataset = Noisy(40, dict.fromkeys(range(40), rarely))
        loader = DataLoader(dataset, batch_size, num_workers=workers, on_bad_sample="skip")
        return epochs(loader), outline(loader)

    first = once()
    assert first == once() and {action for _, action, _ in first[1]} == {"retried"}


@WAYS
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_nothing_is_skipped_when_nothing_loads(policy, fault, workers):
    dataset = Noisy(30, dict.fromkeys(range(30), fault))
    loader = DataLoader(dataset, 2, num_workers=workers, on_bad_sample=policy, max_bad_samples=1.0)
    with pytest.raises(WorkerError, match="No sample loads"):
        list(loader)
    assert {incident.cause for incident in loader.incidents} == {"every-sample-fails"}
    assert not {incident.action for incident in loader.incidents} & {"skipped", "replaced"}


def test_the_first_sample_is_not_blamed_for_an_error_in_all():
    loader = DataLoader(Noisy(8, dict.fromkeys(range(8), error)), 2, num_workers=1)
    with pytest.raises(ValueError):
        next(iter(loader))
    assert outline(loader) == [("every-sample-fails", "raised", 0)]


@pytest.mark.parametrize("workers", [0, 1])
def test_storage_that_vanishes_mid_epoch_is_not_skipped_through(tmp_path, workers):
    (file := tmp_path / "mounted").touch()
    faults = dict.fromkeys(range(40), file.read_text) | {
        9: lambda: file.unlink(missing_ok=True) or file.read_text()
    }
    loader = DataLoader(Noisy(40, faults), 4, num_workers=workers, on_bad_sample="skip", max_bad_samples=40)
    with pytest.raises(WorkerError):
        list(loader)
    assert [incident.cause for incident in loader.incidents] == ["every-sample-fails"]


def test_a_long_bad_stretch_at_the_start_is_skipped():
    loader = DataLoader(
        Noisy(200, dict.fromkeys(range(80), error)), num_workers=2, on_bad_sample="skip", max_bad_samples=80
    )
    assert ids(loader) == list(range(80, 200))


def raising(exception):
    def fault():
        raise copy.copy(exception)  # its traceback would keep the iterator alive

    return fault


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Noisy, Batched])
@pytest.mark.parametrize(
    "trouble",
    [OSError(errno.EIO, "I/O"), OSError(errno.ESTALE, "stale"), TimeoutError(), ConnectionResetError()],
)
def test_storage_trouble_is_waited_out_without_changing_the_batches(trouble, dataset, workers):
    loader = DataLoader(dataset(12, {6: Times(raising(trouble), 3)}), 4, num_workers=workers)
    assert epochs(loader) == epochs(data.DataLoader(dataset(12), 4, num_workers=workers))
    assert outline(loader) == [("transient", "retried", 6)]


def test_storage_trouble_that_lasts_counts():
    dataset = Noisy(8, {6: raising(OSError(errno.EIO, "I/O"))})
    assert 6 not in ids(DataLoader(dataset, 4, num_workers=1, on_bad_sample="skip"))
    with pytest.raises(OSError, match="Sample 6"):
        list(DataLoader(dataset, 4, num_workers=1))


@pytest.mark.parametrize(
    ("trouble", "cause"), [(MemoryError(), "host-oom"), (OSError(errno.EMFILE, "many"), "fd-exhausted")]
)
def test_the_machines_faults_are_never_skipped(trouble, cause):
    loader = DataLoader(Noisy(8, {6: raising(trouble)}), 4, num_workers=1, on_bad_sample="skip")
    with pytest.raises(type(trouble)):
        list(loader)
    assert outline(loader) == [(cause, "raised", 6)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_raises_with_its_position(workers):
    loader = DataLoader(NoisyStream(faults={5: error}), 2, num_workers=workers, on_bad_sample="skip")
    with pytest.raises(ValueError):
        list(loader)
    assert loader.incidents[0].sample["position"] == 5


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loader_that_does_not_shuffle_warns_about_metrics(shuffle, caplog):
    list(DataLoader(Noisy(8, {3: error}), 4, shuffle, on_bad_sample="skip"))
    assert ("metrics" in caplog.text) is not shuffle


@pytest.mark.needs_linux
def test_ranks_replace_instead_of_skipping():
    script = write_script("""
        import os, torch.distributed as dist, torch.multiprocessing as mp
        from torch.utils.data import DataLoader, DistributedSampler
        from support import Noisy, error, ids

        def train(rank):
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
            dataset = Noisy(16, {13: error})
            seen = ids(DataLoader(dataset, sampler=DistributedSampler(dataset, shuffle=False), num_workers=1))
            assert len(seen) == 8 and all(index % 2 == rank and index != 13 for index in seen), seen
            dist.barrier()

        mp.start_processes(train, nprocs=2, start_method="fork")
    """)
    status, output = run([*LAUNCHER, "--on-bad-sample", "skip", script], env={"GLOO_SOCKET_IFNAME": "lo"})
    assert status == 0, output
    (incident,) = reports()
    assert incident["action"] == "replaced" and "ranks" in incident["done"]


class CountsByIterating:
    def __iter__(self):
        return iter(torch.randperm(8).view(4, 2).tolist())

    def __len__(self):
        return sum(1 for _ in self)


def test_the_policy_alone_changes_nothing():
    loaders = [
        DataLoader(Noisy(), batch_sampler=CountsByIterating(), on_bad_sample=p) for p in ("skip", "raise")
    ]
    assert epochs(loaders[0]) == epochs(loaders[1])


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_that_the_trainer_is_handling_is_not_the_samples(workers):
    loader = DataLoader(Noisy(8, {3: error}), 4, num_workers=workers, on_bad_sample="skip")
    try:
        raise MemoryError
    except MemoryError:
        assert len(ids(loader)) == 7


@pytest.mark.parametrize("allocate", [lambda: np.empty(1 << 55, "u1"), lambda: torch.empty(1 << 53)])
def test_a_header_that_asks_for_petabytes_is_the_samples_fault(allocate):
    assert len(ids(DataLoader(Noisy(8, {3: allocate}), 4, on_bad_sample="skip"))) == 7


class Cursor:
    """Takes the next record whatever the index, and fails once before taking each record in `failing`."""

    def __init__(self, failing, exception=TimeoutError):
        self.next, self.failing, self.exception = 0, set(failing), exception

    def __len__(self):
        return 24

    def __getitem__(self, _):
        if self.next in self.failing:
            self.failing.remove(self.next)
            raise self.exception
        self.next += 1
        return self.next - 1


@pytest.mark.parametrize("workers", [0, 1])
def test_under_skip_a_retry_keeps_the_samples_that_had_loaded(workers):
    loader = DataLoader(Cursor({5, 15}, ValueError), 8, num_workers=workers, on_bad_sample="skip")
    assert torch.cat(list(loader)).tolist() == list(range(24))


def test_the_sample_that_shows_loading_to_work_is_kept_too():
    class Gaps(Cursor):
        def __getitem__(self, index):
            return error() if index in (2, 9) else super().__getitem__(index)

    assert torch.cat(list(DataLoader(Gaps(()), 8, on_bad_sample="skip"))).tolist() == list(range(22))


def test_a_batch_that_cannot_be_loaded_again_raises_as_in_torch():
    class Whole(Cursor):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(TimeoutError):
        list(DataLoader(Whole({11}), 8, num_workers=1))


def test_a_sampler_that_raises_while_substitutes_are_drawn_does_not_end_the_epoch_in_silence():
    def batches():
        yield from ([0], [1], [2])
        raise OSError("the index is unreadable")

    class Batches:
        __iter__ = staticmethod(batches)

    dataset = Noisy(faults=dict.fromkeys(range(3), error))
    iterator = iter(
        DataLoader(
            dataset, batch_sampler=Batches(), num_workers=1, prefetch_factor=1, on_bad_sample="replace"
        )
    )
    with pytest.raises(OSError, match="unreadable"):
        next(iterator)
    with pytest.raises(RuntimeError, match="may have lost a batch"):
        next(iterator)
