"""An IterableDataset comes back from its state, a standby or its start, or the loader says why not."""

import ctypes
import itertools
import os
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import (
    Disturbed,
    Noisy,
    Times,
    epochs,
    finish,
    hard_exit,
    ids,
    is_gone,
    kill,
    outline,
    recoveries,
    segfault,
    start,
    wait_for,
    worker_id,
)
from torch.utils import data

from steadyloader import DataLoader, WorkerError
from steadyloader.engine.faults.streams import attempts
from steadyloader.engine.state.snapshots import StreamPosition, StreamStep

pytestmark = pytest.mark.uses_torchs_workers


class Plain(data.IterableDataset):
    """Notes each item that it loads in a file."""

    done = 0

    def __init__(self, faults=None, size=40):
        self.rows, self.size, self.log = Noisy(faults=faults), size, Path("loads").absolute()

    def load(self, position):
        with self.log.open("a") as log:
            print(position, file=log)
        time.sleep(0.003)  # which leaves time for a state now and then
        return self.rows[100 * worker_id() + position]

    def __iter__(self):
        while self.done < self.size:
            row = self.load(self.done)
            self.done += 1
            yield row
        self.done = 0


class Stateful(Plain):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class SeedsInIter(Stateful):
    def __iter__(self):
        random.seed(worker_id())
        self.rng = np.random.default_rng(worker_id())
        yield from (row + self.rng.random() / 2 for row in super().__iter__())


class StatefulIterator(Plain):
    class Iterator:
        def __init__(self, dataset):
            self.dataset, self.done = dataset, 0

        def __next__(self):
            if self.done == self.dataset.size:
                raise StopIteration
            self.done += 1
            return self.dataset.load(self.done - 1)

        state_dict, load_state_dict = Stateful.state_dict, Stateful.load_state_dict

    def __iter__(self):
        return self.Iterator(self)


class KeepsWhatItLoads(Stateful):
    """Begins every later epoch at the state that it was given, as Hugging Face's datasets do."""

    first = 0

    def load_state_dict(self, state):
        self.first = self.done = state["done"]

    def __iter__(self):
        self.done = self.first
        return super().__iter__()


class OffByOne(Stateful):
    def state_dict(self):
        return {"done": self.done - 1}


class BrokenState(Stateful):
    def state_dict(self):
        return {"lock": threading.Lock()}


def loads_of(position):
    return Path("loads").read_text().split().count(str(position))


def both(kind, faults, count=1, options=(), **arguments):
    """Our loader, once its epochs have been found equal to torch's undisturbed ones."""
    arguments = {"batch_size": 2, "num_workers": 1, **arguments}
    expected = epochs(data.DataLoader(kind(), **arguments), count)
    Path("loads").unlink()
    loader = DataLoader(kind(faults), **arguments, **dict(options))
    assert epochs(loader, count) == expected
    return loader


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Stateful, SeedsInIter, StatefulIterator, KeepsWhatItLoads])
def test_from_its_own_state(kind, persistent, monkeypatch):
    monkeypatch.setattr(attempts, "_SECONDS_TO_REPEAT", 0)
    loader = both(kind, {21: Times(kill), 35: Times(kill)}, 2, persistent_workers=persistent)
    assert recoveries(loader) == ["verified"] * 2 and (persistent or loads_of(0) == 2)
    assert all("from its state_dict" in incident.evidence["recovery_note"] for incident in loader.incidents)


def test_a_short_way_from_the_start_comes_before_the_state():
    (incident,) = both(Stateful, {21: Times(kill)}).incidents
    assert "from the start of the epoch; the last 10 batches" in incident.evidence["recovery_note"]


def test_the_state_that_is_used_is_old_enough_for_many_batches_to_be_compared():
    position = StreamPosition(0, None, {})
    for number in range(1, 500):
        step = StreamStep(number, number, seconds=1, saved=b"%d" % number)
        position = position.advanced(step, (1,), {}, has_failed=False, age=15)
        if number > 20:
            assert 15 <= position.seconds - position.state_aged(15).seconds <= 33
            assert position.state_aged(0) is position.saved[0] and len(position.aged) <= 2


