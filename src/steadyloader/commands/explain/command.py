"""Tell a log from a report or a scan's result, and print what it shows."""

from __future__ import annotations

import io
import json
import os
import re
import signal
import stat
import sys

from ...report import markdown, summary
from ...report.reading import BadReport, Reading, parse, read_incidents
from ...report.redaction import printable
from . import rendering, scans, sieve, verdict
from .source import NotText, Text

_STANDARD_INPUT = "standard input"


def explain(path: str, form: str) -> int:
    """Print what a file or folder shows, and return the exit status. `form` is text, json or markdown."""
    name = _STANDARD_INPUT if path == "-" else path
    try:
        output = _explain(path, name, form)
    except NotText as error:
        return _refuse(f"{name} {error}")
    except BadReport as error:
        return _refuse(str(error))
    except OSError as error:
        return _refuse(f"cannot read {error.filename or name}: {error.strerror or error}")
    except KeyboardInterrupt:
        return 130
    _print(output)
    return 0


def _explain(path: str, name: str, form: str) -> str:
    if path != "-" and os.path.isdir(path):
        return _explain_reports(read_incidents(path), name, form)
    with _standard_input() if path == "-" else open(path, "rb") as stream:
        text = Text(stream)
        if scans.is_in(text.opening):
            return scans.render("".join(text.chunks()), name, form)
        if _is_report(text.opening):
            return _explain_reports(Reading([(name, text.lines())]), name, form)
        return _explain_log(text, name, form)


def _standard_input() -> io.BufferedReader:
    if os.isatty(0):
        print("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
    elif stat.S_ISFIFO(os.fstat(0).st_mode):
        signal.signal(signal.SIGINT, _read_on)
    return open(0, "rb", closefd=False)


def _read_on(*_: object) -> None:
    """Ignore a first Ctrl-C. It reaches the whole pipeline, and the job's traceback is still to come."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print("\nReading the rest of the log; press Ctrl-C again to stop.", file=sys.stderr)


def _is_report(opening: str) -> bool:
    # A report that cannot be read must be refused, not pass for a log with nothing in it.
    looks_so = re.match(r'[\s\[]*\{\s*"format":[^,]{1,20},\s*"cause"', opening)
    return bool(looks_so) or any(map(parse, opening.strip().split("\n", 3)[:3]))


def _explain_log(text: Text, name: str, form: str) -> str:
    excerpts = sieve.sift(text.chunks())
    if scans.is_in(excerpts[-1].text):  # it follows more of the job's output than the opening holds
        return scans.render(excerpts[-1].text, name, form)
    explanation = verdict.explain(excerpts)
    if form == "json":
        return json.dumps(rendering.as_json(explanation), indent=2)
    if form == "markdown":
        return rendering.as_markdown(explanation)
    return rendering.as_text(explanation)


def _explain_reports(reading: Reading, name: str, form: str) -> str:
    found = summary.summarise(reading)
    if not found.incidents:
        if found.damaged_count:
            hint = "its lines are torn, or are not one record each as steadyloader writes them"
        else:
            hint = "a folder should hold steadyloader's *.jsonl reports"
        raise BadReport(f"{name} holds no incident: {hint}")
    if form == "json":
        return json.dumps(summary.as_json(found), indent=2)
    if form == "markdown":
        return markdown.bug_report(found)
    return summary.as_text(found)


def _refuse(problem: str) -> int:
    print(printable(f"steadyloader explain: {problem}"), file=sys.stderr)
    return 2


def _print(output: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(output, flush=True)
    except BrokenPipeError:
        # The reader has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
