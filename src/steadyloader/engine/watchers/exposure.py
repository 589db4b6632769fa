"""Warn once, while the job is healthy, when its stream has no way back any more."""

from __future__ import annotations

from ...diagnosis import checks, exposed_streams
from ...options import Options
from ...report.console import warn
from ...report.redaction import printable
from ..protocol import CannotBeCopied
from ..reporting.loader_record import LoaderRecord
from ..state.fingerprint import UNREADABLE
from ..state.shared_sources import Source
from ..state.snapshots import StreamStep

_ONCE = "exposed-stream"


class Exposure:
    """The watch on whether each worker of a stream could still be brought back."""

    def __init__(self, options: Options, loader_record: LoaderRecord, is_resumable: bool) -> None:
        """Watch a stream. `is_resumable` says that its loader has checkpoints, which no standby can serve."""
        self._options = options
        self._loader_record = loader_record
        self._is_resumable = is_resumable

    def note(
        self,
        step: StreamStep,
        seconds: float,
        shared: Source | None,
        has_standby: bool,
        obstacle: CannotBeCopied | None,
        takes_states: bool,
    ) -> None:
        """Judge a worker by its latest step, after `seconds` of work in this epoch."""
        if self._options.on_stream_loss == "continue" or step.is_exhausted:
            return
        if shared:
            self._warn(exposed_streams.from_the_first_batch(checks.takes_from(shared)))
        elif step.digest == UNREADABLE:
            self._warn(exposed_streams.from_the_first_batch(checks.UNREADABLE.account))
        elif seconds > self._options.max_recovery_time:
            lack = self._lack_of(step) if takes_states else exposed_streams.NO_STATE
            self._note_late_step(lack, has_standby, obstacle)

    def _note_late_step(
        self, lack: exposed_streams.Lack | None, has_standby: bool, obstacle: CannotBeCopied | None
    ) -> None:
        """Warn of a stream that is too far on to read again, unless a state or a standby brings it back."""
        if lack is None or (has_standby and not self._is_resumable):
            return
        reason, remedy = obstacle or (None, None)
        standby = exposed_streams.standby_cure(self._options.stream_standby, reason, remedy)
        limit = self._options.max_recovery_time
        self._warn(exposed_streams.too_far(lack, limit, has_standby, self._is_resumable, standby))

    def _lack_of(self, step: StreamStep) -> exposed_streams.Lack | None:
        """Return what keeps the stream's own state from bringing it back, or None if nothing does."""
        if step.held is None:
            return exposed_streams.NO_STATE
        if step.shuffles is None:
            return None
        if not step.shuffles.can_be_rebuilt:
            return exposed_streams.BUFFER_LEFT_OUT
        if step.shuffles.source_draws:
            return exposed_streams.DRAWS_BEFORE_THE_SHUFFLE
        if step.shuffles.seconds_to_rebuild > self._options.max_recovery_time:
            return exposed_streams.slow_to_rebuild(step.shuffles.seconds_to_rebuild)
        return None

    def _warn(self, message: str) -> None:
        if self._loader_record.is_first_warning(_ONCE):
            warn(printable(message))
