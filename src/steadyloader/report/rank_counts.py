"""Compare how many batches the ranks of a job were given, on one machine or from the reports of several.

A *count* is one rank's place in one loader, as a report stores it. It has `rank`, `loader` (`number`,
`dataset` and `built_at`), `was_used_last` and `epochs`. Each of those has `epoch`, `batches`, `all_batches`
(with the earlier epochs') and `is_exhausted`.
"""

from __future__ import annotations

import datetime
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .incident import Incident

Count = Mapping[str, Any]
Epoch = Mapping[str, Any]
KEY = "batch_counts"
"""The key of the counts in an incident's evidence."""
_ONE_FAILURE = datetime.timedelta(hours=1)
"""Reports that are this close in time may be of one failure.

A collective's timeout is half an hour by default.
"""


class Uneven(NamedTuple):
    """A rank that got more batches from a loader than another had when its epoch ended."""

    longer: Count
    summary: str
    counts: list[Count]
    """The counts of all ranks for that loader."""


def find_uneven(suspects: Iterable[Count], counts: Sequence[Count]) -> Uneven | None:
    """Return the first suspect that got more batches than a rank whose epoch has ended.

    `suspects` are the counts in whose last epoch a rank has stalled or failed.
    """
    for suspect in suspects:
        by_rank = defaultdict(list)
        for count in sorted(counts, key=lambda count: (count["rank"], count["loader"]["number"])):
            if count["loader"] | {"number": 0} == suspect["loader"] | {"number": 0}:
                by_rank[count["rank"]].append(count)
        place = by_rank[suspect["rank"]].index(suspect)  # one rank may have built other loaders too
        peers, last = (
            [alike[place] for alike in by_rank.values() if place < len(alike)],
            suspect["epochs"][-1],
        )
        theirs = [(peer["rank"], _beside(last, peer["epochs"])) for peer in peers]
        if any(epoch["is_exhausted"] and _has_outrun(suspect["epochs"], epoch) for _, epoch in theirs):
            return Uneven(suspect, _summary(last["epoch"], theirs), peers)
    return None


def _beside(epoch: Epoch, others: Sequence[Epoch]) -> Epoch:
    return next((other for other in others if other["epoch"] == epoch["epoch"]), others[-1])


def _has_outrun(own: Sequence[Epoch], ended: Epoch) -> bool:
    """Say whether a rank got more batches than one that has ended, in this epoch or by longer ones before it.

    Totals alone would count one rank's look at a batch.
    """
    whole = [epoch["batches"] for epoch in own if epoch["is_exhausted"]]
    has_drifted = own[-1]["all_batches"] > ended["all_batches"] and whole[-1:] > [ended["batches"]]
    return bool(own[-1]["batches"] > ended["batches"] or has_drifted)


def across_machines(incidents: Sequence[Incident]) -> Uneven | None:
    """Compare the ranks of the latest job among these incidents. A folder may hold the reports of many."""
    times = [datetime.datetime.fromisoformat(incident.time) for incident in incidents]
    by_rank: dict[int, list[Count]] = {}
    for time, incident in sorted(zip(times, incidents, strict=True), key=lambda pair: pair[0], reverse=True):
        counts = incident.evidence[KEY]
        if max(times) - time > _ONE_FAILURE or any(count["rank"] in by_rank for count in counts):
            break
        for count in counts:
            by_rank.setdefault(count["rank"], []).append(count)
    everyone = [count for counts in by_rank.values() for count in counts]
    suspects = [c for c in everyone if c["was_used_last"] and not c["epochs"][-1]["is_exhausted"]]
    return find_uneven(suspects, everyone)


def _summary(number: int, epochs: list[tuple[int, Mapping[str, Any]]]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, epoch in epochs:
        in_all = f" ({epoch['all_batches']:,} in all epochs)" * (epoch["all_batches"] != epoch["batches"])
        what = "ended after" if epoch["is_exhausted"] else "went on to"
        ranks.setdefault(f"{what} {epoch['batches']:,} batches{in_all}", []).append(rank)
    parts = [
        f"rank{'s' * (len(some) > 1)} {', '.join(map(str, some[:8]))}{' and others' * (len(some) > 8)} {text}"
        for text, some in ranks.items()
    ]
    return f"The ranks' epoch {number} has different lengths: {'; '.join(parts[:8])}"
