"""In the command: choose what to replay, from reports and records of batches."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...report import batch_records, loader_choice
from ...report.batch_records import RecordedEpoch
from ...report.console import say
from ...report.incident import Incident
from ...report.reading import BadReport, read_incidents
from ...report.redaction import printable
from ...report.text import loader_line, sample_choice

SAVED = "saved.pt"
"""The name under which the job leaves the batches for `--save` in the mailbox."""


class Wanted(NamedTuple):
    """The batches that a user has asked for. Without `numbers`, they are those of the last failed step."""

    numbers: range | None
    loader: str | None
    rank: int | None


class _Found(NamedTuple):
    """A recorded epoch, with its file unless it is from an incident."""

    epoch: RecordedEpoch
    file: str | None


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
    if batch_records.files_at(report):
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
    key: int | str = int(index) if index.isdecimal() else index
    return Incident(
        "unknown", "possible", "raised", {"index": key, "sampler_index": key}, summary=f"sample {key!r}"
    )


def choose_batches(report: str, wanted: Wanted) -> list[dict[str, Any]]:
    """Return for each recorded epoch its line, the lines of the batches to make, and which are wanted."""
    numbers = wanted.numbers
    failure = _last_failure(report)
    if numbers is None:
        if not failure:
            raise BadReport(f"{report} names no failed step; to make a recorded batch again, give --batch N")
        return list(map(_part, _narrowed(failure, wanted, report)))

    in_hand = [_Found(_only(each.epoch, numbers), None) for each in failure if _fits(each.epoch, wanted)]
    recorded = [
        _Found(epoch, file)
        for file in batch_records.files_at(report)
        for epoch in batch_records.read(file, numbers[0], numbers[-1])
    ]
    if not (failure or recorded):
        raise BadReport(f"{report} has no record of batches; make one with `steadyloader run --record`")
    is_latest = all(each.epoch.line["time"] <= max(map(_time, failure), default=0) for each in recorded)
    has_all = {line["batch"] for each in in_hand for line in each.epoch.batches} == set(numbers)
    found = in_hand if has_all and is_latest else [*_narrowed(recorded or failure, wanted, report), *in_hand]
    chosen = _latest(_of_one_loader(found), numbers)
    if missing := set(numbers) - {line["batch"] for each in chosen for line in each.epoch.batches}:
        last = max(each.epoch.last for each in (*recorded, *failure))
        hint = f"the last is {last}" if recorded else "without --record, only the last few are kept"
        raise BadReport(f"{report} has no batch {min(missing)}; {hint}")
    whole = {id(each.epoch.line): each.epoch for each in failure}
    return [_part(each, whole.get(id(each.epoch.line))) for each in chosen]


def _last_failure(report: str) -> list[_Found]:
    """Return the recorded epochs of the last failed step in some reports."""
    failures = [
        (entry.incident, entry.file) for entry in read_incidents(report) if has_batches(entry.incident)
    ]
    if not failures:
        return []
    incident, file = max(failures, key=lambda pair: pair[0].time)
    lines = (incident.replay or {})["record"]
    epochs = batch_records.epochs_in(lines if isinstance(lines, list) else [lines], file)
    return [_Found(epoch, None) for epoch in epochs if epoch.batches]


def _time(found: _Found) -> float:
    return float(found.epoch.line["time"])


def _only(epoch: RecordedEpoch, numbers: Sequence[int]) -> RecordedEpoch:
    return RecordedEpoch(epoch.line, [line for line in epoch.batches if line["batch"] in numbers], epoch.last)


def _fits(epoch: RecordedEpoch, wanted: Wanted) -> bool:
    is_the_loader = not wanted.loader or loader_choice.fits(epoch.line["loader"], wanted.loader)
    return is_the_loader and wanted.rank in (None, epoch.line["rank"])


def _narrowed(found: list[_Found], wanted: Wanted, report: str) -> list[_Found]:
    """Return the epochs of the wanted loader and rank. With but one loader, `--loader` is for the job."""
    if len({_identity(each) for each in found}) == 1:
        wanted = wanted._replace(loader=None)
    if fitting := [each for each in found if _fits(each.epoch, wanted)]:
        return fitting
    loaders = dict.fromkeys(loader_line(each.epoch.line["loader"]) for each in found)
    ranks = ", ".join(map(str, sorted({each.epoch.line["rank"] for each in found})))
    raise BadReport(
        f"{report} has no such loader or rank; it has rank {ranks}, and loader {'; '.join(loaders)}"
    )


def _identity(found: _Found) -> str:
    """Return what is the same for one loader in every run. A resume may change its number."""
    loader = found.epoch.line["loader"]
    return repr((loader["dataset"], os.path.basename(loader["built_at"] or ""), loader.get("size")))


def _of_one_loader(found: list[_Found]) -> list[_Found]:
    """Keep each rank's loader with the most batches, which is the training's. Say how to get another."""
    kept = []
    passed_over: dict[str, dict[str, Any]] = {}
    for rank in sorted({each.epoch.line["rank"] for each in found}):
        own = [each for each in found if each.epoch.line["rank"] == rank]
        longest = max(own, key=lambda each: each.epoch.last)
        kept += [each for each in own if _identity(each) == _identity(longest)]
        for each in own:
            if each.epoch.batches and _identity(each) != _identity(longest):
                passed_over[_identity(each)] = each.epoch.line["loader"]
    for name in passed_over.values():
        selector = loader_choice.selector_for(name, [each.epoch.line["loader"] for each in kept])
        say(
            printable(
                f"loader {loader_line(name)} has such a batch too; for that one, give --loader {selector}"
            )
        )
    return kept


def _latest(found: list[_Found], numbers: range) -> list[_Found]:
    """Keep each rank's latest line for each number, since a resume makes some batches again."""
    taken: set[tuple[int, int]] = set()
    chosen = []
    for each in sorted(found, key=_time, reverse=True):
        rank = each.epoch.line["rank"]
        lines = {line["batch"]: line for line in each.epoch.batches if line["batch"] in numbers}
        new = [line for number, line in lines.items() if (rank, number) not in taken]
        taken.update((rank, number) for number in lines)
        if new:
            chosen.append(_Found(RecordedEpoch(each.epoch.line, new), each.file))
    return chosen[::-1]


def _part(found: _Found, whole: RecordedEpoch | None = None) -> dict[str, Any]:
    """Add to an epoch's wanted batches those that must be made before them, in `whole` or in its file."""
    epoch, file = found
    wanted = [line["batch"] for line in epoch.batches]
    first = min(line.get("from", line["batch"]) for line in epoch.batches)
    if file and first < min(wanted):
        whole = next(
            (each for each in batch_records.read(file, first, max(wanted)) if each.line == epoch.line), None
        )
    lines = []
    for worker in dict.fromkeys(line["worker"] for line in epoch.batches):
        own = [line for line in epoch.batches if line["worker"] == worker]
        start = min(line.get("from", line["batch"]) for line in own)
        if epoch.line["is_stream"] and not file:  # the states of any earlier batch may help
            start = 0
        known = (whole or epoch).batches
        lines += [
            line for line in known if line["worker"] == worker and start <= line["batch"] <= own[-1]["batch"]
        ]
    return {"epoch": epoch.line, "lines": sorted(lines, key=lambda line: line["batch"]), "wanted": wanted}
