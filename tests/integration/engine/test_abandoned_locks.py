"""A worker takes something with it that the others wait for. torch raises at the death; so must we."""

import multiprocessing
import os
import threading
import time
from pathlib import Path

import pytest
from support import (
    Noisy,
    Times,
    ids,
    is_gone,
    kill,
    outline,
    raised_by,
    reports,
    run_script,
    segfault,
    wait_for,
)

from steadyloader import DataLoader
from steadyloader.engine.backends.processes import abandoned_locks, stall


@pytest.fixture(autouse=True)
def _less_patience(monkeypatch):
    monkeypatch.setattr(abandoned_locks, "SECONDS_IF_SHARED", 1.0)
    monkeypatch.setattr(abandoned_locks, "_SECONDS_IF_DOUBTFUL", 1.5)


class Guarded(Noisy):
    def __init__(self, acquire, release, faults):
        super().__init__(40, faults)
        self.acquire, self.release = acquire, release

    def __getitem__(self, index):
        self.acquire()
        sample = super().__getitem__(index)
        self.release()
        return sample


def lock():
    held = multiprocessing.Lock()
    return held.acquire, held.release


def lock_with_timeouts():
    held = multiprocessing.Lock()
    return lambda: any(iter(lambda: held.acquire(timeout=0.3), True)), held.release


def lock_in_a_thread():
    held = multiprocessing.Lock()

    def acquire():
        thread = threading.Thread(target=held.acquire, daemon=True)
        thread.start()
        thread.join()

    return acquire, held.release


def token_in_a_pipe():
    reader, writer = multiprocessing.Pipe(duplex=False)
    writer.send(0)
    return lambda: reader.poll(1000) and reader.recv(), lambda: writer.send(0)


def lock_folder():
    def acquire():
        while True:
            try:
                return os.mkdir("lock")
            except FileExistsError:
                time.sleep(0.01)

    return acquire, lambda: os.rmdir("lock")


@pytest.mark.parametrize("guard", [lock, lock_with_timeouts, lock_in_a_thread, token_in_a_pipe, lock_folder])
def test_a_death_while_holding_a_lock_raises(guard):
    workers = 1 if guard is token_in_a_pipe else 2  # two would race between poll and recv
    dataset = Guarded(*guard(), {13: Times(kill)})
    incident, text = raised_by(DataLoader(dataset, 2, num_workers=workers, on_state_loss="continue"))
    assert (incident.cause, incident.sample, incident.signal) == ("lock-abandoned", None, "SIGKILL")
    assert text.startswith("DataLoader worker (pid") and "was killed" in incident.summary


@pytest.mark.parametrize("timeout", [None, 0.4])
def test_no_sample_is_blamed_for_the_wait(timeout):
    dataset = Guarded(*lock(), {13: segfault})
    loader = DataLoader(dataset, 2, num_workers=2, on_bad_sample="skip", sample_timeout=timeout)
    assert raised_by(loader)[0].cause == "lock-abandoned"
    assert not {incident.action for incident in loader.incidents} & {"skipped", "replaced"}


@pytest.mark.parametrize("recycled", [False, True])
def test_a_replacement_that_finds_the_queue_of_devices_empty_raises(recycled):
    devices, leak = multiprocessing.SimpleQueue(), []
    devices.put(0)
    fault = (lambda: leak.append(b"x" * (100 << 20))) if recycled else Times(kill)
    loader = DataLoader(
        Noisy(12, {5: fault}), num_workers=1, worker_init_fn=lambda _: devices.get(), max_worker_memory="80MB"
    )
    incident, _ = raised_by(loader)
    devices.close()
    assert incident.cause == "lock-abandoned" and "worker_init_fn" in incident.summary


def test_a_lock_whose_holder_is_alive_and_slow_is_waited_for():
    loader = DataLoader(Guarded(*lock(), {21: lambda: time.sleep(2.5)}), num_workers=2)
    loader.collate_fn = lambda samples, fuse=Times(kill): (fuse(), samples[0][None])[1]  # noqa: B008
    assert ids(loader) == list(range(40)) and outline(loader) == [("external-signal", "retried", None)]


def test_a_wait_that_was_seen_to_end_before_is_waited_for_again():
    ready = multiprocessing.Semaphore(0)
    faults = dict.fromkeys([1, 6], lambda: ready.acquire(timeout=2)) | {3: Times(kill)}
    assert ids(DataLoader(Noisy(8, faults), num_workers=1)) == list(range(8))


class SlowToStartAgain(Noisy):
    def __setstate__(self, state):
        vars(self).update(state)
        for _ in range(350 * os.path.exists("has started")):
            time.sleep(0.01)
        Path("has started").touch()


def test_a_replacement_that_is_slow_to_start_is_waited_for(monkeypatch):
    monkeypatch.setattr(stall, "_PATIENCE_AT_THE_START", 40)  # which leaves room for a busy machine
    dataset = SlowToStartAgain(8, {3: Times(kill)})
    assert ids(DataLoader(dataset, num_workers=1, multiprocessing_context="forkserver")) == list(range(8))


def test_a_wait_after_recycling_is_left_alone():
    ready, leak = multiprocessing.Semaphore(0), []
    faults = {1: lambda: leak.append(b"x" * (100 << 20)), 2: lambda: ready.acquire(timeout=2.5)}
    assert ids(DataLoader(Noisy(4, faults), num_workers=1, max_worker_memory="80MB")) == list(range(4))


@pytest.mark.parametrize("is_shut_down", [False, True])
def test_a_death_in_a_prefetched_batch_is_not_waited_for_by_the_next_loader(is_shut_down):
    guard = lock()
    batches = iter(DataLoader(Guarded(*guard, {1: kill}), num_workers=1))
    wait_for(lambda: is_gone(batches._workers[0].pid))
    if is_shut_down:
        batches._shutdown_workers()
    assert raised_by(DataLoader(Guarded(*guard, {}), num_workers=1))[0].cause == "lock-abandoned"


def test_the_launcher_interrupts_a_trainer_that_waits_for_the_lock():
    status, output = run_script("""
        import multiprocessing, os
        from torch.utils.data import DataLoader
        from support import is_gone, kill, wait_for

        seen = multiprocessing.Value("i")

        def count(indices):
            wait_for(lambda: indices == [0] or is_gone(victim.value or os.getpid()))
            with seen.get_lock():
                victim.value = os.getpid()
                kill()

        victim = multiprocessing.RawValue("i")
        batches = iter(DataLoader(range(8), num_workers=2, collate_fn=count))
        wait_for(lambda: victim.value)
        print(seen.value)
    """)
    assert status != 0 and "print(seen.value)" in output, output
    assert [report["cause"] for report in reports()][:1] == ["lock-abandoned"]
