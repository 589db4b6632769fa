"""The verdict on a rank that ended over a collective, from its message and from where the ranks were."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..forensics import wordings
from ..forensics.watchdog import WATCHDOG, Abort
from ..report.text import duration_text, sample_text
from .finding import Finding

_LONG_WAIT = 2.0
"""A healthy rank is often inside `next()` for less than this many seconds."""
_MOST_RANKS_SHOWN = 8
_TIMEOUT = re.compile(r"Timeout\(ms\)=(\d+)|Timed out waiting (\d+)ms|monitoredBarrier in (\d+) ms")
_LOOK_AT_THE_LOADER = (
    "Find out what that rank's loader was waiting for: its own warnings give the stack. To end a hang in "
    "time, set --sample-timeout. If the loading is only slow, give init_process_group a longer timeout."
)
_ONLY_THE_MESSENGER = (
    "That thread ends the process after a failure elsewhere: a CUDA error, the network, or the loss of "
    "another rank. Read the first error that any rank printed."
)


class Rank(NamedTuple):
    """Where one rank of this machine was when a collective failed."""

    rank: int
    pid: int
    is_alive: bool
    is_loading: bool
    """Whether it was inside `next()` or `iter()`."""
    seconds: float
    """The seconds since it last entered or left one of those."""
    batches: int
    """How many batches it has had in this epoch."""
    loader: dict[str, Any]
    sample: dict[str, Any] | None = None
    """The one that has been loading for longest."""


def judge_timeout(rank: int | None, message: str, others: Sequence[Rank]) -> Finding:
    """Judge a rank whose own error says that a collective timed out."""
    gave_up, late = f"{_name(rank)} gave up waiting for another rank", _who_was_late(others)
    finding = Finding(
        "collective-timeout", "proved", f"{gave_up}. {late}", _evidence(message, others), _places(others)
    )
    loading = _loading(others)
    if not loading:  # it may have called a collective that the others never do
        return finding
    timeout = _timeout_in(message)
    if timeout and loading[0].seconds < timeout / 2:
        note = f"That alone does not explain a wait of {duration_text(timeout)}."
        return dataclasses.replace(finding, evidence=finding.evidence | {"notes": [note]})
    summary = f"{gave_up}; it is not the cause. {late}"
    return dataclasses.replace(finding, summary=summary, advice=_LOOK_AT_THE_LOADER)


def judge_abort(rank: int | None, abort: Abort, own: Rank | None, others: Sequence[Rank]) -> Finding:
    """Judge a rank that NCCL's watchdog or heartbeat monitor has aborted."""
    message = abort.message or ""
    if wordings.COLLECTIVE_TIMEOUT.is_in(message):
        return judge_timeout(rank, message, others)
    summary = f"{_name(rank)} was aborted by NCCL's {abort.by}"
    evidence = _evidence(message, others)
    if message and abort.by == WATCHDOG:
        summary = f"{summary}, which had noticed an error"
        return Finding("trainer-crash", "likely", summary, evidence, advice=_ONLY_THE_MESSENGER)

    # The heartbeat monitor says the same after a timeout as after an error, on whichever rank that was.
    if not message:
        evidence["missing"] = ["its reason could not be read; it is in the job's output"]
    if own and own.is_loading and own.seconds > _LONG_WAIT:
        summary = f"{summary}, and may be the rank that others waited for: it {_place(own)}"
        return Finding("slow-sample", "possible", summary, evidence, _places(others))
    is_another_late = any(other.seconds > _LONG_WAIT for other in _loading(others))
    if is_another_late or wordings.TIMEOUT_OR_ERROR.is_in(message):
        summary = f"{summary}, perhaps after waiting for another rank. {_who_was_late(others)}"
        advice = _LOOK_AT_THE_LOADER if is_another_late else None
        return Finding("collective-timeout", "possible", summary, evidence, _places(others), advice=advice)
    return Finding("trainer-crash", "possible", summary, evidence, advice=_ONLY_THE_MESSENGER)


def _name(rank: int | None) -> str:
    return "A rank" if rank is None else f"Rank {rank}"


def _loading(ranks: Sequence[Rank]) -> list[Rank]:
    """Return those that were inside `next()`, the one that had been there for longest first."""
    return sorted((rank for rank in ranks if rank.is_loading), key=lambda rank: -rank.seconds)


def _who_was_late(others: Sequence[Rank]) -> str:
    if loading := _loading(others):
        return f"Rank {loading[0].rank} {_place(loading[0])}"
    if others:
        return "No other rank that this launcher can see was inside next()"
    return "This launcher can see no other rank's loader"


def _place(rank: Rank) -> str:
    """Say where the rank was, in words that follow its name."""
    seconds = duration_text(rank.seconds)
    if not rank.is_loading:
        return f"last left next() {seconds} ago" + ("" if rank.is_alive else ", and has ended")
    if not rank.is_alive:
        return f"has ended inside next(), which it entered {seconds} ago"
    if rank.sample:
        what = "" if "position" in rank.sample else "sample "
        return f"had been inside next() for {seconds}, with {what}{sample_text(rank.sample)} still loading"
    return f"had been inside next() for {seconds}"


def _places(others: Sequence[Rank]) -> tuple[str, ...]:
    ranks = _loading(others) + [rank for rank in others if not rank.is_loading]
    return tuple(
        f"rank {rank.rank} (pid {rank.pid}, {rank.batches:,} batches into its epoch) {_place(rank)}"
        for rank in ranks[:_MOST_RANKS_SHOWN]
    )


def _evidence(message: str, others: Sequence[Rank]) -> dict[str, Any]:
    evidence: dict[str, Any] = {"other_ranks": [rank._asdict() for rank in others]}
    if message:
        evidence["error"] = {"type": "torch.distributed", "message": message}
    return evidence


def _timeout_in(message: str) -> float | None:
    match = _TIMEOUT.search(message)
    return int(match[match.lastindex or 1]) / 1000 if match else None
