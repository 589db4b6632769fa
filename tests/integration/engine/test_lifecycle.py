"""However the trainer ends or is interrupted, nothing is left behind and nothing is wrong."""

import contextlib
import fcntl
import gc
import itertools
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import (
    LAUNCHER,
    Noisy,
    NoisyStream,
    epochs,
    finish,
    ids,
    is_gone,
    run_script,
    start,
    wait_for,
    write_script,
)
from torch.utils.data import IterableDataset

import steadyloader
from steadyloader import DataLoader
from steadyloader.engine.core.schedule import Schedule
from steadyloader.engine.core.supervisor import Supervisor

STUCK_TRAINER = """
    import os, re, sys, time
    from torch.utils.data import DataLoader

    class Stuck:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            open(f"worker-{os.getpid()}", "w").close()
            re.match(r"(a+)+$", "a" * 80 + "!")  # in C, with the GIL held

    if __name__ == "__main__":
        batches = iter(DataLoader(Stuck(), num_workers=2, multiprocessing_context=sys.argv[1]))
        if "bystander" in sys.argv and os.fork() == 0:
            open(f"bystander-{os.getpid()}", "w").close()
            time.sleep(100)
        next(batches)
"""


def pids(prefix):
    return [int(path.name.split("-")[1]) for path in Path().glob(f"{prefix}-*")]


@pytest.mark.parametrize(
    ("method", "number"),
    [
        ("fork", signal.SIGKILL),
        ("fork", signal.SIGSEGV),
        ("spawn", signal.SIGKILL),
        ("forkserver", signal.SIGTERM),
    ],
)
def test_no_orphan_when_the_trainer_is_killed(method, number):
    script = write_script("\n    import steadyloader; steadyloader.install()" + STUCK_TRAINER)
    trainer = start([sys.executable, script, method, "bystander"])
    try:
        wait_for(lambda: len(pids("worker")) == 2 and pids("bystander"), 60)
        trainer.send_signal(number)
        assert finish(trainer) == (-number, "")
        wait_for(lambda: all(map(is_gone, pids("worker"))), 10)
    finally:
        trainer.kill()
        for pid in pids("worker") + pids("bystander"):
            if not is_gone(pid):
                os.kill(pid, signal.SIGKILL)


def test_ctrl_c_gives_one_traceback():
    trainer = start([*LAUNCHER, write_script(STUCK_TRAINER), "fork"], start_new_session=True)
    wait_for(lambda: len(pids("worker")) == 2, 60)
    os.killpg(trainer.pid, signal.SIGINT)
    status, output = finish(trainer)
    assert status in (-signal.SIGINT, 130) and output.count("Traceback") == 1, output
    assert all(map(is_gone, pids("worker")))


def test_ctrl_c_in_the_training_step_does_not_wait_for_a_slow_sample(monkeypatch):
    monkeypatch.setattr("steadyloader.engine.backends.processes.worker.EXIT_SECONDS", 1000)
    began, heard = multiprocessing.Event(), multiprocessing.Event()

    def endless():
        handler = signal.signal(signal.SIGINT, lambda *arguments: (handler(*arguments), heard.set()))
        began.set()
        time.sleep(1000)

    batches = iter(DataLoader(Noisy(4, {1: endless}), num_workers=1))
    pid = batches._workers[0].pid
    assert began.wait(30)
    os.kill(pid, signal.SIGINT)
    assert heard.wait(30)
    del batches
    assert is_gone(pid)


def test_a_patched_exit_does_not_let_workers_run_the_trainers_code():
    assert run_script("""
        import os, sys
        from torch.utils.data import DataLoader
        from support import NoisyStream

        os._exit = sys.exit
        try:
            assert len(list(DataLoader(NoisyStream((40, 2)), num_workers=2))) == 42
        finally:
            print("cleaning up")
    """) == (0, "cleaning up\n")


def test_exit_with_live_workers_that_ignore_sigterm():
    assert run_script("""
        import signal
        from torch.utils.data import DataLoader

        def init(worker):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("buffered")

        loader = DataLoader(range(8), num_workers=1, persistent_workers=True, worker_init_fn=init)
        next(iter(loader))
    """) == (0, "buffered\n")


