"""Tell a process that can never go on from one that is only slow, without disturbing either."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass, field

from ..system import proc, waits
from . import pyspy, recursion, stacks
from .evidence import Death, Frame, Stage

SECONDS_BETWEEN_LOOKS = 0.5
DEPTH_JITTER = 10


@dataclass
class WaitHistory:
    """What one loader has seen, by which a wait is judged."""

    longest: float = 0
    """The longest of the waits that came to an end, in seconds."""
    last_death: Death | None = None
    unreplaced: dict[int, Death | None] = field(default_factory=dict)
    """The death of each worker whose successor has made no batch yet, by id.

    It is None for one that left in good order.
    """

    def note_departure(self, worker: int, death: Death | None) -> None:
        self.unreplaced[worker] = death
        if death and death.position.stage not in (Stage.IDLE, Stage.EXITING):  # it may have held something
            self.last_death = death
            _deaths.append((death, waits.shared_objects(os.getpid())))

    def death_behind(self, waiting: waits.Waiting) -> Death | None:
        """Return the death that may have left this lock held.

        That is this loader's last, or another loader's if that worker had the very lock.
        """
        others = (death for death, reachable in reversed(_deaths) if waiting.inode in reachable)
        return self.last_death or next(filter(None, self.unreplaced.values()), None) or next(others, None)


_deaths: deque[tuple[Death, frozenset[int]]] = deque(maxlen=8)
"""The latest in this process, each with the shared objects that existed then."""


def is_deadlocked(earlier: list[proc.Thread], later: list[proc.Thread]) -> bool:
    """Say whether every thread waits for another, and none has run between two looks.

    One look is not enough: a healthy thread pool can pass through that state. A signal could end it.
    """
    return bool(later) and earlier == later and all(t.waits_for_ever and not t.expects_signal for t in later)


def recursion_depth(pid: int, recursion_limit: int) -> int | None:
    """Return the depth of the loading thread's stack, if that is a cycle that could be near the limit.

    Calls through C count toward the limit too, so only the process itself can tell.
    """
    frames = _loading_stack(pid)
    return (
        len(frames) if len(frames) > recursion_limit // 5 and recursion.repeating_functions(frames) else None
    )


def _loading_stack(pid: int) -> list[Frame]:
    for _ in range(3):  # a stack that changes under py-spy can make it fail
        try:
            threads = [
                [spied.frame for spied in thread] for _, thread in pyspy.stacks(pid, with_locals=False)
            ]
        except pyspy.Unavailable:
            continue
        if frames := next(filter(stacks.serves_loader, threads), None):
            return frames
    return []
