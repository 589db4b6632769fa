"""Look at a silent worker's threads and stack, and say when it is more than slow."""

from __future__ import annotations

import contextlib
import os
import time

from ....forensics import stalls
from ....forensics.evidence import ExitReason
from ....forensics.parking import crashed_thread
from ....forensics.progress import OVERFLOWS, OWN_HANDLERS, RECURSION_LIMIT
from ....system import proc, waits
from ...core.backend import Attention
from ...worker import self_check
from ..processes.stall import StallClock

FIRST_LOOK = 2.0
_OVERFLOWS_FOR_PROOF = 3
"""A recursion is endless after this many overflows.

Each time the limit is raised, so by then the stack is far deeper than torch would have let it grow.
"""


class ProcStallClock(StallClock):
    """A stall clock that sees crashes, deadlocks and endless recursion through /proc."""

    def _restart(self, mark: bytes) -> None:
        super()._restart(mark)
        self.threads: list[proc.Thread] = []
        self._next_thread_look = stalls.SECONDS_BETWEEN_LOOKS
        self._next_stack_look = FIRST_LOOK
        self._depth: int | None = None
        self._earlier_overflows = self._worker.progress.cells[OVERFLOWS]
        self._was_asked = False

    def _look(self, attention: Attention) -> ExitReason | None:
        reason = None
        if attention >= Attention.WAITING:
            reason = self._look_at_threads(attention)
        if reason is None and attention >= Attention.AWAITED:
            reason = self._look_at_stack()
        return reason

    def _look_at_threads(self, attention: Attention) -> ExitReason | None:
        """Look at the worker's threads when due, and return a reason if they show a crash or deadlock."""
        if self.seconds < self._next_thread_look:
            return None
        self._next_thread_look = self.seconds + stalls.SECONDS_BETWEEN_LOOKS
        earlier, self.threads = self.threads, proc.threads(self._worker.pid)
        # After a fatal error that faulthandler did not see.
        may_have_parked = bool(self.threads) and self.threads[0].could_be_parked
        if crashed_thread(self._worker.pid, self.threads, announced=may_have_parked):
            return ExitReason.CRASHED
        self._look_at_wait(earlier)
        if not stalls.is_deadlocked(self.threads, self.threads):
            return None
        if not self._was_asked:  # a handler that the dataset has set may be what it is waiting for
            self._was_asked = True
            self._ask()
            self.threads = proc.threads(self._worker.pid)
        elif (self.seconds >= FIRST_LOOK or attention is Attention.SUSPECT) and earlier == self.threads:
            return None if self._worker.progress.cells[OWN_HANDLERS] else ExitReason.DEADLOCKED
        return None

    def _look_at_wait(self, earlier: list[proc.Thread]) -> None:
        if self._is_loading:
            self.waiting = waits.wait_of(self._worker.pid, earlier, self.threads)

    def _ask(self) -> None:
        """Signal the worker to run its `SelfCheck`, and give it a moment to answer."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._worker.pid, self_check.SIGNAL)
        time.sleep(0.01)

    def _look_at_stack(self) -> ExitReason | None:
        """Look at the worker's stack depth when due, and return a reason if it recurses for ever."""
        cells = self._worker.progress.cells
        if self.seconds < self._next_stack_look or not cells[RECURSION_LIMIT]:
            return None
        earlier = self._depth
        self._depth = stalls.recursion_depth(self._worker.pid, cells[RECURSION_LIMIT])
        # A stack that still grows is a retry that may yet find a good sample.
        if earlier and self._depth and self._depth <= earlier + stalls.DEPTH_JITTER:
            for _ in range(2 * _OVERFLOWS_FOR_PROOF):  # at the very limit, the answer itself overflows
                self._ask()
        overflows = cells[OVERFLOWS] - self._earlier_overflows
        if overflows >= _OVERFLOWS_FOR_PROOF:
            return ExitReason.RUNAWAY
        if self._depth and (overflows or not earlier):
            pause = stalls.SECONDS_BETWEEN_LOOKS
        else:
            pause = self.seconds / 2
        self._next_stack_look = self.seconds + pause
        return None

    def _after_the_timeout(self, timeout: float) -> ExitReason | None:
        if proc.status(self._worker.pid).get("State", "").startswith("T"):
            return ExitReason.SIGNALLED
        earlier, self.threads = self.threads, proc.threads(self._worker.pid)
        self._look_at_wait(earlier)
        return super()._after_the_timeout(timeout)
