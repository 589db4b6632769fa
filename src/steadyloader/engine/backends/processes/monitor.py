"""Watch one worker process for its death, as far as that is the same on every system."""

from __future__ import annotations

import abc
import dataclasses
import time
from typing import Any, NamedTuple

from ....forensics.evidence import Death, ExitReason, Frame, WorkerPosition
from ....forensics.progress import WARM_UPS
from ...core.backend import Attention
from .replies import Replies
from .stall import StallClock
from .worker import WorkerHandle


class Glimpse(NamedTuple):
    """What can be seen of a living worker without disturbing it."""

    facts: dict[str, Any]
    state: str = "?"
    """The kernel's letter for the loading thread."""
    is_on_a_lock: bool = False


class Monitor(abc.ABC):
    """One worker process with its replies and its stall clock, watched for its death."""

    def __init__(self, worker: WorkerHandle, replies: Replies, stall: StallClock) -> None:
        self.worker, self.replies, self.stall = worker, replies, stall
        self.death: Death | None = None
        self._born = time.monotonic()
        self._warm_ups = 0

    def is_catching_up(self) -> bool:
        """Say whether the worker is fast-forwarding, or has thrown a load away since this was last asked."""
        progress = self.worker.progress
        earlier, self._warm_ups = self._warm_ups, progress.cells[WARM_UPS]
        return self._warm_ups > earlier or progress.position.fast_forwarding

    def check(self, attention: Attention) -> Death | None:
        """Return the worker's death if it has died, crashed or stuck for good. It has then been ended."""
        if self.death is None and (death := self._check(attention)):
            self.worker.kill()
            self.stall.note_progress()
            self.death = dataclasses.replace(death, lifetime=time.monotonic() - self._born)
        return self.death

    @abc.abstractmethod
    def _check(self, attention: Attention) -> Death | None:
        """Return the death, with its evidence, of a worker that has exited or is to be ended."""

    @abc.abstractmethod
    def glimpse(self) -> Glimpse: ...

    def _death(self, reason: ExitReason, position: WorkerPosition | None = None, **details: Any) -> Death:
        worker = self.worker
        return Death(worker.worker_id, worker.pid, reason, position or worker.progress.position, **details)

    def _dumped_stack(self) -> list[Frame]:
        self.worker.crash_log.read()
        return self.worker.crash_log.stack()
