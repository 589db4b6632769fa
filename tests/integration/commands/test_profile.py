import json
import os
import re
import signal
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support import LAUNCHER, OFFLINE, command, finish, needs, start, torchrun, wait_for, write_script

from steadyloader.commands.profile import text

SCRIPT = """
    import sys, time, torch
    from torch.utils.data import DataLoader, default_collate
    class Cargo:
        def __init__(self): self.weight = 1
        def __setstate__(self, state):
            time.sleep(0.04 * (KIND == "transport"))  # transport
    class Slow:
        def __iter__(self):
            while True:
                time.sleep(0.04 * (KIND == "sampler"))  # sampler
                yield [1, 2]
    class Data:
        def __len__(self): return 16 if KIND == "startup" else 100_000
        def __getitem__(self, i):
            if KIND == "cpu": sum(range(1_000_000))  # cpu
            if KIND == "io": time.sleep(0.02)  # io
            if KIND == "remote": time.sleep(0.1)
            if KIND == "stragglers" and i % 90 == 20: time.sleep(0.4)  # stragglers
            time.sleep(0.001)
            return i
    def collate(samples):
        if KIND == "collate": time.sleep(0.1)  # collate
        return default_collate(samples), Cargo()
    def init(worker):
        if KIND == "startup": time.sleep(0.5)  # startup
    KIND, workers = sys.argv[1], int(sys.argv[2])
    order = {"batch_sampler": Slow()} if KIND == "sampler" else {"batch_size": 4}
    loader = DataLoader(Data(), num_workers=workers, collate_fn=collate, worker_init_fn=init, **order)
    try:
        while True:
            for batch in loader:
                time.sleep(0.1 if KIND in ("none", "remote") else 0.01)
    finally:
        open("saved", "w")
"""


def profile(*arguments, seconds=3, env=None):
    status, output, errors = command("profile", "--json", f"--seconds={seconds}", *arguments, env=env)
    found = json.loads(output)
    assert (status, found["format"], found["kind"]) == (0, 1, "profile"), errors
    return found["loaders"]


def bottleneck_of(loader):
    """Beside other tests, a worker that computes may well be starved."""
    return loader["bottleneck"].replace("starved", "cpu")


