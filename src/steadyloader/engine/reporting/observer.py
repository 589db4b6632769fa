"""How the engine tells the rest of the program what becomes of its batches, and of each incident."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...diagnosis.finding import Finding
from ...forensics.evidence import Check, Failure
from ...options import Options
from ...report.incident import Incident
from ...system.signal_handlers import raise_if_from_a_handler
from ..core.schedule import Task
from ..fetch_spec import FetchSpec
from ..protocol import overrides_of
from .loader_record import LoaderRecord


@dataclass(frozen=True)
class BatchContext:
    """The batch that a finding is about, through which its slot becomes a sample."""

    keys: Sequence[Any] | None
    """The batch's keys followed by its substitutes; None for a stream, or for no batch."""
    worker: int | None = None
    pid: int | None = None
    check: Check | None = None
    """The self-check of the replacement that made the batch."""
    seed: int | None = None
    """The batch's own seed, under autoscale."""

    @classmethod
    def of(cls, spec: FetchSpec, task: Task | None, worker: int, pid: int | None = None) -> BatchContext:
        """Describe a worker's task, or with None only the worker."""
        if task is None:
            return cls(spec.keys_by_slot(None), worker, pid)
        keys = spec.keys_by_slot(task.index, overrides_of(task).substitute_keys)
        check = task.answer.check if task.answer else None
        return cls(keys, worker, pid, check, task.seed)


class SettledBatch(NamedTuple):
    """A batch whose turn has come. It is about to be handed over, to raise, or to be dropped as empty."""

    number: int
    """Its position among the epoch's indices."""
    context: BatchContext
    has_failed: bool
    left_out: frozenset[int]
    """The slots of the samples that were left out."""


class Observer:
    """The listener to one iterator. This one, for training, stores and logs, and calls `on_incident`.

    A command such as `scan` gives the iterator a subclass. Every method runs on the thread that calls
    `next()`.
    """

    is_training = True
    """Whether the job is training. If not, ranks need not keep step, and a skip needs no warning."""
    wants_batches = False

    def __init__(self, loader_record: LoaderRecord, options: Options) -> None:
        self.loader_record, self._callback = loader_record, options.on_incident
        self.report_folder = options.report_dir or None
        if self.report_folder:
            with contextlib.suppress(OSError):  # the working directory may be gone
                self.report_folder = os.path.abspath(self.report_folder)

    def on_batch(self, batch: SettledBatch) -> None:
        """Note a batch whose turn has come. It is called only if `wants_batches`."""

    def on_death(self, line: str) -> None:
        """Tell what is known ahead of the verdict, in case the job does not outlive the experiments."""
        self.loader_record.log.heads_up(line)

    def on_incident(self, incident: Incident) -> None:
        journal = self.loader_record.journal
        journal.store(incident, self.report_folder)
        self.loader_record.log.add(incident)
        if self._callback:
            try:
                self._callback(incident)
            except Exception as error:
                raise_if_from_a_handler(error)
                journal.complain_once("callback", f"on_incident raised {error!r}")

    def on_epoch_end(self) -> None:
        self.loader_record.log.summarise()


class ObserverFeed:
    """The supervisor's listener, which tells an observer of each batch and of each epoch's end."""

    def __init__(self, observer: Observer, spec: FetchSpec) -> None:
        self._observer, self._spec = observer, spec

    def on_hand_over(self, task: Task) -> None:
        if not self._observer.wants_batches:
            return
        assert task.answer is not None
        batch = SettledBatch(
            task.number,
            BatchContext.of(self._spec, task, task.worker),
            has_failed=isinstance(task.answer.result, Failure | Finding),
            left_out=frozenset(failure.slot for failure in task.answer.failures if failure.left_out),
        )
        self._observer.on_batch(batch)

    def on_epoch_end(self) -> None:
        self._observer.on_epoch_end()
