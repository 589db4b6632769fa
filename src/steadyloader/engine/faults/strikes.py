"""When to stop replacing a worker and ask why it dies. No I/O."""

from __future__ import annotations

import enum

from ...forensics.evidence import Death, ExitReason, Stage

MAX_FRUITLESS_DEATHS = 8
_REPEATABLE = (
    Stage.STARTING,
    Stage.INIT,
    Stage.OPENING,
    Stage.SAMPLE,
    Stage.BATCH,
    Stage.COLLATE,
    Stage.PACK,
)


_OWN_DOING = (
    ExitReason.CRASHED,
    ExitReason.EXITED,
    ExitReason.OUT_OF_MEMORY,
    ExitReason.DEADLOCKED,
    ExitReason.TIMED_OUT,
)


class Decision(enum.Enum):
    """What to do after a worker's death."""

    RETRY = enum.auto()
    INVESTIGATE = enum.auto()
    """It has died in the same place again."""
    GIVE_UP = enum.auto()


def _strikes_needed(death: Death) -> int | None:
    if death.reason is ExitReason.RUNAWAY:
        return 1
    # Before its handlers are set, a signal from outside looks like a crash of its own.
    if death.reason is ExitReason.CRASHED and death.position.stage is Stage.STARTING and not death.stack:
        return 3
    if death.reason in _OWN_DOING and death.position.stage in _REPEATABLE:
        return 2
    # Two kills from outside can land on one slow sample, or on a spawned worker's slow start.
    if death.reason is ExitReason.KILLED and death.position.stage in _REPEATABLE[1:]:
        return 3
    return None


def is_repeat(one: Death, other: Death) -> bool:
    return one.position == other.position and one.reason is other.reason


class Strikes:
    """One worker id's deaths since it last made progress."""

    def __init__(self) -> None:
        self.deaths: list[Death] = []

    def add(self, death: Death) -> Decision:
        self.deaths.append(death)
        needed = _strikes_needed(death)
        if needed and sum(is_repeat(death, earlier) for earlier in self.deaths) >= needed:
            return Decision.INVESTIGATE
        if death.reason is ExitReason.FAST_FORWARD_TOO_SLOW or len(self.deaths) >= MAX_FRUITLESS_DEATHS:
            return Decision.GIVE_UP
        return Decision.RETRY

    def clear(self) -> list[Death]:
        deaths, self.deaths = self.deaths, []
        return deaths

    def forget(self, explained: list[Death]) -> None:
        self.deaths = [death for death in self.deaths if death not in explained]
