"""Verdicts on written logs, on what plain PyTorch really prints, and on messy copies of both."""

import fcntl
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
from logs import examples, faults
from logs.examples import PROGRESS, TOKENIZERS, WATCHDOG, caught, killed_by
from logs.excerpts import EXCERPTS, SHORT
from logs.mess import messy

from steadyloader.commands.explain import sieve, source, verdict
from steadyloader.report.catalogue import CAUSES

# The causes that each real failure must be given, from the first on, and the first one's confidence.
REAL = {
    "healthy": "",
    "mistake_in_the_model": "",
    "segfault_on_sample": "possible native-crash-on-sample",
    "abort_on_sample": "possible native-crash-on-sample",
    "crash_after_fork": "possible fork-native-crash",
    "killed_worker": "possible host-oom memory-growth external-signal",
    "hang_with_timeout": "possible hang-on-sample",
    "lock_held_at_fork": "possible fork-deadlock hang-on-sample",
    "unpicklable_sample": "proved unpicklable-batch",
    "odd_shape": "proved collate-mismatch",
    "odd_shape_without_workers": "proved collate-mismatch",
    "collate_mistake": "likely collate-failure",
    "init_mistake": "likely worker-init-failure",
    "wrong_folder": "possible every-sample-fails",
    "one_bad_label": "likely bad-sample",
    "damaged_image": "proved bad-sample",
    "retry_recursion": "proved retry-recursion",
    "shared_archive": "possible shared-handle",
    "kept_batches": "proved fd-exhausted",
    "small_shm": "proved shm-exhausted",
    "truncated_mmap": "possible shm-exhausted mapped-file-truncated",
    "inherited_iterator": "proved inherited-iterator",
    "lambda_under_spawn": "proved spawn-unpicklable",
    "class_unknown_to_spawn": "proved spawn-main-import",
    "trainer_segfault": "likely trainer-crash",
    "crash_on_one_of_two_ranks": "possible native-crash-on-sample",
}
EXAMPLES = examples.EXAMPLES | EXCERPTS
NEVER_FIRST_IN_A_LOG = {
    "step-failed",
    "repeated-order",
    "loading-changes-dataset",
    "resume-differs",
    "autoscale-differs",
    "unsharded-stream",
    "stale-dataset",
    "duplicate-rng",
    "lock-abandoned",
    "slow-sample",
    "rank-desync",
    "state-lost",
    "stream-diverged",
    "clean-start-differs",
}
SEEDS = 20


def explain(data):
    stream = io.BufferedReader(io.BytesIO(data if isinstance(data, bytes) else data.encode()))
    return verdict.explain(sieve.sift(source.Text(stream).chunks()))


def answer(data):
    return [(finding.cause, finding.confidence) for finding in explain(data).findings]


def assert_mess_changes_nothing(name, text):
    expected = answer(text)
    for seed in range(SEEDS):
        assert answer(messy(text, f"{name}{seed}")) == expected, seed


@pytest.fixture(scope="module")
def real_logs(tmp_path_factory):
    """Made once for all of xdist's workers, whose own folders lie in the run's."""
    own = tmp_path_factory.getbasetemp()
    run_folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with open(run_folder / "real.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (run_folder / "real").exists():
            made = tmp_path_factory.mktemp("faults")
            subprocess.run([sys.executable, faults.__file__], cwd=made, stdin=subprocess.DEVNULL, check=True)
            made.rename(run_folder / "real")
    return run_folder / "real"


@pytest.mark.parametrize("name", faults.CASES)
def test_real_output(name, real_logs):
    text = Path(real_logs, f"{name}.log").read_text()
    if faults.CANNOT_RUN_HERE in text:
        pytest.skip("needs a mount namespace")
    found, expected = answer(text), REAL[name].split()
    summary = [found[0][1], *(cause for cause, _ in found)] if found else []
    assert summary[: len(expected) or None] == expected, text
    assert_mess_changes_nothing(name, text)


@pytest.mark.parametrize("name", EXAMPLES)
def test_written_example(name):
    cause, confidence, text = EXAMPLES[name]
    found = answer(text)
    assert found[:1] == ([(cause, confidence)] if cause else [])
    assert_mess_changes_nothing(name, text)


@pytest.mark.parametrize("text", SHORT, ids=range(len(SHORT)))
def test_an_excerpt_wrapped_anywhere(text):
    for at in range(len(text)):
        assert [cause for cause, _ in answer(f"{text[:at]}\n{text[at:]}")[:1]] == [SHORT[text]], at


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mappings", "vm.max_map_count"),
        ("past the end", "`__len__`"),
        ("hidden error", "could not rebuild"),
        ("no columns", "remove_unused_columns"),
        ("nothing read", "cv2.imread"),
        ("expanded", "contiguous"),
        ("old next", "next(iter(loader))"),
        ("images", "ToTensor"),
    ],
)
def test_the_advice_is_for_this_log(name, words):
    best = explain(EXAMPLES[name].text).findings[0]
    assert words in best.summary + best.fix


