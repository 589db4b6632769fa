"""A stream whose workers meet as it opens cannot have one of them replaced."""

import multiprocessing
import time

import pytest
import torch
from support import Times, kill, raised_by, recoveries, worker_id

from steadyloader import DataLoader
from steadyloader.engine.backends.processes import abandoned_locks


class Meeting(torch.utils.data.IterableDataset):
    def __init__(self):
        self.fault = Times(kill)

    def __iter__(self):
        self.meet()
        for number in range(worker_id(), 64, 2):
            if number == 21:
                self.fault()
            yield number


class AtABarrier(Meeting):
    def __init__(self):
        super().__init__()
        self.barrier = multiprocessing.Barrier(2)

    def meet(self):
        self.barrier.wait()


class InALoop(Meeting):
    def __init__(self):
        super().__init__()
        self.arrivals = torch.zeros(2, dtype=torch.int64).share_memory_()

    def meet(self):
        self.arrivals[worker_id()] += 1
        while self.arrivals.min() < self.arrivals[worker_id()]:
            time.sleep(0.01)


@pytest.mark.parametrize("on_stream_loss", ["raise", "continue"])
@pytest.mark.parametrize("kind", [AtABarrier, InALoop])
def test_the_error_gives_the_true_reason(kind, on_stream_loss, monkeypatch):
    monkeypatch.setattr(abandoned_locks, "SECONDS_IF_SHARED", 2)
    incident, text = raised_by(DataLoader(kind(), 4, num_workers=2, on_stream_loss=on_stream_loss))
    assert "SIGKILL" in incident.summary and "barrier" in text and "filelock" not in text
    assert "last checkpoint" in incident.advice
    assert ("dataset.barrier" in text) == (kind is AtABarrier)


@pytest.mark.parametrize("kind", [AtABarrier, InALoop])
def test_a_standby_is_past_the_barrier(kind):
    loader = DataLoader(kind(), 4, num_workers=2, stream_standby=True)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(64)) and recoveries(loader) == ["verified"]


class TripleBarrier:
    """A way to label prices, at which no process waits."""


class Labelled(Meeting):
    def __init__(self):
        super().__init__()
        self.labeller = TripleBarrier()

    def meet(self):
        pass


def test_a_name_does_not_make_a_barrier():
    loader = DataLoader(Labelled(), 4, num_workers=2)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(64)) and recoveries(loader) == ["verified"]
