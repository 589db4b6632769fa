"""Whole jobs on a system other than Linux.

By default that is a Python from which Linux is hidden. With WINDOWS_PYTHON, it is that program.
"""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from support import reports, wait_for

WINDOWS_PYTHON = os.environ.get("WINDOWS_PYTHON")
CRASH = "STATUS_ACCESS_VIOLATION" if WINDOWS_PYTHON else "SIGSEGV"

pytestmark = [pytest.mark.timeout(900), pytest.mark.slow]

DATA = """
import ctypes, faulthandler, os, random, socket, time
import torch

def crash():
    getattr(faulthandler, "_read_null", faulthandler._sigsegv)()

def hang_with_the_gil():
    if os.name == "nt":
        ctypes.PyDLL("kernel32").Sleep(10**6)
    ctypes.PyDLL(None).sleep(1000)

def error():
    raise ValueError("broken record")

class Pictures:
    def __init__(self, faults=None):
        self.faults, self.split = faults or {}, 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index in self.faults:
            self.faults[index]()
        return {"index": index + self.split, "picture": torch.rand(3, 64, 64), "angle": random.random()}

def digest(batch):
    return batch["index"].tolist(), batch["picture"].double().sum().item(), batch["angle"].tolist()
"""
FAULT_LINE = DATA.splitlines().index("            self.faults[index]()") + 1


def python(*arguments):
    """Return the status and the output. wine wants a pipe, which its own services then keep open."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "HIDE_LINUX": "1"}
    if WINDOWS_PYTHON:
        del environment["PYTHONPATH"]
    command = [WINDOWS_PYTHON or sys.executable, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output, deadline = b"", time.monotonic() + 600
    with subprocess.Popen(command, env=environment, bufsize=0, **pipes) as process:
        process.stdin.close()
        os.set_blocking(process.stdout.fileno(), False)
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
            output += process.stdout.read() or b""
        process.kill()
        output += process.stdout.read() or b""
    return process.returncode, output.decode(errors="replace")


def steadyloader(*arguments):
    return python("-m", "steadyloader", *arguments)


def script(body, is_guarded=True):
    Path("data.py").write_text(DATA)
    body = textwrap.dedent(body)
    if is_guarded:
        body = 'if __name__ == "__main__":' + textwrap.indent(body, "    ")
    Path("train.py").write_text("from data import *\nfrom torch.utils.data import DataLoader\n" + body)
    return "train.py"


def holds(outcome):
    assert outcome[0] == 0, outcome[1]
    return outcome[1]


def test_torchs_batches_through_a_kill_and_a_resume():
    source = """
        import steadyloader

        def build(kind, **more):
            torch.manual_seed(0)
            return kind(Pictures(), 2, True, num_workers=2, **more)

        # Under wine, torch's own sharing of tensors damages the heap.
        expected = list(build(DataLoader, collate_fn=collate_to_a_digest))
        loader, seen = build(steadyloader.StatefulDataLoader), []
        for batch in (batches := iter(loader)):
            seen.append(digest(batch))
            loader.dataset.split = 1000  # which no worker may see
            if len(seen) == 2:
                batches._workers[0].kill()
            if len(seen) == 9:
                torch.save(loader.state_dict(), "state.pt")
        assert seen == expected
        loader = build(steadyloader.StatefulDataLoader)
        loader.load_state_dict(torch.load("state.pt", weights_only=True))
        assert list(map(digest, loader)) == expected[9:]
    """
    script(source)
    collate = """
def collate_to_a_digest(samples):
    parts = {name: torch.stack([torch.as_tensor(s[name], dtype=kind) for s in samples])
             for name, kind in (("index", torch.int64), ("picture", torch.float32), ("angle", torch.float64))}
    return digest(parts)
