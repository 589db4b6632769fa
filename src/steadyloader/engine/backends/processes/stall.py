"""Time one worker's lack of progress, and say when it has overrun a limit."""

from __future__ import annotations

import time

from ....forensics import stalls
from ....forensics.evidence import ExitReason, Stage
from ....forensics.progress import SAMPLES
from ....options import Options
from ....system import waits
from ...core.backend import Attention
from .worker import WorkerHandle

FIRST_WARNING = 30.0
_PATIENCE_AT_THE_START = 4
"""Importing torch in each of many new interpreters can take a healthy laptop a minute."""
_LONGEST_STEP = 1.0
"""The most seconds counted between two looks. More is the trainer's own absence, or a suspended job."""


class StallClock:
    """The time for which one worker has made no progress. A subclass looks at what it does meanwhile."""

    def __init__(self, worker: WorkerHandle, options: Options, history: stalls.WaitHistory) -> None:
        self._worker, self._options, self._history = worker, options, history
        self._last_look = time.monotonic()
        self._fast_forward_seconds = 0.0
        self._restart(b"")

    def _restart(self, mark: bytes) -> None:
        self._mark = mark
        self.seconds = 0.0
        self._next_warning = FIRST_WARNING
        self.waiting: waits.Waiting | None = None
        """What it waits for, if another worker could have been holding that."""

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
        reason = self._look(attention) or self._overrun()
        return reason if progress.mark == self._mark else None

    def note_progress(self) -> bool:
        """Say whether the worker has moved since the clock started, and remember how long that took."""
        has_moved = self._worker.progress.mark != self._mark
        if has_moved:
            self._history.longest = max(self._history.longest, self.seconds)
        return has_moved

    def _look(self, attention: Attention) -> ExitReason | None:
        """Look at the silent worker, keep `waiting` up to date, and return a reason if it cannot go on."""
        return None

    @property
    def _is_loading(self) -> bool:
        progress = self._worker.progress
        return not progress.is_between_batches and progress.position.stage is not Stage.WAITING

    def _overrun(self) -> ExitReason | None:
        """Return a reason if the worker has overrun `sample_timeout`."""
        timeout = self._options.sample_timeout
        if timeout is None or self.seconds <= timeout:
            return None
        return self._after_the_timeout(timeout)

    def _after_the_timeout(self, timeout: float) -> ExitReason | None:
        """Return TIMED_OUT, unless the time is a whole batch's, or a dead worker is the cause."""
        progress, waiting = self._worker.progress, self.waiting
        if waiting and waiting.kind.may_be_shared and self._history.death_behind(waiting):
            return None  # no sample's fault
        stage = progress.position.stage
        for_whole_batch = stage in (Stage.BATCH, Stage.COLLATE, Stage.PACK)
        if stage is Stage.SAMPLE or (for_whole_batch and self.seconds > timeout * progress.cells[SAMPLES]):
            return ExitReason.TIMED_OUT
        return None

    @property
    def patience(self) -> int:
        """How many times longer than usual the worker may be silent."""
        return _PATIENCE_AT_THE_START if self._worker.progress.position.stage is Stage.STARTING else 1

    def claim_warning(self) -> bool:
        """Say whether a warning is due: at 30 seconds, and then each time the wait has doubled."""
        if self.seconds < self._next_warning * self.patience:
            return False
        self._next_warning = 2 * self.seconds
        return True
