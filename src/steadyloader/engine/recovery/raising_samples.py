"""Test an exception of a map-style dataset before its sample is left out or blamed."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable

from ...diagnosis import deaths, tested_errors
from ...diagnosis.finding import Finding
from ...forensics.evidence import Caught, Draws, Failure, Result, Stage
from ...spawning import library_settings
from ..loader_history import LoaderHistory
from ..protocol import NeedsRuling, Ruling, WorkerConfig
from ..trainer.scheduler import Task
from .error_trials import ErrorTrials

_LOOKS_PER_SIGNATURE = 3
"""A program may catch thousands of errors and go on, and each look costs it a fork."""

TrialsOn = Callable[[Task, int, Caught, Draws], ErrorTrials]


class RaisingSamples:
    """The verdicts on one iterator's exceptions. The first of each type and stack stands for the rest."""

    def __init__(self, history: LoaderHistory, config: WorkerConfig, trials_on: TrialsOn) -> None:
        self._verdicts, self._looks = history.error_verdicts, history.error_looks
        self._known, self._trials_on = config.known, trials_on
        self._remade: Counter[tuple[int, int]] = Counter()
        self._to_raise: dict[int, Finding] = {}
        """By the batch's serial."""

    def rule(self, task: Task, question: NeedsRuling) -> Ruling | Finding:
        """A finding means that the sample is innocent, and that a new worker is to make the batch."""
        error, slot = question.error, question.slot
        if (finding := self._verdicts.get(error.signature)) is None:
            trials = self._trials_on(task, slot, error, Draws(question.states))
            files = [frame.file for frame in error.stack] if trials.is_clean_start else []
            if lacking := library_settings.lacking_in(question.library_settings, files):
                self._to_raise[task.serial] = tested_errors.judge_lacking(error, lacking)
                return Ruling(False)
            finding = self._judge(error, trials)
            if finding.blames_sample:
                self._known.bad_sample_errors[error.signature] = bool(trials.experiments.opened_files)
                return Ruling(True, tuple(trials.experiments.opened_files or ()))
        if finding.blames_sample:  # another worker's first
            opens_files = self._known.bad_sample_errors.setdefault(error.signature, False)
            if not opens_files or "open_files" in error.facts:
                return Ruling(True)
            trials = self._trials_on(task, slot, error, Draws(question.states))
            trials.once()
            return Ruling(True, tuple(trials.experiments.opened_files or ()))
        if finding.cause == "transient":
            self._remade[task.serial, slot] += 1
            if self._remade[task.serial, slot] <= 2:
                return dataclasses.replace(finding, slot=slot)
            finding = tested_errors.judge_recurring(finding)
        self._to_raise[task.serial] = finding
        return Ruling(False)

    def _judge(self, error: Caught, trials: ErrorTrials) -> Finding:
        finding = tested_errors.judge(error, trials)
        if finding.cause != "transient":
            self._verdicts[error.signature] = finding
        return finding

    def second_opinion(self, task: Task, failure: Failure, finding: Finding) -> Finding:
        """On an exception that is about to be raised. The program is waiting, so little is tested."""
        error, slot, draws = failure.error, failure.slot, failure.draws or Draws({})
        verdict = self._to_raise.pop(task.serial, None)
        if error is None or (slot is None and verdict is None):
            return finding
        if (
            verdict is None
            and failure.stage is Stage.SAMPLE
            and finding.cause in ("bad-sample", "every-sample-fails")
        ):
            assert slot is not None
            trials = self._trials_on(task, slot, error, draws)
            verdict = self._verdicts.get(error.signature)
            is_doubtful = finding.cause == "every-sample-fails" or tested_errors.is_doubtful(error)
            if verdict is None and is_doubtful and self._may_look(error.signature):
                verdict = self._judge(error, trials)
            if finding.cause == "bad-sample" and (verdict is None or verdict.blames_sample):
                return self._with_a_look(finding, trials, draws)
        if verdict is None or verdict.blames_sample:
            return finding
        return dataclasses.replace(verdict, evidence=finding.evidence, slot=slot, draws=failure.draws)

    def _may_look(self, signature: Hashable) -> bool:
        self._looks[signature] += 1
        return self._looks[signature] <= _LOOKS_PER_SIGNATURE

    def _with_a_look(self, finding: Finding, trials: ErrorTrials, draws: Draws) -> Finding:
        """For the file's name, and for whether the sample's random choices are to blame."""
        is_named = "open_files" in finding.evidence
        if (is_named and not draws.states) or not self._may_look(trials.error.signature):
            return finding
        trial = trials.once()
        if trial.result is Result.LOADS:
            return dataclasses.replace(
                finding, confidence="possible", tested=(*finding.tested, trial.account)
            )
        if trial.result is not Result.FAILS:
            return finding
        if files := trials.experiments.opened_files:
            finding.evidence.setdefault("open_files", files)
        is_sound = draws.states and trials.loads_when_redrawn(len(draws.after))
        return deaths.judge_redrawn(finding) if is_sound else finding
