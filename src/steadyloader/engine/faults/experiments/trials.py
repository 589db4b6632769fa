"""Find out whether a fault comes back in another process. A death and an exception are tried alike."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....diagnosis.deaths import what_happened
from ....forensics.evidence import Caught, Death, Failure, Result, Stage, Trial, WorkerPosition
from .runner import Experiments, Load, Outcome, content_of, has_loaded

FORKS_TO_TRUST = 8


class _Wording(NamedTuple):
    """How a report tells of a trial, given the kind of process."""

    loads: str
    fails: str


_WORDINGS = {
    Death: _Wording("loads in {}", "fails in {} too"),
    Caught: _Wording("loads alone in {}", "fails alone in {}"),
}


@dataclass(frozen=True)
class Fault:
    """A worker's death or a sample's exception, with the load that should bring it about again."""

    evidence: Death | Caught
    load: Load

    @classmethod
    def of_death(cls, death: Death, experiments: Experiments) -> Fault:
        one_at_a_time = death.position.stage is Stage.SAMPLE and experiments.config.spec.loads_by_index
        return cls(death, experiments.load_of_batch(one_at_a_time))

    @property
    def position(self) -> WorkerPosition | None:
        """Return where the worker died. An exception has none, since its load ends with its sample."""
        return self.evidence.position if isinstance(self.evidence, Death) else None

    def judge(self, outcome: Outcome, setting: str) -> Trial:
        """Say whether an outcome of the load is this fault again. `setting` names the kind of process."""
        wording = _WORDINGS[type(self.evidence)]
        if isinstance(outcome, str):
            return Trial(Result.INCONCLUSIVE, f"could not be tried in {setting}: {outcome}")
        if has_loaded(outcome):
            return Trial(Result.LOADS, wording.loads.format(setting))
        other = outcome if isinstance(outcome, Death) else content_of(outcome)
        assert isinstance(other, Death | Failure)
        if self._is_the_same_as(other):
            return Trial(Result.FAILS, wording.fails.format(setting))
        stage, slot, problem = _describe(other)
        if self._comes_before(stage, slot):
            return Trial(Result.LOADS, wording.loads.format(setting))
        account = f"could not be tried in {setting}: while {stage.activity}, {problem}"
        return Trial(Result.INCONCLUSIVE, account)

    def _is_the_same_as(self, other: Death | Failure) -> bool:
        if isinstance(self.evidence, Death):
            return isinstance(other, Death) and other.is_like(self.evidence)
        if isinstance(other, Death) or other.error is None:
            return False
        return other.error.type_name in (self.evidence.type_name, "NoneSample")

    def _comes_before(self, stage: Stage, slot: int | None) -> bool:
        """Say whether a load that failed there had got past this fault's sample."""
        if self.position is None or slot is None or not self.load.is_one_at_a_time:
            return False
        return stage is Stage.SAMPLE and slot > self.position.slot


def _describe(other: Death | Failure) -> tuple[Stage, int | None, str]:
    """Return the stage and the slot of a failure, and some words for it."""
    if isinstance(other, Death):
        return other.position.stage, other.position.slot, f"it {what_happened(other)}"
    if other.error is None:
        return other.stage, other.slot, "it differed"
    return other.stage, other.slot, f"{other.error.type_name}: {other.error.message[:300]}"


class Trials(NamedTuple):
    """The ways of trying one fault."""

    experiments: Experiments
    fault: Fault

    def once(self, setting: str = "a new worker") -> Trial:
        return self.fault.judge(self.experiments.run(self.fault.load, self.fault.position), setting)

    def while_it(
        self, result: Result, processes: int, setting: str = "a new worker", seconds: float = math.inf
    ) -> Trial:
        """Try it in up to so many processes, and return the first trial with another result, or the last.

        After `seconds`, two are enough.
        """
        deadline = time.monotonic() + seconds
        for number in range(processes):
            trial = self.once(setting)
            if trial.result is not result:
                return trial._replace(is_sporadic=number > 0)
            if number and time.monotonic() > deadline:
                break
        return trial

    def in_a_clean_interpreter(self, good_keys: Sequence[Any]) -> Trial:
        """Try it where nothing is inherited. `good_keys` show whether the dataset is the same there."""
        fault = self.fault
        outcomes = self.experiments.run_in_a_clean_interpreter(fault.load, good_keys, fault.position)
        return fault.judge(outcomes[-1], "a clean interpreter")._replace(is_sporadic=len(outcomes) > 1)
