"""Test an exception of a map-style dataset before its sample is left out or blamed."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable

from ....diagnosis import deaths, tested_errors
from ....diagnosis.errors import judge_exception, judge_left_out
from ....diagnosis.finding import Finding
from ....forensics.evidence import Caught, Draws, Failure, Result, Stage, Trial
from ....spawning import library_settings
from ...core.schedule import Task
from ...protocol import MaySkip, SkipDecision
from ...state.snapshots import WorkerState
from ..experiments import runner
from ..experiments.errors import ErrorInvestigation, ErrorVerdicts
from ..recovery import Parts
from .samples import BatchSamples

_LOOKS_PER_SIGNATURE = 3
"""A program may catch thousands of errors and go on, and each look costs it a fork."""
_NEW_WORKERS_FOR_AN_INNOCENT_SAMPLE = 2


class RaisingSamples:
    """The verdicts on one iterator's exceptions. The first of each type and stack stands for the rest."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._verdicts = parts.reporter.loader_record.memory(ErrorVerdicts)
        self._known = parts.config.known
        self._remade: Counter[tuple[int, int]] = Counter()
        """By serial number and slot, how many new workers a sample has been given."""
        self._to_raise: dict[int, Finding] = {}
        """By serial number, the verdicts on errors that their workers were told to raise."""
        self._others_this_epoch: Trial | None = None

    def start_epoch(self) -> None:
        self._others_this_epoch = None

    def finding_for(self, slot: int, error: Caught) -> Finding:
        """Return the finding on a sample that a worker has been allowed to leave out."""
        return judge_left_out(slot, error, self._verdicts.findings.get(error.signature))

    # In the middle of a batch

    def decide(self, task: Task, question: MaySkip) -> SkipDecision | Finding:
        """Say whether a sample may be left out. A finding means that a new worker is to make the batch."""
        error, slot = question.error, question.slot
        finding = self._verdicts.findings.get(error.signature)
        if finding is None:
            investigation = self._investigation(task, slot, error, Draws(question.states))
            files = [frame.file for frame in error.stack] if investigation.is_clean_start else []
            if lacking := library_settings.lacking_in(question.library_settings, files):
                return self._have_it_raised(task, tested_errors.judge_lacking(error, lacking))
            finding = self._judge(investigation)
            if finding.blames_sample:
                opened_files = tuple(investigation.experiments.opened_files or ())
                self._known.bad_sample_errors[error.signature] = bool(opened_files)
                return SkipDecision(True, opened_files)
        if finding.blames_sample:
            return self._allow_another_worker(task, question)
        if finding.cause != "transient":
            return self._have_it_raised(task, finding)
        self._remade[task.serial, slot] += 1
        if self._remade[task.serial, slot] > _NEW_WORKERS_FOR_AN_INNOCENT_SAMPLE:
            return self._have_it_raised(task, tested_errors.judge_recurring(finding))
        return dataclasses.replace(finding, slot=slot)

    def _have_it_raised(self, task: Task, finding: Finding) -> SkipDecision:
        self._to_raise[task.serial] = finding
        return SkipDecision(False)

    def _allow_another_worker(self, task: Task, question: MaySkip) -> SkipDecision:
        """Answer a worker that meets an error which has been judged. It was not watching for files yet."""
        error = question.error
        opens_files = self._known.bad_sample_errors.setdefault(error.signature, False)
        if not opens_files or "open_files" in error.facts:
            return SkipDecision(True)
        investigation = self._investigation(task, question.slot, error, Draws(question.states))
        investigation.once()
        return SkipDecision(True, tuple(investigation.experiments.opened_files or ()))

    # Just before it is raised

    def judge(self, task: Task, failure: Failure, any_batch_made: bool) -> Finding:
        experiments = self._parts.experiments_on(task, runner.QUICK_SECONDS)

        def try_others() -> Trial:
            if self._others_this_epoch is None:
                samples = BatchSamples(self._parts, task)
                self._others_this_epoch = experiments.try_others(samples.keys[0], samples.other_keys())
            return self._others_this_epoch

        finding = judge_exception(failure, any_batch_made, experiments.swallowed_error, try_others)
        verdict = self._to_raise.pop(task.serial, None)
        if failure.error is None:
            return finding
        if verdict:
            return _overruled(finding, verdict, failure)
        is_about_a_sample = failure.stage is Stage.SAMPLE and failure.slot is not None
        if is_about_a_sample and finding.cause in ("bad-sample", "every-sample-fails"):
            return self._tested(task, failure, finding)
        return finding

    def _tested(self, task: Task, failure: Failure, finding: Finding) -> Finding:
        """Return the finding after whatever trials its error's wording calls for."""
        error, draws = failure.error, failure.draws or Draws({})
        assert error is not None and failure.slot is not None
        investigation = self._investigation(task, failure.slot, error, draws)
        verdict = self._verdicts.findings.get(error.signature)
        is_doubtful = finding.cause == "every-sample-fails" or tested_errors.is_doubtful(error)
        if verdict is None and is_doubtful and self._may_look(error.signature):
            verdict = self._judge(investigation)
        if verdict and not verdict.blames_sample:
            return _overruled(finding, verdict, failure)
        if finding.cause == "bad-sample":
            return self._with_a_look(finding, investigation, draws)
        return finding

    def _may_look(self, signature: Hashable) -> bool:
        self._verdicts.looks[signature] += 1
        return self._verdicts.looks[signature] <= _LOOKS_PER_SIGNATURE

    def _with_a_look(self, finding: Finding, investigation: ErrorInvestigation, draws: Draws) -> Finding:
        """Load the sample again, for its file's name and to see whether its random choices are to blame."""
        is_named = "open_files" in finding.evidence
        if (is_named and not draws.states) or not self._may_look(investigation.error.signature):
            return finding
        trial = investigation.once()
        if trial.result is Result.LOADS:
            tested = (*finding.tested, trial.account)
            return dataclasses.replace(finding, confidence="possible", tested=tested)
        if trial.result is not Result.FAILS:
            return finding
        if files := investigation.experiments.opened_files:
            finding.evidence.setdefault("open_files", files)
        if draws.states and investigation.loads_when_redrawn(len(draws.after)):
            return deaths.judge_redrawn(finding)
        return finding

    # Trials

    def _judge(self, investigation: ErrorInvestigation) -> Finding:
        finding = tested_errors.judge(investigation.error, investigation)
        if finding.cause != "transient":
            self._verdicts.findings[investigation.error.signature] = finding
        return finding

    def _investigation(self, task: Task, slot: int, error: Caught, draws: Draws) -> ErrorInvestigation:
        spec = dataclasses.replace(self._parts.config.spec, policy="raise")
        experiments = self._parts.runner.on(task, WorkerState({}), runner.SECONDS, spec=spec)
        samples = BatchSamples(self._parts, task)
        load = experiments.load_of(
            [samples.keys[each] for each in (*draws.after, slot)],
            draws.states,
            is_patient=False,
            refuses_none="returned_none" in error.facts,
        )
        return ErrorInvestigation(
            experiments, error, load, lambda: experiments.try_others(samples.keys[slot], samples.other_keys())
        )


def _overruled(finding: Finding, verdict: Finding, failure: Failure) -> Finding:
    """Return the verdict of trials that clear the sample, with the evidence of the first finding."""
    return dataclasses.replace(verdict, evidence=finding.evidence, slot=failure.slot, draws=failure.draws)
