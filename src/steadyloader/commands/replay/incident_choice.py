"""In the command: choose the incident to replay, from some reports."""

from __future__ import annotations

import os
import re

from ...report import batch_records
from ...report.incident import Incident
from ...report.reading import BadReport, read_incidents
from ...report.text import sample_choice


def choose_incident(report: str, index: str | None) -> tuple[Incident, int]:
    """Return the incident to replay, and how many other samples there are.

    It is the last error that was raised, at a sample or in a step, or else the first bad sample.
    """
    chosen = without_sample = None
    indices = set()
    for incident, _, _ in read_incidents(report):
        if has_batches(incident) and index is None:
            chosen = incident
        elif not incident.sample:
            without_sample = incident
        else:
            name = sample_choice(incident.sample)
            indices.add(name)
            if index in (None, name) and (chosen is None or _weight(incident) > min(_weight(chosen), 1)):
                chosen = incident
    if chosen:
        return chosen, len(indices) - 1
    if indices:
        known = ", ".join(sorted(indices)[:20])
        raise BadReport(
            f"{report} has no incident on sample {index}; it has {known}. Any sample loads without a report"
        )
    if index is not None and (without_sample or batch_records.files_at(report)):
        return unreported(index), 0
    if batch_records.files_at(report) and (os.path.isdir(report) or not without_sample):
        raise BadReport(f"{report} has a record of batches, and no failure: say which batch, with --batch N")
    if without_sample:
        cause = without_sample.cause
        raise BadReport(f"no incident in {report} blames a sample; the last one's cause is {cause}")
    raise BadReport(f"{report} holds no incident; give a .jsonl file that steadyloader wrote, or its folder")


def _weight(incident: Incident) -> int:
    return {"raised": 2, "skipped": 1, "replaced": 1}.get(incident.action, 0)


def has_batches(incident: Incident) -> bool:
    return "record" in (incident.replay or {})


def unreported(index: str) -> Incident:
    """Return a stand-in for the incident of a sample that no report names. It has no loader."""
    if re.fullmatch(r"-\d+", index):
        raise BadReport(f"--sample takes an index from 0, as reports show it, not {index}")
    key: int | str = int(index) if index.isdecimal() else index
    return Incident(
        "unknown", "possible", "raised", {"index": key, "sampler_index": key}, summary=f"sample {key!r}"
    )
