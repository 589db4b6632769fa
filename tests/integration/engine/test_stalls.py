"""Workers that are stuck are acted on; workers that are only slow are left alone."""

import multiprocessing
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Batched, Native, Noisy, NoisyStream, Times, ids, outline, raised_by, reports, run_script

from steadyloader import DataLoader
from steadyloader.engine.backends.linux import stall


@pytest.fixture(autouse=True)
def _look_sooner(monkeypatch):
    monkeypatch.setattr(stall, "FIRST_LOOK", 0.5)


def test_a_lock_that_was_held_at_the_fork_is_recovered_from():
    lock = threading.Lock()
    loader = DataLoader(Noisy(8, {1: lock.acquire}), 4, num_workers=1)
    with lock:
        batches = iter(loader)
    assert ids(batches) == list(range(8))
    assert outline(loader) == [("fork-deadlock", "retried", None)]
    assert loader.incidents[0].evidence["python_stack"][0]["function"] == "__getitem__"


@pytest.mark.parametrize("timeout", [None, 0.2])
def test_a_deadlock_is_never_skipped_on_an_inconclusive_result(timeout):
    lock = threading.Lock()
    loader = DataLoader(
        Noisy(8, {1: lock.acquire}), 4, num_workers=1, on_bad_sample="skip", sample_timeout=timeout
    )
    with lock:
        incident, _ = raised_by(loader)
    assert (incident.cause, incident.confidence) == ("fork-deadlock", "possible")


def test_a_sample_that_deadlocks_everywhere_is_a_bad_sample(victim):
    loader = DataLoader(Noisy(8, {1: Native(victim, "lock_twice")}), 4, num_workers=1, on_bad_sample="skip")
    assert len(ids(loader)) == 7 and outline(loader) == [("hang-on-sample", "skipped", 1)]
    assert loader.incidents[0].evidence["library"] == "libvictim.so"


def test_polars_after_a_fork_gets_the_cure_that_works():
    pytest.importorskip("polars")
    source = """
        import polars as pl
        from torch.utils.data import DataLoader

        table = pl.DataFrame({"key": [n % 4 for n in range(9000)]}).sort("key")
        count = lambda keys: table.filter(pl.col("key") == keys[0]).group_by("key").len()["len"][0]
        count([0])
        print(list(DataLoader(range(4), collate_fn=count, num_workers=1)))
    """
    status, output = run_script(source, "--on-bad-sample", "skip")
    assert status == 1 and "polars" in reports()[0]["evidence"]["library"] and "--clean-start" in output, (
        output
    )
    assert reports()[0]["cause"] == "fork-deadlock"
    assert run_script(source, "--clean-start") == (0, "[2250, 2250, 2250, 2250]\n")


def besides_hiccups(loader):
    """On a busy machine a healthy sample can overrun a short timeout once, and is then retried."""
    return [i for i in loader.incidents if i.cause != "transient" or "sample_timeout" not in i.summary]


def backtrack():
    re.match(r"(a+)+$", "a" * 80 + "!")


@pytest.mark.usefixtures("_no_clean_probe")
@pytest.mark.parametrize("dataset", [Noisy, Batched])
def test_sample_timeout_makes_a_hang_a_bad_sample(dataset):
    loader = DataLoader(
        dataset(8, {1: backtrack}), 2, num_workers=2, on_bad_sample="skip", sample_timeout=0.5
    )
    assert ids(loader) == [0, *range(2, 8)]
    (incident,) = besides_hiccups(loader)
    assert (incident.cause, incident.action, incident.sample["index"]) == ("hang-on-sample", "skipped", 1)
    assert "in backtrack" in str(incident) and incident.signal is None


@pytest.mark.parametrize(
    "dataset", [Noisy, lambda size, faults: NoisyStream((size,), faults)], ids=["map", "stream"]
)
def test_a_stopped_worker_is_replaced_when_there_is_a_timeout(dataset):
    stop = Times(lambda: os.kill(os.getpid(), signal.SIGSTOP), 3)
    loader = DataLoader(dataset(8, {5: stop}), 2, num_workers=1, on_bad_sample="skip", sample_timeout=0.3)
    assert ids(loader) == list(range(8))
    assert {incident.cause for incident in besides_hiccups(loader)} == {"external-signal"}


SECONDS = 2


def compute():
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        pass


def wait_on_a_pool():
    with ThreadPoolExecutor(2) as pool:
        pool.submit(time.sleep, SECONDS).result()


def wait_for_an_alarm():
    def ring(*_):
        lock.release()

    lock = threading.Lock()
    signal.signal(signal.SIGALRM, ring)
    signal.alarm(SECONDS)
    lock.acquire()
    lock.acquire()


def wait_for_another_process_to_signal():
    lock = threading.Lock()
    signal.signal(signal.SIGUSR1, lambda *_: lock.release())
    with subprocess.Popen(["sh", "-c", f"sleep {SECONDS}; kill -USR1 {os.getpid()}"]):
        lock.acquire()
        lock.acquire()


def recurse_deeply(depth=600):
    return recurse_deeply(depth - 1) if depth else compute()


@pytest.mark.parametrize(
    "slow",
    [
        lambda: time.sleep(SECONDS),
        compute,
        lambda: threading.Event().wait(SECONDS),
        wait_on_a_pool,
        wait_for_an_alarm,
        wait_for_another_process_to_signal,
        recurse_deeply,
    ],
    ids=["sleep", "compute", "timed wait", "thread pool", "alarm", "signal", "deep recursion"],
)
def test_a_slow_worker_is_left_alone(slow):
    loader = DataLoader(Noisy(2, {1: slow}), num_workers=1)
    assert ids(loader) == [0, 1] and loader.incidents == []


def test_a_wait_for_another_process_is_left_alone():
    lock = multiprocessing.Lock()
    lock.acquire()
    loader = DataLoader(Noisy(2, {1: lock.acquire}), num_workers=1)
    batches, timer = iter(loader), threading.Timer(SECONDS, lock.release)
    timer.start()
    assert ids(batches) == [0, 1] and loader.incidents == []
    timer.join()


def test_a_long_wait_gets_a_warning_with_its_sample_and_stack(monkeypatch, caplog):
    monkeypatch.setattr("steadyloader.engine.backends.processes.stall.FIRST_WARNING", 1.0)
    began, warned = multiprocessing.Event(), multiprocessing.Event()

    def download(url="s3://bucket/5.jpg"):
        began.set()
        warned.wait(60)

    loader = DataLoader(Noisy(8, {5: download}), 4, num_workers=1, on_incident=lambda _: warned.set())
    batches = iter(loader)
    assert began.wait(30)
    assert ids(batches) == list(range(8)) and outline(loader) == [("slow-sample", "warned", 5)]
    assert "in download, url='s3://bucket/5.jpg'" in caplog.text
