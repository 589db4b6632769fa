"""Choose the next way of bringing one worker's stream back, given those that have failed. No I/O."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ....diagnosis import checks
from ....forensics.evidence import Check, Failure
from ...state.fingerprint import UNREADABLE
from ...state.shared_sources import Source
from ...state.snapshots import ResumeFrom, Resumption, StreamPosition

_SECONDS_TO_REPEAT = 30

_WHEN_PLANNED = (ResumeFrom.STATE, ResumeFrom.STANDBY, ResumeFrom.START)
_EARLY_IN_THE_EPOCH = (ResumeFrom.STANDBY, ResumeFrom.START, ResumeFrom.STATE)
_LATE_IN_THE_EPOCH = (ResumeFrom.STANDBY, ResumeFrom.STATE, ResumeFrom.START)


def seconds_to_repeat(max_recovery_time: float) -> float:
    """Return how much work a new worker should do again, so that its check means something."""
    return min(_SECONDS_TO_REPEAT, max_recovery_time / 2)


class Circumstances(NamedTuple):
    """What the choice depends on, besides the stream's position."""

    max_recovery_time: float
    has_standby: bool = False
    is_planned: bool = False
    """Whether this is a resume or a recycling, for which the user has asked to rely on the latest state."""


@dataclass
class Attempts:
    """What has been tried to bring one worker's stream back, since its last batch."""

    failed: dict[ResumeFrom, str] = field(default_factory=dict)
    """Each way that has failed or is ruled out, with why."""
    has_tried_state: bool = False
    """Whether a state has been tried with `opens_as_at_first`, which leaves the other manner to try."""
    has_diverged: bool = False
    was_too_slow: bool = False
    storage_errors: list[Failure] = field(default_factory=list)
    outage_began: float | None = None
    others_fail: bool = False
    """Whether items that another worker has delivered do not load either."""
    shared: Source | None = None
    """What the stream takes its work from, if that rules every way out."""
    barrier: str | None = None
    """The path of the barrier at which the workers meet, if that rules out every way but a standby."""
    continuation: Check | None = None
    """What to report, once the position has been moved back under `on_stream_loss="continue"`."""
    delivered: int = 0
    """The batches that the stream had given, before its position was moved back."""

    def next_way(self, position: StreamPosition | None, circumstances: Circumstances) -> ResumeFrom | None:
        """Return the best way that is left, or None. With no position, the epoch has given no batch yet."""
        if position is None:
            if ResumeFrom.START in self.failed and not self.continuation:
                return None
            return ResumeFrom.START
        if self.continuation:
            if ResumeFrom.UNCHECKED_STATE in self.failed:
                return None
            return ResumeFrom.UNCHECKED_STATE
        if position.mark.digest == UNREADABLE:
            self.failed[ResumeFrom.START] = checks.UNREADABLE.account
            return None

        limit = circumstances.max_recovery_time
        if position.seconds > limit:
            self.was_too_slow = True
            why = f"it took {position.seconds:.1f} s to get this far, and max_recovery_time is {limit:g} s"
            self.failed[ResumeFrom.START] = f"{ResumeFrom.START.value}: {why}"
        is_possible = {
            ResumeFrom.STANDBY: circumstances.has_standby,
            ResumeFrom.START: ResumeFrom.START not in self.failed,
            ResumeFrom.STATE: position.has_checkable_state and ResumeFrom.STATE not in self.failed,
        }
        if circumstances.is_planned:
            order = _WHEN_PLANNED
        elif position.seconds <= seconds_to_repeat(limit):
            order = _EARLY_IN_THE_EPOCH
        else:
            order = _LATE_IN_THE_EPOCH
        return next((way for way in order if is_possible[way]), None)

    def note_failure(self, resumption: Resumption, why: str) -> None:
        if resumption.opens_as_at_first:
            self.has_tried_state = True
        else:
            self.failed[resumption.way] = why

    def rule_out_all(self, shared: Source) -> None:
        """Note that the lost worker may have claimed records from something that all workers share."""
        self.shared = shared
        self.failed[ResumeFrom.START] = checks.takes_from(shared)

    def rule_out_opening(self, barrier: str) -> None:
        """Note that a new worker which opened the stream could wait for ever for the others."""
        self.barrier = barrier
        self.failed[ResumeFrom.START] = self.failed[ResumeFrom.STATE] = checks.meets_at(barrier)
