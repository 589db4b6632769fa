"""What a rule concludes from a log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...report.incident import Confidence
from .advice import Advice
from .transcript import Hit


class Lead(NamedTuple):
    """One reason to suspect a cause, with the places in the log that give it."""

    cause: str
    confidence: Confidence
    reason: str
    hits: Sequence[Hit]
    advice: Advice | None = None


def candidates(hits: Sequence[Hit], *reasons: tuple[str, str]) -> list[Lead]:
    """Return possible causes for lines that several give alike.

    Each pair is a cause and why it fits; the best is first.
    """
    return [Lead(cause, "possible", reason, hits) for cause, reason in reasons]


def ends(*groups: Sequence[Hit]) -> list[Hit]:
    """Return the last hit of each group that has any, which is enough to quote."""
    return [group[-1] for group in groups if group]
