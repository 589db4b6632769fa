"""What the loop writes to a file or a server reaches the batches at the same step as in torch."""

import contextlib
import ctypes
import os
import socket
import socketserver
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from straggling import SIZE, STEPS_TO_GET_AHEAD, WINDOW, WORKERS, Straggling, batches_ahead, tasks_after
from support import Times, kill, needs, recoveries, wait_for
from torch.utils import data

import steadyloader
from steadyloader.engine.core import supervisor

pytestmark = [pytest.mark.uses_torchs_workers, pytest.mark.usefixtures("_no_leftover_mappings")]

FIRST_WRITE = 12


def write_number(path, number):
    Path(path).write_text(f"{number:4}")


def rewritten():
    return lambda index: int(Path("stage").read_text()), lambda step: write_number("stage", step)


def renamed():
    def write(step):
        write_number("new", step)
        os.replace("new", "stage")

    return rewritten()[0], write


def relinked():
    def write(step):
        os.makedirs(f"version{step}", exist_ok=True)
        write_number(f"version{step}/stage", step)
        os.symlink(f"version{step}", "new")
        os.replace("new", "current")

    return lambda index: int(Path("current/stage").read_text()), write


def one_for_each_sample():
    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            np.save(f"label{index}", step)

    return lambda index: np.load(f"label{index}.npy").item(), write


def only_tested_for():
    def write(step):
        Path("flag").touch() if step else Path("flag").unlink(missing_ok=True)

    return lambda index: os.path.exists("flag"), write


def listed():
    os.mkdir("found")

    def write(step):
        for path in () if step else list(Path("found").iterdir()):
            path.unlink()
        Path("found", str(step)).touch()

    return lambda index: len(os.listdir("found")), write


def mapped():
    write_number("stage", 0)
    table = np.memmap("stage", np.uint8, "r")

    def write(step):
        with open("stage", "r+b") as file:
            file.write(bytes([step]))

    return lambda index: table[0], write


def opened_natively():
    libc = ctypes.CDLL(None)

    def read(index):
        fd = libc.open(b"stage", os.O_RDONLY)
        with open(fd, "rb") as file:
            return file.read()[0]

    return read, lambda step: Path("stage").write_bytes(bytes([step]) * 5000)


def deep_in_a_list():
    records = [{"weight": 0.0} for _ in range(5000)]
    records[3000]["weight"] = weight = torch.zeros(()).share_memory_()
    return lambda index: float(records[3000 * (index >= 20)]["weight"]), weight.fill_


CHECKED = [rewritten, renamed, relinked, one_for_each_sample, only_tested_for, listed, mapped]


class Steered(Straggling):
    def __getitem__(self, index):
        steering = self.steering(index)
        return torch.cat([super().__getitem__(index), torch.tensor([steering])])


def steered_epoch(kind, read, write, first_write=FIRST_WRITE, size=40, **options):
    """Return the batches of a loop whose steps are slow, and the most loads that were ahead of it."""
    write(0)
    time.sleep(0.03)  # or the kernel might give the next write the same time
    torch.manual_seed(0)
    dataset, seen, ahead = Steered(size=size, **options), [], 0
    dataset.steering = read
    loader = kind(dataset, num_workers=WORKERS)
    batches = iter(loader)
    for step, batch in enumerate(batches, 1):
        seen.append(batch.tolist())
        if kind is data.DataLoader:
            wait_for(lambda: dataset.loads >= min(step + WINDOW, size))  # noqa: B023
        else:
            ahead = max(ahead, tasks_after(batches, 0))
        if step >= first_write:
            write(step)
    return seen, ahead, loader


@pytest.mark.parametrize("first_write", [1, FIRST_WRITE])
@pytest.mark.parametrize("channel", [*CHECKED, opened_natively, deep_in_a_list])
def test_a_loop_that_steers_its_dataset(channel, first_write):
    read, write = channel()
    expected, _, _ = steered_epoch(data.DataLoader, read, write, first_write)
    seen, ahead, loader = steered_epoch(steadyloader.DataLoader, read, write, first_write)
    assert seen == expected and len({batch[0][-1] for batch in seen}) > 1
    assert loader.incidents == []
    assert ahead > WINDOW or first_write == 1 or channel not in CHECKED


@pytest.mark.parametrize("channel", CHECKED)
def test_files_that_stay_as_they_are_cost_no_load(channel):
    _, ahead, loader = steered_epoch(steadyloader.DataLoader, *channel(), first_write=SIZE)
    assert ahead > WINDOW and loader.dataset.loads == len(loader.dataset)


