"""What the loop writes to a file or a server reaches the batches at the same step as in torch."""

import collections
import concurrent.futures
import contextlib
import ctypes
import functools
import importlib
import importlib.machinery
import io
import itertools
import logging.handlers
import multiprocessing
import os
import pickle
import shutil
import socket
import socketserver
import sys
import threading
import time
import types
import zipfile
from os import stat
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from straggling import SIZE, STEPS_TO_GET_AHEAD, WINDOW, WORKERS, Straggling, batches_ahead, tasks_after
from support import Times, epochs, needs, recoveries, segfault, wait_for
from torch import from_file
from torch.utils import data

import steadyloader
from steadyloader.engine.read_ahead.early_tasks import EarlyTasks

pytestmark = [pytest.mark.uses_torchs_workers, pytest.mark.usefixtures("_no_leftover_mappings")]

FIRST_WRITE = 12


def write_number(path, number):
    Path(path).write_text(f"{number:4}")


def rewritten():
    return lambda index: int(Path("stage").read_text()), lambda step: write_number("stage", step)


def one_for_each_sample():
    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            np.save("new", step)
            os.replace("new.npy", f"label{index}.npy")

    return lambda index: np.load(f"label{index}.npy").item(), write


def cached():
    read, write = one_for_each_sample()
    return functools.cache(read), write


def only_measured():
    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            Path(f"label{index}").write_bytes(bytes(step))

    return lambda index: os.path.getsize(f"label{index}"), write


def measured_with_an_imported_name():
    _, write = only_measured()
    return lambda index: stat(f"label{index}").st_size, write


def measured_by_pathlib():
    _, write = only_measured()
    return lambda index: Path(f"label{index}").stat().st_size, write


def measured_by_posix():
    _, write = only_measured()
    return lambda index: importlib.import_module("posix").stat(f"label{index}").st_size, write


def measured_by_its_entry():
    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            os.makedirs(f"clip{index}", exist_ok=True)
            Path(f"clip{index}", "frame").write_bytes(bytes(step))

    return lambda index: sum(entry.stat().st_size for entry in os.scandir(f"clip{index}")), write


def measured_with_bound_methods():
    _, write = only_measured()
    write(0)
    measures = {entry.name: entry.stat for entry in os.scandir()}
    return lambda index: measures[f"label{index}"]().st_size, write


def measured_with_an_unbound_method():
    (_, write), measure = measured_by_its_entry(), os.DirEntry.stat
    return lambda index: sum(measure(entry).st_size for entry in os.scandir(f"clip{index}")), write


def looked_for_with_a_bound_call():
    access = ctypes.CDLL(None).access.__call__
    return lambda index: access(b"extra%d" % index, os.F_OK), made_just_in_time()[1]


def measured_natively():
    """Seek to a file's end through ctypes, which reads no byte."""
    (_, write), libc = only_measured(), ctypes.CDLL(None)

    def read(index):
        with open(libc.open(b"label%d" % index, os.O_RDONLY)) as file:
            return libc.lseek(file.fileno(), ctypes.c_long(0), os.SEEK_END)

    return read, write


def looked_for_through_a_prototype():
    def read(index):
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
        return prototype(("access", libc))(b"extra%d" % index, os.F_OK)

    libc = ctypes.CDLL(None)
    return read, made_just_in_time()[1]


def read_by_importlib():
    """Read as `pkgutil.get_data` does."""
    _, write = only_measured()
    loader = importlib.machinery.SourceFileLoader("package", "package/__init__.py")
    return lambda index: len(loader.get_data(f"label{index}")), write


def reloaded():
    def read(index):
        settings = types.ModuleType("settings")
        importlib.machinery.SourceFileLoader("settings", "settings.py").exec_module(settings)
        return settings.STAGE

    return read, lambda step: Path("settings.py").write_text(f"STAGE = {step}" + " " * step)


def dated_folders():
    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            os.makedirs(f"folder{index}", exist_ok=True)
            os.utime(f"folder{index}", (step, step))

    return lambda index: os.path.getmtime(f"folder{index}"), write


def made_just_in_time():
    def write(step):
        for index in () if step else range(SIZE):
            Path(f"extra{index}").unlink(missing_ok=True)
        Path(f"extra{step + WINDOW + 1}").touch()

    return lambda index: os.path.exists(f"extra{index}"), write


