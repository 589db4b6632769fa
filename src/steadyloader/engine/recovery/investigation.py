"""Run the experiments that a repeated death calls for, and reach the verdict."""

from __future__ import annotations

import abc
import dataclasses
import signal
from collections.abc import Hashable
from typing import Any

from ...diagnosis import deaths
from ...diagnosis.finding import Finding
from ...forensics import recursion
from ...forensics.evidence import NOT_TRIED, Death, ExitReason, Result, Stage, Trial
from ...spawning.clean_start import CleanContext
from ...spawning.worker_pickling import dumps_for_probe
from .experiments import Experiments

_FULL_DUMP = 90
"""faulthandler stops at 100 frames."""


@dataclasses.dataclass(frozen=True)
class Investigation(abc.ABC):
    """The search for the cause of one batch's deaths."""

    experiments: Experiments
    context: Any
    clean_trials: dict[Hashable, Trial]
    """A clean interpreter costs seconds, so its answer is kept for the same stack."""
    not_the_sample: dict[Hashable, tuple[Trial, Trial]]
    """This epoch's trials, by stack, of faults that will strike every worker."""

    @property
    def _forked(self) -> bool:
        return bool(self.context.get_start_method() == "fork")

    def into_repeat(self, death: Death, count: int) -> Finding | None:
        """None if the failure has gone away."""
        if finding := self._settled(death, count):
            return finding
        if death.position.stage is Stage.BATCH:
            death = self._narrowed_to_a_sample(death)
        if earlier := self.not_the_sample.get(death.signature):
            return deaths.judge_repeat(death, count, self._forked, *earlier)
        is_on_a_sample = death.position.stage is Stage.SAMPLE and not death.position.fast_forwarding
        others = self._try_others(death) if is_on_a_sample else NOT_TRIED
        clean = self._try_clean(death, others)
        # Two failures in a row can be chance, and the fork should not get the blame for that.
        if clean.result is Result.LOADS:
            if self.experiments.trial(self.context, death, "a fork").result is Result.LOADS:
                return None
            if others.result is Result.LOADS:  # nor should luck with one process's memory layout
                clean = self._try_clean(death, others)
        finding = deaths.judge_repeat(death, count, self._forked, others, clean)
        if finding.blames_sample:
            return self._with_files(deaths.judge_alone(finding, self._try_alone(death)), death)
        if clean.result is Result.LOADS or others.result is Result.FAILS:
            self.not_the_sample[death.signature] = others, clean
        return finding

    def _with_files(self, finding: Finding, death: Death) -> Finding:
        """A file that was read whole and closed is known only from a rerun."""
        if "open_files" not in finding.evidence:
            if self.experiments.opened_files is None and self._forked and death.reason is ExitReason.CRASHED:
                self.experiments.trial(self.context, death, "a fork")
            finding.evidence.update({"open_files": files} if (files := self.experiments.opened_files) else {})
        return finding

    def into_scattered(self, death: Death, count: int) -> Finding:
        if finding := self._settled(death, count):
            return finding
        clean = NOT_TRIED
        if self._forked and death.reason is not ExitReason.KILLED:
            clean = self.experiments.whole_batch(CleanContext(dumps_for_probe), "a clean interpreter")
        return deaths.judge_scattered(death, count, self._forked, clean)

    def _settled(self, death: Death, count: int) -> Finding | None:
        ran_out_of_stack = death.reason is ExitReason.CRASHED and (
            death.facts.get("stack_overflow")
            or death.signal == signal.SIGABRT
            or "native_stack" not in death.facts
        )
        is_retrying = len(death.stack) >= _FULL_DUMP and recursion.dataset_calls_itself(death.stack)
        if death.reason is ExitReason.RUNAWAY or (ran_out_of_stack and is_retrying):
            cycle = recursion.repeating_functions(death.stack)
            return deaths.judge_recursion(death, cycle, self.experiments.swallowed_error(self.context, cycle))
        return deaths.judge_without_experiments(death, count, self.context.get_start_method())

    def _narrowed_to_a_sample(self, death: Death) -> Death:
        singly = self.experiments.rerun(self.context, death.position, singly=True)
        if (
            isinstance(singly, Death)
            and singly.position.stage is Stage.SAMPLE
            and singly.reason is death.reason
        ):
            return dataclasses.replace(singly, pid=death.pid)
        return death

    @abc.abstractmethod
    def _try_others(self, death: Death) -> Trial:
        """Do other samples load?"""

    @abc.abstractmethod
    def _try_alone(self, death: Death) -> Trial:
        """Does the sample fail without those before it?"""

    def _try_clean(self, death: Death, others: Trial) -> Trial:
        if not self._forked:
            return Trial(Result.FAILS, "those workers are clean interpreters, not forks of the trainer")
        if earlier := self.clean_trials.get(death.signature):
            return earlier
        trial = self.experiments.clean_trial(self.context, death, others.witness)
        if trial.result is Result.FAILS:
            account = "an earlier failure with the same stack came back in a clean interpreter"
            self.clean_trials[death.signature] = Trial(Result.FAILS, account, reused=True)
        elif trial.result is Result.INCONCLUSIVE:
            self.clean_trials[death.signature] = trial
        return trial
