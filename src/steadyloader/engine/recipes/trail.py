"""Follow the batches that an iterator hands over. It changes nothing, and its own faults stop no run."""

from __future__ import annotations

import functools
import os
import sys
import time
from typing import Any

from ...forensics import launcher_link
from ...forensics.environment import own_rank
from ...options import Options
from ...report.console import carry_on
from ...report.redaction import environment_secrets, redact
from ...system.signal_handlers import suppress_faults
from ..core.schedule import Batch, Task
from ..fetch_spec import FetchSpec
from ..reporting.loader_names import name_of
from ..reporting.loader_record import record_of
from ..resume import dataset_epochs
from ..state.fingerprint import DIGEST_KIND
from ..state.snapshots import States
from .in_hand import InHand, Steps
from .origins import Origin
from .recent import Recent
from .record_file import RecordFile, RecordPath


class _Named:
    """A loader's name, which is too slow to make for each short epoch, and the dataset that it is of."""

    dataset_id = 0
    name: dict[str, Any]


@functools.cache
def _process_token(pid: int) -> str:
    """Return what tells this process from any other, on any machine."""
    return os.urandom(8).hex()


def wants_recipes(options: Options) -> bool:
    return options.record or launcher_link.ring() is not None


class Trail:
    """The supervisor's listener, which notes each batch. It holds nothing that leads back to the loader."""

    def __init__(
        self, loader: Any, spec: FetchSpec, options: Options, origin: Origin, **workers: Any
    ) -> None:
        """`workers` has the fields of an epoch's line that say how the workers were started."""
        self._loader_record = record_of(loader)
        self._counters, self._recent = (
            self._loader_record.counters,
            self._loader_record.memory(Recent).batches,
        )
        self._spec, self._options, self._origin, self._workers = spec, options, origin, workers
        self._epoch = 0
        self._in_hand: InHand | None = None
        self._file: RecordFile | None = None
        self._has_begun = False
        self._dataset_epoch: int | None = None

    def start_epoch(self, loader: Any, workers_epoch: int = 0, shared_seed: int | None = None) -> None:
        """Follow the epoch that the loader has just begun. Only persistent workers have an epoch above 0."""
        self._close()
        self._epoch = self._loader_record.epoch
        if not wants_recipes(self._options):
            return
        try:
            line = self._epoch_line(loader) | {"workers_epoch": workers_epoch, "shared_seed": shared_seed}
            if ring := launcher_link.ring():
                self._in_hand = InHand(ring, line, self._loader_record.memory(Steps))
            if self._options.record:
                self._file = self._new_file(line)
        except Exception as error:
            carry_on("noting an epoch", error)

    def _epoch_line(self, loader: Any) -> dict[str, Any]:
        spec, ranks = self._spec, own_rank()
        has_old_copies = self._workers and self._has_begun
        if not has_old_copies or dataset_epochs.is_shared_with_workers(spec.dataset):
            self._dataset_epoch = dataset_epochs.epoch_of(spec.dataset)
        self._has_begun = True
        named = self._loader_record.memory(_Named)
        if named.dataset_id != id(spec.dataset):
            named.dataset_id, named.name = id(spec.dataset), redact(name_of(loader), environment_secrets())
        return {
            "epoch": self._epoch,
            "time": time.time(),
            "process": _process_token(os.getpid()),
            "resumed_at": max(self._counters.earlier_batches, 0),
            "rank": ranks["rank"] or 0,
            "world_size": ranks["world_size"] or 1,
            "loader": named.name,
            "is_stream": not spec.loads_by_index,
            "is_batched": spec.auto_collation,
            "policy": spec.policy,
            "refill_empty": spec.refill_empty,
            "dataset_epoch": self._dataset_epoch,
            "fingerprints": DIGEST_KIND,
            "workers": 0,
            **self._workers,
        }

    def _new_file(self, epoch_line: dict[str, Any]) -> RecordFile | None:
        journal, folder = self._loader_record.journal, self._options.report_dir
        if not folder:
            journal.complain_once("record", "record has no effect without a report_dir")
            return None
        return RecordFile(
            os.path.abspath(folder), self._loader_record.memory(RecordPath), epoch_line, journal
        )

    def on_hand_over(self, task: Task) -> None:
        if type(task.answer.result) is not Batch:  # type: ignore[union-attr]
            return
        counters = self._counters
        number = counters.earlier_batches + counters.batches
        try:
            worker, keys, more = self._origin.samples(task)
            self._recent.append((number, self._epoch, worker, keys, more))
            if not (self._in_hand or self._file):
                return
            fingerprint, before, after, start_states = self._origin.making(task)
            drawn = {} if before is after else _moved(before, after)
            recipe = number, worker, keys, more, task.seed, fingerprint, drawn
            if self._in_hand:
                self._in_hand.add(recipe, start_states)
            if self._file:
                self._file.add(recipe, after, start_states)
        except Exception as error:
            carry_on("noting a batch", error)

    def on_epoch_end(self) -> None:
        """Do nothing: the supervisor says this of a failing job too."""

    def on_error(self) -> None:
        """Note that `next()` has raised. That is no step's failure, and its batch was not handed over."""
        if self._recent and self._recent[-1][0] == self._counters.next_batch:
            self._recent.pop()
        if self._in_hand:
            self._in_hand.clear()

    def on_exhaustion(self) -> None:
        """Note that `next()` has found no more batches."""
        if self._file:
            self._file.close()
        if self._in_hand:
            self._in_hand.on_exhaustion()

    def on_drop(self, is_finalizing: Any = sys.is_finalizing) -> None:
        """Note that the iterator's last reference has gone. The default outlasts the module's names."""
        if is_finalizing():
            return
        if self._file:
            self._file.close()
        if self._in_hand:
            with suppress_faults():  # in `__del__`, where an error would be printed
                self._in_hand.on_drop()

    def _close(self) -> None:
        if self._file:
            self._file.close()
        if self._in_hand:
            self._in_hand.clear()
        self._in_hand = self._file = None


def _moved(before: States, after: States) -> States:
    """Return the earlier states of the generators that a batch has drawn from."""
    return {name: state for name, state in before.items() if after.get(name) != state}