"""
    Path("data.py").write_text(DATA + collate)
    holds(python("train.py"))
    [incident] = reports()
    assert (incident["cause"], incident["evidence"]["recovery"]) == ("external-signal", "verified")


def test_a_crash_is_named_skipped_replayed_and_excluded():
    train = script(
        """
        loader = DataLoader(Pictures({9: crash}), 4, num_workers=1)
        print("trained on", sum(len(batch["index"]) for batch in loader))
        """
    )
    assert "trained on 23" in holds(steadyloader("run", "--on-bad-sample", "skip", train))
    [incident] = reports()
    assert (incident["cause"], incident["signal"]) == ("native-crash-on-sample", CRASH)
    assert (incident["sample"]["index"], incident["confidence"]) == (9, "proved")
    stack = [(frame["function"], frame["line"]) for frame in incident["evidence"]["python_stack"]]
    assert stack == [("crash", 6), ("__getitem__", FAULT_LINE)]

    status, output = steadyloader("replay", "steadyloader-reports", train)
    assert status == 1 and "The fault came back" in output and "in crash" in output, output
    output = holds(steadyloader("run", "--exclude", "steadyloader-reports", train))
    assert "1 listed sample will not be loaded" in output and len(reports()) == 1
    assert "native-crash-on-sample" in holds(steadyloader("explain", "steadyloader-reports"))


def test_a_hang_that_holds_the_gil_gets_its_line():
    train = script("\nlist(DataLoader(Pictures({2: hang_with_the_gil}), 4, num_workers=1))")
    status, output = steadyloader("run", "--sample-timeout", "2", train)
    [incident] = reports()
    assert status == 1 and (incident["cause"], incident["sample"]["index"]) == ("hang-on-sample", 2), output
    assert incident["evidence"]["python_stack"][0]["function"] == "hang_with_the_gil"


def test_a_lock_that_died_with_its_worker_is_no_hang():
    train = script("\nlist(DataLoader(Locking(), 4, num_workers=1))")
    locking = """
import multiprocessing

class Locking(Pictures):
    def __init__(self):
        super().__init__()
        self.lock = multiprocessing.Lock()

    def __getitem__(self, index):
        with self.lock:
            if index == 5:
                os._exit(1)
            return index
"""
    Path("data.py").write_text(DATA + locking)
    status, output = steadyloader("run", train)
    assert status == 1 and reports()[-1]["cause"] == "lock-abandoned", output


def test_no_worker_outlives_its_trainer():
    train = script(
        """
        batches = iter(DataLoader(Pictures({0: listen_and_hang}), num_workers=1))
        while not os.path.exists("port"):
            time.sleep(0.1)
        time.sleep(1)
        os._exit(7)
        """
    )
    listening = """
def listen_and_hang():
    server = socket.create_server(("127.0.0.1", 0))
    with open("port", "w") as file:
        print(server.getsockname()[1], file=file)
    hang_with_the_gil()