def test_inherited_garbage_is_never_finalised_in_a_worker(tmp_path):
    class Cycle:
        def __del__(self):
            (tmp_path / f"finalised-{os.getpid()}").touch()

    gc.disable()
    try:
        garbage = Cycle()
        garbage.itself, garbage.batches = garbage, iter(DataLoader(Noisy(), num_workers=1))
        del garbage
        assert len(list(DataLoader(Noisy(4, {1: gc.collect}), num_workers=2))) == 4
    finally:
        gc.enable()
    gc.collect()
    assert pids("finalised") == [os.getpid()]


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM]
)
def test_the_trainers_handlers_never_run_in_a_worker(number, tmp_path):
    previous = signal.signal(number, lambda *_: (tmp_path / "checkpoint").touch())
    try:
        loader = DataLoader(Noisy(40), 2, num_workers=2, on_bad_sample="skip")
        batches = iter(loader)
        for worker in batches._workers:
            os.kill(worker.pid, number)
        assert ids(batches) == list(range(40))
    finally:
        signal.signal(number, previous)
    assert not (tmp_path / "checkpoint").exists()
    assert [incident.cause for incident in loader.incidents] == ["external-signal"] * 2 * (
        number == signal.SIGTERM
    )


def test_the_trainers_signal_settings_are_untouched():
    def settings():
        return [signal.getsignal(n) for n in signal.valid_signals()], signal.pthread_sigmask(
            signal.SIG_BLOCK, []
        )

    before = settings()
    assert len(list(DataLoader(Noisy(), num_workers=2))) == 24
    assert settings() == before and gc.isenabled()


def test_an_abandoned_iterator_stops_its_workers_without_the_collector():
    gc.disable()
    try:
        for _ in DataLoader(Noisy(100), num_workers=2):
            break
        with pytest.raises(ZeroDivisionError):
            list(DataLoader(Noisy(100, {3: lambda: 1 / 0}), num_workers=2))
        assert not multiprocessing.active_children()
    finally:
        gc.enable()


def test_a_hundred_abandoned_iterators_leave_nothing():
    loader, me = DataLoader(Noisy(100), 2, num_workers=2), psutil.Process()
    iter(loader)  # the status file stays open for as long as a loader lives
    before = me.num_fds()
    for count in range(100):
        batches = iter(loader)
        assert ids(itertools.islice(batches, count % 3)) == list(range(count % 3 * 2))
    del batches
    assert (me.num_fds(), multiprocessing.active_children(), loader.incidents) == (before, [], [])


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_workers_finalisers_have_run_and_its_locks_are_free_when_the_epoch_ends(is_mapped):
    held = []

    def set_up(_):
        held.append(os.open("lock", os.O_CREAT | os.O_RDWR))
        if is_mapped:
            os.ftruncate(held[0], 1)
            held.append(mmap.mmap(held[0], 1))
        fcntl.flock(held[0], fcntl.LOCK_SH)
        multiprocessing.util.Finalize(None, os.mkdir, [f"done-{os.getpid()}"], exitpriority=0)

    for _ in range(20):
        list(batches := iter(DataLoader(range(2), num_workers=2, worker_init_fn=set_up)))
        with open("lock") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert all(w.exitcode == 0 and os.path.exists(f"done-{w.pid}") for w in batches._workers)
    wait_for(lambda: not any(psutil.pid_exists(worker.pid) for worker in batches._workers))


def test_a_worker_that_has_replaced_os_exit_leaves_through_it():
    def set_up(_):
        leave = os._exit
        os._exit = lambda code: (os.mkdir("left"), leave(code))

    list(DataLoader(range(2), num_workers=1, worker_init_fn=set_up))
    assert os.path.exists("left")


def test_a_half_read_stream_cleans_up(tmp_path):
    class Cleaning(IterableDataset):
        def __iter__(self):
            try:
                yield from range(1000)
            finally:
                time.sleep(1.5)
                (tmp_path / "cleaned").touch()

    next(iter(DataLoader(Cleaning(), num_workers=1)))
    assert (tmp_path / "cleaned").exists()


def test_a_forked_child_gets_workers_of_its_own():
    loader = DataLoader(Noisy(), 4, num_workers=1, persistent_workers=True)
    assert ids(loader) == list(range(24))
    child = multiprocessing.Process(target=lambda: sys.exit(ids(loader) != list(range(24))))
    child.start()
    child.join()
    assert child.exitcode == 0 and ids(loader) == list(range(24)) and loader.incidents == []


ENGINE = os.path.dirname(steadyloader.__file__)


