"""Many incidents, from any number of ranks, folded into a few groups."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from . import rank_counts
from .catalogue import CAUSES
from .incident import Incident
from .reading import Entry, Reading
from .redaction import environment_secrets, printable, redact
from .text import loader_line, render, replay_lines

MOST_SHOWN = 12
"""The most groups that are shown, and the most samples and ranks that are named in each."""
_MOST_GROUPS = 1000
_MOST_REMEMBERED = 100_000
_MOST_SAMPLES_IN_JSON = 1000
_LONGEST_LINE = 400
_MOST_LINES = 60
_CONFIDENCES = ("proved", "likely", "possible")
# What ended the job, then what changed its data, then what it recovered from.
_ACTIONS = ("raised", "skipped", "replaced", "retried", "recycled", "warned")
_LOADER_NAMES = ("number", "dataset", "built_at")


class Samples:
    """Some indices, each once."""

    def __init__(self, loader: dict[str, Any] | None = None) -> None:
        self.loader = loader or {}
        self._indices: dict[str, Any] = {}
        """The indices by their JSON text, since an index can be a list."""

    def __len__(self) -> int:
        return len(self._indices)

    def add(self, index: Any) -> None:
        self._indices[json.dumps(index)] = index

    @property
    def indices(self) -> list[Any]:
        ordered = sorted(self._indices.values(), key=lambda i: (0, i) if isinstance(i, int) else (1, str(i)))
        return list(redact(ordered[:_MOST_SAMPLES_IN_JSON], environment_secrets()))


class Group:
    """The incidents of one cause."""

    def __init__(self, first: Entry) -> None:
        self.example = first
        self.actions: Counter[str] = Counter()
        self.samples = Samples()
        self.by_loader: dict[str, Samples] = {}
        """The samples of each loader. Index 5 of the validation set is not index 5 of the training set."""
        self.ranks: set[int] = set()

    def add(self, entry: Entry) -> None:
        incident = entry.incident
        if _weight(incident) < _weight(self.example.incident):
            self.example = entry
        known = incident.action in self.actions or len(self.actions) < MOST_SHOWN
        self.actions[incident.action if known else "other"] += 1
        index = (incident.sample or {}).get("index")
        if index is not None and len(self.samples) < _MOST_REMEMBERED:
            self.samples.add(index)
            self._add_to_loader({name: incident.loader.get(name) for name in _LOADER_NAMES}, index)
        if isinstance(rank := incident.environment.get("rank"), int) and len(self.ranks) < _MOST_REMEMBERED:
            self.ranks.add(rank)

    def _add_to_loader(self, loader: dict[str, Any], index: Any) -> None:
        key = json.dumps(loader)
        if key not in self.by_loader and len(self.by_loader) < _MOST_GROUPS:
            self.by_loader[key] = Samples(redact(loader, environment_secrets()))
        if key in self.by_loader:
            self.by_loader[key].add(index)

    @property
    def count(self) -> int:
        return self.actions.total()

    @property
    def incident(self) -> Incident:
        """The example, redacted again: the file may have been written by hand or by another version."""
        incident = Incident.from_dict(redact(self.example.incident.to_dict(), environment_secrets()))
        cause = CAUSES.get(incident.cause)
        return dataclasses.replace(
            incident,
            summary=incident.summary
            or (cause.meaning if cause else "A cause that this version does not know"),
            advice=incident.advice or (cause.fix if cause else ""),
        )


@dataclasses.dataclass
class Summary:
    """The incidents of some reports, grouped by cause."""

    groups: list[Group]
    """The groups, gravest first."""
    incidents: int
    files: int
    damaged: list[str]
    damaged_count: int


def summarise(reading: Reading) -> Summary:
    groups: dict[str, Group] = {}
    files: set[str] = set()
    count = 0
    for entry in _with_ranks_compared(reading):
        count += 1
        files.add(entry.file)
        cause = entry.incident.cause
        if cause not in groups and len(groups) < _MOST_GROUPS:
            groups[cause] = Group(entry)
        if cause in groups:
            groups[cause].add(entry)
    ranked = sorted(groups.values(), key=lambda group: (_weight(group.example.incident), -group.count))
    return Summary(ranked, count, len(files), reading.damaged, reading.damaged_count)


def _with_ranks_compared(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the entries, with the machines' batch counts turned into one incident if they are uneven.

    Each machine's counts are no incident in themselves.
    """
    with_counts: list[Entry] = []
    for entry in entries:
        if entry.incident.cause == "unknown" and rank_counts.KEY in entry.incident.evidence:
            with_counts = [*with_counts[-_MOST_GROUPS:], entry]
        else:
            yield entry
    try:
        uneven = rank_counts.across_machines([entry.incident for entry in with_counts])
    except (LookupError, TypeError, ValueError):  # a record that was changed by hand
        uneven = None
    if uneven is None:
        yield from with_counts
        return
    entry = next(e for e in with_counts if uneven.longer in e.incident.evidence[rank_counts.KEY])
    incident = dataclasses.replace(
        entry.incident,
        cause="rank-desync",
        summary=uneven.summary,
        advice="",
        tested=[f"the job ended before rank {uneven.longer['rank']} had finished that epoch"],
        evidence={rank_counts.KEY: uneven.counts},
        loader=dict(uneven.longer["loader"]),
        environment=entry.incident.environment | {"rank": uneven.longer["rank"]},
    )
    yield entry._replace(incident=incident)