"""
    Path("data.py").write_text(DATA + listening)
    assert steadyloader("run", train)[0] == 7

    def is_refused():
        with socket.socket() as client:
            client.settimeout(1)
            return client.connect_ex(("127.0.0.1", int(Path("port").read_text()))) == 111

    wait_for(is_refused, 10)


def test_a_recorded_batch_is_made_again():
    source = """
        for number, batch in enumerate(DataLoader(Pictures(), 4, shuffle=True, num_workers=1)):
            print("batch", number, batch["index"].tolist())
    """
    status, trained = steadyloader("run", "--record", script(source))
    assert status == 0, trained
    status, output = steadyloader("replay", "--batch", "4", "--json", "--html", "page.html", "train.py")
    [(batch,)] = [json.loads(line)["batches"] for line in output.splitlines() if line.startswith("{")]
    assert (status, batch["check"], batch["compared_with"]) == (0, "verified", 20), output
    assert f"batch 4 {[sample['index'] for sample in batch['samples']]}" in trained
    assert Path("page.html").read_text(encoding="utf-8").count("<img") == 4


def test_scan_needs_no_main_guard_in_a_script_without_workers():
    source = """
        class Local(Pictures):
            pass

        for batch in DataLoader(Local({3: error, 17: crash}), 4, collate_fn=lambda samples: samples):
            open("trained", "w")
    """
    status, output = steadyloader("scan", "--json", "--workers", "1", script(source, is_guarded=False))
    [result] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    found = {(each["sample"]["index"], each["cause"]) for each in result["loaders"][0]["bad_samples"]}
    assert found == {(3, "bad-sample"), (17, "native-crash-on-sample")}, output
    assert status == 1 and not Path("trained").exists()


@pytest.mark.parametrize(
    ("is_guarded", "collate", "cause", "fix"),
    [
        (False, "None", "spawn-main-import", "__name__ == '__main__'"),
        (True, "lambda samples: samples", "spawn-unpicklable", "--clean-start"),
    ],
    ids=["no main guard", "a lambda"],
)
def test_what_spawn_cannot_use_gets_its_cause_and_a_fix_that_works(is_guarded, collate, cause, fix):
    source = f"\nassert len(list(DataLoader(Pictures(), 4, num_workers=1, collate_fn={collate}))) == 6"
    status, output = steadyloader("run", script(source, is_guarded))
    incident = reports()[-1]
    assert status == 1 and incident["cause"] == cause and fix in incident["advice"], output
    holds(steadyloader("run", "--clean-start", "train.py"))


def test_what_needs_linux_says_so_in_one_line():
    train = script("\nfor _ in range(2):\n    list(DataLoader(Pictures(), 4, num_workers=1))")
    output = holds(steadyloader("run", "--autoscale", "--max-worker-memory", "1G", "--stream-standby", train))
    names = ("autoscale", "max_worker_memory", "stream_standby")
    assert output.splitlines() == [
        f"steadyloader: {name} needs Linux, and has no effect here" for name in names
    ]
    for command in (["status"], ["profile", train]):
        status, output = steadyloader(*command)
        assert (status, output.strip()) == (2, f"steadyloader {command[0]} needs Linux")
    assert "torch" in holds(steadyloader("doctor"))


@pytest.mark.skipif(not WINDOWS_PYTHON, reason="needs Windows")
def test_no_advice_on_windows_is_for_linux():
    source = """if True:
        from steadyloader.commands.explain.next_steps import next_step
        from steadyloader.report.catalogue import CAUSES, fix_for
        for cause in CAUSES:
            print(fix_for(cause), next_step(cause).command)
    """
    output = holds(python("-c", source))
    assert "paging file" in output
    assert [word for word in ("dmesg", "ulimit", "loginctl", "TMPDIR=", "--shm-size") if word in output] == []


@pytest.mark.skipif(bool(WINDOWS_PYTHON), reason="needs fork")
def test_forked_workers_are_left_to_torch_with_one_warning():
    source = """
        for _ in range(2):
            assert len(list(DataLoader(Pictures(), 4, num_workers=1, multiprocessing_context="fork"))) == 6
    """
    assert holds(steadyloader("run", script(source))).count("forked workers only on Linux") == 1


def test_a_replacement_starts_where_the_first_worker_did():
    source = """
        import signal, sys, steadyloader

        if os.name != "nt":
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.environ.update(CHANGED="first", REMOVED="first")
        os.mkdir("elsewhere")
        loader = steadyloader.DataLoader(Surrounded(), None, num_workers=1, report_dir=False)
        batches, first = iter(loader), surroundings()
        os.environ.update(CHANGED="later", ADDED="later")
        del os.environ["REMOVED"]
        os.chdir("elsewhere")
        sys.path.insert(0, "later")
        sys.argv.append("later")
        batches._workers[0].kill()
        assert list(batches) == [first] * 24 and len(loader.incidents) == 1
    """
    script(source)
    surrounded = """
import sys

def surroundings():
    variables = [os.environ.get(name) for name in ("CHANGED", "REMOVED", "ADDED")]
    return repr([variables, os.getcwd(), "later" in sys.path, sys.argv[1:]])

AT_IMPORT = surroundings()

class Surrounded(Pictures):
    def __getitem__(self, index):
        return AT_IMPORT
"""
    Path("data.py").write_text(DATA + surrounded)
    holds(python("train.py"))


def test_an_experiment_may_import_for_longer_than_it_may_load():
    source = """
        from steadyloader.engine.faults.experiments import runner

        runner.QUICK_SECONDS = 1
        list(DataLoader(Pictures(dict.fromkeys(range(24), error)), 4, num_workers=1))
    """
    train = script(source)
    Path("data.py").write_text(DATA + "time.sleep(1.5)")
    status, output = steadyloader("run", train)
    assert status == 1 and reports()[-1]["cause"] == "every-sample-fails", output


def test_an_experiment_can_send_a_large_batch():
    train = script("\nlist(DataLoader(Stream(), 4, num_workers=1))")
    stream = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        if not os.path.exists("has failed"):
            open("has failed", "w").close()
            error()
        yield from torch.zeros(8, 100_000)
"""
    Path("data.py").write_text(DATA + stream)
    status, output = steadyloader("run", train)
    assert status == 1 and "broken record" in output and "pickle" not in output, output


@pytest.mark.skipif(not WINDOWS_PYTHON, reason="needs Windows")
def test_run_finds_the_program_that_the_shell_would():
    source = """if True:
        import os, subprocess, sys, venv
        venv.create("environment", system_site_packages=True)
        os.environ["PATH"] = os.path.abspath("environment/Scripts") + os.pathsep + os.environ["PATH"]
        job = ["python", "-c", "import sys; print(sys.prefix)"]
        sys.exit(subprocess.call([sys.executable, "-m", "steadyloader", "run", "--", *job]))
    """
    assert holds(python("-c", source)).strip().endswith("environment")
