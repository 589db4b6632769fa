"""What code written for torch's iterator relies on."""

import multiprocessing
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Noisy, NoisyStream, error, ids, is_polling, wait_for
from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from steadyloader import DataLoader


def test_it_passes_for_torchs():
    loader = DataLoader[int](Noisy(), 4, num_workers=2)
    batches = iter(loader)
    assert isinstance(loader, data.DataLoader) and isinstance(batches, _MultiProcessingDataLoaderIter)
    assert len(batches) == 6
    with pytest.raises(NotImplementedError):
        pickle.dumps(batches)
    with torch.autograd.profiler.profile() as profile:
        next(batches)
    assert "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__" in [
        e.name for e in profile.function_events
    ]


def test_workers_exit_cleanly_and_can_be_examined_afterwards():
    batches = iter(DataLoader(NoisyStream((0, 5)), num_workers=2))
    assert len(list(batches)) == 5
    for worker in batches._workers:
        worker.join(1)
        worker.terminate()
        assert worker.pid and worker.exitcode == 0 and not worker.is_alive()
    batches.__del__()
    batches._shutdown_workers()
    assert list(batches) == []


def test_terminating_a_worker_shuts_down_instead_of_replacing():
    loader = DataLoader(Noisy(1000), num_workers=2)
    batches = iter(loader)
    for worker in batches._workers:
        worker.terminate()
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(batches)
    assert loader.incidents == [] and not multiprocessing.active_children()


def test_a_persistent_loader_starts_again_after_a_shutdown():
    loader = DataLoader(Noisy(), 4, num_workers=2, persistent_workers=True)
    next(iter(loader))
    loader._iterator._shutdown_workers()
    assert ids(loader) == list(range(24))


def test_a_loader_pickles_with_its_options():
    loader = DataLoader(Noisy(8, {3: error}), 4, num_workers=1, on_bad_sample="skip")
    list(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert copy.incidents == [] and 3 not in ids(copy)


def test_settings_are_read_when_the_iterator_is_made():
    loader = DataLoader(Noisy(4, {1: error}), 4, num_workers=1)
    loader.collate_fn, loader.on_bad_sample = len, "skip"
    assert list(loader) == [3]


def test_timeout_names_the_sample_and_leaves_the_iterator_usable():
    began, release = multiprocessing.Event(), multiprocessing.Event()
    dataset = Noisy(4, {1: lambda: (began.set(), release.wait())})
    batches = iter(DataLoader(dataset, 2, num_workers=1, timeout=0.5))
    assert began.wait(30)
    with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0.5 seconds\n.*loading sample 1"):
        next(batches)
    batches._timeout = 30
    release.set()
    assert ids(batches) == [0, 1, 2, 3]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch has no in_order")
def test_out_of_order_batches_pass_a_slow_one():
    release = multiprocessing.Event()
    batches = iter(DataLoader(Noisy(12, {0: release.wait}), num_workers=2, in_order=False))
    early = ids(next(batches) for _ in range(10))
    release.set()
    assert early == [1, *range(3, 12)] and ids(batches) == [0, 2]


def test_live_iterators_are_independent():
    loader = DataLoader(Noisy(), 4, num_workers=2)
    for one, other in zip(loader, loader, strict=True):
        assert ids([one]) == ids([other])


def test_workers_outlive_the_thread_that_started_them():
    loader = DataLoader(Noisy(200), 4, num_workers=2)
    with ThreadPoolExecutor(1) as pool:
        batches = pool.submit(iter, loader).result()
    assert ids(batches) == list(range(200)) and loader.incidents == []


@pytest.mark.needs_linux
def test_another_thread_can_shut_a_waiting_iterator_down():
    batches = iter(DataLoader(Noisy(2, {0: lambda: time.sleep(100)}), num_workers=1))
    reader = threading.Thread(target=list, args=(batches,))
    reader.start()
    wait_for(lambda: is_polling(reader.native_id))
    batches._shutdown_workers()
    reader.join(30)
    assert not reader.is_alive() and not batches._workers[0].is_alive()


def test_huge_indices_and_deep_prefetch_do_not_block():
    lists = [list(range(start, start + 40_000)) for start in range(20)]
    loader = DataLoader(
        range(50_000), batch_sampler=lists, collate_fn=list, num_workers=1, prefetch_factor=20
    )
    assert list(loader) == lists
    loader = DataLoader(range(5000), batch_size=None, num_workers=1, prefetch_factor=4000)
    assert list(loader) == list(range(5000))


def test_a_sampler_may_reuse_its_list():
    def reusing():
        indices = [0]
        for indices[0] in range(8):
            yield indices

    assert ids(DataLoader(Noisy(), batch_sampler=reusing(), num_workers=2)) == list(range(8))


def test_a_samplers_error_loses_no_batch():
    def failing():
        yield from range(3)
        raise KeyError("sampler")

    batches = iter(DataLoader(Noisy(), sampler=failing(), num_workers=1))
    first = next(batches)
    with pytest.raises(KeyError, match="sampler"):
        next(batches)
    assert ids([first, *batches]) == [0, 1, 2]


class Counter:
    def __init__(self):
        self.count = multiprocessing.get_context("spawn").Value("i", 0)
        self.ballast = bytes(5 << 20)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        with self.count.get_lock():
            self.count.value += 1
        return index


def test_shared_state_and_large_datasets_reach_an_unforked_worker():
    dataset = Counter()
    assert len(list(DataLoader(dataset, num_workers=2, multiprocessing_context="forkserver"))) == 6
    assert dataset.count.value == 6
