"""A job that has closed its standard streams finds none of the loader's descriptors in their place."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import LAUNCHER, reports, run, write_script

PRELUDE = """
import json, os, sys
import torch
import steadyloader
from support import Times, kill

def streams(pid="self"):
    links = [f"/proc/{pid}/fd/{fd}" for fd in range(3)]
    return [os.readlink(link) if os.path.islink(link) else None for link in links]

def close_streams():
    os.closerange(0, 3)

def conclude(result):
    with open("result.json", "w") as file:
        json.dump(result, file)
    os._exit(0)

class Tiles:
    def __init__(self, fault=None):
        self.fault = fault

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7 and self.fault:
            self.fault()
        return torch.full((20_000 + 9_000 * index,), index), streams()

def as_it_is(sample):
    return sample
"""
NOWHERE = [os.devnull] * 3
CLOSED = [None] * 3
WITHOUT_STREAMS = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]


def result_of(source, launcher=(sys.executable,)):
    status, output = run([*launcher, write_script(PRELUDE + source)])
    assert status == 0, output
    return json.loads(Path("result.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_trainer_and_its_workers_keep_off_them_through_a_recovery(method):
    seen, wrong, incidents, afterwards = result_of(f"""
if __name__ == "__main__":
    loader = steadyloader.DataLoader(
        Tiles(Times(kill)), None, collate_fn=as_it_is, num_workers=1, multiprocessing_context={method!r}
    )
    close_streams()
    seen, wrong = [], 0
    for index, (tile, in_worker) in enumerate(loader):
        seen += [in_worker, streams()]
        os.write(2, b"a library's warning")
        wrong += not (tile == index).all()
    conclude([seen, wrong, len(loader.incidents), streams()])
""")
    assert (seen, wrong, incidents, afterwards) == ([NOWHERE] * 24, 0, 1, CLOSED)
    assert [report["signal"] for report in reports()] == ["SIGKILL"]


def test_streams_that_are_closed_in_mid_epoch():
    seen = result_of("""
def collate(sample):
    close_streams()
    return torch.utils.data.default_collate([sample[0]]), streams()

seen = []
for tile, in_worker in steadyloader.DataLoader(Tiles(), None, collate_fn=collate, num_workers=1):
    seen += in_worker + streams()
    close_streams()
conclude(seen)
""")
    assert len(seen) == 72 and not [link for link in seen if link and link.startswith(("/memfd", "socket"))]


def test_without_workers_they_stay_closed():
    seen = result_of("""
close_streams()
conclude([seen for _, seen in steadyloader.DataLoader(Tiles(), None, collate_fn=as_it_is)])
""")
    assert seen == [CLOSED] * 12


def test_what_the_job_puts_in_their_place_is_left_open():
    afterwards = result_of("""
log, nowhere = open("log.txt", "w"), open(os.devnull, "w")
close_streams()
for _ in steadyloader.DataLoader(Tiles(), None, collate_fn=as_it_is, num_workers=1):
    os.dup2(log.fileno(), 1)
    os.dup2(nowhere.fileno(), 2)
conclude(streams())
""")
    assert afterwards == [None, os.path.abspath("log.txt"), os.devnull]


def test_the_launcher_keeps_off_them_and_hands_them_on_closed():
    source = """
from steadyloader.forensics import launcher_link
conclude([streams(), streams(os.getppid()), launcher_link.is_connected()])
"""
    assert result_of(source, [*WITHOUT_STREAMS, *LAUNCHER]) == [CLOSED, NOWHERE, True]
