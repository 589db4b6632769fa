"""The checks that a scan makes of a dataset as a whole. Each fault has a sound look-alike beside it."""

import json
import random

import pytest
from support import command, needs, write_script

from steadyloader.commands.scan import patterns
from steadyloader.commands.scan.in_job import repeats
from steadyloader.commands.scan.text import render

DATA = """
import io, multiprocessing, os, random, tarfile, time, numpy as np, torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

def rows(name, load, size=48, **attributes):
    dataset = type(name, (), {"__len__": lambda self: size, "__getitem__": load})()
    vars(dataset).update(attributes)
    return DataLoader(dataset, 4, num_workers=2)

def stream(name, items, **options):
    return DataLoader(type(name, (IterableDataset,), {"__iter__": items})(), 4, num_workers=2, **options)

def share(items):
    return items[get_worker_info().id :: get_worker_info().num_workers]
"""


def scan(source):
    """Return each loader's result by its dataset's name, and the whole as text."""
    _, output, errors = command("scan", "--json", write_script(f"{DATA}{source}\nnext(iter(loaders[0]))"))
    assert output, errors
    result = json.loads(output)
    return {loader["dataset"]: loader for loader in result["loaders"]}, render(result)


def causes(loaders):
    return {
        name: [each["cause"] for each in loader["warnings"]]
        for name, loader in loaders.items()
        if loader["warnings"]
    }


RELOADS = """
def divides(self, i):
    self.mean /= 255
    return i - self.mean
def edits_its_row(self, i):
    self.table[i] += 1
    return self.table[i]
def appends(self, i):
    self.tokens[i].append(0)
    return len(self.tokens[i])
def caches(self, i):
    self.loads += 1
    return self.cache.setdefault(i, torch.rand(2) + i), i % 5
def seeds_itself(self, i):
    if not self.is_seeded:
        self.is_seeded = True
        np.random.seed(7)
    return np.random.rand(), f"file{i}"
def is_unseeded(self, i):
    self.seconds += random.SystemRandom().random()
    return np.random.default_rng().random(), f"file{i}"
def takes_the_next(self, i):
    self.cursor += 1
    return self.cursor
def opens(self, i):
    self.file = self.file or open(__file__)
    return i + self.rng.random()
loaders = [
    rows("Divides", divides, mean=np.ones(3)),
    rows("EditsItsRow", edits_its_row, table=torch.from_numpy(np.zeros((48, 2)))),
    rows("Appends", appends, tokens=[[1] for _ in range(48)]),
    rows("Caches", caches, cache={}, loads=0),
    rows("SeedsItself", seeds_itself, is_seeded=False),
    rows("IsUnseeded", is_unseeded, seconds=0.0),
    rows("TakesTheNext", takes_the_next, cursor=0),
    rows("Opens", opens, file=None, rng=np.random.default_rng(0)),
]
"""


def test_loading_that_changes_the_dataset_and_what_a_death_would_give():
    loaders, text = scan(RELOADS)
    changing = {"Divides": "dataset.mean", "EditsItsRow": "dataset.table", "TakesTheNext": "dataset.cursor"}
    changing["Appends"] = "dataset.tokens[0]"
    assert causes(loaders) == {name: ["loading-changes-dataset"] for name in changing}
    assert all(path in loaders[name]["warnings"][0]["summary"] for name, path in changing.items())
    recoveries = {name: loaders[name]["recovery"] for name in ("Opens", "IsUnseeded", "TakesTheNext")}
    assert recoveries == {"Opens": "verified", "IsUnseeded": "differs", "TakesTheNext": "raises"}
    assert "--on-state-loss continue" in text and "Clean" not in text


STREAMS = """
def shuffles_apart(self):
    order = list(range(400))
    random.shuffle(order)
    return ({"name": f"file{i}", "noise": torch.rand(2)} for i in share(order))
def by_the_clock(self):
    return iter(share([(i, time.time()) for i in range(400)]))
loaders = [
    stream("ShufflesApart", shuffles_apart),
    stream("Unsharded", lambda self: iter(random.sample(range(200), 200))),
    stream("ShufflesAlike", lambda self: iter(share(random.Random(0).sample(range(400), 400)))),
    stream("Labels", lambda self: iter(share([f"class{i % 7}" for i in range(400)]))),
    stream("Resampled", lambda self: iter(random.choices(range(300), k=200))),
    stream("CountsItsOwn", lambda self: enumerate(share(range(400)))),
    stream("OneShard", lambda self: (item for shard in share([range(99)]) for item in shard)),
    stream("ByTheClock", by_the_clock),
]
"""


