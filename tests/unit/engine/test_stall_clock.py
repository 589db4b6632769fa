"""`sample_timeout`, on a clock that the test turns."""

import os
import types

import pytest

from steadyloader.engine.backends.processes import stall
from steadyloader.engine.core.backend import Attention
from steadyloader.engine.fetch_spec import MapSpec
from steadyloader.engine.state.generators import Generators
from steadyloader.engine.worker.map_fetcher import MapFetcher
from steadyloader.forensics.evidence import ExitReason
from steadyloader.forensics.progress import Progress
from steadyloader.forensics.stalls import WaitHistory
from steadyloader.options import Options


def verdicts(seconds_per_sample, whole_batches, monkeypatch):
    """What the trainer concludes at each look, while a batch of 8 loads with a timeout of 1 s."""
    now, seen, progress = 0.0, set(), Progress()
    monkeypatch.setattr(stall, "time", types.SimpleNamespace(monotonic=lambda: now))
    worker = types.SimpleNamespace(pid=os.getpid(), progress=progress)
    clock = stall.StallClock(worker, Options(sample_timeout=1), WaitHistory())

    class Slow:
        def __getitem__(self, index):
            nonlocal now
            for _ in range(10):
                now += seconds_per_sample / 10
                seen.add(clock.check(Attention.AHEAD))

        if whole_batches:

            def __getitems__(self, indices):
                return [self[index] for index in indices]

    spec, generators = MapSpec(Slow(), list, True, False, "raise", False), Generators()
    MapFetcher(spec, progress, generators, Exception).fetch(list(range(8)), generators.capture(), None, list)
    return seen


@pytest.mark.parametrize("whole_batches", [False, True])
def test_sample_timeout_is_per_sample_not_per_batch(whole_batches, monkeypatch):
    assert verdicts(0.9, whole_batches, monkeypatch) == {None}
    assert verdicts(1.3, whole_batches, monkeypatch) == {None, ExitReason.TIMED_OUT}
