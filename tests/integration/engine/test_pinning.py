import multiprocessing
import os
import threading

import pytest
import torch
from support import Noisy, Times, ids, kill, outline, segfault, wait_for

from steadyloader import DataLoader


class Pinnable:
    def __init__(self, samples):
        self.index = int(samples[0][0])

    def pin_memory(self):
        if self.index == 3:
            raise KeyError("cannot pin")
        return self.index, threading.current_thread()


@pytest.mark.needs_linux
def test_batches_are_pinned_in_order_off_the_consumers_thread(accelerator):
    batches = iter(
        DataLoader(Noisy(8, {5: Times(kill)}), num_workers=2, collate_fn=Pinnable, pin_memory=True)
    )
    thread = batches._pin_memory_thread
    assert [next(batches) for _ in range(3)] == [(index, thread) for index in range(3)]
    with pytest.raises(KeyError, match="in pin memory thread"):
        next(batches)
    assert [index for index, _ in batches] == [4, 5, 6, 7]
    assert accelerator == [5] and thread is not threading.current_thread() and not thread.is_alive()


class Gated:
    """Its pinning tells that it has begun, and waits for leave."""

    def __init__(self, samples):
        self.index = int(samples[0][0])

    def pin_memory(self):
        PINNED.append(self.index)
        assert GATE.wait(60)
        return self.index


PINNED, GATE = [], threading.Event()


@pytest.fixture
def gate():
    PINNED.clear()
    GATE.clear()
    yield GATE
    GATE.set()


def test_batches_are_received_and_pinned_while_the_trainer_is_away(accelerator, gate):
    gate.set()
    batches = iter(DataLoader(Noisy(12), num_workers=2, collate_fn=Gated, pin_memory=True))
    wait_for(lambda: sorted(PINNED) == [0, 1, 2, 3])
    assert list(batches) == list(range(12))


def test_timeout_covers_pinning(accelerator, gate):
    batches = iter(DataLoader(Noisy(4), num_workers=1, collate_fn=Gated, pin_memory=True, timeout=0.3))
    wait_for(lambda: PINNED)
    with pytest.raises(RuntimeError, match="timed out after"):
        next(batches)
    gate.set()
    wait_for(lambda: len(PINNED) == 2)
    assert next(batches) == 0


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_crash_behind_batches_that_wait_to_be_pinned_blames_its_own_sample(accelerator, gate):
    loader = DataLoader(
        Noisy(8, {2: segfault}), num_workers=1, prefetch_factor=4, collate_fn=Gated, pin_memory=True,
        on_bad_sample="skip",
    )  # fmt: skip
    batches, opener = iter(loader), threading.Timer(1, gate.set)
    opener.start()
    assert list(batches) == [0, 1, 3, 4, 5, 6, 7]
    assert outline(loader) == [("native-crash-on-sample", "skipped", 2)]


def test_the_device_is_asked_for_only_after_the_workers_have_started(accelerator, monkeypatch):
    workers_by_then = []
    ask = lambda: workers_by_then.append(len(multiprocessing.active_children()))  # noqa: E731
    monkeypatch.setattr(torch.accelerator, "current_device_index", ask)
    list(DataLoader(Noisy(2), num_workers=2, collate_fn=Pinnable, pin_memory=True))
    assert workers_by_then == [2]


def test_a_forked_worker_leaves_a_devices_generator_alone():
    trainer = os.getpid()

    class OnADevice(torch.Generator):
        device = torch.device("cuda")

        def get_state(self):
            return super().get_state() if os.getpid() == trainer else segfault()

    dataset = Noisy(4)
    dataset.for_the_model = OnADevice()
    loader = DataLoader(dataset, num_workers=1)
    assert ids(loader) == [0, 1, 2, 3] and loader.incidents == []


@pytest.mark.needs_linux
@pytest.mark.uses_torchs_workers
def test_a_devices_tensor_does_not_depend_on_its_worker(monkeypatch):
    """As CUDA's, this device's tensors arrive as handles on the worker's memory, which it then reuses."""
    monkeypatch.setattr("steadyloader.transport.packing.is_plain", lambda tensor: False)
    monkeypatch.setattr("steadyloader.transport.packing.is_on_an_accelerator", lambda tensor: True)
    memory = torch.zeros(8).share_memory_()

    def collate(samples):
        return [[memory[int(samples[0][0])].fill_(os.getpid())]]

    batches = iter(DataLoader(Noisy(8, {4: Times(kill)}), num_workers=1, collate_fn=collate))
    kept = [tensor for ((tensor,),) in batches]
    memory.zero_()
    assert len({int(tensor) for tensor in kept} - {0}) == 2 and all(kept)


def test_without_workers_batches_are_pinned_in_place(accelerator):
    assert [index for index, _ in DataLoader(Noisy(2), collate_fn=Pinnable, pin_memory=True)] == [0, 1]
