"""In the launcher: notice a rank that stalls or fails after it got more batches than another.

Uneven epochs are no fault in themselves, as in an evaluation without collectives. So a warning needs a rank
that has stopped, in a step for which another has no batch.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from ...diagnosis.compose import compose
from ...diagnosis.finding import Finding
from ...forensics import pyspy, status_page
from ...forensics.environment import environment_of
from ...forensics.status_reader import Epoch, Trainer
from ...report import rank_counts
from ...report.incident import Incident
from ...report.rank_counts import Count, Uneven
from ...system import proc

_SECONDS_IN_A_COLLECTIVE = 8
_SECONDS_UNSEEN = 60
"""The seconds after which a rank counts as stalled on any line.

On a GPU a collective returns at once, and the rank waits on whichever later line needs the result.
"""
_SECONDS_BETWEEN_LOOKS = 2
_EPOCHS_KEPT = 8
_COLLECTIVES = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/")


class RankWatch:
    """The comparison of the ranks that one launcher has started."""

    def __init__(self) -> None:
        self.has_warned = False
        self._next_look = 0.0

    def stalled(self, trainers: Sequence[Trainer]) -> Incident | None:
        now = time.monotonic()
        if self.has_warned or len(trainers) < 2 or now < self._next_look:
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        counts, latest = _read(trainers)
        if any(epoch.is_waiting or now - epoch.since < _SECONDS_IN_A_COLLECTIVE for _, epoch, _ in latest):
            return None
        for pid, epoch, count in latest:
            uneven = rank_counts.find_uneven([count], counts) if epoch.is_open else None
            if uneven and (sign := _sign_of_a_collective(pid, now - epoch.since, epoch)):
                self.has_warned = True
                return _incident(uneven, pid, sign, "nothing: the job waits until the collective times out")
        return None

    def after_failure(self, trainers: Sequence[Trainer]) -> Incident | None:
        """Return an incident if uneven ranks explain a job that has failed for no known reason."""
        counts, latest = _read(trainers)
        suspects = {
            pid: count for pid, epoch, count in latest if not epoch.is_waiting and not _is_exhausted(epoch)
        }
        for pid, count in suspects.items():
            if uneven := rank_counts.find_uneven([count], counts):
                return _incident(uneven, pid, None, "nothing: the job has failed")
        return None

    def for_other_machines(self, trainers: Sequence[Trainer]) -> Incident | None:
        """Return what `explain` needs to compare this machine's ranks with any others'."""
        counts, latest = _read(trainers)
        if not latest or len({count["rank"] for count in counts}) >= latest[0][1].loader["world_size"]:
            return None
        summary = "The job did not end well. These are the batch counts of this machine's ranks"
        advice = "To compare them with the others, run `steadyloader explain` on a folder of all the reports."
        finding = Finding("unknown", "possible", summary, {rank_counts.KEY: counts}, advice=advice)
        return compose(finding, "warned", "nothing", _environment(latest[0][0], latest[0][2]))


def _is_exhausted(epoch: Epoch) -> bool:
    return epoch.ending == status_page.EXHAUSTED


def _read(trainers: Sequence[Trainer]) -> tuple[list[Count], list[tuple[int, Epoch, Count]]]:
    """Return every count; and each rank's pid, with the epoch and count of the loader that it used last."""
    counts: list[Count] = []
    latest: list[tuple[int, Epoch, Count]] = []
    ranks = {e[-1].loader["rank"]: (trainer.pid, e) for trainer in trainers if (e := _distributed(trainer))}
    for rank, (pid, epochs) in ranks.items():  # after a restart, each rank's last process
        last = max(epochs, key=lambda epoch: epoch.since)
        for number in sorted({epoch.loader["number"] for epoch in epochs}):
            own = [epoch for epoch in epochs if epoch.loader["number"] == number][-_EPOCHS_KEPT:]
            count = {
                "rank": rank,
                "world_size": last.loader["world_size"],
                "loader": {name: own[0].loader[name] for name in ("number", "dataset", "built_at")},
                "was_used_last": last in own,
                "epochs": [
                    {"epoch": e.number, "batches": e.batches, "all_batches": e.all_batches}
                    | {"is_exhausted": _is_exhausted(e)}
                    for e in own
                ],
            }
            counts.append(count)
            latest += [(pid, last, count)] * (last in own)
    return counts, latest


def _distributed(trainer: Trainer) -> list[Epoch]:
    return [epoch for epoch in trainer.epochs() if epoch.loader["world_size"] > 1]


def _sign_of_a_collective(pid: int, seconds: float, epoch: Epoch) -> str | None:
    usual_step = (epoch.since - epoch.began - epoch.waited) / max(epoch.batches - 1, 1)
    if seconds < 5 * usual_step or not proc.is_alive(pid):
        return None
    rank, files = epoch.loader["rank"], None
    with contextlib.suppress(pyspy.Unavailable):
        files = [
            f.frame.file
            for thread, frames in pyspy.stacks(pid, False)
            if thread in (pid, None)
            for f in frames[:1]
        ]
    if any(part in file for file in files or () for part in _COLLECTIVES):
        return (
            f"rank {rank} has been in a collective or a backward pass, {seconds:.0f} s after its last batch"
        )
    uses_a_gpu = any(path.startswith(("/dev/nvidia", "/dev/kfd")) for path in proc.descriptors(pid).values())
    if seconds > _SECONDS_UNSEEN and (uses_a_gpu or not files):
        return f"rank {rank} has asked for no batch in {seconds:.0f} s"
    return None


def _environment(pid: int, count: Count) -> dict[str, Any]:
    return environment_of(pid) | {"rank": count["rank"], "world_size": count["world_size"]}


def _incident(uneven: Uneven, pid: int, sign: str | None, done: str) -> Incident:
    finding = Finding(
        "rank-desync",
        "likely" if sign and "collective" in sign else "possible",
        uneven.summary,
        {rank_counts.KEY: uneven.counts},
        (sign or f"the job failed before rank {uneven.longer['rank']} had finished that epoch",),
    )
    return compose(finding, "warned", done, _environment(pid, uneven.longer), loader=uneven.longer["loader"])
