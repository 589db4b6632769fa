"""In the command: choose the batches to make again, from reports and records."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...report import batch_records, loader_choice
from ...report.batch_records import RecordedEpoch
from ...report.console import say
from ...report.reading import BadReport, read_incidents
from ...report.redaction import printable
from ...report.text import batches_text, loader_line
from .incident_choice import has_batches

SAVED = "saved.pt"
"""The name under which the job leaves the batches for `--save` in the mailbox."""
_OTHERS_NAMED = 4


class Wanted(NamedTuple):
    """The batches that a user has asked for. Without `numbers`, they are those of the last failed step."""

    numbers: range | None
    loader: str | None
    rank: int | None


class _Found(NamedTuple):
    """A recorded epoch, with its file unless it is from an incident."""

    epoch: RecordedEpoch
    file: str | None


Life = list[_Found]
"""The epochs of one loader in one process, oldest first."""
Choice = list[tuple[_Found, list[int]]]
"""Some epochs, each with the numbers of its wanted batches."""


def choose_batches(report: str, wanted: Wanted) -> list[dict[str, Any]]:
    """Return for each recorded epoch its line, the lines of the batches to make, and which are wanted."""
    numbers, failure = wanted.numbers, _last_failure(report)
    if numbers is None:
        if not failure:
            raise BadReport(f"{report} names no failed step; to make a recorded batch again, give --batch N")
        return [_part(each, _numbers_in(each)) for each in _narrowed(failure, wanted, report)]

    found = [
        _Found(epoch, file)
        for file in batch_records.files_at(report)
        for epoch in batch_records.read(file, numbers[0], numbers[-1])
    ]
    is_recorded = bool(found)
    found += [each for each in failure if not any(each.epoch.line == other.epoch.line for other in found)]
    if not found:
        raise BadReport(f"{report} has no record of batches; make one with `steadyloader run --record`")
    found = sorted(_narrowed(found, wanted, report), key=_time)
    newest = found[-1].epoch.line
    chosen: Choice = []
    for rank in sorted({each.epoch.line["rank"] for each in found}):
        if rank < newest["world_size"] or rank == newest["rank"]:
            own = [each for each in found if each.epoch.line["rank"] == rank]
            chosen += _of_one_run(_lives_in(own), numbers, failure)
    if not chosen:
        last = max(each.epoch.last for each in found)
        hint = f"the last is {last}" if is_recorded else "without --record, only the last few are kept"
        held = batches_text({"first": numbers[0], "last": numbers[-1]})
        raise BadReport(f"no run in {report} has {held}; {hint}")
    return [_part(*pair) for pair in chosen]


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


def _numbers_in(found: _Found) -> list[int]:
    return [line["batch"] for line in found.epoch.batches]


def _narrowed(found: list[_Found], wanted: Wanted, report: str) -> list[_Found]:
    """Return the epochs of the wanted rank and loader. With but one loader, `--loader` may be for the job."""
    of_the_rank = [each for each in found if wanted.rank in (None, each.epoch.line["rank"])]
    fitting = of_the_rank
    if wanted.loader:
        fitting = [each for each in of_the_rank if loader_choice.fits(_name(each), wanted.loader)]
    loaders = dict.fromkeys(loader_line(_name(each)) for each in found)
    if fitting or (of_the_rank and len(loaders) == 1):
        return fitting or of_the_rank
    ranks = ", ".join(map(str, sorted({each.epoch.line["rank"] for each in found})))
    raise BadReport(
        f"{report} has no such loader or rank; it has rank {ranks}, and loader {'; '.join(loaders)}"
    )


def _name(found: _Found) -> dict[str, Any]:
    name: dict[str, Any] = found.epoch.line["loader"]
    return name


def _lives_in(found: list[_Found]) -> list[Life]:
    lives: dict[tuple[str, int], Life] = {}
    for each in found:
        lives.setdefault((each.epoch.line["process"], _name(each)["number"]), []).append(each)
    return list(lives.values())


def _of_one_run(lives: list[Life], numbers: range, failure: list[_Found]) -> Choice:
    """Take the batches from the latest run that has them all, and say what was passed over.

    In a run, the loader whose step failed comes first, and then the one with the most batches.
    """

    def preference(life: Life) -> tuple[bool, int, float]:
        in_hand = [each for each in failure if any(each.epoch.line == own.epoch.line for own in life)]
        has_failed = any(set(numbers) <= set(_numbers_in(each)) for each in in_hand)
        return has_failed, life[-1].epoch.last, _time(life[0])

    processes = list(dict.fromkeys(life[0].epoch.line["process"] for life in reversed(lives)))
    for process in processes:
        own = [life for life in lives if life[0].epoch.line["process"] == process]
        own.sort(key=preference, reverse=True)
        offers = [(life, choice) for life in own if (choice := _batches_of(life, numbers, lives))]
        if not offers:
            continue
        (life, choice), *others = offers
        if process != processes[0]:
            began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(_time(life[0])))
            say(f"the latest run has no such batch, so this is from the run that began at {began}")
        for other, _ in others[:_OTHERS_NAMED]:
            rivals = [_name(each[0]) for each in own if each is not other]
            selector = loader_choice.selector_for(_name(other[0]), rivals)
            line = f"loader {loader_line(_name(other[0]))} has such a batch too"
            say(printable(f"{line}; for that one, give --loader {selector}"))
        return choice
    return []


def _batches_of(life: Life, numbers: Sequence[int], lives: list[Life]) -> Choice:
    """Find all the batches in a loader's life, and in those whose checkpoints it went on from; or none."""
    missing, choice = set(numbers), Choice()
    while True:
        for each in reversed(life):  # after a checkpoint is loaded, some numbers come again
            if own := sorted(missing.intersection(_numbers_in(each))):
                choice.insert(0, (each, own))
                missing.difference_update(own)
        if not missing:
            return choice
        first = life[0]
        resumed_at = first.epoch.line["resumed_at"]
        earlier = [
            other
            for other in lives
            if _time(other[0]) < _time(first)
            and all(_name(other[0]).get(key) == _name(first).get(key) for key in ("dataset", "size"))
            and max(each.epoch.last for each in other) >= resumed_at - 1
        ]
        if max(missing) >= resumed_at or not earlier:
            return []
        life = earlier[-1]


def _part(found: _Found, wanted: list[int]) -> dict[str, Any]:
    """Add to an epoch's wanted batches those that must be made before them."""
    epoch, file = found
    known = epoch.batches
    lines = [line for line in known if line["batch"] in wanted]
    first = min(line.get("from", line["batch"]) for line in lines)
    if file and first < min(wanted):
        earlier = batch_records.read(file, first, max(wanted))
        known = [line for each in earlier if each.line == epoch.line for line in each.batches]
    needed = []
    for worker in dict.fromkeys(line["worker"] for line in lines):
        own = [line for line in lines if line["worker"] == worker]
        start = min(line.get("from", line["batch"]) for line in own)
        if epoch.line["is_stream"] and not file:  # the states of any earlier batch may help
            start = 0
        numbers = range(start, own[-1]["batch"] + 1)
        needed += [line for line in known if line["worker"] == worker and line["batch"] in numbers]
    return {"epoch": epoch.line, "lines": sorted(needed, key=lambda line: line["batch"]), "wanted": wanted}