def relinked():
    for version in "01":
        os.mkdir(version)
        for index in range(SIZE):
            write_number(f"{version}/{index}", version if index >= FIRST_WRITE + WINDOW else 0)

    def write(step):
        os.symlink("1" if step else "0", "new")
        os.replace("new", "current")

    return lambda index: int(Path("current", str(index)).resolve().read_text()), write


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
    Path("table").write_bytes(bytes(2 << 20))
    table = np.memmap("table", np.uint8, "r")

    def write(step):
        with open("table", "r+b") as file:
            file.seek(step + WINDOW + 1 if step else 0)
            file.write(bytes([step]) if step else bytes(SIZE))

    return lambda index: table[index], write


def opened_natively():
    libc = ctypes.CDLL(None)

    def read(index):
        fd = libc.open(b"stage", os.O_RDONLY)
        with open(fd, "rb") as file:
            return file.read()[0]

    return read, lambda step: Path("stage").write_bytes(bytes([step]) * 5000)


def mapped_by_torch():
    def read(index):
        return torch.from_file(filename=f"label{index}", size=1, dtype=torch.uint8).item()

    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            Path(f"label{index}").write_bytes(bytes([step]))

    return read, write


def mapped_as_a_storage():
    return lambda index: torch.UntypedStorage.from_file(f"label{index}", False, 1)[0], mapped_by_torch()[1]


def mapped_as_a_storage_under_another_name():
    load = torch.UntypedStorage.from_file
    return lambda index: load(f"label{index}", False, 1)[0], mapped_by_torch()[1]


def mapped_under_another_name():
    load = functools.partial(torch.from_file, size=1, dtype=torch.uint8)
    return torch.inference_mode()(lambda index: load(f"label{index}").item()), mapped_by_torch()[1]


def mapped_by_the_operator():
    load = torch.ops.aten.from_file
    return lambda index: load(f"label{index}", size=1, dtype=torch.uint8).item(), mapped_by_torch()[1]


def mapped_by_the_base_class():
    return lambda index: torch._C.StorageBase.from_file(f"label{index}", False, 1)[0], mapped_by_torch()[1]


def read_from_an_archive():
    def read(index):
        return torch._C.PyTorchFileReader(f"label{index}").get_record("step")[0]

    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            with zipfile.ZipFile(f"label{index}", "w") as archive:
                archive.writestr("label/version", "3")
                archive.writestr("label/step", bytes([step]))

    return read, write


def kept_in_a_store():
    store = torch.distributed.FileStore("store", -1)
    return lambda index: int(store.get("stage")), lambda step: store.set("stage", str(step))


def kept_in_a_store_that_is_opened_anew():
    def read(index):
        return int(torch.distributed.FileStore("store", -1).get("stage"))

    return read, kept_in_a_store()[1]


def looked_for_by_its_disk():
    def read(index):
        with contextlib.suppress(FileNotFoundError):
            return bool(shutil.disk_usage(f"extra{index}"))
        return False

    return read, made_just_in_time()[1]


def saved_by_torch():
    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            torch.save(step, f"label{index}")

    return lambda index: torch.load(f"label{index}", weights_only=True), write


def mapped_without_a_descriptor():
    pytest.importorskip("torch", minversion="2.1")

    def write(step):
        values = torch.zeros(2 << 20, dtype=torch.uint8)
        values[FIRST_WRITE + WINDOW + 1 :] = bool(step)
        torch.save(values, "new")
        with open("table", "r+b") as file:
            file.write(Path("new").read_bytes())

    Path("table").touch()
    write(0)
    table = torch.load("table", mmap=True)
    return lambda index: table[index].item(), write


def links_that_are_only_read():
    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            os.symlink(str(step), "new")
            os.replace("new", f"label{index}")

    return lambda index: int(os.readlink(f"label{index}")), write


def mapped_by_a_library():
    safetensors = pytest.importorskip("safetensors.numpy")

    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            safetensors.save_file({"label": np.array([step])}, f"label{index}")

    return lambda index: safetensors.load_file(f"label{index}")["label"].item(), write


