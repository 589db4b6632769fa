"""In the launcher: name the batches that a failed job had in hand. Nothing is loaded for that."""

from __future__ import annotations

import dataclasses
import marshal
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...diagnosis.compose import compose
from ...diagnosis.finding import Finding
from ...engine.recipes.lines import Recipe, line_of
from ...report import batch_records, job_command
from ...report.incident import Incident
from ...report.text import batches_text
from .monitor import JobProcess
from .post_mortem import environment_in

_LOST_PEER = re.compile(r"gloo.*Connection (?:closed|reset) by peer|ncclRemoteError", re.DOTALL)


class _Entry(NamedTuple):
    """An entry of a trainer's ring, as `engine/recipes/in_hand.py` wrote it."""

    owner: int
    epoch: bytes
    to_name: int
    recipe: Recipe
    start_states: bytes | None


def first_to_end(processes: Sequence[JobProcess]) -> JobProcess | None:
    """Return the rank whose end has most likely brought the others down. One that lost a peer has not."""

    def has_lost_a_peer(process: JobProcess) -> bool:
        return bool(_LOST_PEER.search((process.ending or {}).get("error", {}).get("message", "")))

    def end_of(process: JobProcess) -> float:
        return float((process.ending or {}).get("at", process.gone_at))

    ended = [each for each in _ranks(processes) if end_of(each) < math.inf and not has_lost_a_peer(each)]
    return min(ended, key=end_of, default=None)


def _ranks(processes: Sequence[JobProcess]) -> list[JobProcess]:
    """Return each rank's latest process, since a job may be restarted."""
    return list({process.environment.get("rank") or 0: process for process in processes}.values())


def step_failure(
    failed: JobProcess, processes: Sequence[JobProcess], environment: Mapping[str, str]
) -> Incident | None:
    """Return the incident of a process that has failed, or None if it had no batch in hand.

    The other ranks' batches go with it: one rank's NaN is every rank's after the next all-reduce.
    """
    own = _in_hand(failed)
    if not own:
        return None
    lines = own + [line for other in _ranks(processes) if other is not failed for line in _in_hand(other)]
    epochs = batch_records.epochs_in([batch_records.HEADER, *lines], "the trainer's memory")
    batches = [
        {
            "rank": epoch.line["rank"],
            "loader": epoch.line["loader"]["number"],
            "epoch": epoch.line["epoch"],
            "first": epoch.batches[0]["batch"],
            "last": epoch.last,
        }
        for epoch in epochs
    ]
    first = epochs[0].line
    who = "The job" if first["world_size"] == 1 else f"Rank {first['rank']}"
    held = f"{batches_text(batches[0])} of {first['loader']['dataset']}"
    evidence: dict[str, Any] = {"batches": batches}
    if error := (failed.ending or {}).get("error"):
        evidence["error"] = error
    return compose(
        Finding("step-failed", "likely", f"{who} failed in the middle of an epoch, at {held}", evidence),
        "raised",
        "nothing: the job ended",
        environment_in(failed.pid, failed),
        job_command.as_record(environment) | {"record": [batch_records.HEADER, *lines]},
        loader=first["loader"],
        epoch=first["epoch"],
    )


def with_batches(crash: Incident, failure: Incident) -> Incident:
    """Add to a crash's report the batches that were in hand, whose recipes `failure` has."""
    command = {name: part for name, part in (failure.replay or {}).items() if name == "command"}
    evidence = crash.evidence | {"batches": failure.evidence["batches"]}
    return dataclasses.replace(crash, evidence=evidence, replay=command)


def _in_hand(process: JobProcess) -> list[dict[str, Any]]:
    """Return the lines of a record for the batches that a process was at work on, its last loader's first."""
    assert process.trainer is not None
    entries = [_Entry(owner, *entry) for owner, entry in process.trainer.ring.entries()]
    is_in_a_loader = any(epoch.is_open and epoch.is_waiting for epoch in process.trainer.epochs())
    if not entries or not entries[-1].to_name or (is_in_a_loader and not process.ending):
        return []
    newest = entries[-1]
    places = [place for place, entry in enumerate(entries) if entry.owner == newest.owner]
    entries = entries[places[-newest.to_name :][0] :]  # with those of any loader that is read beside it

    lines = []
    for owner in dict.fromkeys(entry.owner for entry in reversed(entries)):
        own = [entry for entry in entries if entry.owner == owner][-newest.to_name :]
        epoch = marshal.loads(own[0].epoch)
        lines.append(epoch)
        for entry in own:
            start_states = None if entry.start_states is None else marshal.loads(entry.start_states)
            lines.append(line_of(entry.recipe, epoch["is_batched"], start_states))
    return lines
