"""A scan's result as text: what was covered, what is bad, the notes, and the verdict last."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...report import shell
from ...report.catalogue import CAUSES, CONVERT_OR_COLLATE, fix_for
from ...report.markdown import fenced
from ...report.redaction import printable
from ...report.text import item_line, loader_line, sample_name
from .result import has_leads

_NAMED_IN_A_NOTE = 10
_SLOW_SECONDS = 0.001
_RECOVERIES = {
    "verified": "a new one gives the same batches",
    "differs": "the epoch goes on, though",
    "raises": "the loader raises.",
}


def render(result: Mapping[str, Any]) -> str:
    lines = [line for loader in result["loaders"] for line in (*_loader_lines(loader), "")]
    lines += textwrap.wrap(printable(_verdict(result)), 110, break_on_hyphens=False, break_long_words=False)
    if len(reports := result["reports"]) and any(loader["bad_samples"] for loader in result["loaders"]):
        lines.append(f"Stacks: steadyloader explain {shell.join(reports[:1])}")
    return "\n".join(map(printable, lines))


def bug_report(result: Mapping[str, Any]) -> str:
    return f"## A dataset, as steadyloader scanned it\n\n{fenced(render(result))}"


def _verdict(result: Mapping[str, Any]) -> str:
    loaders = result["loaders"]
    if not loaders:
        return f"Nothing was scanned: {result['unfinished']}."
    bad, problems = (sum(len(loader[kind]) for loader in loaders) for kind in ("bad_samples", "problems"))
    read = sum(loader["read"] for loader in loaders)
    covered = f"{_counted(read, 'sample')} of {_counted(len(loaders), 'loader')}"
    leads = _leads(loaders)
    if result["complete"] and not (bad or problems or leads):
        return f"Clean: {covered}. A loader that the job builds later is not covered; --loader waits for one."
    if result["complete"] and not (bad or problems):
        return f"All {covered} load, but {leads}. That is a lead, and need not be a fault."
    found = _counted(bad, "bad sample") + (f" and {_counted(problems, 'other problem')}" if problems else "")
    if result["complete"]:
        return f"Found {found} in {covered}." + (f" Besides, {leads}." if leads else "")
    return f"Incomplete: {result['unfinished'] or 'not every sample was read'}. So far, {found} in {covered}."


def _leads(loaders: Sequence[Mapping[str, Any]]) -> str:
    if warnings := sum(len(loader.get("warnings", ())) for loader in loaders):
        return f"there {'is' if warnings == 1 else 'are'} {_counted(warnings, 'warning')}"
    if unusual := sum(len(loader.get("unusual", ())) for loader in loaders):
        return "1 stands out" if unusual == 1 else f"{unusual:,} stand out"
    return "some have values that are not finite" if any(map(has_leads, loaders)) else ""


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _loader_lines(loader: Mapping[str, Any]) -> Iterator[str]:
    yield f"Loader {loader_line(loader)}" + ("" if loader["rank"] is None else f", on rank {loader['rank']}")
    read, total, size = loader["read"], loader["total"], loader["size"]
    coverage = (
        f"{read:,} of {_counted(total, 'sample')}" if total and read <= total else _counted(read, "sample")
    )
    if size and total and total < size:
        coverage += f": those that its sampler draws from {size:,}"
    yield f"  read {coverage}" + (f"; incomplete: {loader['stopped']}" if loader["stopped"] else "")
    if recovery := loader.get("recovery"):
        yield f"  if a worker dies: {_RECOVERIES[recovery]} {loader['recovery_note'] or ''}".rstrip()
    elif note := loader.get("recovery_note"):
        yield f"  a worker's death was not tried. {note}"
    entries = [*loader["bad_samples"], *loader["problems"]]
    for cause in dict.fromkeys(entry["cause"] for entry in entries):
        group = [entry for entry in entries if entry["cause"] == cause]
        count = sum(bool(entry["sample"]) for entry in group)
        yield ""
        yield f"  {cause}" + (f": {_counted(count, 'sample')}" if count else "")
        for entry in group:
            yield from (f"    {line}" for line in entry.get("report", _entry_line(entry)).split("\n"))
        if cause in CAUSES and not any("report" in entry for entry in group):
            if any("uncollatable" in entry for entry in group):
                yield f"    Next: {CONVERT_OR_COLLATE}"
            elif not any(warning["cause"] == cause for warning in loader.get("warnings", ())):
                yield f"    Next: {fix_for(cause)}"
    for warning in loader.get("warnings", ()):
        yield from ("", f"  {warning['summary']}  [{warning['cause']}]")
        yield f"    Next: {warning.get('advice') or fix_for(warning['cause'])}"
    if unusual := loader.get("unusual"):
        yield from ("", f"  unusual: {_counted(len(unusual), 'sample')}")
        for entry in unusual:
            name = "  ".join([sample_name(entry["sample"]), *entry["files"][:1]])
            yield from (f"    {name}: {reason}" for reason in entry["unusual"])
    if notes := list(_note_lines(loader["notes"])):
        yield from ("", "  notes", *(f"    {note}" for note in notes))


def _entry_line(entry: Mapping[str, Any]) -> str:
    what = entry["summary"] if "uncollatable" in entry else entry["error"] or entry["summary"]
    if entry["signal"] and entry["cause"] == "native-crash-on-sample":
        what = entry["signal"]
    parts = [
        sample_name(entry["sample"]) if entry["sample"] else None,
        item_line(entry["item"]) if "item" in entry else " or ".join(entry["files"]),
        entry["summary"] if entry["cause"] == "unpicklable-batch" else what,
        entry["library"] and f"in {entry['library']}",
        entry["where"] and f"at {entry['where']}",
        "[possible]" if entry["confidence"] == "possible" else None,
    ]
    return "  ".join(filter(None, parts))


def _some(samples: Sequence[Mapping[str, Any]], count: int) -> str:
    named = ", ".join(map(sample_name, samples[:_NAMED_IN_A_NOTE]))
    return named + (f" and {count - _NAMED_IN_A_NOTE:,} more" if count > _NAMED_IN_A_NOTE else "")


def _note_lines(notes: Mapping[str, Any]) -> Iterator[str]:
    for note in notes["incidents"][:_NAMED_IN_A_NOTE]:
        yield f"{note['summary']}  [{note['cause']}]"
    if (more := len(notes["incidents"]) - _NAMED_IN_A_NOTE) > 0:
        yield f"and {more:,} more such incidents"
    for note in notes["unusual_shapes"][:_NAMED_IN_A_NOTE]:
        samples = _some(note["samples"], note["count"])
        yield f"{note['path']} has {note['found']}, where most have {note['usual']}: {samples}"
    yield from notes["non_finite"].get("fields", ())
    if count := notes["non_finite"]["count"]:
        yield f"NaN or infinite values: {_some(notes['non_finite']['samples'], count)}"
    if slowest := [slow for slow in notes["slowest"] if slow["seconds"] >= _SLOW_SECONDS]:
        yield "slowest: " + ", ".join(
            f"{sample_name(slow['sample'])} ({slow['seconds']:.3f} s)" for slow in slowest
        )
