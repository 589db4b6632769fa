"""The command itself: its inputs, its three forms of output, and our own reports."""

import argparse
import gzip
import json
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from logs.examples import EXAMPLES, caught
from logs.excerpts import EXCERPTS
from support import STORED, Noisy, segfault

from steadyloader import DataLoader
from steadyloader.cli import explain as command

HOSTILE = "``` </details> <img src=x> | @someone #12 \x1b[2J\u202e"


@pytest.fixture
def explain(capsys):
    def call(*words):
        parser = argparse.ArgumentParser()
        command.add_to(parser.add_subparsers())
        arguments = parser.parse_args(["explain", *words])
        status = arguments.execute(arguments)
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return call


def save(content, name="job.log"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def incident(index=13, rank=0, **fields):
    record = {"format": 1, "cause": "bad-sample", "confidence": "proved", "action": "skipped"}
    environment = {"rank": rank, "world_size": 4, "host": "node1", "versions": {"torch": "2.4.0"}}
    return json.dumps({**record, "sample": {"index": index}, "environment": environment, **fields}) + "\n"


def outside_fences(markdown):
    return re.sub(r"(?ms)^(`{3,})text\n.*?^\1$", "", markdown)


def test_text_has_the_lines_the_fix_the_wrong_advice_and_the_next_command(explain):
    status, output = explain(save(EXAMPLES["ancdata"].text))
    assert status == 0 and "[fd-exhausted, proved]" in output.splitlines()[0]
    for part in ("5: RuntimeError: received 0 items", "ulimit -n", "file_system", "steadyloader doctor"):
        assert part in output
    assert "Pin memory thread" in output.partition("Not the cause")[2]


def test_an_unrelated_error_is_shown_but_not_diagnosed(explain):
    name = save(EXAMPLES["checkpoint"].text)
    assert json.loads(explain(name, "--json")[1])["findings"] == []
    status, output = explain(name)
    assert status == 0 and "No sign" in output and "Can't get attribute" in output


def test_an_unknown_error_is_placed(explain):
    name = save(caught("birds.errors.MoultError: no feathers"))
    for form in ([], ["--markdown"]):
        output = explain(name, *form)[1]
        assert "in worker 0, while loading a sample" in output and "MoultError: no feathers" in output
    found = json.loads(explain(save(EXCERPTS["sampler"].text), "--json")[1])["traceback"]
    assert (found["stage"], found["in_worker"], found["worker"]) == ("sampler", False, None)
    assert found["error"]["text"] == "ZeroDivisionError: division by zero"


def test_workers_that_a_launcher_stopped_are_not_blamed(explain):
    output = explain(save(EXAMPLES["gpu memory"].text))[1]
    assert "No sign" not in output and "failed elsewhere" in output and "CUDA out of memory" in output


def test_standard_input_needs_neither_torch_nor_linux():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'numpy', 'resource', 'fcntl', 'ctypes']));"
        "from steadyloader.cli.main import main; main()"
    )
    for content in (EXAMPLES["truncated image"].text, incident()):
        done = subprocess.run(
            [sys.executable, "-c", program, "explain", "-", "--json"],
            input=gzip.compress(content.encode("utf-16")),
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["findings"][0]["cause"] == "bad-sample"


def test_ctrl_c_in_a_pipeline_still_gives_an_answer():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "steadyloader", "explain", "-"], **pipes) as process:
        process.stdin.write(b"step\n" * 400_000)  # more than a pipe holds, so it has started to read
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(EXAMPLES["ctrl-c in a wait"].text.encode())
    assert process.returncode == 0 and b"fork-deadlock" in output


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b" \n\r\n", "is empty"),
        (b"\xff\xfe", "is empty"),
        (gzip.compress(b""), "is empty"),
        (random.Random(0).randbytes(5000), "is binary"),
        (bytes(200_000), "is binary"),
        (b"\x7fELF\2\1\1" + bytes(9) + b"\3\0>\0\1\0\0\0", "is binary"),
        ("╭── Traceback (most recent call last)".encode("utf-16-le"), "is binary"),
        (b"\x1f\x8b not really", "damaged gzip"),
        (incident()[:-20].encode(), "no incident"),
        (json.dumps([json.loads(incident())], indent=2).encode(), "one record each"),
        (incident(format=2).encode(), "newer steadyloader"),
    ],
    ids=range(12),
)
def test_input_that_is_no_log(explain, content, complaint):
    status, output = explain(save(content))
    assert status == 2 and complaint in output and output.count("\n") == 1


def test_a_missing_file_and_an_empty_folder(explain):
    assert explain("gone.log") == (
        2,
        "steadyloader explain: cannot read gone.log: No such file or directory\n",
    )
    status, output = explain(".")
    assert status == 2 and "no incident" in output


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: gzip.compress(data)[:-8],
        lambda data: bytes(100_000) + data,
        lambda data: b"\0" + data,
        lambda data: b"caf\xe9\n" + data,
    ],
    ids=["gzip cut short", "rotated", "cut after a crash notice", "latin-1"],
)
def test_damaged_logs_are_still_read(explain, damage):
    assert "[fd-exhausted, proved]" in explain(save(damage(EXAMPLES["ancdata"].text.encode())))[1]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("given", ["reports", "reports/0.jsonl"])
def test_a_long_report_is_read_however_it_was_saved(explain, given, encoding, newline):
    text = "".join(map(incident, range(1000)))
    save(text, "reports/0.jsonl")
    expected = explain(given)
    save(text.replace("\n", newline).encode(encoding), "reports/0.jsonl")
    assert explain(given) == expected and "1,000 incidents" in expected[1]


