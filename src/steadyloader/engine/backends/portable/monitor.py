"""Notice that a worker has died or overrun its time, and describe that from its exit code and crash log."""

from __future__ import annotations

import signal
import time
from typing import Any

from ....forensics import stalls
from ....forensics.crashes import FATAL_SIGNALS
from ....forensics.evidence import Death, ExitReason, Stage
from ....options import Options
from ....system import ntstatus
from ....system.platforms import IS_WINDOWS
from ...core.backend import Attention
from ..processes.monitor import Glimpse, Monitor
from .process import PortableWorker
from .replies import ThreadedReplies
from .stall import IdleStallClock

_SECONDS_TO_EXIT = 2.0
_SECONDS_FOR_LAST_REPLIES = 1.0
_NO_NATIVE_STACK = "native stack and local variables: they need Linux"
_NO_LIVE_STACK = "Python stack: without Linux, only --sample-timeout shows it"
_MAY_BE_A_KILL = "On Windows a kill from outside, as by Task Manager, looks like this too."


class PortableMonitor(Monitor):
    """A monitor that has only what a dead worker leaves behind."""

    worker: PortableWorker
    replies: ThreadedReplies

    def __init__(self, worker: PortableWorker, options: Options, history: stalls.WaitHistory) -> None:
        super().__init__(worker, worker.replies, IdleStallClock(worker, options, history))
        self._silent_since: float | None = None

    def check(self, attention: Attention) -> Death | None:
        death = super().check(attention)
        if death and not self.replies.have_ended:
            self._end_replies_if_silent()
        return death

    def _end_replies_if_silent(self) -> None:
        """Stop waiting for the end of a dead worker's pipe, which a fork of its own may hold open."""
        if not self.replies.is_silent:
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = time.monotonic()
        elif time.monotonic() > self._silent_since + _SECONDS_FOR_LAST_REPLIES:
            self.replies.drop_the_rest()

    def glimpse(self) -> Glimpse:
        return Glimpse({"missing": [_NO_LIVE_STACK]})

    def _check(self, attention: Attention) -> Death | None:
        worker = self.worker
        if self.replies.have_ended and not worker.wait(_SECONDS_TO_EXIT):
            facts = {"notes": ["It closed its connection to the trainer."]}
            return self._death(ExitReason.EXITED, facts=facts)
        if worker.has_exited() or (worker.crash_log.shows_a_crash and worker.wait(_SECONDS_TO_EXIT)):
            return self._post_mortem()
        reason = self.stall.check(attention)
        if reason is ExitReason.TIMED_OUT:
            return self._hang()
        return self._death(reason) if reason else None

    def _hang(self) -> Death:
        worker, position = self.worker, self.worker.progress.position
        worker.abort()
        worker.wait(_SECONDS_TO_EXIT)
        worker.crash_log.read()
        facts = {"stalled_seconds": round(self.stall.seconds, 1), "missing": [_NO_NATIVE_STACK]}
        return self._death(
            ExitReason.TIMED_OUT, position, stack=worker.crash_log.loading_stack(), facts=facts
        )

    def _post_mortem(self) -> Death:
        status, stack, log = self.worker.exit_status, self._dumped_stack(), self.worker.crash_log
        if status is None:
            return self._death(ExitReason.KILLED, stack=stack)
        if status == ntstatus.CONTROL_C_EXIT:
            return self._death(ExitReason.SIGNALLED, signal=signal.SIGINT)
        if -status in FATAL_SIGNALS:
            number = -status
        elif IS_WINDOWS and log.shows_a_crash:  # a signal there, as from `abort`, has no exit code of its own
            number = log.announced_signal()
        elif ntstatus.is_an_exception(status):
            number = status
        elif status < 0:
            return self._kill(-status)
        else:
            return self._exit(status)
        return self._death(
            ExitReason.CRASHED, signal=number, stack=stack, facts={"missing": [_NO_NATIVE_STACK]}
        )

    def _kill(self, number: int) -> Death:
        facts = {"out_of_memory": None} if number == getattr(signal, "SIGKILL", None) else {}
        return self._death(ExitReason.KILLED, signal=number, facts=facts)

    def _exit(self, status: int) -> Death:
        facts: dict[str, Any] = {}
        if IS_WINDOWS and self.worker.progress.position.stage is not Stage.STARTING:
            facts["notes"] = [_MAY_BE_A_KILL]
        return self._death(ExitReason.EXITED, exit_code=status, facts=facts)
