"""In the launcher: report a rank that ended over a collective, with what the other ranks were doing."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from ...diagnosis.collectives import Rank, judge_abort, judge_timeout
from ...forensics.status_reader import Epoch, Trainer, position_in, progress_at
from ...forensics.watchdog import Abort
from ...report.incident import Incident
from ...system import proc
from .monitor import JobProcess
from .post_mortem import environment_in, incident_in


def aborted(process: JobProcess, abort: Abort, trainers: Sequence[Trainer]) -> Incident:
    """Report a process that one of NCCL's threads is aborting."""
    own, others = _ranks(process.pid, trainers)
    rank = own.rank if own else environment_in(process.pid, process)["rank"]
    finding = judge_abort(rank, abort, own, others)
    stack = process.crash_log.main_threads_stack() if process.crash_log else []
    evidence = finding.evidence | {"python_stack": [frame._asdict() for frame in stack]}
    finding = dataclasses.replace(finding, evidence=evidence, signal="SIGABRT")
    return incident_in(process, process.pid, finding, "the process was read, and its abort went on")


def timed_out(process: JobProcess, message: str, trainers: Sequence[Trainer]) -> Incident:
    """Report a process that is ending with a collective's timeout as its uncaught exception.

    One that has no loader may only be passing on its child's error, so it is not given a rank.
    """
    own, others = _ranks(process.pid, trainers)
    finding = judge_timeout(own.rank if own else None, message, others)
    return incident_in(process, process.pid, finding, "nothing: the error ended the process")


def _ranks(pid: int, trainers: Sequence[Trainer]) -> tuple[Rank | None, list[Rank]]:
    """Return the place of the process with that pid, if it has a loader, and those of the other ranks."""
    own = None
    others: dict[int, Rank] = {}
    for trainer in trainers:  # after a restart, each rank's last process wins
        epochs = trainer.epochs()
        if epochs and trainer.pid == pid:
            own = _rank(trainer, epochs)
        elif any(epoch.loader["world_size"] > 1 for epoch in epochs):
            other = _rank(trainer, epochs)
            others[other.rank] = other
    if own:
        others.pop(own.rank, None)
    return own, [others[number] for number in sorted(others)]


def _rank(trainer: Trainer, epochs: Sequence[Epoch]) -> Rank:
    waiting = [epoch for epoch in epochs if epoch.is_open and epoch.is_waiting]
    if waiting:
        epoch = min(waiting, key=lambda epoch: epoch.since)
    else:
        epoch = max(epochs, key=lambda epoch: epoch.since)
    is_alive = proc.is_alive(trainer.pid)
    return Rank(
        max(epochs, key=lambda epoch: epoch.loader["world_size"]).loader["rank"],
        trainer.pid,
        is_alive,
        is_loading=bool(waiting),
        seconds=round(time.monotonic() - epoch.since, 3),
        batches=epoch.batches,
        loader={name: epoch.loader[name] for name in ("number", "dataset", "built_at")},
        sample=_slowest_sample(trainer, epoch) if waiting and is_alive else None,
    )


def _slowest_sample(trainer: Trainer, epoch: Epoch) -> dict[str, Any] | None:
    """Return the sample that has been loading for longest, if it has for most of the trainer's wait."""
    positions = []
    if not epoch.loader["num_workers"]:
        positions.append(position_in(trainer.progress_of(epoch), epoch.loader, None))
    for worker, pid in epoch.workers.items():
        if page := progress_at(pid):
            positions.append(position_in(page, epoch.loader, worker))
    halfway = (epoch.since + time.monotonic()) / 2
    slow = [position for position in positions if position.sample and position.since < halfway]
    return min(slow, key=lambda position: position.since).sample if slow else None
