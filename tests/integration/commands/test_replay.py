import base64
import json
import pickle
import random
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import command, free_port, reports, run_script, write_script

from steadyloader.engine.reporting import replay_record
from steadyloader.engine.state import generators as rng
from steadyloader.engine.state import state_text
from steadyloader.engine.state.state_bytes import dump_state
from steadyloader.forensics.evidence import Draws

REPORTS = "steadyloader-reports"
SCRIPT = """
import os, random, sys, time, numpy, torch, support
from torch.utils.data import DataLoader, get_worker_info, random_split

class Crops:
    def __init__(self):
        self.rng = numpy.random.default_rng()
    def __len__(self):
        return 40
    def __getitem__(self, index):
        drawn = [index, *support.noise(), self.rng.random(), support.worker_id()]
        with open(f"loads-{os.getpid()}", "a") as log:
            print(drawn, file=log)
        if index == 22 and not os.path.exists("mended"):
            print(drawn, os.getpid(), file=open("failures", "a", buffering=1))
            %s
        return torch.ones(2)

def make(dataset):
    return DataLoader(dataset, 8, shuffle=True, num_workers=%d)

for batch in make(random_split(Crops(), [40])[0]):
    pass
open("trained", "w")
"""


def failures():
    """The numbers that each failing load drew, and its process."""
    return [line.rsplit(" ", 1) for line in Path("failures").read_text().splitlines()]


@pytest.mark.parametrize(
    ("fault", "workers", "policy", "what"),
    [
        ("support.error()", 2, "skip", "ValueError: broken record"),
        ("support.error()", 2, "raise", "ValueError: broken record"),
        ("support.error()", 0, "raise", "ValueError: broken record"),
    ],
)
def test_only_that_sample_is_loaded_with_the_numbers_that_it_drew(fault, workers, policy, what):
    # The split is not seeded, so the sample has another key in the replay.
    run_script(SCRIPT % (fault, workers), "--on-bad-sample", policy)
    Path("trained").unlink(missing_ok=True)
    status, output, errors = command("replay", REPORTS, "train.py")
    assert (status, output) == (1, f"The fault came back: {what}\n"), errors
    (original, _), *_, (replayed, pid) = failures()
    assert replayed == original
    assert Path(f"loads-{pid}").read_text() == replayed + "\n"
    assert not Path("trained").exists()


def test_a_crash_comes_back_until_it_is_mended():
    run_script(SCRIPT % ("support.segfault()", 2))
    stored_before = reports()
    status, output, errors = command("replay", REPORTS, "train.py")
    assert (status, output.startswith("The fault came back: SIGSEGV")) == (1, True), errors
    assert "in __getitem__" in errors
    (original, _), *_, (replayed, _) = failures()
    assert replayed == original
    assert reports() == stored_before

    Path("mended").touch()
    status, output, _ = command("replay", REPORTS, "train.py")
    assert (status, output.startswith("The fault did not come back")) == (0, True)


def test_a_hang_comes_back_and_a_scans_report_will_do():
    write_script(SCRIPT % ("time.sleep(99)", 2))
    command("scan", "--sample-timeout=0.5", "train.py")
    status, output, errors = command("replay", REPORTS, "--sample", "22", "train.py")
    assert (status, output.startswith("The fault came back: it had not loaded after 0.5 s")) == (1, True)
    assert "in __getitem__" in errors


def test_a_fault_that_a_scan_found_in_the_collate_function():
    write_script(
        "import torch\nlist(torch.utils.data.DataLoader(range(8), 4, collate_fn=lambda s: 1 // min(s)))"
    )
    command("scan", "train.py")
    assert command("replay", REPORTS, "train.py")[1].startswith("The fault came back: ZeroDivisionError")


def test_pdb_stops_in_the_dataset_and_again_at_the_error():
    run_script(SCRIPT % ("support.error()", 0))
    status, output, _ = command(
        "replay", "--pdb", REPORTS, "train.py", input="p index + 100\nc\nup\np 'at', index\nq\n"
    )
    assert status == 1
    assert "(Pdb) 122" in output
    assert "('at', 22)" in output


