"""A verdict, before anything has been done about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..forensics.evidence import Draws
from ..report.incident import Confidence

SAMPLE = "{sample}"
"""The placeholder in a summary for the sample's name."""


@dataclass(frozen=True)
class Finding:
    """A verdict with its evidence, from which an `Incident` is made once it has been acted on."""

    cause: str
    confidence: Confidence
    summary: str
    evidence: dict[str, Any] = field(default_factory=dict)
    tested: tuple[str, ...] = ()
    slot: int | None = None
    """The sample that was in hand."""
    blames_sample: bool = False
    """Whether that sample may be left out."""
    signal: str | None = None
    pid: int | None = None
    opening: str = ""
    """How torch's error would begin."""
    advice: str | None = None
    """The advice to give in place of the catalogue's fix."""
    draws: Draws | None = None
