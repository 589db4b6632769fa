"""What to say about a worker that is slow, and is left alive."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..forensics.evidence import Death, Stage, WorkerPosition
from ..system.waits import Wait
from .checks import BARRIER_ADVICE
from .deaths import opening_for, what_happened
from .finding import SAMPLE, Finding


def judge_stall(
    worker: int, position: WorkerPosition, seconds: float, state: str, on_a_lock: bool, facts: dict[str, Any]
) -> Finding:
    """Return the warning about a worker that is slow.

    `state` is the kernel's letter for the loading thread.
    """
    doing = f"loading {SAMPLE}" if position.stage is Stage.SAMPLE else position.stage.activity
    notes = {
        "D": ["It is waiting on a disk or a network file system."],
        "T": ["It has been stopped by a signal; SIGCONT resumes it."],
        "t": ["A debugger has stopped it."],
    }.get(state, [])
    if on_a_lock:
        notes.append(
            "The loading thread waits on a lock with no timeout. Another thread or an alarm may yet "
            "release it; if the lock was held when the worker was forked, nothing will, "
            "and --clean-start is the cure."
        )
    return Finding(
        "slow-sample",
        "possible" if on_a_lock else "likely",
        f"Worker {worker} has been {doing} for {seconds:.0f} s",
        facts | {"stage": position.stage.name.lower(), "stalled_seconds": round(seconds, 1), "notes": notes},
        slot=position.slot if position.stage is Stage.SAMPLE else None,
    )


def as_an_empty_share(stall: Finding, worker: int) -> Finding:
    """Return the warning about a worker of a stream that is not waiting for anything, and gives no item."""
    seconds = stall.evidence["stalled_seconds"]
    summary = f"Worker {worker} has computed for {seconds:.0f} s without an item: its share may be empty"
    return dataclasses.replace(
        stall,
        cause="empty-share",
        confidence="possible",
        summary=summary,
        slot=None,
        advice="See whether the line shown loops over nothing: a source with fewer items or shards than "
        "there are workers over all ranks, or a filter that lets nothing through. If it is only "
        "slow, nothing is wrong.",
    )


def judge_abandoned_lock(
    death: Death | None,
    worker: int,
    position: WorkerPosition,
    wait: Wait,
    seconds: float,
    facts: dict[str, Any],
    is_recent: bool,
) -> Finding:
    """Return the verdict on workers that wait for a lock which an earlier worker may have held.

    Without a `death`, that worker was replaced in good order. `is_recent` says that its successor has made
    nothing.
    """
    if death is None:
        origin, opening = "A worker was replaced", "DataLoader worker cannot go on."
    else:
        origin = f"Worker {death.worker} {what_happened(death)} while {death.position.stage.activity}"
        opening = opening_for(death)
        facts = facts | {"death": death.as_evidence()}
    return Finding(
        "lock-abandoned",
        "likely" if wait.is_shared and is_recent else "possible",
        f"{origin}. Now no worker moves, and worker {worker} has been waiting for {seconds:.0f} s "
        f"{wait.value}, while {position.stage.activity}",
        facts | {"stage": position.stage.name.lower(), "stalled_seconds": round(seconds, 1)},
        signal=death.signal_name if death else None,
        opening=opening,
    )


def judge_barrier(death: Death, wait: Wait, seconds: float, facts: dict[str, Any]) -> Finding:
    """Return the verdict on a stream's new worker, which waits where the first ones went through together."""
    return Finding(
        "lock-abandoned",
        "likely",
        f"Worker {death.worker} {what_happened(death)}. Its replacement has been waiting for {seconds:.0f} s "
        f"{wait.value} as its stream opens, while the other workers are past that point: they seem to meet "
        "at a barrier there",
        facts | {"death": death.as_evidence(), "stalled_seconds": round(seconds, 1)},
        signal=death.signal_name,
        opening=opening_for(death),
        advice=f"{BARRIER_ADVICE} --stream-standby, or stream_standby=True, starts a new worker past it.",
    )
