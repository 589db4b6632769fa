"""A tensor that is already in shared memory arrives as that memory, as it does with torch's loader."""

import os
import sys
from pathlib import Path

import pytest
import torch
from support import run, wait_for, write_script
from torch.utils.data import default_collate

from steadyloader import DataLoader
from steadyloader.system import proc

by_name = pytest.mark.skipif(
    not os.access(Path(torch.__file__).with_name("bin") / "torch_shm_manager", os.X_OK),
    reason="this build of torch cannot share by file name",
)
STRATEGIES = ["file_descriptor", pytest.param("file_system", marks=by_name)]


def run_with(strategy, source):
    prelude = f"""
import resource, torch
from steadyloader import DataLoader
from support import is_gone, wait_for
torch.multiprocessing.set_sharing_strategy({strategy!r})
"""
    return run([sys.executable, write_script(prelude + source)])


def carried(make):
    (batch,) = DataLoader([0], None, collate_fn=lambda _: make(), num_workers=1)
    return batch


class Tagged(torch.Tensor):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_updates_in_place_reach_the_dataset(strategy, method):
    source = f"""
if __name__ == "__main__":
    bank = torch.zeros(32, 16).share_memory_()
    for rows in DataLoader(bank, 4, num_workers=1, collate_fn=list, multiprocessing_context={method!r}):
        for row in rows:
            assert row.is_shared()
            row += 1
    assert (bank == 1).all()
"""
    assert run_with(strategy, source) == (0, "")


VIEWS = {
    "small": lambda bank: bank[3],
    "large": lambda bank: bank[100:],
    "column": lambda bank: bank[:, 7],
    "another dtype": lambda bank: bank[5].view(torch.int32),
    "subclass": lambda bank: bank[2].as_subclass(Tagged),
    "parameter": lambda bank: torch.nn.Parameter(bank[4]),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("beside", [torch.ones(50_000), "text"], ids=["flat", "nested"])
def test_any_view_arrives_as_its_memory(view, beside):
    bank = torch.zeros(1000, 1000).share_memory_()
    expected = VIEWS[view](bank)

    def make():
        return [default_collate([beside]), VIEWS[view](bank), torch.arange(3)]

    _, got, ordinary = carried(make)
    assert (type(got), got.stride()) == (type(expected), expected.stride())
    got.detach().fill_(5)
    assert (expected == 5).all() and bank.count_nonzero() == expected.numel()
    assert ordinary.tolist() == [0, 1, 2] and not ordinary.is_shared()


@pytest.mark.parametrize("size", [3, 50_000])
def test_a_batch_that_was_shared_can_be_the_next_loaders_sample(size):
    _, first = carried(lambda: [torch.ones(5), torch.zeros(size)])
    first.share_memory_()
    second = carried(lambda: first[1:])
    carried(lambda: second[1:]).add_(1)
    assert first[:3].tolist() == [0, 0, 1]


def test_a_worker_sees_updates_to_memory_that_it_shared_itself():
    kept = []

    def collate(index):
        if not kept:
            kept.append(torch.zeros(()).share_memory_())
        wait_for(lambda: kept[0] == index)
        return kept[0]

    assert [
        int(count.add_(1)) > 0 for count in DataLoader(range(5), None, collate_fn=collate, num_workers=1)
    ] == [True] * 5


def test_a_mapped_file_arrives_as_a_copy():
    Path("table").write_bytes(bytes(range(8)))
    table = torch.from_file("table", shared=True, size=8, dtype=torch.uint8)
    assert carried(lambda: table[2:4]).tolist() == [2, 3]


def test_kept_views_of_one_tensor_take_one_mapping():
    bank = torch.zeros(200, 4).share_memory_()
    rows = list(DataLoader(bank, None, num_workers=2))
    assert len({row.untyped_storage().data_ptr() for row in rows}) == 1


def test_a_batch_of_more_storages_than_one_packet_carries():
    samples = [torch.zeros(2).share_memory_() for _ in range(300)]
    (batch,) = DataLoader(samples, 300, collate_fn=list, num_workers=1)
    for number, sample in enumerate(batch):
        sample.share_memory_().fill_(number)  # most of them have no descriptor
    assert [int(sample[0]) for sample in samples] == list(range(300))


@by_name
def test_a_batch_of_more_named_storages_than_descriptors():
    source = """
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
samples = [torch.zeros(2).share_memory_() for _ in range(200)]
(batch,) = DataLoader(samples, 200, collate_fn=list, num_workers=1)
for sample in batch:
    sample += 1
assert torch.stack(samples).min() == 1
"""
    assert run_with("file_system", source) == (0, "")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_keeping_batches_that_each_have_new_shared_memory(strategy):
    source = """
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
def collate(index):
    scratch = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(4))
    stacked = torch.utils.data.default_collate([torch.full((20_000,), index)])
    return torch.full((3,), index).share_memory_(), stacked.share_memory_(), scratch.fill_(index)
kept = list(DataLoader(range(200), None, collate_fn=collate, num_workers=1))
assert len(kept) == 200 and all((part == index).all() for index, batch in enumerate(kept) for part in batch)
scratch = kept[0][2]
storages_keep_marks = scratch.untyped_storage() is scratch.untyped_storage()  # not in the oldest torch
assert scratch.is_shared() != storages_keep_marks
"""
    assert run_with(strategy, source) == (0, "")


def test_a_batch_that_fails_to_pickle_leaves_no_descriptor_behind():
    bank = torch.zeros(4).share_memory_()

    def collate(index):
        return (bank, lambda: None) if index % 2 else len(proc.descriptors(os.getpid()))

    batches, counts = iter(DataLoader(range(6), None, collate_fn=collate, num_workers=1)), set()
    for _ in range(3):
        counts.add(next(batches))
        with pytest.raises(Exception, match="pickle"):
            next(batches)
    assert len(counts) == 1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_batches_that_a_dead_worker_had_sent(strategy):
    source = """
made = torch.multiprocessing.RawValue("i", 0)
def collate(index):
    made.value += 1
    return torch.full((3,), index).share_memory_()
batches = iter(DataLoader(range(8), None, collate_fn=collate, num_workers=1, prefetch_factor=4))
wait_for(lambda: made.value == 4)
worker = batches._workers[0]
worker.kill()
wait_for(lambda: is_gone(worker.pid))
assert [int(batch[0]) for batch in batches] == list(range(8))
"""
    status, output = run_with(strategy, source)
    assert status == 0, output