@pytest.mark.parametrize("kind", [OffByOne, BrokenState])
def test_a_state_that_does_not_work_is_passed_over(kind, monkeypatch):
    monkeypatch.setattr(attempts, "_SECONDS_TO_REPEAT", 0)
    loader = both(kind, {31: Times(kill)})
    assert recoveries(loader) == ["verified"] and loads_of(0) == 2


class Shuffled(Plain):
    """A shuffle buffer that is seeded by the clock, over an open file, with C's own random numbers."""

    def __init__(self, faults=None, size=40):
        super().__init__(faults, size)
        self.path = Path("records").absolute()
        self.path.write_text("".join(f"{number} {'x' * 3000}\n" for number in range(size)))

    def __iter__(self):
        rng, buffer = random.Random(time.time_ns()), []
        with self.path.open() as file:
            for line in file:
                row = self.load(int(line.split()[0]))
                buffer.append(torch.cat([row, torch.full((5000,), ctypes.CDLL(None).rand())]))
                if len(buffer) > 5:
                    yield buffer.pop(rng.randrange(len(buffer)))
        yield from buffer


def standbys():
    """Those of this test, which run in its folder."""
    return [
        process.pid
        for process in psutil.process_iter(["name", "cwd"])
        if process.info == {"name": "pt_data_standby", "cwd": os.getcwd()}
    ]


@pytest.mark.needs_linux
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_from_a_standby_and_from_a_woken_ones(method):
    faults = {15: Times(kill), 24: Times(segfault), 33: Times(hard_exit)}
    loader = DataLoader(
        Shuffled(faults), 2, num_workers=1, stream_standby=True, multiprocessing_context=method
    )
    rows = torch.cat(list(loader))
    assert sorted(ids([rows])) == list(range(40)) and loads_of(0) == 1
    assert all(len(set(rows[:, column].tolist())) == 40 for column in (2, 3, 4, 5))
    assert recoveries(loader) == ["verified"] * 3
    killed, crashed, exited = loader.incidents
    assert (killed.signal, crashed.signal, exited.evidence["exit_code"]) == ("SIGKILL", "SIGSEGV", 3)
    assert crashed.evidence["python_stack"][0]["function"] == "string_at"
    wait_for(lambda: not standbys())


@pytest.mark.needs_linux
def test_a_standby_changes_no_batch():
    options = {"stream_standby": True, "max_recovery_time": 0.05}
    assert not both(Plain, {}, 2, options, num_workers=2, persistent_workers=True).incidents


@pytest.mark.needs_linux
def test_a_standby_that_was_killed_is_made_again():
    def kill_the_standby():
        wait_for(standbys)
        (pid,) = standbys()
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: is_gone(pid))

    dataset = Shuffled({12: Times(kill_the_standby), 30: Times(kill)})
    loader = DataLoader(dataset, 2, num_workers=1, stream_standby=True)
    assert sorted(ids(loader)) == list(range(40)) and recoveries(loader) == ["verified"]


@pytest.mark.needs_linux
def test_a_standby_that_dies_with_its_worker_is_passed_over():
    def kill_both():
        wait_for(standbys)
        os.kill(standbys()[0], signal.SIGKILL)
        kill()

    assert recoveries(both(Plain, {21: Times(kill_both)}, options={"stream_standby": True})) == ["verified"]


@pytest.mark.needs_linux
@pytest.mark.parametrize("stopped", [False, True])
def test_no_standby_outlives_a_killed_trainer(stopped):
    code = (
        "import itertools, time, torch, steadyloader\n"
        "dataset = torch.utils.data.datapipes.iter.IterableWrapper(range(10**9), deepcopy=False)\n"
        "for batch in steadyloader.DataLoader(dataset, num_workers=2, stream_standby=True): time.sleep(0.01)"
    )
    job = start([sys.executable, "-c", code])
    try:
        wait_for(lambda: len(standbys()) == 2)
        for pid in standbys() if stopped else ():
            os.kill(pid, signal.SIGSTOP)
    finally:
        job.kill()
        finish(job)
    wait_for(lambda: not standbys())