@pytest.mark.parametrize("name", ["truncated image", "sizes", "windows", "sampler", "no samples", "expanded"])
def test_a_paste_that_stops_anywhere_inside_the_loader_has_a_finding(name):
    lines = EXAMPLES[name].text.splitlines(keepends=True)
    first = next(number for number, line in enumerate(lines, 1) if "dataloader.py" in line)
    for length in range(first, len(lines) + 1):
        assert answer("".join(lines[:length])), length


def test_every_cause_has_an_example():
    assert {example.cause for example in EXAMPLES.values()} - {None} == set(CAUSES) - NEVER_FIRST_IN_A_LOG


@pytest.mark.parametrize("words", ["Segmentation fault", "Killed", "Bus error", "Aborted", "Terminated"])
def test_a_bare_signal_gives_several_guesses(words):
    found = answer(killed_by(words))
    assert len(found) > 1 and {confidence for _, confidence in found} == {"possible"}


@pytest.mark.parametrize(
    ("name", "bystander"),
    [
        ("windows", "EOFError"),
        ("ancdata", "Pin memory thread exited"),
        ("segfault raised in the model", "_error_if_any_worker_fails"),
        ("worker killed", "Watchdog"),
        ("paging file", "BrokenPipeError"),
    ],
)
def test_bystanders_are_set_apart(name, bystander):
    explanation = explain(EXAMPLES[name].text)
    assert any(bystander in line.text for line, _ in explanation.bystanders)
    assert not any(bystander in line.text for finding in explanation.findings for line in finding.lines)


def test_a_fork_warning_does_not_outrank_a_real_error():
    assert answer(TOKENIZERS + EXAMPLES["sizes"].text + WATCHDOG) == [("collate-mismatch", "proved")]


def test_a_collectives_timeout_is_followed_by_what_may_have_kept_the_other_rank():
    causes = [cause for cause, _ in answer(EXAMPLES["watchdog"].text)]
    assert causes == ["collective-timeout", "rank-desync", "hang-on-sample", "fork-deadlock"]


def test_a_harmless_assertion_does_not_hide_a_death():
    causes = dict(answer(EXAMPLES["test"].text + killed_by("Killed")))
    assert {"inherited-iterator", "host-oom"} <= set(causes)


def test_the_swallowed_error_is_quoted(real_logs):
    (finding,) = explain(Path(real_logs, "retry_recursion.log").read_bytes()).findings
    assert any("lables" in line.text and "AttributeError" in line.text for line in finding.lines)


def test_a_log_pasted_twice_is_not_several_workers():
    text = EXAMPLES["lone segfault"].text
    assert answer(text * 2) == answer(text)


@pytest.mark.parametrize("name", ["sizes", "ancdata", "windows", "lone segfault", "truncated image"])
def test_a_log_that_lost_its_line_breaks(name):
    text = EXAMPLES[name].text
    assert answer(text.replace("\n", " ")) == answer(text)


def test_two_ranks_writing_at_once():
    text = caught("OSError: image file is truncated (9 bytes not processed)")
    both = "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines() for rank in (0, 1))
    assert answer(both) == [("bad-sample", "proved")]


def test_each_example_is_found_in_the_middle_of_a_long_log(monkeypatch):
    monkeypatch.setattr(sieve, "_BLOCK", 4096)
    monkeypatch.setattr(sieve, "_HEAD_BLOCKS", 1)
    monkeypatch.setattr(sieve, "_TAIL_BLOCKS", 1)
    filler = ("saved the torch model " + "." * 200 + "\n") * 100
    for name, (cause, confidence, text) in EXAMPLES.items():
        if cause:
            assert answer(f"{filler}{text}\n{filler}")[:1] == [(cause, confidence)], name


def test_line_numbers_survive_the_sieve():
    noise = PROGRESS * 20_000
    text = f"{noise}RuntimeError: received 0 items of ancdata\n{noise}"
    assert sum(len(excerpt.text) for excerpt in sieve.sift([text])) < len(text) / 4
    (finding,) = explain(text).findings
    assert finding.lines == [(80_001, "RuntimeError: received 0 items of ancdata")]


def test_one_enormous_line():
    noise = "step 1 loss 0.5 " * 200_000
    (finding,) = explain(f"{noise}RuntimeError: received 0 items of ancdata {noise}").findings
    ((number, text),) = finding.lines
    assert number == 1 and "ancdata" in text and len(text) < 300