def a_small_mask_beside_a_picture():
    cv2 = pytest.importorskip("cv2")

    def read(index):
        return len(Path(f"picture{index}").read_bytes()) + int(cv2.imread(f"mask{index}.png")[0, 0, 0])

    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            cv2.imwrite(f"mask{index}.png", np.full((4, 4), step, np.uint8))

    for index in range(SIZE):
        Path(f"picture{index}").write_bytes(bytes(1000))
    return read, write


def deep_in_a_list():
    records = [{"weight": 0.0} for _ in range(5000)]
    records[3000]["weight"] = weight = torch.zeros(()).share_memory_()
    return lambda index: float(records[3000 * (index >= 20)]["weight"]), weight.fill_


CHECKED = [one_for_each_sample, cached, only_measured, made_just_in_time, relinked, mapped]
CHECKED += [
    mapped_without_a_descriptor,
    links_that_are_only_read,
    measured_with_an_imported_name,
    measured_by_pathlib,
    measured_by_posix,
    measured_by_its_entry,
    read_by_importlib,
    dated_folders,
    looked_for_by_its_disk,
    saved_by_torch,
]
RULED_OUT = [rewritten, only_tested_for, listed, mapped_by_torch, mapped_as_a_storage]
RULED_OUT += [opened_natively, mapped_by_a_library, a_small_mask_beside_a_picture]
RULED_OUT += [reloaded, measured_natively, looked_for_through_a_prototype, looked_for_with_a_bound_call]
RULED_OUT += [mapped_under_another_name, mapped_as_a_storage_under_another_name, mapped_by_the_operator]
RULED_OUT += [measured_with_bound_methods, measured_with_an_unbound_method]
RULED_OUT += [mapped_by_the_base_class, read_from_an_archive, kept_in_a_store]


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
        if type(loader) is data.DataLoader:
            wait_for(lambda: dataset.loads >= min(step + WINDOW, size))  # noqa: B023
        else:
            ahead = max(ahead, tasks_after(batches, 0))
        if step >= first_write:
            write(step)
    return seen, ahead, loader


@pytest.mark.parametrize("first_write", [1, FIRST_WRITE])
@pytest.mark.parametrize("channel", [*CHECKED, *RULED_OUT, deep_in_a_list])
def test_a_loop_that_steers_its_dataset(channel, first_write):
    read, write = channel()
    expected, _, _ = steered_epoch(data.DataLoader, read, write, first_write)
    seen, ahead, loader = steered_epoch(steadyloader.DataLoader, read, write, first_write)
    assert seen == expected and len({batch[0][-1] for batch in seen}) > 1
    assert loader.incidents == []
    assert (ahead > WINDOW) == (channel not in RULED_OUT) or first_write == 1


@pytest.mark.parametrize("keep", [lambda function: function, functools.partial])
def test_a_dataset_that_keeps_os_stat_under_another_name_is_not_read_ahead(keep, monkeypatch):
    def read(index):
        return Steered.measure(f"label{index}").st_size

    monkeypatch.setattr(Steered, "measure", keep(os.stat), raising=False)
    _, write = only_measured()
    (expected, _, _), (seen, ahead, _) = (
        steered_epoch(kind, read, write) for kind in (data.DataLoader, steadyloader.DataLoader)
    )
    assert seen == expected and ahead == WINDOW


def test_a_program_that_has_wrapped_os_stat_itself_is_not_read_ahead(monkeypatch):
    monkeypatch.setattr(os, "stat", functools.partial(os.stat))
    loader = steadyloader.DataLoader(Straggling(), num_workers=WORKERS)
    assert batches_ahead(loader) == WINDOW and loader.incidents == []


def test_a_worker_that_cannot_watch_its_inputs_is_not_read_ahead(monkeypatch):
    monkeypatch.setattr(os, "DirEntry", int)  # a class that cannot be changed
    loader = steadyloader.DataLoader(Straggling(), num_workers=WORKERS)
    assert batches_ahead(loader) == WINDOW and loader.incidents == []


def test_a_new_prototype_is_stopped_before_it_is_called():
    def append(index):
        prototype = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, ctypes.c_char_p, ctypes.c_ushort)
        return prototype(("write", libc))(log.fileno(), b".", 1)

    libc = ctypes.CDLL(None)
    with open("log", "a") as log:
        _, ahead, _ = steered_epoch(steadyloader.DataLoader, from_sample(25, append), int)
    assert ahead > WINDOW and os.path.getsize("log") == 15


