import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from support import LAUNCHER, OFFLINE, command, finish, is_gone, start, torchrun, wait_for, write_script

STUCK = """
    import os, sys, time, pathlib, torch, steadyloader
    class Shelf:
        def __len__(self): return 100
        def __getitem__(self, index):
            if index == 57:
                pathlib.Path(f"stuck-{os.getpid()}").touch()
                while not os.path.exists("go"): time.sleep(0.05)  # the line
            return index
    if __name__ == "__main__":
        data = torch.utils.data.Subset(Shelf(), range(50, 90))
        SETUP
        print("got", sum(len(batch) for batch in loader))
"""
WAYS = {
    "class": "loader = steadyloader.DataLoader(data, 2, num_workers=2)",
    "install": "steadyloader.install(); loader = torch.utils.data.DataLoader(data, 2, num_workers=2)",
    "spawn": "loader = steadyloader.DataLoader(data, 2, num_workers=2, multiprocessing_context='spawn')",
    "run": "loader = torch.utils.data.DataLoader(data, 2, num_workers=2)",
}


@contextlib.contextmanager
def running(words, stuck=1, **options):
    job = start(words, **options)
    try:
        wait_for(lambda: len(list(Path().glob("stuck-*"))) == stuck, 90)
        yield job
    finally:
        Path("go").touch()
        finish(job)


def loaders(*arguments):
    status, output, _ = command("status", "--json", *arguments)
    found = json.loads(output)
    assert (status, found["format"], found["kind"]) == (0, 1, "status")
    return found["loaders"]


def line_with(text):
    return next(n for n, line in enumerate(Path("train.py").read_text().split("\n"), 1) if text in line)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_it_shows_a_stuck_worker_and_disturbs_nothing(way):
    script = write_script(STUCK.replace("SETUP", WAYS[way]))
    with running([*(LAUNCHER if way == "run" else [sys.executable]), script]) as job:
        wait_for(lambda: loaders(job.pid)[0]["batches"] == 3)
        (loader,) = loaders(job.pid)
        assert (loader["dataset"], loader["rank"], loader["epoch"]) == ("Shelf", 0, 0)
        assert loader["built_at"].endswith(f"train.py:{line_with('DataLoader')}")
        assert loader["trainer"] == "waiting" and loader["wait_share"] > 0.5
        stuck = loader["workers"][1]
        assert (stuck["stage"], stuck["sample"]) == ("sample", {"index": 57, "sampler_index": 7})
        assert Path(f"stuck-{stuck['pid']}").exists() and stuck["seconds"] > 0
        wait_for(
            lambda: (loaders(job.pid)[0]["workers"][1]["line"] or {}).get("line") == line_with("the line")
        )
        assert loader["pid"] in [each["pid"] for each in loaders()]
        assert loaders(loader["pid"])[0]["batches"] == 3
        text = command("status", job.pid)[1]
        assert "epoch 0, batch 3" in text and "57" in text and "waiting for a batch" in text
        assert f"its trainer is process {loader['pid']}" in command("status", stuck["pid"])[2]
    assert job.returncode == 0 and "got 40" in Path("output.txt").read_text()


def test_it_answers_while_the_trainer_is_stopped_and_shows_nothing_once_it_is_killed():
    with running([sys.executable, write_script(STUCK.replace("SETUP", WAYS["class"]))]) as job:
        job.send_signal(signal.SIGSTOP)
        assert loaders(job.pid)[0]["workers"][1]["sample"]["index"] == 57
        workers = [worker["pid"] for worker in loaders(job.pid)[0]["workers"]]
        job.kill()
        wait_for(lambda: is_gone(job.pid))
        assert not {job.pid, *workers} & {loader["pid"] for loader in loaders()}
        assert command("status", job.pid)[::2] == (1, f"steadyloader status: there is no process {job.pid}\n")
        wait_for(lambda: all(map(is_gone, workers)))


def test_a_loader_without_workers_shows_the_trainers_own_sample_as_text():
    setup = "loader = steadyloader.DataLoader(type('Odd\\x1b[2J', (Shelf,), {})(), sampler=[57])"
    with running([sys.executable, write_script(STUCK.replace("SETUP", setup))]) as job:
        (loader,) = loaders(job.pid)
        assert (loader["workers"], loader["in_trainer"]["sample"]["index"]) == ([], 57)
        assert "Odd\\x1b[2J" in command("status", job.pid)[1]


def test_it_shows_every_rank_and_a_busy_trainer():
    script = """
        import os, time, pathlib, torch
        torch.distributed.init_process_group("gloo")
        for batch in torch.utils.data.DataLoader(range(20), num_workers=1):
            pathlib.Path(f"stuck-{os.getpid()}").touch()
            while not os.path.exists("go"): time.sleep(0.05)
    """
    with running([*LAUNCHER, "--", *torchrun(write_script(script))], stuck=2, env=OFFLINE) as job:
        found = [(loader["rank"], loader["trainer"], loader["batches"]) for loader in loaders(job.pid)]
        assert found == [(0, "busy", 1), (1, "busy", 1)]


def test_watching_ends_with_the_job():
    Path("stdout.txt").touch()
    is_seen_twice = "len(open('stdout.txt').readlines()) > 1"
    script = STUCK.replace("SETUP", WAYS["class"]).replace('os.path.exists("go")', is_seen_twice)
    with running([sys.executable, write_script(script)]) as job:
        status, output, errors = command("status", "--watch", "--json", job.pid)
    assert len([json.loads(line) for line in output.splitlines()]) >= 2
    assert (status, errors) == (0, "steadyloader status: the job has ended\n")


def test_a_pid_that_is_no_job_is_a_clear_message():
    job = start(["sleep", "30"])
    try:
        status, output, errors = command("status", job.pid)
    finally:
        job.kill()
        job.wait()
    assert (status, output) == (1, "") and f"process {job.pid} (sleep) is not a job" in errors
    assert command("status", "train.py")[0] == 2 and command("status", -os.getpid())[0] == 1
