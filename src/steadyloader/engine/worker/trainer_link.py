"""Whom a fetcher turns to in the middle of a batch."""

from __future__ import annotations

from typing import Any

from ...forensics.evidence import Caught
from ..protocol import SkipDecision
from ..state.snapshots import States


class TrainerLink:
    """The trainer, as a fetcher sees it. This one has nothing to offer, for a batch that is thrown away."""

    def more_substitutes(self) -> list[Any] | None:
        """Ask for other keys from the sampler. Returns None when there are no more."""
        return None

    def may_skip(self, slot: int, key: Any, error: Caught, states: States) -> SkipDecision:
        """Ask whether to leave out a sample that keeps raising when it is begun in `states`."""
        return SkipDecision(blames_sample=True)

    def warn_of_outage(self, error: Caught) -> None:
        pass
