"""Scan one loader."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate

from .... import options
from ....dataset import file_tables, indices
from ....diagnosis.finding import SAMPLE, Finding
from ....engine.iterators.with_workers import MultiProcessIterator
from ....engine.reporting.loader_names import name_of
from ....engine.reporting.loader_record import record_of
from ....engine.reporting.observer import BatchContext, Observer, SettledBatch
from ....engine.reporting.reporter import SKIPPABLE
from ....engine.selection import given_options, without_what_needs_linux
from ....report.incident import Incident, stream_item
from ....report.redaction import environment_secrets, redact
from ....system.platforms import usable_processors
from ...inject.loaders import IS_BARE
from ...inject.reader import read_like
from ...unusual.comparison import Comparison
from ...unusual.confirming import Loaded, confirm
from ..tally import MAX_EXAMPLES, Counts, Tally
from . import reloading, trial_death, webdataset_errors
from .entries import entry_for
from .inspector import Fault, Inspector, Summary
from .plan import Batch, Plan
from .streams import StreamChecks

_TIMEOUT = 30.0
_SLOWEST = 5
_MAX_WORKERS = 8
_SMALL_BATCH = 4
_MAX_FAILURES_IN_A_ROW = 20
_OF_ONE_BATCH = (*SKIPPABLE, "collate-failure", "host-oom", "mapped-file-truncated", "unknown")
"""The causes that may concern one batch alone. Any other would fail the rest of the scan too."""


class Scanner(Observer):
    """The scan of one loader, which observes the engine as that reads the samples."""

    is_training, wants_batches = False, True

    def __init__(self, loader: Any, plan: Plan, workers: int | None, max_samples: int) -> None:
        self._loader, self.plan, self._max_samples = loader, plan, max_samples
        self._is_bare, self._batched = IS_BARE in vars(loader), loader.batch_sampler is not None
        self._workers = workers or loader.num_workers or _spare_cpus(plan)
        if plan.batches is None:  # each worker has its own part of a stream
            self._workers = workers or loader.num_workers or 1
        chosen = without_what_needs_linux(loader, options.resolve(given_options(loader)))
        self._options = dataclasses.replace(chosen, sample_timeout=chosen.sample_timeout or _TIMEOUT)
        super().__init__(record_of(loader).blank_copy(), chosen)
        self.number = self.loader_record.number
        self.read = 0
        self.bad: list[dict[str, Any]] = []
        self.finished = False
        self._stopped: str | None = None
        self._notes: list[dict[str, Any]] = []
        self._tally, self._misfits = Tally(), Tally()
        self._has_misfits = self._is_rereading = False
        self._stacked, self._possible_misfits = Tally(), Tally()
        """Under a sampler that may sort by shape: what its own batches held, and what failed in others."""
        self._slowest: list[tuple[float, int, Any]] = []
        self._comparison = Comparison()
        self._loads_together = plan.batches is not None and not indices.one_at_a_time(loader.dataset)
        self._stream = StreamChecks()
        self._passed_over = 0
        """How many bad items a stream has been brought past."""
        self._good_batches: list[list[Any]] = []
        self._warnings: list[dict[str, Any]] = []
        self._death = trial_death.Outcome()
        self._first_batch_at = self._last_batch_at = 0.0
        self._again: list[Batch] = []
        self._under_way: dict[int, Batch] = {}
        self._context, self._batch = BatchContext(None), Batch([], 0)
        self._last_raised: Incident | None = None
        self._failures_in_a_row = 0

    def run(self, on_progress: Callable[[], object]) -> None:
        began = time.monotonic()
        self._read(self.plan.batches, on_progress)
        while self._again and not self._stopped:
            batches, self._again = self._again, []
            self._read(batches, on_progress)
        if self.plan.lists and not (self._stopped and self.read):
            if self._stopped:  # it may need more than one key at a time
                self._stopped, self.bad, self._failures_in_a_row = None, [], 0
            self._is_rereading = True
            self._read(self._lists_of_good_samples(are_new=not self.read), on_progress)
        confirm(self._comparison, self._loader)
        self._look_deeper(time.monotonic() - began)
        self.finished = True

    def _look_deeper(self, seconds: float) -> None:
        """Make the checks that a running job must not, since they load samples again."""
        loader, is_stream = self._loader, self.plan.batches is None
        if is_stream:
            workers = loader.num_workers if self._compares_workers else 0
            has_ended = not self._stopped and len(self.bad) == self._passed_over
            self._warnings = self._stream.warnings(workers, has_ended)
        elif self._good_batches and not trial_death.queue_in(loader):
            self._warnings = reloading.warnings_about(loader, self._good_batches[0][0])
        if self.read and not self._is_bare and (not self._stopped or self._is_past_its_limit):
            batches = None if is_stream else self._good_batches
            sample = self._workers * (self._last_batch_at - self._first_batch_at) / self.read
            pace = trial_death.Pace(seconds, sample, has_ended=not self._stopped)
            self._death = trial_death.try_a_death(loader, batches, pace)

    @property
    def _is_past_its_limit(self) -> bool:
        return self.plan.may_not_end and self.read > max(self._max_samples, 2 * (self.plan.total or 0))

    @property
    def _compares_workers(self) -> bool:
        return self.plan.batches is None and self._workers == self._loader.num_workers > 1

    def _lists_of_good_samples(self, are_new: bool) -> Iterator[Batch]:
        failed = {repr(entry["sample"]["sampler_index"]) for entry in self.bad if entry["sample"]}
        for batch in self.plan.lists:
            if not failed or failed.isdisjoint(repr(indices.plain([key])) for key in batch.keys[0]):
                yield batch if are_new else batch._replace(added=0)

    def _read(self, batches: Iterable[Batch] | None, on_progress: Callable[[], object]) -> None:
        loader = self._loader
        is_sent = bool(loader.num_workers) and not self._is_bare
        inspector = Inspector(loader.collate_fn, self._batched, self._is_bare, is_sent)
        inspector.marks_items = self._compares_workers and not webdataset_errors.resamples(loader.dataset)
        keys, reader = None if batches is None else self._numbered(batches), None
        has_handlers = batches is None and bool(webdataset_errors.pipelines_in(loader.dataset))
        with tempfile.TemporaryDirectory(prefix="steadyloader-") as folder:
            listen = functools.partial(webdataset_errors.listen, folder) if has_handlers else None
            try:
                reader = read_like(loader, self._options, self, inspector, keys, self._workers, listen)
                while not self._stopped and self._step(reader):
                    on_progress()
            except Exception as error:
                self._stop(error)
            finally:
                if reader is not None:
                    reader._shutdown_workers()
                    self._take_errors(webdataset_errors.read(folder), reader)

    def _take_errors(self, errors: list[webdataset_errors.Met], reader: MultiProcessIterator) -> None:
        for met in errors:
            if met.is_swallowed:
                self._stream.swallowed.append(met)
                continue
            summary, evidence = f"{SAMPLE} raises {met.error.type_name}", met.error.as_evidence()
            finding = Finding("bad-sample", "likely", summary, evidence, slot=met.position)
            reader.reporter.record(finding, BatchContext(None, met.worker), "skipped", "found by a scan")
            self._passed_over += 1
            self.read += 1

    def _step(self, reader: MultiProcessIterator) -> bool:
        self._last_raised = None
        try:
            summary = Summary._make(next(reader))
        except StopIteration:
            return False
        except Exception as error:
            self._batch_failed(error)
        else:
            self._take(summary, reader)
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            self._stopped = f"{self._failures_in_a_row} batches in a row failed"
        elif self._is_past_its_limit:
            self._stopped = "it may have no end; to read further, raise --max-samples"
        return True

    def _numbered(self, batches: Iterable[Batch]) -> Iterator[list[Any]]:
        for number, batch in enumerate(batches):
            self._under_way[number] = batch
            yield batch.keys

    def on_batch(self, settled: SettledBatch) -> None:
        """Note which keys the coming summary speaks of."""
        self._context = settled.context
        if settled.context.keys is None:
            return
        batch = self._batch = self._under_way.pop(settled.number)
        if not settled.has_failed:
            self.read += batch.added
            if settled.left_out:
                keys = [key for slot, key in enumerate(batch.keys) if slot not in settled.left_out]
                self._batch = batch._replace(keys=keys)

    def _take(self, summary: Summary, reader: MultiProcessIterator) -> None:
        self._last_batch_at = time.monotonic()
        self._first_batch_at = self._first_batch_at or self._last_batch_at
        keys, worker = self._batch.keys, self._context.worker or 0
        if self.plan.batches is None:
            start = self._stream.positions[worker]
            keys = [_Item(worker, position) for position in range(start, start + summary.size)]
            self._stream.add(worker, summary.size, summary.marks)
            self.read += summary.size
        is_traceable = summary.size == len(keys)
        if is_traceable and not self._is_rereading:
            self._count(summary, keys)
        faults = [fault for fault in summary.faults if fault.position is not None or self._batch.is_real]
        for fault in faults:
            self._record(fault, keys if is_traceable else [], reader)
        if self.plan.batches is not None and keys and not (summary.faults or summary.misfit):
            self._keep_for_later(keys)
        all_fail = bool(faults) and (len(faults) == summary.size or faults[0].position is None)
        self._failures_in_a_row = self._failures_in_a_row + 1 if all_fail else 0

    def _keep_for_later(self, keys: list[Any]) -> None:
        """Keep the first good samples for the deeper checks, in small batches."""
        size = min(len(keys), _SMALL_BATCH)
        for start in range(0, len(keys) - size + 1, size):
            if sum(map(len, self._good_batches)) >= trial_death.KEYS:
                return
            self._good_batches.append(keys[start : start + size])

    def _count(self, summary: Summary, keys: list[Any]) -> None:
        misfit, may_sort = summary.misfit, self.plan.mixes is None
        is_certain = self._batch.is_real or bool(self.plan.mixes)
        self._has_misfits |= is_certain and misfit is not None
        has_stacked = may_sort and self._batch.is_real and len(keys) > 1 and not (misfit or summary.faults)
        misfits = self._misfits if is_certain else self._possible_misfits
        for path, forms in summary.forms.items():
            for form, positions in forms.items():
                examples = lambda: (self._describe(keys[position]) for position in positions)  # noqa: B023, E731
                self._tally.add(path, form, len(positions), examples)
                if has_stacked:
                    self._stacked.add(path, form, len(positions), list)
                if len(forms) > 1 and misfit and misfit.startswith(path) and (is_certain or may_sort):
                    misfits.add(path, form, len(positions), examples)
        if summary.slowest:
            push = heapq.heappush if len(self._slowest) < _SLOWEST else heapq.heappushpop
            push(self._slowest, (summary.slowest[0], self.read, keys[summary.slowest[1]]))
        samples = [Loaded(key, keys) for key in keys] if self._loads_together and len(keys) > 1 else keys
        self._comparison.add(summary.columns, samples)

    def _describe(self, key: Any) -> dict[str, Any]:
        if isinstance(key, _Item):
            return stream_item(key.position, key.worker)
        return indices.describe(self._loader.dataset, key)

    def _describe_with_files(self, key: Any) -> dict[str, Any]:
        sample = self._describe(key.key if isinstance(key, Loaded) else key)
        return {"sample": sample, "files": file_tables.files_of(self._loader.dataset, sample)}

    def _record(self, fault: Fault, keys: list[Any], reader: MultiProcessIterator) -> None:
        slot, context = fault.position if keys else None, self._context
        if context.keys is not None:
            context = dataclasses.replace(context, keys=keys)
        elif slot is not None:
            slot = keys[slot].position
        summary = fault.summary if fault.position is None else f"{SAMPLE} {fault.summary}"
        stage = "pack" if fault.cause == "unpicklable-batch" else "collate"
        finding = Finding(
            fault.cause, "likely", summary, {"stage": stage} | fault.error.as_evidence(), slot=slot
        )
        reader.reporter.record(finding, context, "skipped", "found by a scan")

    def on_death(self, line: str) -> None:
        """Say nothing of a worker's death, since the scan has its own list."""

    def on_incident(self, incident: Incident) -> None:
        try:  # first, so that no interrupt leaves the list behind the file
            self._note_incident(incident)
        finally:
            self.loader_record.journal.store(incident, self.report_folder)
        if incident.action in ("warned", "raised"):
            self.loader_record.log.add(incident)

    def _note_incident(self, incident: Incident) -> None:
        if incident.action == "raised":
            self._last_raised = incident
        elif incident.action == "skipped":
            self.bad.append(entry_for(incident))
        elif incident.cause in SKIPPABLE and incident.confidence != "possible":
            self.bad.append(entry_for(incident))  # in a batch that was never handed over
        elif incident.action != "recycled" and len(self._notes) < MAX_EXAMPLES:
            self._notes.append(entry_for(incident))

    def _batch_failed(self, error: Exception) -> None:
        """Record a batch's failure, and have the rest of it read later, each sample alone."""
        incident, keys = self._last_raised, self._batch.keys
        if incident is None or incident.cause not in _OF_ONE_BATCH:
            raise error
        entry = entry_for(incident)
        self._failures_in_a_row += 1
        if self.plan.batches is None:
            self.bad.append(entry)
            return
        entry["sample"] = incident.sample or (self._describe(keys[0]) if len(keys) == 1 else None)
        rest = [key for key in keys if self._describe(key) != entry["sample"]]
        rest = rest if len(keys) > 1 else []
        self._again += [Batch([key], 1, is_real=False) for key in rest]
        self.read += self._batch.added - len(rest)
        self.bad.append(entry)

    def _stop(self, error: Exception) -> None:
        if incident := self._last_raised:
            self.bad.append(entry_for(incident) | {"sample": None, "report": str(incident)})
            self._stopped = "the rest would fail in the same way"
            if not self._loader.num_workers:
                self._stopped += " (in the scan's workers: this loader has none of its own)"
        else:
            self._stopped = f"{type(error).__name__}: {error}"

    def _misfits_that_count(self) -> Counts:
        misfits, possible = Tally(), self._possible_misfits.counts
        misfits.merge(self._misfits.counts)
        misfits.merge(
            {path: possible[path] for path in possible if len(self._stacked.counts.get(path, ())) < 2}
        )
        return misfits.counts

    def state(self) -> dict[str, Any]:
        """Return the scan so far as plain data, from which the command builds its result."""
        loader, plan = self._loader, self.plan
        stacking = "fixed" if not plan.mixes else "sure" if loader.collate_fn is default_collate else "own"
        slowest = sorted(self._slowest, reverse=True)
        state = name_of(loader) | {
            **indices.sizes_of(loader.dataset),
            "total": plan.total,
            "read": self.read,
            "share": plan.share,
            "is_stream": plan.batches is None,
            "finished": self.finished,
            "stopped": self._stopped,
            "slowest": [{"seconds": seconds, "sample": self._describe(key)} for seconds, _, key in slowest],
            "stacking": "presumed" if self._is_bare else stacking,
            "has_misfits": self._has_misfits,
            "may_have_ended_early": plan.batches is None and len(self.bad) > self._passed_over,
            "warnings": self._warnings,
            "recovery": self._death.recovery,
            "recovery_note": self._death.note,
            "report": self.loader_record.journal.report_file,
        }
        return dict(redact(state, environment_secrets())) | {
            "bad": self.bad,
            "measures": self._comparison.as_data(self._describe_with_files),
            "notes": self._notes,
            "forms": self._tally.counts,
            "misfits": self._misfits_that_count(),
        }


@dataclasses.dataclass(frozen=True)
class _Item:
    """A sample of an `IterableDataset`, known by its place in a worker's stream."""

    worker: int
    position: int


def _spare_cpus(plan: Plan) -> int:
    return max(min(usable_processors() // plan.share.parts, _MAX_WORKERS), 1)
