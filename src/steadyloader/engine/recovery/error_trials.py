"""The experiments on a sample that raises."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...forensics.evidence import NOT_TRIED, Caught, Death, Failure, Result, Trial
from ...spawning import clean_start
from ..protocol import Reply
from .experiments import FORKS_TO_TRUST, Experiments, Load, Outcome, has_loaded

_REDRAWS = 3


@dataclass
class ErrorTrials:
    """The experiments on one exception, each run when it is asked for."""

    experiments: Experiments
    """Under the policy "raise", so that the sample is not stepped over."""
    context: Any
    error: Caught
    load: Load
    """It ends with the sample, which gets the random numbers that it failed with."""
    find_others: Callable[[], Trial]
    wait_until_idle: Callable[[], bool]
    has_other_workers: bool

    @property
    def is_forked(self) -> bool:
        return bool(self.context.get_start_method() == "fork")

    @property
    def is_clean_start(self) -> bool:
        return bool(self.context.get_start_method() == clean_start.METHOD)

    def once(self) -> Trial:
        return self._judge(self.experiments.in_one_process(self.context, [self.load])[0], "a new worker")

    def alone(self) -> Trial:
        # While others still work, a failure may be their doing.
        decisive = Result.FAILS if self.wait_until_idle() else Result.LOADS
        return self._repeated(decisive, FORKS_TO_TRUST if self.is_forked else 2)

    def again(self) -> Trial:
        return self._repeated(Result.LOADS, 2)

    def _repeated(self, decisive: Result, processes: int) -> Trial:
        for _ in range(processes):
            if (trial := self.once()).result in (decisive, Result.INCONCLUSIVE):
                break
        return trial

    @functools.cached_property
    def _others(self) -> Trial:
        return self.find_others()

    def others(self) -> Trial:
        return self._others

    def clean(self) -> Trial:
        outcomes = self.experiments.in_a_clean_interpreter(self.context, self.load, self.others().witness)
        return self._judge(outcomes[-1], "a clean interpreter")

    def loads_when_redrawn(self, slot: int) -> bool:
        packed_index, overrides = self.load
        assert overrides is not None
        loads: Sequence[Load] = [
            (packed_index, overrides._replace(redrawn=(slot,) * count)) for count in range(1, _REDRAWS + 1)
        ]
        return any(has_loaded(self.experiments.in_one_process(self.context, [load])[0]) for load in loads)

    def _judge(self, outcome: Outcome, setting: str) -> Trial:
        if has_loaded(outcome):
            return Trial(Result.LOADS, f"loads alone in {setting}")
        if isinstance(outcome, str):
            return Trial(Result.INCONCLUSIVE, f"could not be tried in {setting}: {outcome}")
        if isinstance(outcome, Death):
            return Trial(Result.INCONCLUSIVE, f"could not be tried in {setting}, which died")
        assert isinstance(outcome, Reply) and isinstance(outcome.content, Failure)
        if not (error := outcome.content.error):
            return NOT_TRIED
        if error.type_name in (self.error.type_name, "NoneSample"):
            return Trial(Result.FAILS, f"fails alone in {setting}")
        problem = f"while {outcome.content.stage.activity}, {error.type_name}: {error.message[:300]}"
        return Trial(Result.INCONCLUSIVE, f"could not be tried in {setting}: {problem}")
