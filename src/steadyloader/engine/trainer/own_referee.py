"""What a fetcher turns to when it runs in the trainer, with `num_workers=0`."""

from __future__ import annotations

from typing import Any

from ...forensics.evidence import Caught
from ..observer import BatchContext
from ..recovery.reporter import Reporter
from ..worker.referee import Referee
from .sampler_reader import SamplerReader


class OwnReferee(Referee):
    """With no fork and no other worker to suspect, a sample that keeps raising is to blame."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.substitutes: list[Any] = []

    def start_batch(self, sampler: SamplerReader, number: int) -> None:
        self._sampler, self._number, self._pages, self.substitutes = sampler, number, 0, []

    def more_substitutes(self) -> list[Any] | None:
        page = self._sampler.substitutes(self._number, self._pages)
        self._pages += page is not None
        self.substitutes += page or ()
        return page

    def warn_of_outage(self, error: Caught) -> None:
        self._reporter.warn_of_outage(error, BatchContext(None))