@needs("PIL")
def test_pictures_are_read_ahead_beside_a_log_and_checkpoints():
    from PIL import Image

    Image.effect_noise((400, 400), 50).save("picture.jpg")

    def write(step):
        torch.save(step, "checkpoint.pt")
        print(step, file=log, flush=True)

    with open("log", "w") as log:
        read = lambda index: np.asarray(Image.open(Path("picture.jpg").resolve())).sum().item()  # noqa: E731
        _, ahead, loader = steered_epoch(steadyloader.DataLoader, read, write, first_write=1)
    assert ahead > WINDOW and loader.dataset.loads == len(loader.dataset)


@contextlib.contextmanager
def server_of_a_number():
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while self.request.recv(1):
                self.request.sendall(b"7")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address
        server.shutdown()


def ask(connection):
    connection.sendall(b"?")
    return int(connection.recv(1))


@pytest.mark.parametrize("connects", ["for each sample", "once in each worker"])
def test_a_dataset_that_asks_a_server_is_not_read_ahead(connects):
    kept = {}

    def read():
        if connects == "for each sample":
            with socket.create_connection(address) as connection:
                return ask(connection)
        return ask(kept.get(0) or kept.setdefault(0, socket.create_connection(address)))

    with server_of_a_number() as address:
        assert batches_ahead(steadyloader.DataLoader(Straggling(read), num_workers=WORKERS)) == WINDOW


class Counts(Straggling):
    """It counts its loads from one index on, and reads a file from another."""

    def __init__(self, counts_from, reads_from=SIZE):
        super().__init__()
        self.counts_from, self.reads_from, self.count = counts_from, reads_from, 0

    def __getitem__(self, index):
        self.count += index >= self.counts_from
        stage = int(Path("stage").read_text()) if index >= self.reads_from else 0
        return super().__getitem__(index), self.count, stage


def test_what_cannot_be_loaded_twice_is_not_read_ahead():
    def claim():
        Path(f"claimed-{os.urandom(4).hex()}").write_text("")
        return 0

    for dataset in Counts(0), Straggling(claim):
        assert batches_ahead(steadyloader.DataLoader(dataset, num_workers=WORKERS)) == WINDOW


def test_a_worker_whose_count_the_withdrawn_batches_have_moved_is_replaced():
    write_number("stage", 0)
    batches = iter(steadyloader.DataLoader(Counts(counts_from=20, reads_from=16), num_workers=WORKERS))
    assert tasks_after(batches, 10) > 12
    write_number("stage", 1)
    expected = [(max((index - 18) // 2, 0), index >= 16) for index in range(10, SIZE)]
    assert [(count.item(), stage.item()) for _, count, stage in batches] == expected


def test_a_worker_that_waits_for_the_loop_does_not_hang_it(monkeypatch):
    monkeypatch.setattr(supervisor, "_SECONDS_FOR_AN_EARLY_TASK", 0.5)

    def once_it_is_there(index):
        wait_for(lambda: os.path.exists(f"{index}"), 100)
        return index

    dataset = Steered(size=40)
    dataset.steering = once_it_is_there
    for index in range(14):
        Path(f"{index}").touch()
    seen = []
    for step, batch in enumerate(steadyloader.DataLoader(dataset, num_workers=WORKERS)):
        seen.append(int(batch[0, -1]))
        time.sleep(0.01)
        Path(f"{step + 14}").touch()
    assert seen == list(range(40))


def test_a_death_and_a_checkpoint_after_batches_were_withdrawn():
    read, write = one_for_each_sample()
    expected, _, _ = steered_epoch(data.DataLoader, read, write)
    seen, _, loader = steered_epoch(steadyloader.DataLoader, read, write, faults={38: Times(kill)})
    assert seen == expected and recoveries(loader) == ["verified"]

    def new_loader():
        return steadyloader.StatefulDataLoader(Straggling(lambda: read(0)), shuffle=True, num_workers=WORKERS)

    first, second = new_loader(), new_loader()
    batches = iter(first)
    assert tasks_after(batches, STEPS_TO_GET_AHEAD) > WINDOW
    np.save("label0", 5)
    assert tasks_after(batches, 1) == WINDOW
    second.load_state_dict(first.state_dict())
    rest = [batch.tolist() for batch in batches]
    assert [batch.tolist() for batch in second][WINDOW:] == rest[WINDOW:]
    assert len(rest) == SIZE - STEPS_TO_GET_AHEAD - 1
