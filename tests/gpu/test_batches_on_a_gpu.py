"""The loader in a trainer that has started CUDA."""

import pytest
import torch
from straggling import WINDOW, WORKERS, Straggling, batches_ahead
from support import Noisy, Times, ids, kill, outline, raised_by, recoveries, segfault
from torch.utils import data

from steadyloader import DataLoader, StatefulDataLoader

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.uses_torchs_workers,
]


@pytest.fixture(scope="module", autouse=True)
def _cuda_has_started():
    torch.ones(1).pin_memory().cuda().sum().item()


class Pictures(Noisy):
    def __getitem__(self, index):
        return torch.rand(3, 128, 128), super().__getitem__(index)


def copied_behind_a_busy_gpu(loader):
    """Each copy waits behind a kernel, so it reads the batch after the loop has dropped that."""
    torch.manual_seed(0)
    copies = []
    for batch in loader:
        assert all(part.is_pinned() == loader.pin_memory for part in batch)
        torch.cuda._sleep(20_000_000)
        copies.append([part.cuda(non_blocking=True) for part in batch])
    return [torch.cat(parts).cpu() for parts in zip(*copies, strict=True)]


def are_equal(ours, torchs):
    return all(torch.equal(one, other) for one, other in zip(ours, torchs, strict=True))


@pytest.mark.parametrize("pin_memory", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_non_blocking_copies_give_torchs_batches(workers, pin_memory):
    ours, torchs = (
        copied_behind_a_busy_gpu(kind(Pictures(240), 4, True, num_workers=workers, pin_memory=pin_memory))
        for kind in (DataLoader, data.DataLoader)
    )
    assert are_equal(ours, torchs)


@pytest.mark.parametrize("fault", [kill, segfault])
def test_pinned_batches_through_a_death(fault):
    expected = copied_behind_a_busy_gpu(data.DataLoader(Pictures(80), 4, num_workers=2, pin_memory=True))
    loader = DataLoader(Pictures(80, {41: Times(fault)}), 4, num_workers=2, pin_memory=True)
    assert are_equal(copied_behind_a_busy_gpu(loader), expected) and recoveries(loader) == ["verified"]


def test_a_dataset_that_only_holds_things_on_the_gpu():
    dataset = Noisy(16, {5: segfault, 10: Times(kill)})
    dataset.model, dataset.generator = torch.nn.Linear(2, 2).cuda(), torch.Generator("cuda")
    dataset.tables = [torch.ones(3, device="cuda"), {"step": torch.zeros((), device="cuda")}]
    loader = DataLoader(dataset, 2, num_workers=2, pin_memory=True, on_bad_sample="skip")
    assert ids(loader) == [index for index in range(16) if index != 5]
    assert ("native-crash-on-sample", "skipped", 5) in outline(loader) and len(loader.incidents) == 2


def test_a_dataset_in_pinned_memory():
    table = torch.arange(64.0)[:, None].pin_memory()
    batches = iter(DataLoader(table, 2, num_workers=2, pin_memory=True))
    first = next(batches)
    batches._workers[0].kill()
    assert ids([first, *batches]) == list(range(64))


def test_a_dataset_on_the_gpu_is_resumed_without_workers():
    def new_loader():
        return StatefulDataLoader(data.TensorDataset(torch.arange(24, device="cuda")), 4, True, record=True)

    first, second = new_loader(), new_loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert [part.tolist() for (part,) in second] == [part.tolist() for (part,) in batches]
    assert first.incidents == second.incidents == []


def test_the_mappings_of_cuda_and_nccl_do_not_stop_reading_ahead(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        torch.distributed.all_reduce(torch.ones(1, device="cuda"))
        assert batches_ahead(DataLoader(Straggling(), num_workers=WORKERS, pin_memory=True)) > WINDOW
    finally:
        torch.distributed.destroy_process_group()


def on_the_gpu(samples):
    return torch.tensor(samples, device="cuda")


def test_cuda_tensors_from_spawned_workers():
    loader = DataLoader(range(8), 4, num_workers=1, collate_fn=on_the_gpu, multiprocessing_context="spawn")
    assert [(batch.is_cuda, batch.tolist()) for batch in loader] == [
        (True, [0, 1, 2, 3]),
        (True, [4, 5, 6, 7]),
    ]


def test_cuda_batches_outlive_a_killed_worker():
    loader = DataLoader(range(40), 4, num_workers=1, collate_fn=on_the_gpu, multiprocessing_context="spawn")
    batches = iter(loader)
    first = next(batches)
    batches._workers[0].kill()
    assert torch.cat([first, *batches]).tolist() == list(range(40))


def test_cuda_in_a_forked_worker_is_named():
    loader = DataLoader(range(8), 4, num_workers=1, collate_fn=on_the_gpu, on_bad_sample="skip")
    assert raised_by(loader)[0].cause == "cuda-in-worker"


def test_a_dataset_on_the_gpu_in_a_forked_worker_is_named():
    dataset = data.TensorDataset(torch.arange(8, device="cuda"))
    assert raised_by(DataLoader(dataset, 4, num_workers=1, on_bad_sample="skip"))[0].cause == "cuda-in-worker"
