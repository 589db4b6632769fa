"""Run the trials that a repeated death calls for, and reach the verdict."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Hashable
from typing import Protocol

from ....diagnosis import deaths
from ....diagnosis.finding import Finding
from ....forensics import recursion
from ....forensics.evidence import NOT_TRIED, Death, ExitReason, Result, Stage, Trial
from .runner import Experiments, has_loaded
from .trials import Fault, Trials

_FULL_DUMP = 90
"""faulthandler stops at 100 frames."""


@dataclasses.dataclass
class DeathTrials:
    """The trials that one loader has run on deaths, by their signatures, so that they are not run again."""

    when_clean: dict[Hashable, Trial] = dataclasses.field(default_factory=dict)
    """Those in a clean interpreter, which cost seconds."""


class Neighbours(Protocol):
    """The trials that depend on the kind of dataset, since they need samples other than the suspect."""

    def try_others(self, experiments: Experiments, death: Death) -> Trial:
        """Find out whether other samples load."""

    def try_alone(self, experiments: Experiments, death: Death) -> Trial:
        """Find out whether the sample fails without those before it, which may have damaged the process."""


@dataclasses.dataclass(frozen=True)
class DeathInvestigation:
    """The search for the cause of one batch's deaths."""

    experiments: Experiments
    neighbours: Neighbours
    earlier: DeathTrials
    not_the_sample: dict[Hashable, tuple[Trial, Trial]]
    """This epoch's trials, of other samples and when clean, for faults that strike every worker."""

    def into_repeat(self, death: Death, count: int) -> Finding | None:
        """Judge a death that has come `count` times in one place. Return None if it has gone away."""
        forks = self.experiments.forks
        if finding := self._without_trials(death, count):
            return finding
        if death.position.stage is Stage.BATCH:
            death = self._narrowed_to_a_sample(death)
        if earlier := self.not_the_sample.get(death.signature):
            return deaths.judge_repeat(death, count, forks, *earlier)

        others = NOT_TRIED
        if death.position.stage is Stage.SAMPLE and not death.position.fast_forwarding:
            others = self.neighbours.try_others(self.experiments, death)
        clean = self._try_clean(death, others)
        # Two failures in a row can be chance, and the fork should not get the blame for that.
        if clean.result is Result.LOADS:
            if self._trials_of(death).once("a fork").result is Result.LOADS:
                return None
            if others.result is Result.LOADS:  # nor should luck with one process's memory layout
                clean = self._try_clean(death, others)

        finding = deaths.judge_repeat(death, count, forks, others, clean)
        if finding.blames_sample:
            alone = self.neighbours.try_alone(self.experiments, death)
            return self._with_files(deaths.judge_alone(finding, alone), death)
        if clean.result is Result.LOADS or others.result is Result.FAILS:
            self.not_the_sample[death.signature] = others, clean
        return finding

    def into_scattered(self, death: Death, count: int) -> Finding:
        """Judge the last of `count` deaths in different places, with no batch between them."""
        if finding := self._without_trials(death, count):
            return finding
        clean = NOT_TRIED
        if self.experiments.forks and death.reason is not ExitReason.KILLED:
            clean = self._try_batch_when_clean()
        return deaths.judge_scattered(death, count, self.experiments.forks, clean)

    def _trials_of(self, death: Death) -> Trials:
        return Trials(self.experiments, Fault.of_death(death, self.experiments))

    def _without_trials(self, death: Death, count: int) -> Finding | None:
        """Return the verdict if the death's own evidence settles it."""
        if death.reason is ExitReason.RUNAWAY or _has_overflowed_in_retries(death):
            cycle = recursion.repeating_functions(death.stack)
            return deaths.judge_recursion(death, cycle, self.experiments.swallowed_error(cycle))
        return deaths.judge_without_experiments(death, count, self.experiments.probes.start_method)

    def _narrowed_to_a_sample(self, death: Death) -> Death:
        """Return the death of a worker that loads one sample at a time, for one in `__getitems__`."""
        outcome = self.experiments.run(self.experiments.load_of_batch(one_at_a_time=True), death.position)
        if not isinstance(outcome, Death):
            return death
        if outcome.position.stage is Stage.SAMPLE and outcome.reason is death.reason:
            return dataclasses.replace(outcome, pid=death.pid)
        return death

    def _try_clean(self, death: Death, others: Trial) -> Trial:
        if not self.experiments.forks:
            return Trial(Result.FAILS, "those workers are clean interpreters, not forks of the trainer")
        known = self.earlier.when_clean
        if death.signature in known:
            return known[death.signature]
        trial = self._trials_of(death).in_a_clean_interpreter(others.witness)
        if trial.result is Result.FAILS:
            account = "an earlier failure with the same stack came back in a clean interpreter"
            known[death.signature] = Trial(Result.FAILS, account, reused=True)
        elif trial.result is Result.INCONCLUSIVE:
            known[death.signature] = trial
        return trial

    def _try_batch_when_clean(self) -> Trial:
        if has_loaded(self.experiments.run(self.experiments.load_of_batch(), is_clean=True)):
            return Trial(Result.LOADS, "the batch loads in a clean interpreter")
        return Trial(Result.INCONCLUSIVE, "the batch could not be made in a clean interpreter either")

    def _with_files(self, finding: Finding, death: Death) -> Finding:
        """Add the files that the sample opens. One that was read whole and closed shows only in a rerun."""
        experiments = self.experiments
        if "open_files" in finding.evidence:
            return finding
        if experiments.opened_files is None and experiments.forks and death.reason is ExitReason.CRASHED:
            self._trials_of(death).once("a fork")
        if experiments.opened_files:
            finding.evidence["open_files"] = experiments.opened_files
        return finding


def _has_overflowed_in_retries(death: Death) -> bool:
    """Say whether the worker ran out of stack in a dataset that calls itself after each failure."""
    if death.reason is not ExitReason.CRASHED:
        return False
    is_unexplained = death.signal == signal.SIGABRT or "native_stack" not in death.facts
    if not (death.facts.get("stack_overflow") or is_unexplained):
        return False
    return len(death.stack) >= _FULL_DUMP and recursion.dataset_calls_itself(death.stack)
