"""Notice that a worker has died, crashed or stuck, and gather the evidence."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any

from ....forensics import autopsy, stalls
from ....forensics.crashes import FATAL_SIGNALS
from ....forensics.evidence import Death, ExitReason, Stage
from ....forensics.parking import crashed_thread
from ....options import Options
from ....system import memory, proc
from ...core.backend import Attention
from ..processes.monitor import Glimpse, Monitor
from .process import WorkerProcess
from .replies import SocketReplies
from .stall import ProcStallClock

_PARKING_SECONDS = 1.0


class WorkerMonitor(Monitor):
    """A monitor that reads a crashed or stuck worker through /proc."""

    worker: WorkerProcess
    replies: SocketReplies
    stall: ProcStallClock

    def __init__(self, worker: WorkerProcess, options: Options, history: stalls.WaitHistory) -> None:
        super().__init__(worker, SocketReplies(worker), ProcStallClock(worker, options, history))

    def check(self, attention: Attention) -> Death | None:
        if death := super().check(attention):
            self.worker.channel.stop_receiving()
        else:
            self.worker.oom_counter.worker_is_alive()
        return death

    def glimpse(self) -> Glimpse:
        facts = autopsy.examine_alive(self.worker.pid).facts
        if not self.stall.threads:
            return Glimpse(facts)
        main_thread = self.stall.threads[0]
        return Glimpse(facts, main_thread.state, main_thread.waits_for_ever)

    def _check(self, attention: Attention) -> Death | None:
        worker = self.worker
        if worker.hung_up and not worker.wait(2) and not worker.crash_log.shows_a_crash:
            return self._death(
                ExitReason.EXITED, facts={"notes": ["It closed its connection to the trainer."]}
            )
        if worker.has_exited():
            return self._post_mortem()
        if worker.crash_log.shows_a_crash:
            return self._crash()
        reason = self.stall.check(attention)
        if reason is None:
            return None
        if reason is ExitReason.CRASHED:
            return self._crash()
        if reason is ExitReason.SIGNALLED:
            return self._death(reason, signal=signal.SIGSTOP)
        if reason is ExitReason.FAST_FORWARD_TOO_SLOW:
            return self._death(reason)
        return self._hang(reason)

    def _examine_when_parked(self, was_hung: bool = False) -> autopsy.Autopsy | None:
        """Wait for the crashed worker to park, and examine it. Return None if it dies instead."""
        worker = self.worker
        thread = None
        deadline = time.monotonic() + _PARKING_SECONDS
        while thread is None and time.monotonic() < deadline:
            worker.crash_log.read()  # faulthandler may be waiting for room in the pipe
            if worker.wait(0.002):
                return None
            thread = crashed_thread(worker.pid, proc.threads(worker.pid), announced=True)
        self._send(signal.SIGSTOP)  # its other threads are still running
        return autopsy.examine(
            worker.pid, thread, self._dumped_stack(), worker.crash_log.announced_signal(), was_hung
        )

    def _send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.worker.pid, number)

    def _crash(self) -> Death:
        found = self._examine_when_parked()
        if found is None:
            return self._post_mortem()
        reason = ExitReason.SIGNALLED if found.was_sent else ExitReason.CRASHED
        return self._death(
            reason, signal=found.number, stack=found.stack, facts=found.facts, cause=found.cause
        )

    def _hang(self, reason: ExitReason) -> Death:
        """Make a hung worker crash, so that it leaves the same evidence and the registers for unwinding."""
        position, threads = self.worker.progress.position, proc.threads(self.worker.pid)
        on_a_lock = bool(threads) and threads[0].waits_for_ever
        if reason is ExitReason.TIMED_OUT and len(threads) == 1 and stalls.is_deadlocked(threads, threads):
            reason = ExitReason.DEADLOCKED  # a lone thread needs no second look
        if position.stage is Stage.STARTING:  # it may have no handlers yet
            found = autopsy.examine_alive(self.worker.pid)
        else:
            self._send(signal.SIGABRT)
            found = self._examine_when_parked(was_hung=True) or autopsy.without_process(self._dumped_stack())
        facts = found.facts | {"stalled_seconds": round(self.stall.seconds, 1), "on_a_lock": on_a_lock}
        return self._death(reason, position, stack=found.stack, facts=facts)

    def _post_mortem(self) -> Death:
        """Describe the death of a worker that has exited, from its status and its crash log."""
        worker, stack = self.worker, self._dumped_stack()
        status = worker.exit_status
        facts: dict[str, Any] = {"peak_memory": worker.peak_memory} if worker.peak_memory else {}
        if status is not None and status >= 0:
            return self._death(ExitReason.EXITED, exit_code=status, stack=stack, facts=facts)
        if status is not None and -status in FATAL_SIGNALS:
            facts |= autopsy.without_process(stack).facts
            return self._death(ExitReason.CRASHED, signal=-status, stack=stack, facts=facts)
        reason = ExitReason.KILLED
        number = None if status is None else -status
        if number in (signal.SIGKILL, None):
            facts["out_of_memory"] = worker.oom_counter.claim_kill()
            if facts["out_of_memory"]:
                reason = ExitReason.OUT_OF_MEMORY
            if room := memory.room():
                facts["memory_limit"] = {"bytes": room.limit, "source": room.source}
        return self._death(reason, signal=number, stack=stack, facts=facts)
