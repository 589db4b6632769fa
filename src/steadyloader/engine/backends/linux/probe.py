"""Throwaway worker processes, for experiments."""

from __future__ import annotations

import time
from typing import Any

from ....forensics import opened_files
from ....forensics.evidence import Death
from ....forensics.stalls import WaitHistory
from ....options import Options
from ....spawning.clean_start import CleanContext
from ....spawning.worker_pickling import dumps_for_probe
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
    WorkerArgs,
)
from .abandoned_locks import SECONDS_IF_SHARED
from .monitor import WorkerMonitor
from .pool import TICK, Poller, Pool
from .template import start_worker

_SECONDS_TO_LEAVE = 0.2


class Probes:
    """The source of one iterator's throwaway workers, which is that of its later workers too."""

    def __init__(self, pool: Pool, options: Options) -> None:
        self._pool, self._options = pool, options
        self.start_method = pool.template.get_start_method()

    def start(self, args: WorkerArgs, is_clean: bool) -> Probe:
        origin = CleanContext(dumps_for_probe) if is_clean else self._pool.template
        return Probe(origin, args, self._options)

    def wait_until_idle(self) -> bool:
        return self._pool.wait_until_idle()


class Probe:
    """A throwaway worker process for one experiment."""

    def __init__(self, origin: Any, args: WorkerArgs, options: Options) -> None:
        self.worker = start_worker(origin, args)
        self._monitor = WorkerMonitor(self.worker, options, WaitHistory())
        self._poller = Poller([self._monitor])

    def load(self, task: Task, epoch: Epoch, deadline: float) -> Reply | Death | None:
        """Have the worker load `task`, and return its reply or its death.

        Returns None at the deadline, or if the worker keeps waiting for something that it shares.
        """
        self.worker.request(task, epoch)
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
        """Return the task's reply if it has come. A probe gets no substitutes, and may skip any sample."""
        while reply := self.worker.next_reply():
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