def test_a_streams_shares():
    loaders, text = scan(STREAMS)
    repeated = {"ShufflesApart": ["unsharded-stream"], "Unsharded": ["unsharded-stream"]}
    assert causes(loaders) == repeated | {"OneShard": ["empty-share"]}
    assert (loaders["ShufflesAlike"]["recovery"], loaders["ByTheClock"]["recovery"]) == ("verified", "raises")
    assert "--on-stream-loss continue" in text


def test_a_stream_that_takes_too_long_to_read_again_is_told_of_standbys():
    source = """
import steadyloader
steadyloader.install(max_recovery_time=1)
loaders = [stream("Long", lambda self: (time.sleep(0.005) or i for i in share(range(800))))]
"""
    loaders, text = scan(source)
    assert loaders["Long"]["recovery"] == "raises" and "--stream-standby" in text


def test_no_death_is_tried_that_would_take_much_longer_than_the_scan():
    loaders, text = scan('loaders = [rows("Slow", lambda self, i: time.sleep(0.1) or i, size=24)]')
    assert loaders["Slow"]["recovery"] is None and "was not tried" in text and "Clean" in text


def test_repeats_are_found_in_a_stream_too_long_to_keep(monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_KEPT", 500)
    draw, found = random.Random(0), repeats.Repeats()
    items = [draw.getrandbits(60) for _ in range(20_000)]
    for start in range(0, 10_000, 100):
        found.add(0, items[start : start + 100])
        found.add(1, items[14_900 - start : 15_000 - start])
    assert found.share_repeated() == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize(
    ("indices", "error", "words"),
    [
        ([i for i in range(480) if i % 60 >= 58], "IndexError", "modulo 60, is 58 or 59"),
        (range(0, 480, 100), "ValueError", "modulo 100, is 0"),
        (range(470, 480), "IndexError", "the last"),
        (range(470, 480), "OSError", None),
        (range(100, 140), "IndexError", None),
        ([10, 20, 30, 40, 50], "IndexError", None),
        ([3, 163, 323], "IndexError", None),
        (random.Random(0).sample(range(480), 40), "IndexError", None),
    ],
)
def test_a_pattern_points_at_the_code(indices, error, words):
    bad = [
        {"sample": {"index": index}, "error": f"{error}: {index}", "where": "data.py:7"} for index in indices
    ]
    found = patterns.warnings_about(bad, 480)
    assert [words in warning["summary"] for warning in found] == [True] * bool(words)


def test_with_a_pattern_the_files_are_not_blamed():
    _, text = scan('loaders = [rows("Clips", lambda self, i: range(10)[i % 12], size=60)]')
    assert "modulo 12, is 10 or 11" in text and "Repair" not in text


@needs("webdataset")
def test_every_bad_record_of_a_webdataset_is_listed_or_counted():
    source = """
import webdataset
for shard in range(2):
    with tarfile.open(f"{shard}.tar", "w") as tar:
        for number in range(50 * shard, 50 * shard + 50):
            content = b"junk" if number in (7, 8, 30, 99) else b"%d" % number
            member = tarfile.TarInfo(f"item{number}.cls")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
def loader(name, **handler):
    shards = type(name, (webdataset.WebDataset,), {})("{0..1}.tar", shardshuffle=False)
    return DataLoader(shards.decode(**handler).to_tuple("cls"), 4, num_workers=2)
loaders = [loader("Raises"), loader("Swallows", handler=webdataset.ignore_and_continue)]
"""
    loaders, _ = scan(source)
    raises, swallows = loaders["Raises"], loaders["Swallows"]
    assert sorted(each["item"]["key"] for each in raises["bad_samples"]) == [
        "item30",
        "item7",
        "item8",
        "item99",
    ]
    assert (raises["complete"], raises["read"], raises["warnings"]) == (True, 100, [])
    assert not swallows["bad_samples"] and "passes over 4 errors" in swallows["warnings"][0]["summary"]
