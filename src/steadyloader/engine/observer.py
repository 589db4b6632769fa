"""How the engine tells the rest of the program what becomes of its batches, and of each incident."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..forensics.evidence import Check
from ..options import Options
from ..report.incident import Incident
from ..system.signal_handlers import raise_if_from_a_handler
from .loader_history import LoaderHistory


@dataclass(frozen=True)
class BatchContext:
    """The batch that a finding is about, through which its slot becomes a sample."""

    keys: Sequence[Any] | None
    """The batch's keys followed by its substitutes; None for a stream, or for no batch."""
    worker: int | None = None
    pid: int | None = None
    check: Check | None = None
    """Of the replacement that made it."""
    seed: int | None = None
    """The batch's own, under autoscale."""


class SettledBatch(NamedTuple):
    """A batch whose turn has come. It is about to be handed over, to raise, or to be dropped as empty."""

    number: int
    """Its position among the epoch's indices."""
    context: BatchContext
    has_failed: bool
    left_out: frozenset[int]
    """Slots."""


class Observer:
    """The listener to one iterator. This one, for training, stores and logs, and calls `on_incident`.

    A command such as `scan` gives the iterator a subclass. Every method runs on the thread that calls
    `next()`.
    """

    is_training = True
    """If not, ranks need not keep step, and leaving a sample out has no consequence to warn of."""
    wants_batches = False

    def __init__(self, history: LoaderHistory, options: Options) -> None:
        self.history, self._callback = history, options.on_incident
        self.report_folder = options.report_dir or None
        with contextlib.suppress(OSError):  # the working directory may be gone
            self.report_folder = self.report_folder and os.path.abspath(self.report_folder)

    def on_batch(self, batch: SettledBatch) -> None:
        """Called only if `wants_batches`."""

    def on_death(self, line: str) -> None:
        """What is known ahead of the verdict, in case the job does not outlive the experiments."""
        self.history.log.heads_up(line)

    def on_incident(self, incident: Incident) -> None:
        journal = self.history.journal
        journal.store(incident, self.report_folder)
        self.history.log.add(incident)
        if self._callback:
            try:
                self._callback(incident)
            except Exception as error:
                raise_if_from_a_handler(error)
                journal.complain_once("callback", f"on_incident raised {error!r}")

    def on_epoch_end(self) -> None:
        self.history.log.summarise()
