"""When does a job get a `step-failed` incident, and does its command find the sample?"""

import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
import torch
from support import (
    LAUNCHER,
    OFFLINE,
    command,
    finish,
    needs,
    reports,
    run,
    run_script,
    start,
    torchrun,
    wait_for,
    write_script,
)

JOBS = Path(__file__).with_name("jobs")
LABELLED = """
    import os, sys, time, torch, support
    from torch.utils.data import DataLoader

    class Labelled:
        def __len__(self):
            return 400
        def __getitem__(self, index):
            return {"x": torch.randn(4), "label": 10 if index == 171 else index % 10}

    def step(batch):
        torch.rand(())  # as dropout would
        if batch["label"].max() > 9:
            {failure}
"""


def labelled(loop, failure="raise IndexError('Target 10 is out of bounds')"):
    return LABELLED.replace("{failure}", failure) + loop


def pasted(output, *flags):
    """Run the last `replay` command in a job's output, and return its batches and unusual samples."""
    words = shlex.split(output.rpartition("steadyloader replay ")[2].partition("\n")[0])
    status, text, errors = command("replay", "--json", *flags, *words, env=OFFLINE)
    assert status == 0, errors
    batches = json.loads(text)["batches"]
    return batches, {s["index"]: s["unusual"] for b in batches for s in b["samples"] if s["unusual"]}


@pytest.mark.parametrize(
    ("failure", "workers", "causes"),
    [
        ("raise IndexError('Target 10 is out of bounds')", 2, ["step-failed"]),
        ("sys.exit(1)", 0, ["step-failed"]),
        ("support.segfault()", 1, ["trainer-crash", "step-failed"]),
    ],
)
def test_the_command_that_is_printed_names_the_sample(failure, workers, causes):
    loop = f"""
    for batch in DataLoader(Labelled(), 8, num_workers={workers}):
        step(batch)
    """
    status, output = run_script(labelled(loop, failure))
    assert status != 0 and [incident["cause"] for incident in reports()] == causes
    assert output.count("batches 14 to 21") == 1 and output.count("steadyloader replay") == 1
    assert all(incident["sample"] is None for incident in reports())

    batches, unusual = pasted(output)
    assert [(batch["batch"], batch["check"]) for batch in batches] == [(n, "verified") for n in range(14, 22)]
    assert unusual == {171: ["batch['label'] is 10; in 399 others it is 0 to 9"]}


def test_the_result_can_be_excluded_and_explained():
    loop = """
    subset, _ = torch.utils.data.random_split(Labelled(), [399, 1])
    subset.indices = [*(set(subset.indices) - {171}), 171][::-1][100:] + [171]
    for batch in DataLoader(subset, 8, num_workers=1):
        step(batch)
    """
    run_script(labelled(loop))
    status, output, errors = command("replay", "steadyloader-reports", "train.py")
    assert status == 0 and "verified to be the same" in output, errors
    assert "sample 171: batch['label'] is 10" in output and "a lead, not a verdict" in " ".join(
        output.split()
    )
    words = shlex.split(output.rpartition("steadyloader run ")[2])
    assert run([*LAUNCHER, *words])[0] == 0
    explained = command("explain", "steadyloader-reports")[1]
    assert "step-failed" in explained and "steadyloader replay" in explained


def test_running_out_of_memory(small_cgroup):
    loop = """
    for batch in DataLoader(Labelled(), 8):
        step(batch)
    """
    script = write_script(labelled(loop, "[torch.ones(1 << 24) for _ in range(100)]"))
    _, output = run([*small_cgroup, *LAUNCHER, script])
    assert [incident["cause"] for incident in reports()] == ["host-oom", "step-failed"]
    assert "batches 14 to 21" in output


LOOPS = """
    import itertools, tqdm
    from steadyloader.forensics import launcher_link

    def plain(loader):
        for batch in loader:
            step(batch)
    def wrapped(loader):
        for _, batch in enumerate(tqdm.tqdm(loader, disable=True)):
            step(batch)
    def named(loader):
        batches = iter(loader)
        while True:
            step(next(batches))
    def broken_off(loader):
        for number, batch in enumerate(tqdm.tqdm(loader, disable=True)):
            if number == 5:
                break
    def returning(loader):
        for number, batch in enumerate(loader):
            if number == 5:
                return batch
    def sliced(loader):
        for batch in itertools.islice(loader, 5):
            step(batch)
    def counted(loader):
        batches = iter(loader)
        for _ in range(5):
            step(next(batches))
    def whole(loader):
        for batch in loader:
            pass
    def first_step(loader):
        for batch in loader:
            raise NameError
    def reading_ahead(loader):
        def ahead():
            batches = iter(loader)
            batch = next(batches)
            while True:
                following = next(batches)
                yield batch
                batch = following
        for batch in ahead():
            raise NameError
    def in_the_loader(loader):
        for batch in DataLoader(support.Noisy(faults={20: support.error}), 2, num_workers=loader.num_workers):
            pass

    for workers in (0, 1):
        ending_well = broken_off, returning, sliced, counted, whole
        for loop in (plain, wrapped, named, *ending_well, first_step, reading_ahead, in_the_loader):
            ring = launcher_link.ring()
            for owner, _ in ring.entries():
                ring.clear(owner)
            try:
                loop(DataLoader(Labelled(), 8, num_workers=workers))
                entries = ring.entries()
            except Exception:
                entries = ring.entries()
            if entries and entries[-1][1][1]:
                print("in hand:", loop.__name__)
"""


