"""Turn findings into incidents, and into the errors that the user sees."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import pickle
import time
from typing import IO, Any

from ... import torch_private
from ...dataset import file_tables, indices, samplers
from ...diagnosis.compose import compose
from ...diagnosis.cures import may_involve_a_handle, with_fix, with_handles
from ...diagnosis.errors import judge_outage, judge_pickling_failure, keeps_its_type
from ...diagnosis.finding import SAMPLE, Finding
from ...forensics import handles, launcher_link
from ...forensics.environment import describe_environment
from ...forensics.evidence import Caught, Failure
from ...forensics.exceptions import capture
from ...forksafety import throwaway
from ...options import Options
from ...report import job_command
from ...report.catalogue import SLURM_COUNTS_THE_KILL, fix_for
from ...report.incident import Action, Incident, WorkerError, stream_item
from ...report.redaction import environment_secrets, printable, printable_lines, redact_text
from ...report.text import render
from ...spawning import clean_pickler
from ...spawning.worker_pickling import PicklingFailed
from ..fetch_spec import FetchSpec
from . import replay_record
from .observer import BatchContext, Observer

_INNOCENT_SAMPLE = (
    "external-signal",
    "fork-native-crash",
    "fork-deadlock",
    "fork-error",
    "storage-outage",
    "clean-start-differs",
)
SKIPPABLE = ("bad-sample", "native-crash-on-sample", "hang-on-sample")
_SECONDS_TO_FIND_HANDLES = 10
_SECONDS_BETWEEN_OUTAGES = 30
_PICKLING_ERRORS = (TypeError, AttributeError, ValueError, pickle.PicklingError)
_SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "timeout")


@dataclasses.dataclass
class _FoundHandles:
    """What one loader's dataset holds that a fork may break, once it has been searched."""

    handles: list[handles.Handle] | None = None