@pytest.mark.parametrize("form", [[], ["--json"], ["--markdown"]])
def test_quoted_lines_are_safe(explain, form):
    error = f"OSError: cannot identify image file https://kim:hunter2pw@store/a.jpg?sig=abc123 {HOSTILE}"
    _, output = explain(save(caught(error)), *form)
    assert "store/a.jpg" in output and not re.search("hunter2pw|abc123|\x1b|\u202e", output)
    if form == ["--markdown"]:
        assert "@someone" in output and not re.search("@someone|<img|```", outside_fences(output))


def test_reports_are_summarised_across_ranks(explain):
    for rank in range(3):
        save("".join(incident(index, rank) for index in range(rank, 3000, 3)), f"reports/{rank}.jsonl")
    fatal = incident(None, 3, cause="host-oom", action="raised", confidence="likely")
    save(fatal + incident()[:40], "reports/3.jsonl")
    first, second = json.loads(explain("reports", "--json")[1])["findings"]
    assert (first["cause"], first["confidence"], first["ranks"]) == ("host-oom", "likely", [3])
    assert (second["count"], second["sample_count"], second["ranks"]) == (3000, 3000, [0, 1, 2])
    status, output = explain("reports")
    assert status == 0 and "3,001 incidents in 4 files, from 4 ranks" in output
    assert "3.jsonl:2" in output and "2,988 more" in output and output.count("\n") < 40


@pytest.mark.parametrize("form", [[], ["--json"], ["--markdown"]])
@pytest.mark.parametrize(
    "fields",
    [
        {"cause": "cosmic-ray", "action": "ducked", "novelty": [1]},
        {"evidence": {"python_stack": [1, {"file": None}], "native_stack": "lost", "error": 3}},
        {"sample": {"index": ["a", 1]}, "environment": {"world_size": "many", "rank": []}, "tested": [None]},
        {"summary": "x" * 100_000, "tested": ["again"] * 5000},
    ],
    ids=["future", "odd evidence", "odd values", "huge"],
)
def test_reports_of_other_shapes(explain, fields, form):
    status, output = explain(save(incident(**fields) + incident()), *form)
    assert status == 0 and fields.get("cause", "bad-sample") in output
    assert form == ["--json"] or len(output) < 5000


def test_the_users_text_stays_text_in_a_bug_report(explain):
    stack = [
        {"file": HOSTILE, "line": 1, "function": HOSTILE, "locals": {"path": HOSTILE, "token": "s3cr3t"}}
    ]
    record = incident(
        HOSTILE,
        cause=HOSTILE,
        summary=f"\n```\n{HOSTILE}",
        tested=[HOSTILE],
        evidence={"python_stack": stack},
    )
    _, output = explain(save(record), "--markdown")
    assert "@someone" in output and not re.search("s3cr3t|\x1b|\u202e", output)
    assert not re.search("@someone|<img|```", outside_fences(output))


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_bug_report_from_a_real_crash(explain):
    list(DataLoader(Noisy(faults={5: segfault}), batch_size=4, num_workers=1, on_bad_sample="skip"))
    _, output = explain("steadyloader-reports", "--markdown")
    for part in ("`native-crash-on-sample`", "fails again", "in segfault", "Native stack", "torch: 2."):
        assert part in output


@pytest.mark.parametrize("template", ["%s", "```json\n%s\n```\n", "the job's {own} output\n%s\n"])
def test_a_scans_result_as_people_pass_it_on(explain, template):
    stored = STORED / "scan-1.json"
    Path("scan.txt").write_text(
        template % json.dumps(json.loads(stored.read_text()), indent=2, sort_keys=True)
    )
    assert explain("scan.txt") == explain(str(stored))
    assert "Found 3 bad samples" in explain("scan.txt")[1]


@pytest.mark.parametrize("first", ["format", "kind", "clean", "loaders", "reports", "unfinished"])
@pytest.mark.parametrize("before", ["", "step 1 loss 0.5\n" * 9000], ids=["alone", "after much output"])
def test_a_long_scans_result_with_any_key_first(explain, first, before):
    stored = json.loads((STORED / "scan-1.json").read_text())
    stored["loaders"] *= 40
    reordered = {first: stored[first]} | dict(reversed(stored.items()))
    assert explain(save(before + json.dumps(reordered))) == explain(save(json.dumps(stored), "scan.json"))


def test_a_scans_result_that_was_cut_short_is_not_a_healthy_log(explain):
    stored = json.loads((STORED / "scan-1.json").read_text())
    status, output = explain(save(json.dumps({"loaders": stored["loaders"]} | stored)[:600]))
    assert status == 2 and "damaged" in output


def test_samples_of_different_loaders_are_listed_apart(explain):
    train, valid = ({"number": n, "dataset": "Birds", "built_at": "/job/data.py:9"} for n in (1, 2))
    name = save(incident(5, loader=train) + incident(7, loader=valid) + incident(9, rank=1, loader=train))
    for form in ([], ["--markdown"]):
        output = explain(name, *form)[1]
        assert "5, 9 of loader 1: Birds" in output and "7 of loader 2: Birds" in output
    (finding,) = json.loads(explain(name, "--json")[1])["findings"]
    assert [(part["number"], part["samples"]) for part in finding["samples_by_loader"]] == [
        (1, [5, 9]),
        (2, [7]),
    ]
    assert finding["samples"] == [5, 7, 9]


@pytest.mark.parametrize(
    "text", ["Killed", "Killed\n", "$ python train.py\nKilled\n$ ", "[1]+  Killed  python a.py"]
)
def test_a_lone_kill_may_come_from_outside(explain, text):
    findings = json.loads(explain(save(text), "--json")[1])["findings"]
    assert {("host-oom", "possible"), ("external-signal", "possible")} <= {
        (finding["cause"], finding["confidence"]) for finding in findings
    }
