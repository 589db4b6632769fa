"""The samples that are left out: which they are, the verdict on each, and the loader's budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from ...dataset import indices
from ...diagnosis.deaths import judge_redrawn
from ...diagnosis.errors import judge_left_out, judge_retried
from ...diagnosis.finding import Finding
from ...options import Options
from ..fetch_spec import FetchSpec
from ..protocol import SampleFailure
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter, where
from .experiments.errors import ErrorVerdicts


@dataclasses.dataclass
class _LeftOut:
    """The samples that count against one loader's budget."""

    samples: set[Hashable] = dataclasses.field(default_factory=set)


class BadSamples:
    """One iterator's bad samples, with or without workers. The budget spans the loader's whole life.

    A sample that raises is left out by its worker, which says so with the batch. One that crashes is
    judged in the trainer first, and its verdict waits here until the batch's turn. Nothing counts or is
    reported as left out before then, since a prefetched batch may never be asked for.
    """

    def __init__(self, spec: FetchSpec, options: Options, reporter: Reporter) -> None:
        self._spec, self._options, self._reporter = spec, options, reporter
        self._left_out = reporter.loader_record.memory(_LeftOut).samples
        self._error_verdicts = reporter.loader_record.memory(ErrorVerdicts).findings
        self._verdicts: dict[int, dict[int, Finding]] = {}
        """By the batch's serial, and then by slot."""
        self._crashers: dict[int, set[Hashable]] = {}
        """By worker."""
        self._is_autoscaled = options.autoscale
        """Then even which worker has a batch depends on timing."""

    def add_crash(self, worker: int, serial: int, slot: int, key: Any, finding: Finding) -> None:
        self._verdicts.setdefault(serial, {})[slot] = finding
        self._crashers.setdefault(worker, set()).add(indices.identity(self._spec.dataset, key))

    def without_crashers(self, worker: int, keys: list[Any]) -> list[Any]:
        """Drop the keys that this worker has died of. What others have met by now depends on timing."""
        if self._is_autoscaled or not (crashers := self._crashers.get(worker)):
            return keys
        return [key for key in keys if indices.identity(self._spec.dataset, key) not in crashers]

    def report_unused(self, serial: int, context: BatchContext, why: str) -> None:
        for finding in self._verdicts.pop(serial, {}).values():
            self._reporter.record(finding, context, "warned", why)

    def report_failed_batch(
        self, failures: Sequence[SampleFailure], context: BatchContext, serial: int = -1
    ) -> None:
        why = "its batch failed for another reason"
        for failure in failures:
            if failure.left_out and failure.error:
                self._reporter.record(self._judge(failure), context, "warned", why)
        self.report_unused(serial, context, why)

    def _judge(self, failure: SampleFailure) -> Finding:
        assert failure.error is not None
        if failure.left_out or failure.was_redrawn:
            earlier = self._error_verdicts.get(failure.error.signature)
            finding = judge_left_out(failure.slot, failure.error, earlier)
        else:
            finding = judge_retried(failure.slot, failure.error)
        finding = judge_redrawn(finding) if failure.was_redrawn else finding
        return dataclasses.replace(finding, draws=failure.draws)

    def account_for(self, failures: Sequence[SampleFailure], context: BatchContext, serial: int = -1) -> None:
        """Record what a batch about to be handed over lacks, or raise if that is past the budget."""
        assert context.keys is not None
        dataset, verdicts = self._spec.dataset, self._verdicts.get(serial, {})
        findings = [
            self._judge(failure) if failure.error else verdicts.pop(failure.slot) for failure in failures
        ]
        self.report_unused(serial, context, "it was tried as a spare; another was used")
        names = [f.left_out and indices.identity(dataset, context.keys[f.slot]) for f in failures]
        budget = self._options.bad_sample_budget(indices.size_of(dataset))
        new = set()
        for failure, finding, name in zip(failures, findings, names, strict=True):
            if failure.left_out and name not in self._left_out:
                new.add(name)
                if len(self._left_out) + len(new) > budget:
                    raise self._reporter.worker_error(_over_budget(finding, budget, context), context)
        for failure, finding, name in zip(failures, findings, names, strict=True):
            if failure.left_out:
                self._left_out.add(name)
                self._reporter.loader_record.counters.bad_samples = len(self._left_out)
                self._record_left_out(finding, failure, context, f"{len(self._left_out)} of at most {budget}")
            elif failure.was_redrawn:
                self._reporter.record(finding, context, "retried", "loaded with other random numbers")
            else:
                self._reporter.record(finding, context, "retried", "tried again, and it loaded")

    def _record_left_out(
        self, finding: Finding, failure: SampleFailure, context: BatchContext, count: str
    ) -> None:
        reporter = self._reporter
        if not reporter.observer.is_training:
            reporter.record(finding, context, "skipped", "found by a scan")
            return
        substitute = reporter.sample_at(failure.substitute, context)
        done = f"replaced by sample {substitute['index']!r} ({count})" if substitute else f"skipped ({count})"
        if self._options.on_bad_sample == "skip" and self._spec.policy == "replace":
            done += ", not skipped, because all ranks need the same number and size of batches"
        elif self._options.on_bad_sample == "skip" and failure.was_refilled:
            done += ", not skipped, because the collate function failed on the smaller batch"
        elif self._options.on_bad_sample == "skip" and substitute:
            done += ", not skipped, because the batch would be empty and its reader counts batches"
        if not reporter.loader_shuffles:
            done += ". This loader does not shuffle: if it is evaluating, "
            done += "metrics and the order of predictions are affected"
        if substitute:
            reporter.record(finding, context, "replaced", done, replacement=substitute)
        else:
            reporter.record(finding, context, "skipped", done)


def _over_budget(finding: Finding, budget: int, context: BatchContext) -> Finding:
    return dataclasses.replace(
        finding,
        opening=finding.opening or f"Caught {finding.evidence['error']['type']} {where(context)}.",
        summary=f"{finding.summary}, and the budget of {budget} bad samples is spent",
        advice="So many bad samples often have one cause: compare them in the report. "
        "To allow more, raise --max-bad-samples, or max_bad_samples.",
    )
