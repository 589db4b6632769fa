"""A stream that can no longer be brought back says so once, with advice that is true of it."""

import multiprocessing
import threading
import time

import pytest
from torch.utils import data

from steadyloader import DataLoader, StatefulDataLoader


class Slow(data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < 12:
            time.sleep(0.01)
            self.done += 1
            yield self.done
        self.done = 0


class WithState(Slow):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class WithAThread(Slow):
    def __iter__(self):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        yield from super().__iter__()


class Claiming(data.IterableDataset):
    def __init__(self):
        self.claimed = multiprocessing.Value("i", 0)

    def __iter__(self):
        for _ in range(4):
            with self.claimed.get_lock():
                self.claimed.value += 1
                number = self.claimed.value
            yield number


@pytest.fixture
def warnings_of(caplog):
    def two_epochs(kind, dataset, max_recovery_time=0.05, **options):
        loader = kind(dataset, 2, num_workers=2, max_recovery_time=max_recovery_time, **options)
        assert list(loader) and list(loader)
        return [message for message in caplog.messages if "be brought back" in message]

    return two_epochs


def test_a_stream_without_a_state_is_told_of_a_state_and_a_standby(warnings_of):
    [warning] = warnings_of(DataLoader, Slow())
    assert "state_dict()" in warning and "--stream-standby" in warning and "resume" not in warning


def test_a_standby_is_not_advised_where_none_can_be_made(warnings_of):
    [warning] = warnings_of(DataLoader, WithAThread())
    assert "state_dict()" in warning and "standby" not in warning


def test_a_standby_is_not_said_to_help_a_resume(warnings_of):
    [warning] = warnings_of(StatefulDataLoader, Slow())
    assert "covers a worker's death, though not a resume" in warning


def test_with_a_standby_only_the_resume_is_in_doubt(warnings_of):
    [warning] = warnings_of(StatefulDataLoader, Slow(), stream_standby=True)
    assert "resumes from a checkpoint" in warning and "death" not in warning


def test_a_stream_that_shares_its_work_is_told_at_once(warnings_of):
    [warning] = warnings_of(DataLoader, Claiming(), max_recovery_time=300)
    assert "claimed" in warning and "--on-stream-loss continue" in warning and "standby" not in warning


@pytest.mark.parametrize(
    ("kind", "dataset", "options"),
    [
        (DataLoader, Slow, {"max_recovery_time": 300}),
        (DataLoader, Slow, {"stream_standby": True}),
        (DataLoader, Slow, {"on_stream_loss": "continue"}),
        (StatefulDataLoader, WithState, {}),
    ],
)
def test_nothing_is_said_while_there_is_a_way_on(warnings_of, kind, dataset, options):
    assert warnings_of(kind, dataset(), **options) == []
