"""The error for a stream that no way has brought back. No I/O."""

from __future__ import annotations

from ....diagnosis import checks, resumes
from ....diagnosis.finding import Finding
from ....forensics.evidence import Failure
from ....options import Options
from ...protocol import CannotBeCopied
from ...state.snapshots import StreamPosition
from ...worker.storage_errors import BACK_OFF
from .attempts import Attempts


def cures_for(
    attempts: Attempts, position: StreamPosition | None, options: Options, obstacle: CannotBeCopied | None
) -> list[str]:
    """Return what would have brought this stream back. `obstacle` is what keeps it from having standbys."""
    continues = options.on_stream_loss == "continue"
    if attempts.barrier:
        return [checks.BARRIER_ADVICE]
    if attempts.shared:
        return [checks.last_cure(continues)]
    reason, remedy = obstacle or (None, None)
    return checks.cures_for_a_lost_stream(
        options.stream_standby,
        reason,
        remedy,
        has_state=bool(position and position.saved),
        was_too_slow=attempts.was_too_slow,
        continues=continues,
    )


def after_storage_errors(worker: int, attempts: Attempts, cures: list[str]) -> Failure:
    """Return the first of the storage errors, with notes on why the stream cannot go on."""
    ended = f"Worker {worker} gives no more batches in this epoch."
    notes = [*dict.fromkeys(attempts.failed.values()), ended, " ".join(cures)]
    if attempts.outage_began is not None:
        cause = "storage-outage"
    elif len(attempts.storage_errors) > len(BACK_OFF):
        cause = None  # the error lasts, and speaks for itself
    else:
        cause = "state-lost"
    return checks.with_notes(attempts.storage_errors[0], notes, cause)


def without_storage_errors(
    attempts: Attempts, cures: list[str], first_death: Finding | None, has_diverged: bool, is_a_resume: bool
) -> Finding:
    reasons = list(dict.fromkeys(attempts.failed.values()))
    if is_a_resume and first_death is None:
        return resumes.stream_not_reached(reasons, attempts.was_too_slow)
    return checks.stream_lost(first_death, has_diverged, reasons, cures)
