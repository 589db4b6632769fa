"""By default a report shows, of the local variables, only numbers and the names of files and records."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
from support import command, error, raised_by, reports, run_script, segfault, write_script
from torch.utils.data import IterableDataset

from steadyloader import DataLoader

pytestmark = pytest.mark.usefixtures("_no_clean_probe")
PRIVATE = "".join(reversed("x9etavirp"))  # so that no source line has it


def hang():
    time.sleep(60)


class Notes:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            self.read(
                f"notes/{index}.txt",
                f"fetch -u me:{PRIVATE} {index}.txt",
                f"http://localhost/hooks/{PRIVATE}",
                {"patient": PRIVATE, "scan": "scans/2.dcm"},
                [PRIVATE] * 3,
                index,
            )
        return index

    def read(self, path, line, hook, record, words, number):
        self.fault()


def locals_in(evidence, function):
    return next(frame["locals"] for frame in evidence["python_stack"] if frame["function"] == function)


FAILURES = pytest.mark.parametrize(("fault", "workers"), [(error, 0), (error, 1), (segfault, 1), (hang, 1)])


def failure(fault, workers, **options):
    timeout = 1 if fault is hang else None
    return raised_by(DataLoader(Notes(fault), num_workers=workers, sample_timeout=timeout, **options))


@FAILURES
def test_only_numbers_and_files_are_shown(fault, workers, caplog):
    incident, text = failure(fault, workers)
    assert locals_in(incident.evidence, "read") == {
        "path": "'notes/2.txt'",
        "record['scan']": "'scans/2.dcm'",
        "number": "2",
        "line": "<str of 27>",
        "hook": "<str of 32>",
        "record": "<dict of 2>",
        "words": "<list of 3>",
        "self": "<Notes>",
    }
    assert PRIVATE not in text + str(incident) + caplog.text + json.dumps(reports())


@FAILURES
def test_the_keyword_shows_the_values(fault, workers):
    shown = locals_in(failure(fault, workers, show_locals=True)[0].evidence, "read")
    assert shown["line"] == repr(f"fetch -u me:{PRIVATE} 2.txt") and PRIVATE in shown["record"]


def test_a_string_is_shown_if_it_is_the_samples_key_or_a_file_on_disk():
    Path("scan 7").touch()

    class ByName:
        def __getitem__(self, key):
            return self.read(key, "scan 7", "scan 8", np.zeros((2, 3)))

        def read(self, key, found, other, pixels):
            raise ValueError

    incident, _ = raised_by(DataLoader(ByName(), sampler=["case seven"]))
    assert locals_in(incident.evidence, "read") == {
        "key": "'case seven'",
        "found": "'scan 7'",
        "other": "<str of 6>",
        "pixels": "<ndarray of 2x3>",
        "self": "<ByName>",
    }


class Stream(IterableDataset):
    def __init__(self, fault, **held):
        self.fault, self.held = fault, held

    def __iter__(self):
        yield self.decode(**self.held)

    def decode(self, **held):
        self.fault()


class NamedStream(Stream):
    def decode(self, shard, key):
        self.fault()


@pytest.mark.parametrize("fault", [error, segfault])
@pytest.mark.parametrize(
    ("kind", "held", "item"),
    [
        (NamedStream, {"shard": "2.tar", "key": PRIVATE}, {"shard": "2.tar"}),
        (Stream, {"__url__": f"pipe:get {PRIVATE}", "__key__": "item7"}, {"key": "item7"}),
    ],
)
def test_the_item_in_hand_is_named_only_by_names(kind, held, item, fault):
    incident, text = raised_by(DataLoader(kind(fault, **held), num_workers=1))
    assert incident.evidence["item"] == item and PRIVATE not in text + json.dumps(reports())


SCRIPT = """
    import steadyloader, support

    class Notes:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            path, note = f"{index}.txt", "x9etavirp"[::-1]
            return support.FAULT() if index == 2 else index

    list(steadyloader.DataLoader(Notes(), ARGUMENTS))
"""


@pytest.mark.parametrize(
    ("flags", "arguments", "is_shown"),
    [([], "", False), (["--show-locals"], "", True), ([], "show_locals=True", True),
     (["--show-locals"], "show_locals=False", False)],
)  # fmt: skip
def test_a_crash_of_the_trainer(flags, arguments, is_shown):
    status, output = run_script(SCRIPT.replace("FAULT", "segfault").replace("ARGUMENTS", arguments), *flags)
    assert status == 139 and "path='2.txt'" in output
    assert (PRIVATE in output, PRIVATE in json.dumps(reports())) == (is_shown, is_shown)


@pytest.mark.parametrize("value", ["0", "1"])
def test_a_crash_before_any_loader_goes_by_the_variable(value):
    script = "import ctypes\ndef step(note): ctypes.string_at(0)\nstep('x9etavirp'[::-1])"
    status, output = run_script(script, env={"STEADYLOADER_SHOW_LOCALS": value})
    assert (status, PRIVATE in output) == (139, value == "1")


@pytest.mark.parametrize("flags", [[], ["--show-locals"]])
def test_a_scan(flags):
    script = write_script(SCRIPT.replace("FAULT", "error").replace("ARGUMENTS", ""))
    status, output, errors = command("scan", *flags, script)
    assert status == 1 and "2.txt" in output
    assert (PRIVATE in output + errors + json.dumps(reports())) == bool(flags)