class Pinnable:
    def __init__(self, rows):
        self.rows = rows

    def pin_memory(self):
        return np.stack(self.rows)


@pytest.mark.parametrize("channel", CHECKED)
def test_batches_that_were_pinned_early_are_withdrawn_too(channel, accelerator):
    read, write = channel()
    (expected, _, _), (seen, ahead, loader) = (
        steered_epoch(functools.partial(kind, collate_fn=Pinnable, pin_memory=True), read, write)
        for kind in (data.DataLoader, steadyloader.DataLoader)
    )
    assert seen == expected and ahead > WINDOW and loader.incidents == []


@pytest.mark.parametrize("channel", CHECKED)
def test_files_that_stay_as_they_are_cost_no_load(channel):
    _, ahead, loader = steered_epoch(steadyloader.DataLoader, *channel(), first_write=SIZE)
    assert ahead > WINDOW and loader.dataset.loads == len(loader.dataset)


@needs("PIL")
def test_pictures_are_read_ahead_beside_a_log_and_checkpoints():
    from PIL import Image

    for index in range(40):
        Image.effect_noise((400, 400), 50).save(f"{index}.jpg")

    def read(index):
        return np.asarray(Image.open(Path(f"{index}.jpg").resolve())).sum().item()

    def write(step):
        torch.save(step, "checkpoint.pt")
        print(step, file=log, flush=True)

    with open("log", "a+") as log:
        _, ahead, loader = steered_epoch(steadyloader.DataLoader, read, write, first_write=1)
    assert ahead > WINDOW and loader.dataset.loads == len(loader.dataset)


@needs("h5py", "lmdb", "pyarrow", "tokenizers")
def test_libraries_that_run_only_at_the_fork_do_not_keep_a_loader_from_reading_ahead():
    for name in ("h5py", "lmdb", "pyarrow", "tokenizers"):
        importlib.import_module(name)
    assert batches_ahead(steadyloader.DataLoader(Straggling(), num_workers=WORKERS)) > WINDOW


@contextlib.contextmanager
def server_of_a_number(number=(7,)):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while self.request.recv(1):
                self.request.sendall(bytes(number))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address
        server.shutdown()


def ask(connection):
    connection.sendall(b"?")
    return connection.recv(1)[0]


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


class Remembers(Straggling):
    """From some index on, each sample holds the one before, as with mixup."""

    def __init__(self, start):
        super().__init__(size=40)
        self.start, self.previous = start, torch.zeros(6, dtype=torch.float64)

    def __getitem__(self, index):
        sample, previous = super().__getitem__(index), self.previous
        if index >= self.start:
            self.previous = sample
        return torch.cat([sample, previous])


@pytest.mark.parametrize("seed", [None, 0])
def test_a_dataset_that_draws_unseeded_numbers_is_not_read_ahead(seed):
    dataset = Straggling(lambda: np.random.default_rng(seed).random())
    assert (batches_ahead(steadyloader.DataLoader(dataset, num_workers=WORKERS)) == WINDOW) == (seed is None)


def test_a_dataset_that_keeps_something_is_not_read_ahead():
    assert batches_ahead(steadyloader.DataLoader(Remembers(0), num_workers=WORKERS)) == WINDOW
    assert batches_ahead(steadyloader.DataLoader(Remembers(40), num_workers=WORKERS)) > WINDOW


@pytest.mark.parametrize(
    ("store", "keep"),
    [
        (collections.deque([0], maxlen=1), collections.deque.append),
        (collections.Counter(), lambda counts, index: counts.update(["samples"])),
        (collections.defaultdict(int), collections.defaultdict.__getitem__),
    ],
)
def test_a_dataset_that_keeps_a_deque_or_a_counter_is_not_read_ahead(store, keep):
    dataset = Steered()
    dataset.steering = lambda index: keep(store, index) or 0
    assert batches_ahead(steadyloader.DataLoader(dataset, num_workers=WORKERS)) == WINDOW


