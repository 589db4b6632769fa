"""Reports as a bug report to paste. All that came from the user is inside code fences."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

from .catalogue import CAUSES
from .incident import Incident
from .summary import MOST_SHOWN, Group, Summary, bounded, details, overview, tally

_STACKS = ("python_stack", "native_stack")
_PRIVATE = ("host", "pid", "job")


def fenced(text: str) -> str:
    """Put text in a Markdown code fence.

    Nothing in a fence is markup, a link or a mention, and no run of backticks inside can close it.
    """
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def bug_report(summary: Summary) -> str:
    blocks = ["## Data loader failure, as steadyloader reported it", _block(overview(summary))]
    groups = summary.groups[:MOST_SHOWN]
    for number, group in enumerate(groups, 1):
        blocks += _section(number, group)
    if groups:
        blocks += _titled("### Environment", list(_settings(groups[0].incident.environment)))
    return "\n\n".join(blocks)


def _section(number: int, group: Group) -> list[str]:
    incident = group.incident
    title = f"`{incident.cause}`" if incident.cause in CAUSES else "Another cause"
    rest = {key: value for key, value in incident.evidence.items() if key not in _STACKS}
    verdict = details(dataclasses.replace(incident, evidence=rest, tested=[])).split("\n")
    verdict += [f"  {label:9} {text}" for label, text in tally(group) if label != "report"]
    return [
        f"### {number}. {title}",
        _block(verdict),
        *_titled("**Experiments**", list(map(str, incident.tested))),
        *_titled("**Python stack**, innermost first", _stack(incident, "python_stack")),
        *_titled("**Native stack**, innermost first", _stack(incident, "native_stack")),
        *_titled("**Loader**", list(_settings(incident.loader))),
    ]


def _stack(incident: Incident, key: str) -> list[str]:
    frames = incident.evidence.get(key)
    return [line for frame in frames for line in _frame(frame)] if isinstance(frames, list) else []


def _frame(frame: Any) -> Iterator[str]:
    if not isinstance(frame, dict):
        yield str(frame)
    elif "file" in frame:
        yield f"{frame['file']}:{frame.get('line')} in {frame.get('function')}"
        if isinstance(variables := frame.get("locals"), dict):
            yield from (f"    {name} = {value}" for name, value in variables.items())
    else:
        library = os.path.basename(str(frame.get("library") or "no library"))
        yield f"{library}  {frame.get('function') or frame.get('address')}"


def _settings(record: dict[str, Any]) -> Iterator[str]:
    for name, value in record.items():
        if name in _PRIVATE or value in (None, "", [], {}):
            continue
        if isinstance(value, dict):
            yield f"{name}:"
            yield from (f"  {key}: {item}" for key, item in value.items())
        else:
            yield f"{name}: {', '.join(map(str, value)) if isinstance(value, list) else value}"


def _titled(title: str, lines: list[str]) -> list[str]:
    return [title, _block(lines)] if lines else []


def _block(lines: list[str]) -> str:
    return fenced("\n".join(bounded(lines)))
