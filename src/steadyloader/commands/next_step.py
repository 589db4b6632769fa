"""Store the result of a scan or a replay, and give the command that trains without what it found."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..report import job_command, shell
from ..report.redaction import printable


def how_to_exclude(
    samples: Sequence[Mapping[str, Any]],
    result: Mapping[str, Any],
    folder: str | None,
    command: Sequence[str],
) -> str | None:
    """Return the line that says how to train without the `samples` that a result lists, if there is a way."""
    if all("position" in sample for sample in samples):  # a stream cannot step over an item
        return None
    is_a_callable = ":" in command[0] and not os.path.exists(command[0])
    target = ["train.py"] if is_a_callable else job_command.redacted(command)
    name = "scan" if result["kind"] == "scan" else "replay"
    path, title = folder and _store(result, folder, name), "To train without them"
    if not path:
        path, title = f"{name}.json", f"{title}, save the result of `{name} --json` as {name}.json, and then"
    return printable(f"{title}: steadyloader run {shell.join(['--exclude', path, *target])}")


def _store(result: Mapping[str, Any], folder: str, name: str) -> str | None:
    try:
        os.makedirs(folder, exist_ok=True)
        fd, path = tempfile.mkstemp(".json", time.strftime(f"{name}-%Y%m%d-%H%M%S-"), folder)
        with open(fd, "w") as file:
            json.dump(result, file)
    except OSError:
        return None
    return path
