"""An explanation as text, JSON and Markdown."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

from ...report.markdown import fenced
from .quoting import Quote
from .verdict import Explanation, Finding, Place

_WIDTH = 98
_NOTHING = "No sign of a data loader's failure in this log."
_ONLY_EFFECTS = "The loader's workers were stopped, but only because the job had failed elsewhere."
_NOTHING_NEXT = "A hang or a kill can leave no trace. If the job did fail, try: steadyloader run train.py"
_UNSETTLED = "The log does not settle the cause. These fit it, best first."
_BYSTANDERS = "Not the cause"


def as_json(explanation: Explanation) -> dict[str, Any]:
    return {
        "findings": [
            {
                "cause": finding.cause,
                "confidence": finding.confidence,
                "summary": finding.summary,
                "reason": finding.reason,
                "lines": [line._asdict() for line in finding.lines],
                "fix": finding.fix,
                "wrong_advice": finding.wrong_advice,
                "next": finding.step.command,
            }
            for finding in explanation.findings
        ],
        "bystanders": [{**line._asdict(), "reason": reason} for line, reason in explanation.bystanders],
        "other_error": explanation.other_error and explanation.other_error._asdict(),
        "traceback": explanation.place and _place_as_json(explanation.place),
    }


def _place_as_json(place: Place) -> dict[str, Any]:
    return {
        "stage": place.stage.label,
        "in_worker": place.in_worker,
        "worker": place.worker,
        "error": place.error and place.error._asdict(),
    }


def as_text(explanation: Explanation) -> str:
    if not explanation.findings:
        return _nothing_as_text(explanation)
    blocks = []
    if _is_unsettled(explanation):
        if place := explanation.place:
            lines = [_in_words(place)]
            if place.error:
                lines.append(f"  {_numbered(place.error)}")
            blocks.append("\n".join(lines))
        blocks.append(_UNSETTLED)
    for rank, (finding, repeated) in enumerate(_with_repeats(explanation), 1):
        lines = [f"{rank}. {finding.summary}  [{finding.cause}, {finding.confidence}]"]
        quotes = ["the same lines"] if repeated else list(map(_numbered, finding.lines))
        lines += _row("log", quotes)
        for label, text in _advice(finding):
            lines += _row(label, textwrap.wrap(text, _WIDTH, break_on_hyphens=False))
        lines += _row("next", [f"{finding.step.command}    # {finding.step.shows}"])
        blocks.append("\n".join(lines))
    if explanation.bystanders:
        pairs = (f"  {_numbered(line)}\n    {reason}" for line, reason in explanation.bystanders)
        blocks.append("\n".join([f"{_BYSTANDERS}:", *pairs]))
    return "\n\n".join(blocks)


def _nothing_as_text(explanation: Explanation) -> str:
    lines = [_ONLY_EFFECTS if explanation.place else _NOTHING]
    if explanation.other_error:
        lines.append(f"Its last error is at line {_numbered(explanation.other_error)}")
    if not explanation.place:
        lines.append(_NOTHING_NEXT)
    return "\n".join(lines)


def as_markdown(explanation: Explanation) -> str:
    blocks = ["## What `steadyloader explain` finds in the log"]
    if not explanation.findings:
        blocks.append(_ONLY_EFFECTS if explanation.place else _NOTHING)
        if explanation.other_error:
            blocks += ["Its last error:", fenced(_numbered(explanation.other_error))]
    elif _is_unsettled(explanation):
        if place := explanation.place:
            blocks.append(_in_words(place))
            if place.error:
                blocks.append(fenced(_numbered(place.error)))
        blocks.append(_UNSETTLED)
    for rank, (finding, repeated) in enumerate(_with_repeats(explanation), 1):
        step = finding.step
        rows = [f"- **{label.capitalize()}:** {_plain(text)}" for label, text in _advice(finding)]
        blocks += [
            f"### {rank}. `{finding.cause}` ({finding.confidence})",
            _plain(finding.summary),
            "The same lines support it." if repeated else fenced("\n".join(map(_numbered, finding.lines))),
            "\n".join([*rows, f"- **Next:** `{step.command}` ({step.shows})"]),
        ]
    if explanation.bystanders:
        blocks.append(f"### {_BYSTANDERS}")
        blocks += [f"{reason}\n\n{fenced(_numbered(line))}" for line, reason in explanation.bystanders]
    return "\n\n".join(blocks)


def _is_unsettled(explanation: Explanation) -> bool:
    """Say whether even the best finding is only possible."""
    return explanation.findings[0].confidence == "possible"


def _in_words(place: Place) -> str:
    """Say where the error was raised, for a log that does not show why."""
    if not place.in_worker:
        process = ""
    elif place.worker is None:
        process = ", in a worker"
    else:
        process = f", in worker {place.worker}"
    words = f"The traceback passes through torch's loader{process}, while {place.stage.doing}"
    if place.error:
        return f"{words}:"
    return f"{words}. The log stops before the error's own line."


def _with_repeats(explanation: Explanation) -> Iterator[tuple[Finding, bool]]:
    """Yield each finding, and whether it quotes the same lines as the one before it."""
    previous = None
    for finding in explanation.findings:
        yield finding, finding.lines == previous
        previous = finding.lines


def _advice(finding: Finding) -> list[tuple[str, str]]:
    rows = [("why", finding.reason), ("fix", finding.fix), ("beware", finding.wrong_advice)]
    return [(label, text) for label, text in rows if text]


def _plain(text: str) -> str:
    """Escape the underscores of our own prose outside code spans, so that `__names__` do not turn bold."""
    parts = text.split("`")
    parts[::2] = [part.replace("_", r"\_") for part in parts[::2]]
    return "`".join(parts)


def _numbered(line: Quote) -> str:
    return f"{line.number}: {line.text}"


def _row(label: str, texts: list[str]) -> list[str]:
    return [f"  {label if row == 0 else '':9} {text}" for row, text in enumerate(texts)]
