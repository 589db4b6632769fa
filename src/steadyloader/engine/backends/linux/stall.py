"""Time one worker's lack of progress, and say when it has become more than slowness."""

from __future__ import annotations

import contextlib
import os
import time

from ....forensics import stalls
from ....forensics.evidence import ExitReason, Stage
from ....forensics.parking import crashed_thread
from ....forensics.progress import OVERFLOWS, OWN_HANDLERS, RECURSION_LIMIT, SAMPLES
from ....options import Options
from ....system import proc, waits
from ...core.backend import Attention
from ...worker import self_check
from .process import WorkerProcess

FIRST_LOOK = 2.0
FIRST_WARNING = 30.0
_OVERFLOWS_FOR_PROOF = 3
"""A recursion is endless after this many overflows.

Each time the limit is raised, so by then the stack is far deeper than torch would have let it grow.
"""
_LONGEST_STEP = 1.0
"""The most seconds counted between two looks. More is the trainer's own absence, or a suspended job."""


class StallClock:
    """The time for which one worker has made no progress, and what it was seen doing meanwhile."""

    def __init__(self, worker: WorkerProcess, options: Options, history: stalls.WaitHistory) -> None:
        self._worker, self._options, self._history = worker, options, history
        self._last_look = time.monotonic()
        self._fast_forward_seconds = 0.0
        self._restart(b"")

    def _restart(self, mark: bytes) -> None:
        self._mark = mark
        self.seconds = 0.0
        self.threads: list[proc.Thread] = []
        self._next_thread_look = stalls.SECONDS_BETWEEN_LOOKS
        self._next_stack_look = FIRST_LOOK
        self._next_warning = FIRST_WARNING
        self._depth: int | None = None
        self._earlier_overflows = self._worker.progress.cells[OVERFLOWS]
        self._was_asked = False
        self.waiting: waits.Waiting | None = None

    def check(self, attention: Attention) -> ExitReason | None:
        """Return why the worker should be ended, or None if it should not."""
        progress, now = self._worker.progress, time.monotonic()
        step = min(now - self._last_look, _LONGEST_STEP)
        self._last_look = now
        if progress.position.fast_forwarding:
            self._fast_forward_seconds += step
            if self._fast_forward_seconds > self._options.max_recovery_time:
                return ExitReason.FAST_FORWARD_TOO_SLOW
        if self.note_progress() or attention is Attention.IDLE:
            self._restart(progress.mark)
            return None
        self.seconds += step
        reason = None
        if attention >= Attention.WAITING:
            reason = self._look_at_threads(attention)
        if reason is None and attention >= Attention.AWAITED:
            reason = self._look_at_stack()
        reason = reason or self._overrun()
        return reason if progress.mark == self._mark else None

    def note_progress(self) -> bool:
        """Say whether the worker has moved since the clock started, and remember how long that took."""
        has_moved = self._worker.progress.mark != self._mark
        if has_moved:
            self._history.longest = max(self._history.longest, self.seconds)
        return has_moved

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
        progress = self._worker.progress
        is_loading = not progress.is_between_batches and progress.position.stage is not Stage.WAITING
        if is_loading:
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

    def _overrun(self) -> ExitReason | None:
        """Return a reason if the worker has overrun `sample_timeout`, unless a dead worker is the cause."""
        timeout, progress = self._options.sample_timeout, self._worker.progress
        if timeout is None or self.seconds <= timeout:
            return None
        if proc.status(self._worker.pid).get("State", "").startswith("T"):
            return ExitReason.SIGNALLED
        earlier, self.threads = self.threads, proc.threads(self._worker.pid)
        self._look_at_wait(earlier)
        waiting = self.waiting
        if waiting and waiting.kind.is_shared and self._history.death_behind(waiting):
            return None  # no sample's fault
        stage = progress.position.stage
        for_whole_batch = stage in (Stage.BATCH, Stage.COLLATE, Stage.PACK)
        if stage is Stage.SAMPLE or (for_whole_batch and self.seconds > timeout * progress.cells[SAMPLES]):
            return ExitReason.TIMED_OUT
        return None

    def claim_warning(self) -> bool:
        """Say whether a warning is due: at 30 seconds, and then each time the wait has doubled."""
        if self.seconds < self._next_warning:
            return False
        self._next_warning = 2 * self.seconds
        return True