def interrupted_next(batches, line_count):
    """`next(batches)`, with a KeyboardInterrupt at that line of the bookkeeping."""
    trainer = os.getpid()

    def trace(frame, event, argument):
        nonlocal line_count
        if not frame.f_code.co_filename.startswith(ENGINE) or os.getpid() != trainer:
            return None
        # Past this point the batch is on its way out, and is lost as it would be in the caller.
        if event == "return" and frame.f_code is Schedule.hand_over.__code__:
            line_count = -1
        if event == "line" and frame.f_code is not Supervisor.next_batch.__code__:
            line_count -= 1
            if line_count == 0:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        return next(batches)
    finally:
        sys.settrace(None)


# A tracer can raise where no signal does, just before a `with` block closes its file.
@pytest.mark.slow
@pytest.mark.timeout(300)  # hundreds of forks, of a process that may have imported every framework
@pytest.mark.filterwarnings("ignore:unclosed file .*name='/(proc|sys)/:ResourceWarning")
@pytest.mark.parametrize(
    ("dataset", "pins"),
    [(Noisy(40), False), (NoisyStream((20, 20)), False), (Noisy(40), True)],
    ids=["map", "stream", "pinned"],
)
def test_an_interrupt_at_any_line_never_gives_a_wrong_batch(dataset, pins, request, monkeypatch):
    if pins:
        request.getfixturevalue("accelerator")
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())

    def new_loader():
        return DataLoader(dataset, 2, num_workers=2, persistent_workers=True, pin_memory=pins)

    expected = [batch for batch, _ in epochs(new_loader())]
    for line in itertools.count(1):
        # Forks are slow, and only new workers draw the expected numbers: the others are judged by index.
        columns = None if line % 10 == 1 else 2
        if columns is None:
            loader = new_loader()
        seen = []
        torch.manual_seed(0)
        batches = iter(loader)
        seen.append(next(batches).tolist())
        with contextlib.suppress(KeyboardInterrupt):
            seen.append(interrupted_next(batches, line).tolist())
        try:
            got = seen + [batch.tolist() for batch in batches]
            assert np.array_equal(np.array(got)[..., :columns], np.array(expected)[..., :columns])
        except RuntimeError as error:
            assert "start a new epoch" in str(error)
        assert sorted(ids(loader)) == sorted(int(row[0]) for batch in expected for row in batch)
        assert all(incident.sample is None and incident.action == "retried" for incident in loader.incidents)
        if len(seen) == 2 and line >= 60:  # it got through before that line came
            break


def test_a_worker_whose_stream_has_ended_may_finish_its_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("steadyloader.engine.backends.processes.pool.EXIT_SECONDS", 0)
    go_on = multiprocessing.Event()

    class Caching(IterableDataset):
        def __iter__(self):
            if torch.utils.data.get_worker_info().id == 0:
                threading.Thread(target=lambda: go_on.wait(60) and (tmp_path / "cache").touch()).start()
                return
            for number in range(10):
                time.sleep(0.05)
                yield number
            go_on.set()

    assert len(list(DataLoader(Caching(), num_workers=2))) == 10 and (tmp_path / "cache").exists()


FINALISED = """
    import os, sys
    import torch, steadyloader

    class Data:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

        def __del__(self, trainer=os.environ.setdefault("TRAINER", str(os.getpid())), os=os):
            if str(os.getpid()) != trainer:
                os.write(1, b"finalised ")

    if __name__ == "__main__":
        method, ours = sys.argv[1], {"clean_start": sys.argv[1] == "fork"}
        list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method))
        os.write(1, b"| ")
        list(steadyloader.DataLoader(Data(), num_workers=1, multiprocessing_context=method, **ours))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_finalises_its_dataset_when_torchs_would(method):
    status, output = finish(start([sys.executable, write_script(FINALISED, "guarded.py"), method]))
    torchs, ours = output.split("| ")
    assert (status, ours) == (0, torchs) and bool(ours) == (method != "fork" and torch.__version__ >= "2.14")


def test_a_fault_in_the_loaders_own_checks_does_not_stop_the_run(monkeypatch, caplog):
    def broken(*_):
        raise ZeroDivisionError

    monkeypatch.setattr("steadyloader.engine.worker.checks.WorkerChecks.after_batch", broken)
    monkeypatch.setattr("steadyloader.forensics.growth.GrowthWatch.look", broken)
    loader = DataLoader(Noisy(), 4, num_workers=1)
    assert ids(loader) == list(range(24)) and loader.incidents == []
    assert caplog.text.count("a fault of steadyloader's own") == 1