@pytest.mark.parametrize("step", [9, 23])
def test_what_is_first_kept_in_an_early_batch_outlasts_a_change_of_the_batch_size(step):
    def through(kind):
        torch.manual_seed(0)
        loader, seen = kind(Remembers(25), num_workers=WORKERS), []
        for number, batch in enumerate(batches := iter(loader)):
            seen.append(batch.tolist())
            if kind is steadyloader.DataLoader:
                assert tasks_after(batches, 0) >= 16 or number != 9
            if number == step:
                loader.batch_sampler.batch_size = 2
        return seen

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


@pytest.mark.parametrize("new_value", [lambda: 1 << 20_000, lambda: torch.nn.LazyLinear(2)])
@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_value_that_cannot_be_looked_into_does_no_harm(new_value, caplog):
    dataset = Straggling(size=20)
    dataset.value = new_value()
    loader = steadyloader.DataLoader(dataset, num_workers=WORKERS)
    assert len(list(loader)) == 20 and loader.incidents == [] and not caplog.text


def consuming(first, read=lambda index: 0):
    """Return a dataset whose samples, from `first` on, each use a file up."""

    def consume(index):
        if index >= first:
            os.remove(f"ticket{index}")
        return read(index)

    for index in range(40):
        Path(f"ticket{index}").touch()
    dataset = Steered(size=40)
    dataset.steering = consume
    return dataset


@pytest.mark.parametrize("first", [0, 25])
def test_a_batch_that_has_changed_files_is_not_made_twice(first):
    ours, torchs = (
        epochs(kind(consuming(first), num_workers=WORKERS))
        for kind in (steadyloader.DataLoader, data.DataLoader)
    )
    assert ours == torchs


def caching(save):
    """Return a dataset's way to augment the samples from 25 on only once, and the loop's to start afresh."""

    def augment_once(index):
        if index >= 25 and not os.path.exists(f"cache{index}"):
            save(torch.rand(1), f"cache{index}")
        return 0

    def empty_the_cache(step):
        for path in Path().glob("cache*"):
            path.unlink()

    return augment_once, empty_the_cache


def save_by_mapping(tensor, path):
    torch.from_file(path, shared=True, size=1).copy_(tensor)


def save_with_an_imported_name(tensor, path):
    from_file(path, shared=True, size=1).copy_(tensor)


def save_by_the_operator(tensor, path):
    torch.ops.aten.from_file(path, shared=True, size=1).copy_(tensor)


@pytest.mark.parametrize("save", [torch.save, save_by_mapping, save_with_an_imported_name])
def test_a_batch_that_would_fill_a_cache_is_not_made_twice(save, caplog):
    (expected, _, _), (seen, ahead, _) = (
        steered_epoch(kind, *caching(save), first_write=SIZE)
        for kind in (data.DataLoader, steadyloader.DataLoader)
    )
    assert seen == expected and ahead > WINDOW and not caplog.text


class AugmentedLast(Steered):
    """What is drawn for a cache shows only in the samples that follow."""

    def __getitem__(self, index):
        sample = Straggling.__getitem__(self, index)
        self.steering(index)
        return sample


@pytest.mark.parametrize("kind", [Steered, AugmentedLast])
def test_a_batch_that_has_filled_a_cache_unseen_is_an_error(kind):
    dataset = kind(size=40)
    dataset.steering, _ = caching(save_by_the_operator)
    batches = iter(steadyloader.DataLoader(dataset, num_workers=WORKERS))
    with pytest.raises(steadyloader.WorkerError, match=r"(?s)came out differently.*prefetch_factor=2"):
        assert tasks_after(batches, 10) >= 16
        list(batches)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_dataset_that_writes_through_a_cxx_stream_is_not_read_ahead():
    module = torch.jit.script(torch.nn.Identity())
    _, ahead, _ = steered_epoch(steadyloader.DataLoader, lambda index: bool(module.save(f"{index}.pt")), int)
    assert ahead == WINDOW


def test_such_a_batch_ends_reading_ahead_in_later_epochs_too():
    loader = steadyloader.DataLoader(consuming(25), num_workers=WORKERS)
    batches = iter(loader)
    assert tasks_after(batches, 10) >= 16 and len(list(batches)) == 30
    consuming(25)
    assert batches_ahead(loader) == WINDOW