def as_json(summary: Summary) -> dict[str, Any]:
    return {
        "findings": [_finding(group) for group in summary.groups],
        "incidents": summary.incidents,
        "files": summary.files,
        "damaged_lines": summary.damaged_count,
    }


def as_text(summary: Summary) -> str:
    blocks = ["\n".join(overview(summary))]
    for group in summary.groups[:MOST_SHOWN]:
        rows = [f"  {label:9} {text}" for label, text in tally(group)]
        blocks.append("\n".join([*bounded(details(group.incident).split("\n")), *bounded(rows)]))
    return "\n\n".join(blocks)


def overview(summary: Summary) -> list[str]:
    ranks = {rank for group in summary.groups for rank in group.ranks}
    source = f", from {_counted(len(ranks), 'rank')}" if ranks else ""
    lines = [f"{_counted(summary.incidents, 'incident')} in {_counted(summary.files, 'file')}{source}."]
    if (hidden := len(summary.groups) - MOST_SHOWN) > 0:
        lines.append(f"Not shown: {_counted(hidden, 'more cause')}, which --json lists.")
    if summary.damaged_count:
        first = printable(summary.damaged[0])
        lines.append(f"Left out: {_counted(summary.damaged_count, 'torn or unreadable line')}, from {first}.")
    return lines


def tally(group: Group) -> list[tuple[str, str]]:
    """Return the rows about the whole group, which follow its example."""
    rows = [("in all", ", ".join(f"{count:,} {action}" for action, count in group.actions.most_common()))]
    rows += _sample_rows(group)
    if group.ranks:
        rows.append(("ranks", _listed(map(str, sorted(group.ranks)), len(group.ranks))))
    if (cause := CAUSES.get(group.example.incident.cause)) and cause.wrong_advice:
        rows.append(("beware", cause.wrong_advice))
    if "batches" in group.example.incident.evidence:
        with contextlib.suppress(TypeError):  # the file may have been written by hand
            rows += [("replay", line) for line in replay_lines(group.incident.to_dict(), group.example.file)]
    return [*rows, ("report", f"{group.example.file}:{group.example.line}")]


def _sample_rows(group: Group) -> list[tuple[str, str]]:
    example = {name: group.example.incident.loader.get(name) for name in _LOADER_NAMES}
    named = list(group.by_loader) != [json.dumps(example)]
    rows = []
    for samples in list(group.by_loader.values())[:MOST_SHOWN]:
        loader = f"loader {loader_line(samples.loader)}" if samples.loader["dataset"] else "an unnamed loader"
        rows.append(("samples", _listed(map(repr, samples.indices), len(samples)) + f" of {loader}" * named))
    if (hidden := len(group.by_loader) - MOST_SHOWN) > 0:
        rows.append(("samples", f"of {_counted(hidden, 'more loader')}, which --json lists"))
    return rows


def details(incident: Incident) -> str:
    """Render as much as possible of a record whose inner fields may have other shapes than ours."""
    bare = dataclasses.replace(incident, sample=None, loader={}, environment={})
    for attempt in (incident, bare, dataclasses.replace(bare, evidence={})):
        try:
            return render(attempt.to_dict())
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
            continue
    return render(dataclasses.replace(bare, evidence={}, tested=[]).to_dict())


def bounded(lines: list[str]) -> list[str]:
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines = [*lines[:half], f"... {len(lines) - 2 * half:,} more lines", *lines[-half:]]
    return [
        printable(line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 80]} ... {line[-75:]}")
        for line in lines
    ]


def _finding(group: Group) -> dict[str, Any]:
    incident = group.incident
    cause = CAUSES.get(incident.cause)
    return {
        "cause": incident.cause,
        "confidence": incident.confidence,
        "summary": incident.summary,
        "fix": incident.advice,
        "wrong_advice": cause.wrong_advice if cause else "",
        "count": group.count,
        "actions": dict(group.actions),
        "samples": group.samples.indices,
        "sample_count": len(group.samples),
        "samples_by_loader": [
            {**samples.loader, "samples": samples.indices, "sample_count": len(samples)}
            for samples in group.by_loader.values()
        ],
        "ranks": sorted(group.ranks),
        "report": {"file": group.example.file, "line": group.example.line},
        "incident": incident.to_dict(),
    }


def _weight(incident: Incident) -> tuple[int, bool, int]:
    is_an_effect = incident.cause == "collective-timeout"
    return _place(incident.action, _ACTIONS), is_an_effect, _place(incident.confidence, _CONFIDENCES)


def _place(word: str, order: tuple[str, ...]) -> int:
    return order.index(word) if word in order else len(order)


def _listed(names: Iterable[str], total: int) -> str:
    shown = ", ".join(name[:40] for name, _ in zip(names, range(MOST_SHOWN), strict=False))
    at_least = "at least " * (total >= _MOST_REMEMBERED)
    return f"{shown} and {at_least}{total - MOST_SHOWN:,} more" if total > MOST_SHOWN else shown


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
