"""Merge what the job's processes found into one result, as plain data. No I/O."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...report.reading import SCAN_FORMAT
from ...report.redaction import environment_secrets, redact
from ..unusual.comparison import Comparison
from . import patterns
from .tally import Oddity, Tally, oddities

FORMAT = SCAN_FORMAT
KIND = "scan"
_SLOWEST = 5


def merged(processes: Sequence[Mapping[str, Any]], unfinished: str | None) -> dict[str, Any]:
    """Return the scan's result, from what each process found.

    `unfinished` says why there may be loaders that the scan never reached.
    """
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    have_ranks = len({process["rank"] for process in processes}) == len(processes)
    for number, process in enumerate(sorted(processes, key=lambda process: process["pid"])):
        for state in process["loaders"]:
            own = None
            if state["share"][1] == 1 and len(processes) > 1:
                own = process["rank"] if have_ranks else number
            key = state["number"], state["dataset"], state["built_at"], state["total"], own
            groups.setdefault(key, []).append(state)
    loaders = [_loader(states, rank=key[-1]) for key, states in sorted(groups.items(), key=lambda g: g[0][0])]
    complete = bool(loaders) and not unfinished and all(loader["complete"] for loader in loaders)
    return {
        "format": FORMAT,
        "kind": KIND,
        "clean": complete and not any(has_faults(loader) or has_leads(loader) for loader in loaders),
        "complete": complete,
        "unfinished": unfinished,
        "loaders": loaders,
        "reports": sorted({state["report"] for states in groups.values() for state in states} - {None}),
    }


def has_faults(loader: Mapping[str, Any]) -> bool:
    return bool(loader["bad_samples"] or loader["problems"])


def has_leads(loader: Mapping[str, Any]) -> bool:
    """Say whether a loader has a warning, or samples that load, but stand out or are not finite."""
    return bool(loader.get("warnings") or loader.get("unusual") or loader["notes"]["non_finite"]["count"])


def findings(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return one finding for each cause, the most frequent first."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for loader in result["loaders"]:
        for entry in (*loader["problems"], *loader["bad_samples"]):
            groups.setdefault(entry["cause"], []).append(entry)
    return [
        {name: group[0][name] for name in ("cause", "confidence", "summary")} | {"count": len(group)}
        for group in sorted(groups.values(), key=len, reverse=True)
    ]


def _loader(states: list[dict[str, Any]], rank: int | None) -> dict[str, Any]:
    first, read = states[0], sum(state["read"] for state in states)
    tally, misfits, comparison = Tally(), Tally(), Comparison()
    for state in states:
        comparison.merge(state["measures"])
        tally.merge(state["forms"])
        misfits.merge(state["misfits"])
    odd = list(oddities(tally.counts, first["stacking"], misfits.counts))
    entries = [entry for state in states for entry in state["bad"]]
    entries += [entry for oddity in odd if oddity.breaks_batches for entry in _misfit_entries(oddity)]
    if any(state["has_misfits"] for state in states) and not entries:
        entries.append(_entry("The samples of a batch differ, and do not stack", None))
    non_finite_count, non_finite = redact(comparison.non_finite(), environment_secrets())
    stopped = _why_incomplete(states, read, is_alone=rank is None)
    slowest = sorted(
        (slow for state in states for slow in state["slowest"]), key=lambda slow: -slow["seconds"]
    )
    bad_samples = sorted(_distinct((entry for entry in entries if entry["sample"]), "sample"), key=_position)
    warnings = [warning for state in states for warning in state["warnings"]]
    if stopped is None and first["total"] == first["inner_size"]:
        warnings += patterns.warnings_about(bad_samples, first["total"])
    tried = next((state for state in states if state["recovery"]), first)
    return {
        **{
            name: first[name]
            for name in ("number", "dataset", "built_at", "role", "size", "inner_size", "split", "total")
        },
        "rank": rank,
        "read": read,
        "complete": stopped is None,
        "stopped": stopped,
        "bad_samples": bad_samples,
        "warnings": _distinct(warnings, "summary"),
        "recovery": tried["recovery"],
        "recovery_note": tried["recovery_note"],
        "problems": _distinct((entry for entry in entries if not entry["sample"]), "summary"),
        "unusual": _unusual(comparison, entries),
        "notes": {
            "incidents": _distinct((note for state in states for note in state["notes"]), "summary"),
            "unusual_shapes": [_shape_note(oddity) for oddity in odd if not oddity.breaks_batches],
            "non_finite": {
                "count": non_finite_count,
                "samples": [entry["sample"] for entry in non_finite],
                "fields": redact(comparison.common_non_finite(), environment_secrets()),
            },
            "slowest": slowest[:_SLOWEST],
        },
    }


def _unusual(comparison: Comparison, bad: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return an entry for each sample that stands out, unless it is known to be bad."""
    known = {json.dumps(entry["sample"], sort_keys=True) for entry in bad}
    found: dict[str, dict[str, Any]] = {}
    for described, reason, *_ in comparison.unusual():
        if (name := json.dumps(described["sample"], sort_keys=True)) not in known:
            found.setdefault(name, described | {"unusual": []})["unusual"].append(reason)
    return list(redact(sorted(found.values(), key=_position), environment_secrets()))


def _why_incomplete(states: list[dict[str, Any]], read: int, is_alone: bool) -> str | None:
    first = states[0]
    if stopped := next((state["stopped"] for state in states if state["stopped"]), None):
        return str(stopped)
    if not all(state["finished"] for state in states):
        return "the scan did not finish"
    if missing := first["share"][1] - len({state["share"][0] for state in states}):
        return f"{missing} of the {first['share'][1]} ranks that share it were not heard from"
    if any(state["may_have_ended_early"] for state in states):
        return "a stream may not go on past a bad item"
    if not read:
        return "it gave no sample"
    if read >= (first["total"] or 0):
        return None
    if first["is_stream"]:  # whose length may count every rank's part
        return "the stream ended short of its length" if is_alone else None
    return "its sampler gave no more, and nothing else tells the keys"


def _entry(summary: str, sample: dict[str, Any] | None) -> dict[str, Any]:
    blank = dict.fromkeys(("signal", "error", "library", "where"))
    entry = {"cause": "collate-mismatch", "confidence": "likely", "sample": sample, "summary": summary}
    return dict(redact(entry | blank | {"files": []}, environment_secrets()))


def _misfit_entries(oddity: Oddity) -> list[dict[str, Any]]:
    if oddity.usual is None:
        return [_entry(f"{oddity.path} has no usual form, and does not stack: {oddity.form}", None)]
    summary = f"{oddity.path} has {oddity.form}, where others have {oddity.usual}"
    entries = [_entry(summary, sample) for sample in oddity.examples]
    if more := oddity.samples - len(oddity.examples):
        entries.append(_entry(f"In {more:,} more samples, {summary}", None))
    return entries


def _shape_note(oddity: Oddity) -> dict[str, Any]:
    note = {"path": oddity.path, "found": oddity.form, "usual": oddity.usual, "count": oddity.samples}
    return dict(redact(note | {"samples": oddity.examples}, environment_secrets()))


def _distinct(entries: Iterable[dict[str, Any]], field: str) -> list[dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        found.setdefault(json.dumps(entry[field], sort_keys=True), entry)
    return list(found.values())


def _position(entry: Mapping[str, Any]) -> tuple[int, str]:
    index = entry["sample"]["index"]
    return (index, "") if isinstance(index, int) else (entry["sample"].get("position", 0), str(index))