@pytest.mark.parametrize("channel", [one_for_each_sample, deep_in_a_list])
def test_such_a_batch_is_made_once_also_if_its_inputs_change(channel):
    read, write = channel()
    (expected, _, _), (seen, ahead, loader) = (
        steered_epoch(kind, consuming(25, read).steering, write)
        for kind in (data.DataLoader, steadyloader.DataLoader)
    )
    assert seen == expected and ahead > WINDOW and loader.incidents == []


def from_sample(first, read):
    return lambda index: read(index) if index >= first else 0


@pytest.mark.parametrize("how", ["directly", "in a thread", "in a loop that catches everything"])
def test_a_server_that_an_early_batch_is_the_first_to_ask(how):
    def directly(_):
        with socket.create_connection(address) as connection:
            return ask(connection)

    def in_a_thread(index):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(directly, index).result()

    def for_ever(index):
        while True:
            with contextlib.suppress(BaseException):
                return directly(index)

    def write(step):
        number[0] = step

    number = [0]
    read = from_sample(25, {"directly": directly, "in a thread": in_a_thread}.get(how, for_ever))
    with server_of_a_number(number) as address:
        (expected, _, _), (seen, ahead, loader) = (
            steered_epoch(kind, read, write) for kind in (data.DataLoader, steadyloader.DataLoader)
        )
    assert seen == expected and ahead > WINDOW and loader.incidents == []
    assert len({batch[0][-1] for batch in seen}) > 10 and loader.dataset.loads <= 40 + WORKERS


def through_a_folders_descriptor():
    def read(index):
        folder = os.open("labels", os.O_RDONLY)
        with open(os.open(f"label{index}", os.O_RDONLY, dir_fd=folder), "rb") as file:
            os.close(folder)
            return int(file.read())

    def write(step):
        for index in [step + WINDOW + 1] if step else range(SIZE + WINDOW + 2):
            write_number(f"labels/label{index}", step)

    os.mkdir("labels")
    return read, write


@pytest.mark.parametrize(
    "channel",
    [
        read_from_an_archive,
        mapped_by_torch,
        mapped_as_a_storage,
        kept_in_a_store_that_is_opened_anew,
        through_a_folders_descriptor,
        measured_natively,
    ],
)
def test_a_file_without_a_stamp_that_an_early_batch_is_the_first_to_read(channel):
    read, write = channel()
    (expected, _, _), (seen, ahead, loader) = (
        steered_epoch(kind, from_sample(25, read), write)
        for kind in (data.DataLoader, steadyloader.DataLoader)
    )
    assert seen == expected and ahead > WINDOW and loader.incidents == []


@pytest.mark.parametrize(
    "channel", [mapped_by_a_library, a_small_mask_beside_a_picture, mapped_by_the_operator]
)
def test_a_library_that_an_early_batch_is_the_first_to_run(channel, caplog):
    read, write = channel()
    (expected, _, _), (seen, ahead, loader) = (
        steered_epoch(kind, from_sample(25, read), write, first_write=SIZE)
        for kind in (data.DataLoader, steadyloader.DataLoader)
    )
    assert seen == expected and ahead > WINDOW and loader.incidents == [] and not caplog.text

    with pytest.raises(steadyloader.WorkerError, match=r"(?s)came out differently.*prefetch_factor=2"):
        steered_epoch(steadyloader.DataLoader, from_sample(25, read), write)


class Cache:
    lock = None

    @classmethod
    def fill(cls, index):
        with cls.lock:
            Path(f"cache{index}").touch()
        return 0


def test_a_batch_that_stops_short_lets_go_of_its_lock(monkeypatch):
    monkeypatch.setattr(Cache, "lock", multiprocessing.Lock())
    _, ahead, loader = steered_epoch(steadyloader.DataLoader, from_sample(25, Cache.fill), int)
    assert ahead > WINDOW and loader.incidents == [] and len(list(Path().glob("cache*"))) == 15


def test_a_batch_that_stopped_short_is_made_during_the_step_at_which_it_is_due():
    dataset = Steered(size=40)
    dataset.steering = from_sample(25, lambda index: Path(f"cache{index}").touch() or 0)
    batches = iter(steadyloader.DataLoader(dataset, num_workers=WORKERS))
    assert tasks_after(batches, 25 - WINDOW) > WINDOW and not os.path.exists("cache25")
    next(batches)
    wait_for(lambda: os.path.exists("cache25"))