def test_the_right_loader_and_rank_are_waited_for():
    source = """
        import os, torch, support
        from torch.utils.data import DataLoader
        def make(faults):
            return DataLoader(support.Noisy(faults=faults), 4)
        list(make({}))
        list(make({5: support.error} if os.environ["RANK"] == "1" else {}))
    """
    torchrun = [
        "--",
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    run_script(source, "--on-bad-sample=skip", env={"RANK": "1", "WORLD_SIZE": "2"})
    status, output, errors = command("replay", REPORTS, *torchrun, f"--master-port={free_port()}", "train.py")
    assert (status, output) == (1, "The fault came back: ValueError: broken record\n"), errors
    assert "from loader 2: Noisy" in errors


def test_streams_tuple_keys_and_odd_shapes():
    run_script(
        """
        import contextlib, torch, support
        from torch.utils.data import DataLoader
        class Odd(support.Noisy):
            def __getitem__(self, index):
                return torch.ones(1 + (index == 6))
        loaders = [
            DataLoader(support.NoisyStream(faults={103: support.error}), 2, num_workers=2),
            DataLoader(support.Noisy(faults={4: support.error}), collate_fn=list),
            DataLoader({(0, "a"): 1}, sampler=[(0, "a"), (1, "b")]),
            DataLoader(Odd(), 4, num_workers=1),
        ]
        for loader in loaders:
            with contextlib.suppress(Exception):
                list(loader)
        """
    )
    for sample, what in [
        ("3", "ValueError: broken record"),
        ("[1, 'b']", "KeyError: (1, 'b')"),
        ("6", "shape [2]"),
    ]:
        status, output, errors = command("replay", "--sample", sample, REPORTS, "train.py")
        assert (status, output.startswith("The fault came back"), what in output) == (1, True, True), errors


def stored(**fields):
    record = {"format": 1, "cause": "bad-sample", "confidence": "proved", "action": "skipped", "sample": None}
    Path("report.jsonl").write_text(json.dumps(record | fields) + '\n{"format": 1, "cau')


class Planted:
    def __reduce__(self):
        return open, ("planted", "w")


def test_nothing_in_a_report_is_executed_or_unpickled():
    payload = dump_state(Planted())
    states = {
        name: f"{kind}:{base64.b64encode(zlib.compress(data)).decode()}"
        for name, kind, data in [
            ("random", "raw", payload),
            ("numpy", "raw", pickle.dumps(Planted())),
            ("torch", "json", payload),
        ]
    }
    code = "open('planted', 'w')"
    stored(
        sample={"index": 3},
        loader={"dataset": "Noisy"},
        replay={"key": code, "after": code, "states": states},
    )
    write_script("import support, torch\nlist(torch.utils.data.DataLoader(support.Noisy()))")
    status, output, errors = command("replay", "report.jsonl", "train.py")
    assert (status, output.count("was not restored")) == (0, 3), errors
    assert not Path("planted").exists()


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"cause": "fork-deadlock"}, ["report.jsonl"], "no incident in report.jsonl blames a sample"),
        ({"sample": {"index": 3}}, ["--sample=4", "report.jsonl"], "has no incident on sample 4; it has 3"),
        ({"format": 99}, ["report.jsonl"], "needs a newer steadyloader"),
        ({}, ["/dev/null"], "holds no incident"),
        ({}, ["missing.jsonl"], "cannot read missing.jsonl"),
        ({"sample": {"index": 3}}, ["report.jsonl"], "before it iterated any DataLoader"),
    ],
)
def test_what_cannot_be_replayed_says_why(fields, arguments, message):
    stored(**fields)
    status, output, errors = command("replay", *arguments, write_script("pass"))
    assert status == 2
    assert message in output + errors


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_sees_the_crash():
    run_script(SCRIPT % ("support.segfault()", 1))
    no_symbols = ["-readnever", "-iex", "set auto-solib-add off"]  # torch's take many seconds to read
    gdb = ["gdb", "-batch", *no_symbols, "-ex", "run", "--args", sys.executable, "train.py"]
    assert "received signal SIGSEGV" in command("replay", REPORTS, "--", *gdb)[1]


def test_every_kind_of_generator_survives_the_record():
    kinds = [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64]
    own = [
        random.Random(),
        np.random.RandomState(),
        torch.Generator(),
        *(np.random.Generator(k()) for k in kinds),
    ]
    generators = rng.Generators({"dataset": own})
    before = generators.capture()
    record = json.loads(json.dumps(replay_record.write(None, [(np.int64(1), "a")], 0, Draws(before), 7)))
    generators.advance()
    expected = generators.capture()
    generators.restore({name: state_text.read(text) for name, text in record["states"].items()})
    generators.advance()
    assert len(before) == 10
    assert generators.capture() == expected != before
    assert replay_record.read_key(record["key"]) == (1, "a")


def test_a_datapipe_is_shuffled_and_sharded_as_in_its_worker():
    script = """
        from torch.utils.data import DataLoader
        from torch.utils.data.datapipes.iter import IterableWrapper

        def load(number):
            assert number != 37, "record 37"
            return number

        pipe = IterableWrapper(range(100)).shuffle().sharding_filter().map(load)
        list(DataLoader(pipe, 4, shuffle=True, num_workers=2))
    """
    assert run_script(script)[0] == 1
    status, output, _ = command("replay", "steadyloader-reports", "train.py")
    assert status == 1 and output.startswith("The fault came back: AssertionError: record 37")
