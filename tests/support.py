"""Datasets that fail in real ways, and helpers to compare and to run scripts.

Every script and spawned worker imports this, so it does without pytest.
"""

import ctypes
import importlib.util
import json
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import IterableDataset, get_worker_info

ROOT = Path(__file__).parents[1]
STORED = Path(__file__).with_name("stored")
"""Files as each release wrote them."""
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def needs(*modules):
    import pytest

    missing = [module for module in modules if not importlib.util.find_spec(module)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def segfault():
    ctypes.string_at(0)


def abort():
    ctypes.CDLL(None).abort()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(10)


def hard_exit():
    os._exit(3)


def sys_exit():
    sys.exit(3)


def error():
    raise ValueError("broken record")


def stop_iteration():
    raise StopIteration


class Times:
    """Runs `fault` the first few times that it is called, in whichever process."""

    def __init__(self, fault, times=1):
        self.fault, self.times = fault, times
        self.path = Path(f"fuse-{os.urandom(6).hex()}").absolute()

    def __call__(self):
        with open(self.path, "ab") as file:
            file.write(b".")
            count = file.tell()
        if count <= self.times:
            self.fault()


def noise():
    """Draws from every global generator, including the spare normal deviates."""
    return [torch.rand(()).item(), random.gauss(0, 1), np.random.normal()]


def worker_id():
    info = get_worker_info()
    return -1 if info is None else info.id


class Noisy:
    """Sample i is [i, worker, noise...]. `faults` maps an index to what happens after its noise is drawn."""

    def __init__(self, size=24, faults=None):
        self.size, self.faults = size, faults or {}

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        row = torch.tensor([index, worker_id(), *noise()], dtype=torch.float64)
        if index in self.faults:
            self.faults[index]()
        return row


class Batched(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class NoisyStream(IterableDataset):
    """Worker w yields 100w, 100w + 1, ..., as rows like Noisy's."""

    def __init__(self, lengths=(9, 14), faults=None):
        self.lengths, self.rows = lengths, Noisy(faults=faults)

    def __iter__(self):
        worker = max(worker_id(), 0)
        salt = random.random()
        for position in range(self.lengths[worker % len(self.lengths)]):
            yield torch.cat([self.rows[100 * worker + position], torch.tensor([salt])])


class Disturbed:
    """Kills a worker from outside before the given steps, counted across epochs."""

    def __init__(self, loader, steps):
        self.loader, self.steps, self.step = loader, steps, 0

    def __iter__(self):
        batches = iter(self.loader)
        for batch in batches:
            yield batch
            self.step += 1
            if self.step in self.steps:
                victim = batches._workers[self.step % 2]
                victim.kill()
                wait_for(lambda: is_gone(victim.pid))  # noqa: B023


def ids(batches):
    return [int(index) for batch in batches for index in batch[:, 0]]


def epochs(loader, count=1, seed=0):
    """Every batch as lists, and the trainer's generator state after each."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return [
        (batch.tolist(), hash(tuple(torch.get_rng_state().tolist())))
        for _ in range(count)
        for batch in loader
    ]


def outline(loader):
    return [(i.cause, i.action, i.sample and i.sample["index"]) for i in loader.incidents]


def recoveries(loader):
    return [incident.evidence.get("recovery") for incident in loader.incidents]


def reports(folder="steadyloader-reports"):
    return [
        json.loads(line) for file in Path(folder).glob("*.jsonl") for line in file.read_text().splitlines()
    ]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_polling(thread_id):
    """As a trainer is while it waits for its workers. The numbers are those of poll and ppoll."""
    return Path(f"/proc/{thread_id}/syscall").read_text().split()[0] in ("7", "271", "73")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


LAUNCHER = [sys.executable, "-m", "steadyloader", "run"]


def write_script(source, name="train.py"):
    # The scripts are written for fork, which stopped being the default in Python 3.14.
    needs_fork = name == "train.py" and sys.version_info >= (3, 14)
    preamble = "import multiprocessing; multiprocessing.set_start_method('fork', force=True)\n" * needs_fork
    Path(name).write_text(preamble + textwrap.dedent(source))
    return name


def start(command, env=None, **options):
    """Output goes to a file: an orphan would hold a pipe open."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **(env or {})}
    with open("output.txt", "wb") as output:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, **options
        )


def finish(process, seconds=90):
    try:
        status = process.wait(seconds)
    finally:
        process.kill()
        process.wait()
    return status, Path("output.txt").read_text(errors="replace")


def run(command, **options):
    return finish(start(command, **options))


def run_script(source, *flags, **options):
    return run([*LAUNCHER, *flags, write_script(source)], **options)


class Native:
    """Calls a function of the library that the `victim` fixture builds."""

    def __init__(self, library, function, load=ctypes.CDLL):
        self.library, self.function, self.load = library, function, load

    def __call__(self):
        getattr(self.load(self.library), self.function)()


def raised_by(loader):
    """The incident behind the error that iterating gives, and the error's text."""
    try:
        list(loader)
    except Exception as error:
        return next(i for i in loader.incidents if i.action == "raised"), str(error)
    raise AssertionError("the loader raised nothing")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command(*arguments, input="", env=None):
    """The status, standard output and standard error of `steadyloader ARGUMENTS`."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **(env or {})}
    with open("stdout.txt", "w") as output, open("stderr.txt", "w") as errors:
        status = subprocess.run(
            [sys.executable, "-m", "steadyloader", *map(str, arguments)],
            input=input.encode(),
            stdout=output,
            stderr=errors,
            env=environment,
            timeout=100,
        ).returncode
    return status, *(Path(name).read_text(errors="replace") for name in ("stdout.txt", "stderr.txt"))


def torchrun(script, *arguments, ranks=2):
    settings = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *settings, script, *arguments]


def scanned_quietly(source, env=None):
    """Scan a healthy job, check that nothing is said against it, and return each loader's dataset's name."""
    status, output, errors = command("scan", "--json", write_script(source), env=OFFLINE | (env or {}))
    assert output, errors
    loaders = json.loads(output)["loaders"]
    complaints = [each for loader in loaders for each in (*loader["warnings"], *loader["bad_samples"])]
    assert (status, complaints, reports()) == (0, [], []) and all(each["read"] for each in loaders), errors
    return [loader["dataset"] for loader in loaders]