def test_only_a_loop_that_an_error_ends_has_batches_in_hand():
    status, output = run_script(labelled(LOOPS))
    in_hand = [line.split()[-1] for line in output.splitlines() if line.startswith("in hand:")]
    assert (status, in_hand) == (0, ["plain", "wrapped", "named"] * 2), output
    assert "step-failed" not in output


@pytest.mark.parametrize(("after", "causes"), [("step(batch)", ["step-failed"]), ("pass", [])])
def test_an_iterator_that_outlives_its_loop_in_a_generator_that_reads_ahead(after, causes):
    loop = f"""
    def ahead(loader):
        batches = iter(loader)
        batch = next(batches)
        while (following := next(batches, None)) is not None:
            yield batch
            batch = following
        yield batch

    loader = DataLoader(Labelled(), 8, sampler=range(172), num_workers=1, persistent_workers=True)
    for batch in ahead(loader):
        {after}
    raise OSError("the disk is full")
    """
    status, _ = run_script(labelled(loop))
    assert status == 1 and [incident["cause"] for incident in reports()] == causes


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_is_no_failed_step(number):
    loop = """
    for batch in DataLoader(Labelled(), 8):
        step(batch)
    """
    failure = "open(f'pid.{os.getpid()}', 'w').close(); time.sleep(60)"
    launcher = start([*LAUNCHER, write_script(labelled(loop, failure))])
    wait_for(lambda: list(Path().glob("pid.*")), 60)
    os.kill(int(next(Path().glob("pid.*")).suffix[1:]), number)
    status, output = finish(launcher)
    assert status != 0 and not reports() and "steadyloader:" not in output


@pytest.mark.slow
def test_each_rank_makes_its_own_batches_again():
    loop = """
    class OfARank(Labelled):
        def __getitem__(self, index):
            return super().__getitem__(index if torch.distributed.get_rank() else index % 100)

    import atexit
    torch.distributed.init_process_group("gloo")
    atexit.register(torch.distributed.destroy_process_group)  # or gloo's thread can abort the exit
    for batch in DataLoader(OfARank(), 8, num_workers=1):
        step(batch)
        torch.distributed.barrier()
    """
    _, output = run([*LAUNCHER, "--", *torchrun(write_script(labelled(loop)))], env=OFFLINE)
    (incident,) = reports()
    assert (
        incident["summary"].startswith("Rank 1 failed")
        and incident["evidence"]["error"]["type"] == "IndexError"
    )
    batches, unusual = pasted(output, "--save", "all.pt")
    assert {(batch["rank"], batch["check"]) for batch in batches} == {(0, "verified"), (1, "verified")}
    assert list(unusual) == [171] and len(torch.load("all.pt")) == len(batches)


STREAM = """
    import random, time, torch
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Shards(IterableDataset):
        def __iter__(self):
            worker = get_worker_info().id
            for n in range(300):
                label = 10 if (worker, n) == (1, 83) else n % 10
                yield {"__key__": f"{worker}/{n + SHIFT}", "x": torch.randn(4), "label": label}

    SHIFT = 0
    for batch in DataLoader(Shards(), 8, num_workers=2):
        assert batch["label"].max() < 10
"""


def test_a_stream_is_read_again_as_far_as_it_repeats_itself():
    _, output = run_script(STREAM)
    batches, _ = pasted(output)
    assert {batch["check"] for batch in batches} == {"verified"}
    (item,) = [sample for batch in batches for sample in batch["samples"] if sample["unusual"]]
    assert (item["index"], item["worker"], item["position"], item["key"]) == (None, 1, 83, "1/83")

    write_script(STREAM.replace("SHIFT = 0", "SHIFT = 1000"))
    status, output, _ = command("replay", "steadyloader-reports", "train.py")
    assert status == 0 and "not as in training" in output and "No sample could be compared" in output
    assert "batch 21 held items 80 to 87 of worker 1: 1/80, 1/81" in output and "is 10" not in output


PLANTED = {
    301: "has a NaN|is NaN",
    306: "reaches a magnitude of",
    311: "has 3000 (values|items)",
    317: "is 10; in [0-9,]+ others it is 0 to 9",
}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "job",
    [
        pytest.param("pictures_with_lightning", marks=needs("lightning")),
        pytest.param("pictures_with_accelerate", marks=needs("accelerate")),
        pytest.param("text_with_transformers", marks=needs("transformers", "accelerate")),
    ],
)
def test_planted_samples_are_named_under_real_frameworks(job):
    status, output = finish(start([*LAUNCHER, JOBS / "planted.py", job], env=OFFLINE), 200)
    assert status == 1 and "Target 10 is out of bounds" in output, output
    batches, unusual = pasted(output, "--html", "page.html")
    assert {batch["check"] for batch in batches} == {"verified"}
    assert list(unusual) == list(PLANTED)
    for index, pattern in PLANTED.items():
        assert any(re.search(pattern, reason) for reason in unusual[index]), unusual[index]

    page = Path("page.html").read_text()
    assert page.index("sample 301") < page.index("sample 300")
    assert ("data:image/png" in page) == job.startswith("pictures")
    assert "&lt;script&gt;" in page and "<script" not in page and not re.search('(src|href)="http', page)


@pytest.mark.slow
@pytest.mark.timeout(200)
@pytest.mark.parametrize(
    "job",
    [
        pytest.param("text_with_transformers", marks=needs("transformers", "accelerate"), id="first step"),
        pytest.param("pictures_with_lightning", marks=needs("lightning"), id="after the epoch"),
    ],
)
def test_a_frameworks_failure_that_is_no_later_steps_gets_nothing(job):
    status, output = finish(start([*LAUNCHER, JOBS / "planted.py", job, "typo"], env=OFFLINE), 150)
    assert status == 1 and "a typo" in output and "steadyloader:" not in output and not reports()
