"""Notice that the workers wait for something that a dead worker took with it.

The kernel does not release a `multiprocessing.Lock` when its holder dies, nor put back what it took from
a queue. torch raises at the death. Going on must not turn that into a hang.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....diagnosis.finding import Finding
from ....diagnosis.stalls import judge_abandoned_lock, judge_barrier
from ....forensics.evidence import Death, Stage
from ....forensics.stalls import WaitHistory
from ....system.waits import Wait
from .monitor import Monitor
from .pool import unnoticed_death

SECONDS_IF_SHARED = 6.0
_SECONDS_IF_DOUBTFUL = 20.0
_SECONDS_AFTER_RECYCLING = 60.0
"""How long to wait after a worker was recycled.

Such a worker released its locks. Its first sample may still have taken something from a queue.
"""


def abandoned_lock(awaited: Monitor, with_work: Sequence[Monitor], history: WaitHistory) -> Finding | None:
    """Return a finding if all the workers with work wait in vain. One that moves may hold the lock."""
    worker = awaited.worker
    waiting, seconds = awaited.stall.waiting, awaited.stall.seconds
    if waiting is None or seconds < max(SECONDS_IF_SHARED, 2 * history.longest):
        return None
    if not all(monitor.stall.waiting and monitor.stall.seconds > seconds / 2 for monitor in with_work):
        return None
    position = worker.progress.position
    if lost := _death_before_a_barrier(awaited, history):
        return judge_barrier(lost, waiting.kind, seconds, awaited.glimpse().facts)
    death = history.death_behind(waiting)
    if not death and waiting.kind.may_be_shared:
        death = unnoticed_death()
    if death:
        allowed = _seconds_allowed_after_a_death(waiting.kind, history) * awaited.stall.patience
    elif worker.worker_id in history.unreplaced and waiting.kind.is_shared:
        allowed = 0 if position.stage is Stage.INIT else _SECONDS_AFTER_RECYCLING
    else:
        return None
    if seconds < allowed:
        return None
    facts = awaited.glimpse().facts
    is_recent = bool(history.unreplaced) and (death is not None or position.stage is Stage.INIT)
    return judge_abandoned_lock(death, worker.worker_id, position, waiting.kind, seconds, facts, is_recent)


def _death_before_a_barrier(awaited: Monitor, history: WaitHistory) -> Death | None:
    """Return the death of its predecessor, if a worker keeps looking for something as its stream opens.

    The first workers got past that place together, and no lock is waited for in that way.
    """
    position, waiting = awaited.worker.progress.position, awaited.stall.waiting
    is_at_the_start = position.stage in (Stage.OPENING, Stage.SAMPLE) and not position.slot
    if position.fast_forwarding and is_at_the_start and waiting and waiting.kind is Wait.POLLING:
        return history.unreplaced.get(awaited.worker.worker_id)
    return None


def _seconds_allowed_after_a_death(wait: Wait, history: WaitHistory) -> float:
    """Return how much longer to wait. Only a wait on something shared is surely for the dead worker."""
    if wait.is_shared:
        return 0
    if history.unreplaced or wait.may_be_shared:
        return _SECONDS_IF_DOUBTFUL
    return math.inf