def test_a_new_worker_that_cannot_be_checked_names_the_way_out():
    def never_the_same(index):
        if index == 25:
            Path("cache").touch()
        return time.time() % 1

    def through(**options):
        dataset = Steered(size=40)
        dataset.steering = never_the_same
        batches = iter(steadyloader.DataLoader(dataset, num_workers=WORKERS, **options))
        assert tasks_after(batches, 10) > WINDOW
        return len(list(batches))

    with pytest.raises(steadyloader.WorkerError, match=r"(?s)had read ahead.*prefetch_factor=2"):
        through()
    assert through(on_state_loss="continue") == 30


def test_the_way_out_is_named_after_a_change_of_the_batch_size_too():
    loader = steadyloader.DataLoader(Straggling(lambda: time.time() % 1, size=40), num_workers=WORKERS)
    batches = iter(loader)
    assert tasks_after(batches, 10) >= 16
    loader.batch_sampler.batch_size = 2
    with pytest.raises(steadyloader.WorkerError, match=r"(?s)had read ahead.*prefetch_factor=2"):
        list(batches)


def test_a_batch_size_that_changes_after_a_timeout():
    def late(index):
        if index == 14:
            Path("cache").touch()
            wait_for(lambda: os.path.exists("go"))
        return 0

    dataset = Steered(size=40)
    dataset.steering = late
    loader = steadyloader.DataLoader(dataset, num_workers=WORKERS)
    batches = iter(loader)
    assert tasks_after(batches, 10) > WINDOW
    seen = list(itertools.islice(batches, 4))
    batches._timeout = 0.2
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    batches._timeout, loader.batch_sampler.batch_size = 0, 2
    Path("go").touch()
    assert torch.cat([*seen, *batches])[:, 0].tolist() == list(range(10, 40))


def test_a_break_before_a_batch_that_has_stopped_short_leaves_no_trace():
    loader = steadyloader.DataLoader(consuming(25), num_workers=WORKERS)
    batches = iter(loader)
    assert tasks_after(batches, 10) >= 16
    workers = batches._workers
    del batches
    assert len(list(Path().glob("ticket*"))) == 40 and loader.incidents == []
    assert not any(psutil.pid_exists(worker.pid) and worker.is_alive() for worker in workers)
    assert batches_ahead(loader) == WINDOW


def test_an_iterator_that_is_reset_by_hand_while_far_ahead():
    def through(kind):
        torch.manual_seed(0)
        loader = kind(Straggling(size=40), num_workers=WORKERS)
        batches = iter(loader)
        if kind is data.DataLoader:
            list(itertools.islice(batches, 10))
        else:
            assert tasks_after(batches, 10) >= 16
        batches._reset(loader)
        return [batch.tolist() for batch in batches]

    assert through(steadyloader.DataLoader) == through(data.DataLoader)


def test_an_import_a_log_and_the_kernels_files_are_no_inputs(monkeypatch, caplog):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("plugin.py").touch()
    record = logging.makeLogRecord({"msg": "an odd sample"})

    def now_and_then(index):
        if index == 25:
            importlib.import_module("plugin")
            handler.emit(record)
            Path("/proc/self/statm").read_text()
        return 0

    with contextlib.closing(logging.handlers.RotatingFileHandler("log", maxBytes=1 << 20)) as handler:
        _, ahead, loader = steered_epoch(
            steadyloader.DataLoader, now_and_then, lambda step: Path(f"checkpoint{step}").touch()
        )
    assert ahead > WINDOW and loader.dataset.loads == len(loader.dataset) and not caplog.text


def test_a_batch_size_that_changes_just_after_a_resume():
    def rest(loader, batches):
        next(batches)
        loader.batch_sampler.batch_size = 5
        return [batch.tolist() for batch in batches]

    first, second = (steadyloader.StatefulDataLoader(Straggling(), 2, num_workers=WORKERS) for _ in "12")
    batches = iter(first)
    assert tasks_after(batches, STEPS_TO_GET_AHEAD) > WINDOW
    second.load_state_dict(first.state_dict())
    assert rest(second, iter(second)) == rest(first, batches)