class Reporter:
    """The source of one iterator's incidents, which it passes to the observer.

    It holds nothing that leads back to the loader, which would keep its workers alive.
    """

    def __init__(
        self,
        loader: Any,
        spec: FetchSpec,
        options: Options,
        observer: Observer,
        start_method: str | None,
        base_seed: int,
    ) -> None:
        self.observer, self.loader_record = observer, observer.loader_record
        self._spec = spec
        self._options = options
        self._base_seed = base_seed
        self.forks = start_method == "fork"
        self._outage_told_at = -math.inf
        self.shared_seed: int | None = None
        """The seed that this epoch's datapipes share."""
        self.loader_shuffles = samplers.shuffles(loader._index_sampler)
        self.loader = {
            "dataset": type(indices.past_subsets(spec.dataset)).__name__,
            "built_at": self.loader_record.built_at,
            "number": self.loader_record.number,
            "role": self.loader_record.role,
            "start_method": start_method,
            "on_bad_sample": options.on_bad_sample,
            "sample_timeout": options.sample_timeout,
            "sampler": type(loader.sampler).__name__,
            **{name: indices.plain(getattr(loader, name, None)) for name in _SETTINGS},
        }

    def sample_at(self, slot: int | None, context: BatchContext) -> dict[str, Any] | None:
        """Describe the sample in `slot` as a report does, or return None if there is none."""
        if slot is None:
            return None
        if context.keys is None:
            return stream_item(slot, context.worker)
        return indices.describe(self._spec.dataset, context.keys[slot]) if slot < len(context.keys) else None

    def spell_out(self, summary: str, slot: int | None, context: BatchContext) -> str:
        """Put the sample's name in place of its placeholder in `summary`."""
        sample = self.sample_at(slot, context)
        if sample is None:
            name = "a sample"
        elif "position" in sample:
            owner = "the" if context.worker is None else f"worker {context.worker}'s"
            name = f"item {sample['position']} of {owner} stream"
        else:
            name = f"sample {repr(sample['index'])[:200]}"
        if summary.startswith(SAMPLE):
            name = name[0].upper() + name[1:]
        return summary.replace(SAMPLE, name, 1)

    def shareable(self, line: str, slot: int | None, context: BatchContext) -> str:
        """Return `line` with the sample named, and with secrets and unprintable characters taken out."""
        return printable(redact_text(self.spell_out(line, slot, context), environment_secrets()))

    def record(
        self, finding: Finding, context: BatchContext, action: Action, done: str, **more: Any
    ) -> Incident:
        """Make a finding an incident, with the `action` and the words for what was `done`, and pass it on."""
        if context.worker is not None and self.forks and may_involve_a_handle(finding):
            known = [] if finding.advice else self._handles()  # a clean start that worked has pickled it all
            finding = with_handles(finding, handles.ranked(known, finding.evidence["python_stack"]))
        sample = self.sample_at(finding.slot, context)
        evidence = finding.evidence | more
        if self._spec.loads_by_index:  # the sample's index says more
            evidence.pop("item", None)
        if context.check:
            evidence |= context.check.as_evidence()
        if evidence.get("out_of_memory") and action != "raised" and "SLURM_JOB_ID" in os.environ:
            evidence["notes"] = [*evidence.get("notes", []), SLURM_COUNTS_THE_KILL]
        was_delivered = action == "retried" and "loads_when_redrawn" in evidence
        if sample and (finding.cause in _INNOCENT_SAMPLE or was_delivered):
            evidence = evidence | {"in_hand": sample}
            sample = None
        if sample and (files := file_tables.files_of(self._spec.dataset, sample)):
            evidence["indexed_files"] = files
        summary = self.spell_out(finding.summary, finding.slot, context)
        worker = None
        if context.worker is not None:
            worker = {"id": context.worker, "pid": finding.pid or context.pid}
        incident = compose(
            dataclasses.replace(
                finding, summary=summary, evidence=evidence, advice=self._advice(finding, action)
            ),
            action,
            done,
            describe_environment(),
            sample=sample,
            worker=worker,
            loader=self.loader | indices.sizes_of(self._spec.dataset),
            epoch=self.loader_record.epoch,
            replay=self._replay_record(finding, context) if sample else None,
            show_locals=self._options.show_locals,
        )
        self.loader_record.counters.note_incident()
        self.observer.on_incident(incident)
        launcher_link.tell(incident=[incident.cause, action], file=self.loader_record.journal.report_file)
        return incident

    def _handles(self) -> list[handles.Handle]:
        """Return what the dataset holds that cannot be pickled. A loader that forks looks in a fork."""
        memory = self.loader_record.memory(_FoundHandles)
        if memory.handles is not None:
            return memory.handles

        def search(output: IO[bytes]) -> None:
            pickle.dump(handles.find(self._spec.roots, clean_pickler.dumps_one), output)

        if self.forks:
            memory.handles = []
            with contextlib.suppress(throwaway.Failed, OSError):
                memory.handles = pickle.loads(throwaway.run(search, _SECONDS_TO_FIND_HANDLES))
        else:
            memory.handles = handles.find(self._spec.roots, clean_pickler.dumps_one)
        return memory.handles

    def warn_of_outage(self, error: Caught, context: BatchContext) -> None:
        """Warn that storage is down. Every worker tells of it, so this is done at most twice a minute."""
        if time.monotonic() > self._outage_told_at + _SECONDS_BETWEEN_OUTAGES:
            self._outage_told_at = time.monotonic()
            done = f"waiting for up to {self._options.max_recovery_time:g} s (max_recovery_time)"
            self.record(judge_outage(error), context, "warned", done)

    def warn_once(
        self, finding: Finding, context: BatchContext | None = None, done: str = "the data was not changed"
    ) -> None:
        """Warn of a finding, unless its cause has had a warning in this loader's life."""
        if self.loader_record.is_first_warning(finding.cause):
            self.record(finding, context or BatchContext(None), "warned", done)

    def _replay_record(self, finding: Finding, context: BatchContext) -> dict[str, Any]:
        assert finding.slot is not None
        base_seed = self._base_seed
        if context.seed is not None:  # a worker's seed is the base seed plus its id
            base_seed = context.seed - (context.worker or 0)
        record = replay_record.write(
            self._spec.dataset, context.keys, finding.slot, finding.draws, base_seed, self.shared_seed
        )
        return record | job_command.as_record()

    def _advice(self, finding: Finding, action: Action) -> str:
        """Return the finding's advice, fitted to this loader's options and to what was done."""
        advice = finding.advice or fix_for(finding.cause)
        if self._options.clean_start and finding.cause in ("spawn-unpicklable", "spawn-main-import"):
            return (
                "Open or create it on first use in the worker, or define it in a module that can be imported."
            )
        if action == "raised" and "loads_when_redrawn" in finding.evidence and self._spec.policy == "raise":
            return f"{advice} With --on-bad-sample skip, such a sample is loaded again with other numbers."
        if action == "raised" and finding.cause in SKIPPABLE and not finding.advice:
            files = (frame["file"] for frame in finding.evidence.get("python_stack", ()))
            if "error" in finding.evidence and any(f"{os.sep}webdataset{os.sep}" in file for file in files):
                return f"{advice} To step over it, give that stage handler=webdataset.warn_and_continue."
            if not self._spec.loads_by_index:
                return f"{advice} A stream cannot step over an item, whatever on_bad_sample says."
            if self._spec.policy == "raise":
                return f"{advice} To train without it: --on-bad-sample skip, or on_bad_sample='skip'."
        return advice

    def raised(self, finding: Finding, context: BatchContext) -> tuple[Incident, str]:
        """Record that an error is being raised. Returns the incident and its text."""
        incident = self.record(finding, context, "raised", "raised an error")
        return incident, render(incident.to_dict(), self.loader_record.journal.report_file)

    def worker_error(self, finding: Finding, context: BatchContext) -> WorkerError:
        incident, text = self.raised(finding, context)
        return WorkerError(f"{finding.opening}\n{text}" if finding.opening else text, incident)

    def error_at_start(self, obstacle: PicklingFailed) -> Exception:
        """Report what could not be pickled, and return an error of the type that torch would raise."""
        finding = judge_pickling_failure(obstacle.path, obstacle.kind, capture(obstacle.error))
        if self._options.clean_start:
            held = [handle for handle in self._handles() if obstacle.path.startswith(handle.path)]
            if held:
                finding = with_fix(finding, held[0].path, held[0].kind)
        incident, text = self.raised(finding, BatchContext(None))
        text = f"{printable(incident.evidence['error']['message'])}\n{text}"
        kind = type(obstacle.error)
        return kind(text) if kind in _PICKLING_ERRORS else WorkerError(text, incident)

    def error_from_worker(self, failure: Failure, finding: Finding, context: BatchContext) -> BaseException:
        """Report a worker's exception, and return the one to raise: of its own type where torch's is."""
        error, origin = failure.error, where(context)
        if error is None:
            opening = f"DataLoader worker (pid {context.pid}) exited unexpectedly or could not go on."
            return self.worker_error(dataclasses.replace(finding, opening=opening), context)
        traceback = printable_lines(redact_text(error.traceback, environment_secrets()))
        if keeps_its_type(failure):
            with contextlib.suppress(ImportError, AttributeError):  # a class that only the worker has
                kind = pickle.loads(error.pickled_type)
                _, text = self.raised(finding, context)
                return torch_private.rebuild_error(kind, traceback + text, origin)
        opening = f"Caught {error.type_name} {origin}.\nOriginal {traceback.rstrip()}"
        if error.type_name == "SystemExit":
            opening = f"DataLoader worker (pid {context.pid}) exited unexpectedly.\n{opening}"
        return self.worker_error(dataclasses.replace(finding, opening=opening), context)


def where(context: BatchContext) -> str:
    """Say where an error was raised, in the words that follow torch's "Caught ValueError"."""
    return "in DataLoader" if context.worker is None else f"in DataLoader worker process {context.worker}"
