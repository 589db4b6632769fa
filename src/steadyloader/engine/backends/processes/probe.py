"""A throwaway worker process, as far as it is the same on every system."""

from __future__ import annotations

import abc
import time

from ....forensics import opened_files
from ....forensics.evidence import Death, Stage
from ...core.backend import Attention
from ...core.messages import Epoch
from ...core.schedule import Task
from ...protocol import (
    MaySkip,
    NeedsSubstitutes,
    NoticesOnly,
    Reply,
    SkipDecision,
    SubstituteKeys,
)
from .abandoned_locks import SECONDS_IF_SHARED
from .monitor import Monitor

_SECONDS_TO_LEAVE = 0.2
_SECONDS_TO_START = 120
"""The time that a new interpreter gets for its imports and the dataset's pickle."""


class Probe(abc.ABC):
    """A throwaway worker process for one experiment."""

    def __init__(self, monitor: Monitor) -> None:
        self.worker, self._monitor = monitor.worker, monitor

    @abc.abstractmethod
    def _wait_for_news(self) -> None:
        """Wait for up to one tick."""

    @abc.abstractmethod
    def _next_reply(self) -> Reply | None: ...

    def _death(self) -> Death | None:
        """Return the worker's death, once `_next_reply` has all that it had sent."""
        return self._monitor.check(Attention.SUSPECT)

    def load(self, task: Task, epoch: Epoch, seconds: float) -> Reply | Death | None:
        """Have the worker load `task`, and return its reply or its death.

        Returns None `seconds` after the worker has started, or if it keeps waiting for what it shares.
        """
        self.worker.request(task, epoch)
        deadline, latest_start = time.monotonic() + seconds, time.monotonic() + _SECONDS_TO_START
        while time.monotonic() < deadline:
            if self.worker.progress.position.stage is Stage.STARTING:
                deadline = min(time.monotonic(), latest_start) + seconds
            self._wait_for_news()
            if reply := self._reply():
                return reply
            if death := self._death():
                return self._reply() or death
            stall = self._monitor.stall
            if stall.waiting and stall.waiting.kind.is_shared and stall.seconds > SECONDS_IF_SHARED:
                break
        return None

    def _reply(self) -> Reply | None:
        """Return the task's reply if it has come. A probe gets no substitutes, and may skip any sample."""
        while reply := self._next_reply():
            if type(reply.content) is NeedsSubstitutes:
                self.worker.post(SubstituteKeys(None))
            elif type(reply.content) is MaySkip:
                self.worker.post(SkipDecision(blames_sample=True))
            elif type(reply.content) is not NoticesOnly:
                return reply
        return None

    def opened_files(self) -> list[str]:
        return opened_files.of_worker(self.worker.progress)

    def close(self) -> None:
        self.worker.dismiss()
        self.worker.wait(_SECONDS_TO_LEAVE if self.worker.progress.is_between_batches else 0)
        self.worker.discard()
