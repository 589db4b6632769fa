"""What to say of a stream that could no longer be brought back, while the job is still healthy."""

from __future__ import annotations

from typing import NamedTuple

from .checks import last_cure


class Lack(NamedTuple):
    """Why a stream's state will not bring it back, and the change after which it would."""

    reason: str
    cure: str


NO_STATE = Lack(
    "it has no state_dict() that can be used",
    "Give the dataset state_dict() and load_state_dict(), with all that it keeps between items.",
)
BUFFER_LEFT_OUT = Lack(
    "its state leaves out the shuffle buffer, which cannot be rebuilt with this version of datasets",
    "Use datasets 5.2.",
)
DRAWS_BEFORE_THE_SHUFFLE = Lack(
    "a step before its shuffle() draws random numbers, so the buffer would be rebuilt with other draws",
    "Move that step after shuffle().",
)


def slow_to_rebuild(seconds: float) -> Lack:
    return Lack(
        f"its shuffle buffer would take about {seconds:.0f} s to rebuild",
        "Move slow steps after shuffle(), make the buffer smaller, or raise --max-recovery-time.",
    )


def standby_cure(is_on: bool, obstacle: str | None, remedy: str | None) -> str | None:
    """Say what would give the workers standbys, if anything is known to."""
    if remedy:
        return f"{remedy}, with --stream-standby,"
    if obstacle or is_on:
        return None
    return "--stream-standby, or stream_standby=True,"


def from_the_first_batch(reason: str) -> str:
    return (
        f"this stream could not be brought back after a worker's death: {reason}. "
        f"{last_cure(continues=False)}"
    )


def too_far(lack: Lack, limit: float, has_standby: bool, is_resumable: bool, standby: str | None) -> str:
    """Word the warning for a stream that is too long to read again. A standby is gone at a resume."""
    if has_standby:
        event = "when the job resumes from a checkpoint"
    elif is_resumable:
        event = "after a worker's death, or when the job resumes from a checkpoint"
    else:
        event = "after a worker's death"
    sentences = [
        f"from here on, this stream cannot be brought back exactly {event}. Reading the epoch again would "
        f"take longer than max_recovery_time ({limit:g} s), and {lack.reason}.",
        lack.cure,
    ]
    if standby and not has_standby:
        scope = ", though not a resume" if is_resumable else ""
        sentences.append(f"Or {standby} covers a worker's death{scope}.")
    return " ".join(sentences)