@pytest.mark.needs_linux
def test_the_error_names_the_flags_that_would_have_helped():
    with pytest.raises(WorkerError) as caught:
        list(DataLoader(Shuffled({30: Times(kill)}), 2, num_workers=1))
    incident = caught.value.incident
    assert (incident.cause, incident.evidence["recovery"]) == ("stream-diverged", "differs")
    assert "--stream-standby" in incident.advice and "--on-stream-loss continue" in incident.advice


class Connected(Shuffled):
    def __iter__(self):
        with socket.socket():
            yield from super().__iter__()


@pytest.mark.needs_linux
@pytest.mark.parametrize("standby", [False, True])
def test_a_standby_is_not_advised_where_it_cannot_work(standby, caplog):
    with pytest.raises(WorkerError) as caught:
        list(DataLoader(Connected({30: Times(kill)}), 2, num_workers=1, stream_standby=standby))
    assert "--stream-standby" not in caught.value.incident.advice and "socket" in caught.value.incident.advice
    assert caplog.text.count("can make no standby") == standby


def test_continuing_from_the_start_says_what_may_repeat():
    loader = DataLoader(Shuffled({25: Times(kill)}), 2, num_workers=1, on_stream_loss="continue")
    seen = ids(loader)
    assert sorted(seen[20:]) == list(range(40)) and recoveries(loader) == ["differs"]
    assert "up to 10 of its batches may repeat" in loader.incidents[0].evidence["recovery_note"]


class BufferLeftOut(Stateful):
    def __iter__(self):
        rng, buffer = random.Random(time.time_ns()), []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) > 5:
                yield buffer.pop(rng.randrange(len(buffer)))
        yield from buffer


def test_continuing_from_a_state_says_what_is_lost():
    dataset = BufferLeftOut({25: Times(kill), 37: Times(kill)})
    loader = DataLoader(dataset, 2, num_workers=1, on_stream_loss="continue")
    seen = ids(loader)
    assert 30 <= len(set(seen)) <= 40 and 39 in seen and recoveries(loader)[0] == "differs"
    assert "shuffle buffer" in loader.incidents[0].evidence["recovery_note"]


def test_continuing_does_not_go_round_for_ever():
    with pytest.raises(WorkerError, match="Continuing did not help"):
        list(DataLoader(Shuffled({25: hard_exit}), 2, num_workers=1, on_stream_loss="continue"))


def reset():
    raise ConnectionResetError(104, "Connection reset by peer")


@pytest.mark.parametrize("kind", [Plain, Stateful, StatefulIterator])
def test_a_storage_error_is_recovered(kind):
    loader = both(kind, {21: Times(reset, 2)})
    assert outline(loader) == [("transient", "retried", None)] and recoveries(loader) == ["verified"]


@pytest.mark.parametrize("kind", [Stateful, Shuffled])
def test_a_storage_error_that_cannot_be_recovered_is_raised_as_it_was(kind):
    loader = DataLoader(kind({21: reset}), 2, num_workers=1)
    with pytest.raises(ConnectionResetError, match="reset by peer"):
        list(loader)
    assert [incident.action for incident in loader.incidents] == ["raised"]


class Leaky:
    def load(self, position):
        vars(self).setdefault("leak", []).append(np.ones(1 << 19))
        return super().load(position)


class LeakyStateful(Leaky, Stateful):
    pass


class LeakyOffByOne(Leaky, OffByOne):
    pass


@pytest.mark.needs_linux
def test_a_stream_with_a_state_is_recycled():
    loader = both(LeakyStateful, {}, options={"max_worker_memory": "70MB"})
    assert {incident.action for incident in loader.incidents} == {"recycled"}
    assert recoveries(loader)[0] == "verified"


