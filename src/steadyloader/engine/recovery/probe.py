"""A throwaway worker for one experiment."""

from __future__ import annotations

import time
from typing import Any

from ...forensics.evidence import Death
from ...forensics.stalls import WaitHistory
from ...options import Options
from ..protocol import NeedsRuling, NeedsSubstitutes, NoticesOnly, Reply, Ruling, SubstituteKeys, WorkerArgs
from ..trainer.monitor import WorkerMonitor
from ..trainer.pool import TICK, Poller
from ..trainer.stall import Attention
from ..trainer.template import start_worker
from .abandoned_locks import SECONDS_IF_SHARED


class Probe:
    """A throwaway worker process for one experiment."""

    def __init__(self, context: Any, args: WorkerArgs, options: Options) -> None:
        self.worker = start_worker(context, args)
        self._monitor = WorkerMonitor(self.worker, options, WaitHistory())
        self._poller = Poller([self._monitor])

    def result(self, deadline: float) -> Reply | Death | None:
        """None when the deadline passes, or it waits for a lock that a dead process may hold."""
        while time.monotonic() < deadline:
            self.worker.channel.flush()
            self._poller.with_news(self._poller.poll(TICK))
            if reply := self._reply():
                return reply
            if death := self._monitor.check(Attention.SUSPECT):
                return self._reply() or death
            stall = self._monitor.stall
            if stall.waiting and stall.waiting.kind.is_shared and stall.seconds > SECONDS_IF_SHARED:
                break
        return None

    def _reply(self) -> Reply | None:
        while reply := self.worker.next_reply():
            if type(reply.content) is NeedsSubstitutes:
                self.worker.post(SubstituteKeys(None))
            elif type(reply.content) is NeedsRuling:
                self.worker.post(Ruling(blames_sample=True))
            elif type(reply.content) is not NoticesOnly:
                return reply
        return None

    def close(self) -> None:
        self.worker.dismiss()
        self.worker.wait(0.2 if self.worker.progress.is_between_batches else 0)
        self.worker.discard()