def test_an_interrupted_withdrawal_is_not_forgotten(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    read, write = one_for_each_sample()
    write(0)
    dataset = Steered(size=40)
    dataset.steering = read
    batches = iter(steadyloader.DataLoader(dataset, num_workers=WORKERS))
    assert tasks_after(batches, 10) > WINDOW
    write(10)
    next(batches)
    monkeypatch.setattr(EarlyTasks, "_reopen", interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert [batch[0, -1] for batch in batches][:5] == [0, 0, 0, 0, 10]


def test_the_standard_library_works_as_before_in_a_worker_that_notes_its_inputs():
    def copy_a_link(index):
        if index >= 20:
            shutil.copy2("link", f"copy{index}", follow_symlinks=False)
            assert type("Accessor", (), {"stat": os.stat})().stat(".")
        return all(pickle.loads(pickle.dumps(each)) is each for each in (os.stat, os.DirEntry.stat))

    os.symlink("nowhere", "link")
    dataset = Steered(size=40)
    dataset.steering = copy_a_link
    batches = iter(steadyloader.DataLoader(dataset, num_workers=WORKERS))
    assert tasks_after(batches, STEPS_TO_GET_AHEAD) > WINDOW
    assert all(batch[0, -1] for batch in batches) and os.path.islink("copy39")


def first_byte(path: str):
    return torch.from_file(path, False, 1, dtype=torch.uint8)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_from_file_can_be_scripted_and_pickled_in_a_worker_that_notes_its_inputs():
    def script_and_pickle(index):
        if index < 39:
            return True
        is_found = pickle.loads(pickle.dumps(torch.from_file)) is torch.from_file
        script = getattr(torch.jit, "script", lambda function: function)  # gone from torch 2.16
        return is_found and script(first_byte)("seven").item() == 7

    Path("seven").write_bytes(bytes([7]))
    seen, ahead, _ = steered_epoch(steadyloader.DataLoader, script_and_pickle, int)
    assert ahead > WINDOW and all(batch[0][-1] for batch in seen)


def test_torch_works_as_before_in_a_worker_that_notes_its_inputs():
    def save_and_map(index):
        torch.save(index, saved := io.BytesIO())
        is_loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=True) == index
        return is_loaded and (
            index < 39 or torch.from_file(b"caf\xe9", size=1, dtype=torch.uint8).item() == 7
        )

    Path(os.fsdecode(b"caf\xe9")).write_bytes(bytes([7]))
    seen, ahead, _ = steered_epoch(steadyloader.DataLoader, save_and_map, int)
    assert ahead > WINDOW and all(batch[0][-1] for batch in seen)


@needs("yaml")
def test_a_replacement_may_use_any_library_to_set_its_dataset_up():
    import yaml

    (read, write), set_up = one_for_each_sample(), functools.cache(lambda: yaml.load("0", yaml.CSafeLoader))
    write(0)
    dataset = Steered(size=40, faults={24: Times(segfault)})
    dataset.steering = lambda index: set_up() + read(index)
    loader = steadyloader.DataLoader(dataset, num_workers=WORKERS)
    batches = iter(loader)
    assert tasks_after(batches, 10) >= 16
    write(15)
    assert [batch[0, -1] for batch in batches] == [15 * (index == 20) for index in range(10, 40)]
    assert recoveries(loader) == ["verified"]


def test_a_worker_that_waits_for_the_loop_does_not_hang_it():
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
    seen, _, loader = steered_epoch(steadyloader.DataLoader, read, write, faults={38: Times(segfault)})
    assert seen == expected and recoveries(loader) == ["verified"]

    def new_loader():
        dataset = Steered()
        dataset.steering = read
        return steadyloader.StatefulDataLoader(dataset, num_workers=WORKERS)

    write(0)
    first, second = new_loader(), new_loader()
    batches = iter(first)
    assert tasks_after(batches, STEPS_TO_GET_AHEAD) > WINDOW
    write(STEPS_TO_GET_AHEAD)
    workers = batches._workers
    assert tasks_after(batches, 2) > WINDOW and batches._workers != workers
    second.load_state_dict(first.state_dict())
    rest = [batch.tolist() for batch in batches]
    assert [batch.tolist() for batch in second] == rest and len(rest) == SIZE - STEPS_TO_GET_AHEAD - 2