@pytest.mark.needs_linux
def test_a_persistent_worker_that_outgrows_the_limit_at_the_start_of_a_later_epoch_is_recycled():
    class LeaksLater(Stateful):
        def load(self, position):
            if position == 0 and Path("leak").exists():
                Path("leak").unlink()
                self.leak = np.ones(100 << 17)
            return super().load(position)

    loader = DataLoader(LeaksLater(), 2, num_workers=1, persistent_workers=True, max_worker_memory="70MB")
    assert ids(loader) == list(range(40))
    Path("leak").touch()
    assert ids(loader) == list(range(40)) and outline(loader) == [("memory-growth", "recycled", None)]


@pytest.mark.needs_linux
def test_a_stream_whose_state_is_not_exact_is_left_alone(caplog):
    assert not both(LeakyOffByOne, {}, options={"max_worker_memory": "70MB"}).incidents
    assert caplog.text.count("is not replaced") == 1


class CountsEpochs(Plain):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (self.load(position) + self.epoch / 100 for position in range(self.size))


@pytest.mark.parametrize(
    "kind", [CountsEpochs, pytest.param(Plain, marks=pytest.mark.needs_linux)], ids=["counter", "cursor"]
)
def test_what_earlier_epochs_left_in_the_dataset_is_made_again(kind):
    arguments = {"batch_size": 2, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(kind(size=10), **arguments)
    expected = epochs(data.DataLoader(kind(size=10), **arguments), 5)
    assert epochs(Disturbed(loader, {12, 20, 32, 41}), 5) == expected


class CountsOutsideItsState(Stateful):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (row + self.epoch / 100 for row in super().__iter__())


class ShufflesInIter(Stateful):
    """Its state is only a count."""

    def __iter__(self):
        order = random.sample(range(5), 5)
        return (row + order[int(row[0]) // 8] / 10 for row in super().__iter__())


class BeginsAlike(Plain):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (self.load(position) + self.epoch / 100 * (position > 30) for position in range(self.size))


class FromSecondTime(Times):
    def __call__(self):
        with open(self.path, "ab") as file:
            file.write(b".")
            count = file.tell()
        if count == 2:
            self.fault()


@pytest.mark.parametrize("when", [Times, FromSecondTime], ids=["first epoch", "second epoch"])
@pytest.mark.parametrize("kind", [KeepsWhatItLoads, CountsOutsideItsState, ShufflesInIter, BeginsAlike])
def test_later_epochs_are_right_too(kind, when):
    assert recoveries(both(kind, {21: when(kill)}, 3, persistent_workers=True)) == ["verified"]


class LocksEachShard(Plain):
    def __iter__(self):
        for shard in range(4):
            with open("lock", "w") as lock:
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX)
                yield from map(self.load, range(10 * shard, 10 * shard + 10))


@pytest.mark.needs_linux
def test_no_standby_is_made_that_would_keep_a_lock_or_share_an_offset(caplog):
    assert not both(LocksEachShard, {}, options={"stream_standby": True}).incidents
    assert "holds a lock" in caplog.text


class LocksItsState(Stateful):
    lock = threading.Lock()

    def __iter__(self):
        with self.lock:
            yield from super().__iter__()

    def state_dict(self):
        with self.lock:
            return super().state_dict()


@pytest.mark.needs_linux
def test_a_state_dict_that_deadlocks_is_not_called_again():
    (incident,) = both(LocksItsState, {}, 2).incidents
    assert "state_dict()" in incident.summary and incident.action == "retried"


def test_an_iterator_that_goes_on_after_storage_errors_loses_nothing():
    def through(kind, faults):
        batches, seen = iter(kind(StatefulIterator({11: reset, 21: reset} | faults), num_workers=1)), []
        for _ in range(40):
            try:
                seen += ids([next(batches)])
            except ConnectionResetError:
                seen.append(None)
        assert next(batches, None) is None
        return seen

    assert through(DataLoader, {23: Times(kill)}) == through(data.DataLoader, {})


class Sliced(Plain):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 0, None, 2)


def test_a_storage_error_beneath_islice_is_recovered():
    assert recoveries(both(Sliced, {21: Times(reset)})) == ["verified"]