def source_of(line):
    return Path(line["file"]).read_text().split("\n")[line["line"] - 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", "io", "stragglers", "collate", "transport", "startup", "sampler"])
def test_each_kind_of_bottleneck_is_named_with_its_line(kind):
    (loader,) = profile(write_script(SCRIPT), kind, 2)
    assert bottleneck_of(loader) == {"sampler": "cpu"}.get(kind, kind) and loader["wait_share"] > 0.2
    assert source_of(loader["lines"][0]).endswith(f"# {kind}")
    assert re.search(r"\d", loader["advice"]) and not Path("saved").exists()
    if kind == "stragglers":
        assert loader["slowest"][0]["sample"]["index"] % 90 == 20
    assert ("persistent_workers" in loader["advice"]) == (kind == "startup")
    assert ("The sampler takes" in loader["advice"]) == (kind == "sampler")


@pytest.mark.parametrize("kind", ["cpu", "io", "collate"])
def test_without_workers(kind):
    (loader,) = profile(write_script(SCRIPT), kind, 0, seconds=2)
    assert (bottleneck_of(loader), loader["num_workers"]) == (kind, 0)
    assert source_of(loader["lines"][0]).endswith(f"# {kind}")


def test_following_the_advice_on_workers_ends_the_wait():
    (before,) = profile(write_script(SCRIPT), "remote", 1)
    workers = re.search(r"num_workers=(\d+)", before["advice"])[1]
    (after,) = profile("train.py", "remote", workers, seconds=5)
    assert before["wait_share"] > 0.5 and after["bottleneck"] == "none" and "--autoscale" in before["advice"]


def test_when_loading_is_not_the_bottleneck_it_says_just_that():
    status, output, _ = command("profile", "--seconds=3", write_script(SCRIPT), "none", 1)
    assert status == 0 and output.strip().startswith("Loading is not the bottleneck")
    assert len(output.strip().splitlines()) == 2


def test_under_torchrun():
    script = SCRIPT.replace("    KIND,", "    torch.distributed.init_process_group('gloo')\n    KIND,")
    loaders = profile("--", *torchrun(write_script(script), "io", "1"), env=OFFLINE)
    assert sorted((each["rank"], each["bottleneck"]) for each in loaders) == [(0, "io"), (1, "io")]


def test_ctrl_c_prints_what_it_has():
    job = start([*LAUNCHER[:-1], "profile", write_script(SCRIPT), "io", "1"])
    wait_for(lambda: "profiling" in Path("output.txt").read_text(), 60)
    wait_for(lambda: '"batches": 0' not in command("status", "--json", job.pid)[1])
    job.send_signal(signal.SIGINT)
    status, output = finish(job)
    assert status == 130 and "The trainer waits for data" in output


def test_it_names_the_table_that_workers_copy_and_no_other():
    script = """
        import time, numpy, torch
        class Data:
            def __init__(self):
                self.rows = [{"path": f"/data/{i}.jpg", "label": i} for i in range(200_000)]
                self.unread = [f"caption {i}" for i in range(200_000)]
                self.paths = numpy.array(self.unread)
            def __len__(self): return 200_000
            def __getitem__(self, i): return self.rows[i]["label"] + len(self.paths[i])
        for step, batch in zip(range(200), torch.utils.data.DataLoader(Data(), 64, True, num_workers=2)):
            time.sleep(0.01)
    """
    (loader,) = profile(write_script(script), seconds=30)
    ((path, size),) = [(table["path"], table["bytes"]) for table in loader["copied"]]
    assert path == "dataset.rows" and 35e6 < size < 90e6
    assert "`dataset.rows = steadyloader.PackedList(dataset.rows)`" in loader["advice"]
    (cured,) = profile(write_script(script.replace("self.unread =", PACKS + "self.unread =")), seconds=30)
    assert not (cured["copied"] or cured["growth"] or loader["growth"])


PACKS = "import steadyloader; self.rows = steadyloader.PackedList(self.rows); "
WORKS = """
    import os, subprocess, sys, threading, time, socket, torch
    class Data:
        def __len__(self): return 100_000
        def __getitem__(self, i):
            if KIND == "sleep": time.sleep(0.02)
            if KIND == "lock": threading.Event().wait(0.02)
            if KIND == "process": subprocess.run(["sleep", "0.1"])
            if KIND == "storage":
                near, far = socket.socketpair()
                threading.Timer(0.05, far.send, [b"."]).start()
                near.recv(1)
            until = time.thread_time() + 0.01 * (KIND == "one core")
            while time.thread_time() < until: pass
            return i
    KIND = sys.argv[1]
    if KIND == "one core": os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for batch in torch.utils.data.DataLoader(Data(), 4, num_workers=int(sys.argv[2])): time.sleep(0.005)
"""


@pytest.mark.parametrize("kind", ["sleep", "lock", "process", "storage"])
def test_what_a_dataset_waits_for_is_named(kind):
    (loader,) = profile(write_script(WORKS), kind, 1, seconds=2)
    assert (loader["bottleneck"], loader["waits_for"]) == ("io", kind)
    assert ("storage" in text.headline(loader)) == (kind == "storage")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a core to leave unused")
def test_waiting_for_a_core_is_not_charged_to_the_dataset():
    (loader,) = profile(write_script(WORKS), "one core", 6, seconds=4)
    assert loader["bottleneck"] == "starved" and "affinity" in loader["advice"]
    assert loader["core_wait_seconds"] > 3 * loader["batch_seconds"]


GROWS = """
    import itertools, sys, time, torch
    class Data:
        kept = []
        def __len__(self): return 100_000
        def __getitem__(self, i):
            if KIND == "workers": self.kept.append(b"x" * (2 << 20))
            return torch.full((512, 1024), float(i))
    KIND, kept = sys.argv[1], []
    loader = torch.utils.data.DataLoader(Data(), num_workers=2)
    for step, batch in zip(range(150), itertools.cycle(loader) if KIND == "cycle" else loader):
        if KIND == "results": kept.append(batch + 1)
        if KIND == "once" and step == 60: kept.append(b"x" * (300 << 20))
        time.sleep(0.02)
"""


@pytest.mark.parametrize(
    ("kind", "who", "advice"),
    [
        ("cycle", "trainer", "itertools.cycle"),
        ("results", "trainer", "keeps"),
        ("workers", "workers", "leak"),
    ],
)
def test_steady_growth_is_told_with_what_an_epoch_needs(kind, who, advice):
    (loader,) = profile(write_script(GROWS), kind, seconds=60)
    (growth,) = loader["growth"]
    assert growth["who"] == who and growth["bytes_per_epoch"] == pytest.approx(100_000 * (2 << 20), rel=0.4)
    assert advice in loader["advice"] and "Python objects" not in loader["advice"]
    assert bool(loader["held"]) == (kind == "cycle")


def test_one_large_allocation_is_no_growth():
    assert not profile(write_script(GROWS), "once", seconds=60)[0]["growth"]


def test_a_batch_that_is_one_large_tensor_is_not_said_to_be_many_objects():
    script = """
        import torch
        picture = torch.zeros(32 << 20, dtype=torch.uint8)
        loader = torch.utils.data.DataLoader(range(10**6), num_workers=1, collate_fn=lambda _: picture)
        for batch in loader: pass
    """
    (loader,) = profile(write_script(script), seconds=2)
    assert loader["bottleneck"] in ("transport", "starved") and "Python objects" not in loader["advice"]
    assert loader["bottleneck"] == "starved" or "A batch is 32 MiB" in loader["advice"]


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.attributes, self.text = set(), set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_the_jobs_text_as_text():
    name = "<script>alert(1)<\\script><img src=x>"
    script = write_script(SCRIPT.replace("DataLoader(Data()", f"DataLoader(type({name!r}, (Data,), {{}})()"))
    Path("page.html").write_text("an earlier page")
    profile("--html", "page.html", script, "io", 2, seconds=2)
    page = Tags(Path("page.html").read_text())
    assert {"svg", "path", "polyline"} <= page.names and not {"script", "img", "link"} & page.names
    assert not {"src", "href"} & page.attributes and "earlier" not in page.text
    assert name in page.text and "worker 1" in page.text and "in __getitem__" in page.text


def test_bad_input_is_refused_before_the_job_starts():
    script = write_script("open('ran', 'w')")
    assert "cannot write" in command("profile", "--html", "nowhere/page.html", script)[2]
    assert "positive number" in command("profile", "--seconds", "0", script)[2] and not Path("ran").exists()
    status, _, errors = command("profile", script)
    assert status == 1 and "before it iterated any DataLoader" in errors


@needs("lightning")
def test_lightnings_loaders_are_told_apart():
    script = """
        import time, lightning, torch
        class Data:
            def __init__(self, seconds): self.seconds = seconds
            def __len__(self): return 60
            def __getitem__(self, i):
                time.sleep(self.seconds)
                return torch.ones(2)
        class Model(lightning.LightningModule):
            def __init__(self): super().__init__(); self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch): return self.layer(batch).sum()
            def validation_step(self, batch): time.sleep(0.03)
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        def make(seconds): return torch.utils.data.DataLoader(Data(seconds), 2, num_workers=1)
        trainer = lightning.Trainer(max_epochs=1, logger=False, num_sanity_val_steps=0)
        trainer.fit(Model(), make(0.04), make(0))
    """
    training, validation = profile(write_script(script), seconds=60)
    assert (training["bottleneck"], training["batches"], validation["batches"]) == ("io", 30, 30)


HABITS = """
    import sys, threading, time
    from torch.utils.data import DataLoader, IterableDataset
    class Data:
        def __len__(self): return 100_000
        def __getitem__(self, i): return time.sleep(0.02) or i
    class Opens(IterableDataset):
        def __iter__(self):
            time.sleep(0.7)
            yield from range(8)
    class Sorts:
        def __iter__(self):
            time.sleep(0.7)  # sorts
            yield from range(4)
    def save():
        with open("model.pt", "w") as file:
            time.sleep(4)
            file.write("whole")
    habit = sys.argv[1]
    while habit == "restarts":
        next(iter(DataLoader(Data(), num_workers=1)))
    if habit == "peeks":
        next(iter(DataLoader(Data())))
    arguments = {"opens": [Opens()], "sorts": [Data(), 2, False, Sorts()]}.get(habit, [Data(), 4])
    loader = DataLoader(*arguments, num_workers=2)
    while True:
        for step, batch in enumerate(loader):
            time.sleep(3 if (habit, step) == ("compiles", 0) else 0.01)
            if (habit, step) == ("saves", 1):
                threading.Thread(target=save).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "advice"),
    [("opens", "opening the stream"), ("sorts", "the sampler"), ("restarts", "only once")],
)
def test_persistent_workers_are_not_advised_where_they_would_not_help(habit, advice):
    loader = profile(write_script(HABITS), habit, seconds=4)[0]
    assert loader["bottleneck"] == "startup" and advice in loader["advice"]
    assert habit != "sorts" or source_of(loader["lines"][0]).endswith("# sorts")


def test_one_long_step_does_not_count_for_the_advice():
    assert profile(write_script(HABITS), "compiles", seconds=5)[0]["workers_needed"] >= 5


def test_a_look_at_one_batch_is_no_bottleneck():
    assert [each["bottleneck"] for each in profile(write_script(HABITS), "peeks")] == ["io", "none"]


def test_a_file_that_is_being_written_is_waited_for():
    profile(write_script(HABITS), "saves", seconds=2)
    assert Path("model.pt").read_text() == "whole"
