"""Tell a silent worker that waits from one that computes, by its processor time alone."""

from __future__ import annotations

from ....forensics import stalls
from ....forensics.evidence import ExitReason
from ....system.waits import Wait, Waiting
from ...core.backend import Attention
from ..processes.stall import StallClock
from .process import PortableWorker

_BUSY_SHARE = 0.1


class IdleStallClock(StallClock):
    """A stall clock that notes when its worker uses next to no processor time."""

    _worker: PortableWorker

    def _restart(self, mark: bytes) -> None:
        super()._restart(mark)
        self._looked_at = 0.0
        self._cpu_seconds: float | None = None

    def _look(self, attention: Attention) -> ExitReason | None:
        seconds = self.seconds - self._looked_at
        if attention < Attention.WAITING or seconds < stalls.SECONDS_BETWEEN_LOOKS or not self._is_loading:
            return None
        from ....system import process_tree  # which a job that never stalls need not import

        earlier, self._cpu_seconds = self._cpu_seconds, process_tree.cpu_seconds(self._worker.pid)
        self._looked_at = self.seconds
        if earlier is not None and (self._cpu_seconds or 0) - earlier > _BUSY_SHARE * seconds:
            self.waiting = None
        else:
            self.waiting = Waiting(Wait.IDLE if self._worker.may_share_a_lock else Wait.UNKNOWN)
        return None
