"""What programs and stored files rely on. Add to these lists; never take away."""

import argparse
import dataclasses
import inspect
import json
import shutil

import pytest
import torch
from support import ROOT, STORED, Noisy, command, error, reports

import steadyloader
from steadyloader import DataLoader, Incident, WorkerError, install
from steadyloader.cli.main import make_parser
from steadyloader.options import DISABLE_VARIABLE, OPTIONS, Options
from steadyloader.report.catalogue import CAUSES

DEFAULTS = {
    "on_bad_sample": "raise",
    "max_bad_samples": None,
    "sample_timeout": None,
    "max_worker_memory": None,
    "max_recovery_time": 300,
    "clean_start": False,
    "report_dir": "steadyloader-reports",
    "on_incident": None,
    "on_stream_loss": "raise",
    "stream_standby": False,
    "exclude": (),
    "autoscale": False,
    "max_workers": None,
    "on_state_loss": "raise",
    "show_locals": False,
    "record": False,
    "resumable": False,
}
FLAGS = {
    "run": "--on-bad-sample --max-bad-samples --sample-timeout --max-worker-memory "
    "--max-recovery-time --clean-start --report-dir --on-stream-loss --stream-standby "
    "--exclude --autoscale --max-workers --on-state-loss --show-locals --record --resumable --verbose -m",
    "status": "--watch --json",
    "profile": "--json --html --seconds --on-bad-sample --max-bad-samples --sample-timeout "
    "--max-worker-memory --max-recovery-time --clean-start --report-dir --on-stream-loss "
    "--stream-standby --exclude --autoscale --max-workers --on-state-loss --show-locals "
    "--record --resumable -m",
    "scan": "--loader --json --workers --max-samples --sample-timeout --max-worker-memory "
    "--clean-start --report-dir --show-locals -m",
    "replay": "--batch --rank --save --html --json --sample --loader --pdb --sample-timeout -m",
    "explain": "--json --markdown",
    "doctor": "--json --compare",
}
FIELDS = (
    "format cause confidence action sample signal summary done advice tested evidence worker loader epoch "
    "time environment replay"
)
CAUSE_IDS = """
    native-crash-on-sample hang-on-sample bad-sample every-sample-fails retry-recursion collate-mismatch
    collate-failure worker-init-failure unpicklable-batch fork-native-crash fork-deadlock lock-abandoned
    shared-handle cuda-in-worker spawn-unpicklable spawn-main-import shm-exhausted mapped-file-truncated
    ipc-files-removed fd-exhausted host-oom memory-growth binary-mismatch inherited-iterator
    debugger-interference external-signal rank-desync collective-timeout trainer-crash
    loader-lifecycle-bug duplicate-rng unsharded-stream stale-dataset slow-sample stream-diverged fork-error
    clean-start-differs storage-outage empty-dataset daemon-parent tmpdir-unusable resume-differs
    autoscale-differs state-lost step-failed repeated-order loading-changes-dataset empty-share
    transient unknown
"""


def test_names():
    assert steadyloader.__all__ == [
        "DataLoader",
        "Incident",
        "PackedList",
        "StatefulDataLoader",
        "WorkerError",
        "install",
        "uninstall",
    ]
    assert issubclass(DataLoader, torch.utils.data.DataLoader)
    assert issubclass(WorkerError, RuntimeError)
    assert list(CAUSES) == CAUSE_IDS.split()


@pytest.mark.parametrize("function", [DataLoader, install])
def test_options(function):
    parameters = inspect.signature(function).parameters.values()
    assert [one.name for one in parameters if one.kind is one.KEYWORD_ONLY] == [
        name for name in DEFAULTS if function is install or name != "resumable"
    ]
    assert dataclasses.asdict(Options()) == DEFAULTS


def test_variables():
    variables = [option.variable for option in OPTIONS.values() if option.in_shell]
    assert variables == [f"STEADYLOADER_{name.upper()}" for name in DEFAULTS if name != "on_incident"]
    assert DISABLE_VARIABLE == "STEADYLOADER_DISABLE"


def reference_for(command):
    """Return the text that has to name the command's flags."""
    options = (ROOT / "docs/reference/options.md").read_text()
    if command == "run":
        return options
    introduction, *sections = (ROOT / "docs/reference/commands.md").read_text().split("\n## ")
    (section,) = [section for section in sections if section.startswith(f"`{command}`")]
    if command == "profile":  # it takes those of run
        section += options
    return introduction + section


def test_commands_and_flags_each_with_an_example_and_a_page():
    commands = next(a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction)).choices
    assert list(commands) == list(FLAGS)
    for name, parser in commands.items():
        assert list(parser._option_string_actions) == ["-h", "--help", *FLAGS[name].split()]
        assert f"examples:\n  steadyloader {name}" in parser.format_help()
        page = reference_for(name)
        undocumented = [
            f for f in FLAGS[name].split() if f not in page and f[2:].replace("-", "_") not in page
        ]
        assert not undocumented


def test_the_report_format():
    list(DataLoader(Noisy(4, {1: error}), 2, num_workers=1, on_bad_sample="skip"))
    (record,) = reports()
    assert list(record) == FIELDS.split()
    assert (record["format"], record["sample"]) == (1, {"index": 1, "sampler_index": 1})
    stored = json.loads((STORED / "report-1.jsonl").read_text().splitlines()[0])
    for part in ("loader", "environment", "worker", "replay"):
        assert stored[part].keys() <= record[part].keys()


def test_a_stored_report_opens_whole():
    for line in (STORED / "report-1.jsonl").read_text().splitlines():
        assert json.loads(line).items() <= Incident.from_dict(json.loads(line)).to_dict().items()
    status, output, _ = command("explain", "--json", STORED / "report-1.jsonl")
    causes = {finding["cause"] for finding in json.loads(output)["findings"]}
    assert (status, causes) == (0, {"bad-sample", "native-crash-on-sample"})


def test_a_stored_report_replays_with_its_random_state():
    shutil.copy(STORED / "train.py", "train.py")
    error = json.loads((STORED / "report-1.jsonl").read_text().splitlines()[0])["evidence"]["error"]
    status, output, _ = command("replay", STORED / "report-1.jsonl", "train.py")
    assert (status, output) == (1, f"The fault came back: ValueError: {error['message']}\n")


def test_a_stored_scan_opens_whole():
    status, output, _ = command("explain", "--json", STORED / "scan-1.json")
    assert status == 0
    assert json.loads((STORED / "scan-1.json").read_text()).items() <= json.loads(output).items()
    assert "Found 3 bad samples in 24 samples" in command("explain", STORED / "scan-1.json")[1]
