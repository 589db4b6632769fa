"""`max_worker_memory`, and the warning before memory runs out."""

import sys

import psutil
import pytest
import torch
from autoscaling import Augmented, stepping
from support import (
    Noisy,
    NoisyStream,
    epochs,
    ids,
    outline,
    raised_by,
    reports,
    run,
    write_script,
)
from torch.utils import data

import steadyloader
from steadyloader import DataLoader
from steadyloader.diagnosis import advisories
from steadyloader.engine import selection
from steadyloader.forensics import growth
from steadyloader.system import cgroups, kernel, memory


class Leaky(Noisy):
    def __getitem__(self, index):
        vars(self).setdefault("leak", []).append(b"x" * (2 << 20))
        return super().__getitem__(index)


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_over_the_limit_are_replaced_and_the_batches_stay_the_same(persistent):
    arguments = {"batch_size": 4, "shuffle": True, "num_workers": 2, "persistent_workers": persistent}
    arguments["prefetch_factor"] = 2  # or the batch that sets up for reading ahead would copy more pages
    loader = DataLoader(Leaky(200), max_worker_memory="80MiB", **arguments)
    assert epochs(loader, 2) == epochs(data.DataLoader(Noisy(200), **arguments), 2)
    assert set(outline(loader)) == {("memory-growth", "recycled", None)} and 6 <= len(loader.incidents) <= 20
    assert all(80 << 20 < incident.evidence["private_memory"] < 96 << 20 for incident in loader.incidents)


@pytest.mark.slow
def test_replaced_workers_do_not_pile_up():
    def held():
        return psutil.Process().num_fds(), len(psutil.Process().children())

    before = held()
    peaks = [held() for _ in DataLoader(Leaky(1200), 8, num_workers=1, max_worker_memory="64MiB")]
    assert (
        max(count for _, count in peaks) - before[1] < 10
        and max(count for count, _ in peaks) - before[0] < 60
    )


def test_the_trainers_own_memory_does_not_count():
    ballast = b"x" * (300 << 20)
    loader = DataLoader(Noisy(), 4, num_workers=2, max_worker_memory="150MB")
    assert len(ids(loader)) == 24 and loader.incidents == [] and ballast


@pytest.mark.parametrize(("limit", "batch_size"), [("100kB", 1), ("60MiB", 40)])
def test_a_limit_that_a_fresh_worker_exceeds_is_an_error(limit, batch_size):
    loader = DataLoader(Leaky(400), batch_size, num_workers=1, max_worker_memory=limit)
    incident, text = raised_by(loader)
    assert (
        incident.cause == "memory-growth"
        and "A fresh worker already needs" in text
        and len(loader.incidents) <= 3
    )


def test_it_is_not_for_streams(caplog):
    with pytest.raises(ValueError, match="not for an IterableDataset"):
        DataLoader(NoisyStream(), num_workers=1, max_worker_memory="1GB")
    steadyloader.install(max_worker_memory=1000)
    assert len(ids(data.DataLoader(NoisyStream((9,)), num_workers=1))) == 9 and "no effect" in caplog.text


GROWING = """
    import sys, time
    from steadyloader import DataLoader

    kept, who = [], sys.argv[1]

    def load(_):
        time.sleep(0.01)
        kept.append(b"x" * (2 << 20) * (who == "workers"))

    steps = 200 if who == "nobody" else 400
    for _ in DataLoader(range(steps), collate_fn=load, num_workers=int(sys.argv[2])):
        kept.append(b"x" * (2 << 20) * (who == "trainer"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("who", "workers"), [("workers", 1), ("trainer", 1), ("trainer", 0), ("nobody", 2)])
def test_one_warning_comes_before_the_kill(small_cgroup, who, workers):
    _, output = run([*small_cgroup, sys.executable, write_script(GROWING), who, str(workers)])
    causes = [report["cause"] for report in reports()]
    if who == "nobody":
        assert causes == []
    else:
        assert causes[:1] == ["memory-growth"] and causes.count("memory-growth") == 1, output
        assert f"the {who} grew by" in output and "a minute" in output and "700 MiB" in output


def test_the_warning_names_the_table_that_the_workers_copy(small_cgroup):
    source = """
        import time
        from steadyloader import DataLoader

        class Captions:
            def __init__(self):
                self.records = [f"{number:01000}" for number in range(200_000)]
            def __len__(self):
                return 400
            def __getitem__(self, index):
                time.sleep(0.05)
                first = index // 4 * 2000
                return sum(map(len, self.records[first : first + 2000]))

        loader = DataLoader(Captions(), num_workers=4)
        any(loader.incidents for _ in loader)
    """
    _, output = run([*small_cgroup, sys.executable, write_script(source)])
    assert [table["path"] for table in reports()[0]["evidence"]["copied"]] == ["dataset.records"], output
    assert "Each worker copies dataset.records" in output


def test_pages_that_the_trainer_rewrites_are_not_the_workers_doing():
    weights = torch.ones(50 << 20)
    loader = DataLoader(Noisy(), num_workers=1, max_worker_memory="100MB")
    for _ in loader:
        weights += 1
    assert loader.incidents == []


def test_a_kernel_that_does_not_show_private_memory_still_has_leaks_caught(monkeypatch, caplog):
    offers = kernel.offers()._replace(private_memory=False)
    monkeypatch.setattr(kernel, "offers", lambda: offers)
    selection._warn_once.cache_clear()  # on such a kernel, an earlier test has had the warning
    loader = DataLoader(Leaky(100), 4, num_workers=1, max_worker_memory="80MiB")
    assert len(ids(loader)) == 100 and set(outline(loader)) == {("memory-growth", "recycled", None)}
    assert "counts only what a worker allocates" in caplog.text


def test_the_warning_says_when_a_kill_would_take_the_whole_container(tmp_path):
    (tmp_path / "memory.oom.group").write_text("1\n")
    assert not cgroups.Cgroup(2, (str(tmp_path / "other"),)).kills_whole_group()
    readings = [growth.Reading(seconds, 0, 0, seconds << 30, seconds << 30) for seconds in (1, 2)]
    rise = growth.Growth(
        memory.Room(10, 9, "cgroup v2"), *readings, cgroups.Cgroup(2, (str(tmp_path),)).kills_whole_group()
    )
    (note,) = advisories.memory_growth(rise, can_recycle=True).evidence["notes"]
    assert "whole container" in note and "--max-worker-memory" in note


@pytest.mark.parametrize(("autoscale", "confidence"), [(False, "likely"), (True, "possible")])
def test_growth_that_autoscale_may_have_caused_is_not_blamed_on_the_dataset(
    autoscale, confidence, monkeypatch
):
    readings = [growth.Reading(seconds, 0, 0, seconds << 30, seconds << 30) for seconds in (1, 2)]
    rises = []
    monkeypatch.setattr(growth.GrowthWatch, "look", lambda *_: rises.pop() if rises else None)
    loader = DataLoader(Augmented(200, seconds=0.01), 2, num_workers=1, autoscale=autoscale)
    for step, _ in enumerate(stepping(loader)):
        if step == 50:
            rises.append(growth.Growth(memory.Room(10, 9, "machine"), *readings))
    (incident,) = loader.incidents
    assert (incident.confidence, "max_workers" in incident.advice) == (confidence, autoscale)
