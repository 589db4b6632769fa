"""The verdict on a dataset that retries by calling itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..forensics.evidence import Caught, Frame
from ..report.text import error_line, size_text
from .finding import Finding


def as_recursion(finding: Finding, cycle: Sequence[Frame], swallowed: Caught | None, ending: str) -> Finding:
    """Return the finding as one of endless retries.

    The swallowed error leads: the way it ended, `ending`, is only a consequence.
    """
    evidence: dict[str, Any] = {
        key: finding.evidence[key] for key in ("stage", "peak_memory") if key in finding.evidence
    }
    peak = (
        f", and the process peaked at {size_text(evidence['peak_memory'])}"
        if "peak_memory" in evidence
        else ""
    )
    evidence["notes"] = [f"{ending}. Memory is ruled out: the kernel killed nothing for lack of it{peak}."]
    evidence["cycle"] = [frame._asdict() for frame in cycle[:6]]
    if swallowed is None:
        summary = "The dataset calls itself for another sample without end; no swallowed error was seen"
        advice = "Find why every sample is turned down, and put a bound on the retries."
        return dataclasses.replace(
            finding,
            cause="retry-recursion",
            confidence="likely",
            summary=summary,
            evidence=evidence,
            advice=advice,
        )
    evidence |= swallowed.as_evidence()
    summary = f"{error_line(evidence['error'])}: the dataset swallows this and calls itself without end"
    return dataclasses.replace(
        finding, cause="retry-recursion", confidence="proved", summary=summary, evidence=evidence
    )
