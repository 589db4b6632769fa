"""The trials on a sample that raises, which `diagnosis.tested_errors` asks for on its way to a verdict."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from ....diagnosis.finding import Finding
from ....forensics.evidence import Caught, Result, Trial
from ....spawning import clean_start
from .runner import Experiments, Load, has_loaded
from .trials import FORKS_TO_TRUST, Fault, Trials

_REDRAWS = 3


@dataclass
class ErrorVerdicts:
    """What one loader has found out about exceptions, by their signatures."""

    findings: dict[Hashable, Finding] = field(default_factory=dict)
    looks: Counter[Hashable] = field(default_factory=Counter)
    """How many samples have been loaded again for evidence."""


class ErrorInvestigation:
    """The trials on one exception. Each is run when it is asked for."""

    def __init__(
        self, experiments: Experiments, error: Caught, load: Load, try_others: Callable[[], Trial]
    ) -> None:
        """`load` ends with the sample, which gets the random numbers that it failed with.

        The experiments must have the policy "raise", so that the sample is not stepped over.
        """
        self.experiments, self.error, self._load = experiments, error, load
        self._trials = Trials(experiments, Fault(error, load))
        self._try_others = functools.cache(try_others)
        self.has_other_workers = experiments.config.num_workers > 1

    @property
    def is_forked(self) -> bool:
        return self.experiments.forks

    @property
    def is_clean_start(self) -> bool:
        return self.experiments.probes.start_method == clean_start.METHOD

    def once(self) -> Trial:
        return self._trials.once()

    def alone(self) -> Trial:
        """Try the sample in new workers, while the others are idle."""
        processes = FORKS_TO_TRUST if self.is_forked else 2
        if self.experiments.probes.wait_until_idle():
            return self._trials.while_it(Result.LOADS, processes)
        return self._trials.while_it(Result.FAILS, processes)  # which may be the other workers' doing

    def again(self) -> Trial:
        """Try it in new workers once more, since the storage may have come back."""
        return self._trials.while_it(Result.FAILS, 2)

    def others(self) -> Trial:
        return self._try_others()

    def clean(self) -> Trial:
        return self._trials.in_a_clean_interpreter(self.others().witness)

    def loads_when_redrawn(self, slot: int) -> bool:
        """Say whether the sample loads with any of a few other sets of random numbers."""
        index, overrides = self._load
        assert overrides is not None
        for count in range(1, _REDRAWS + 1):
            if has_loaded(self.experiments.run(Load(index, overrides._replace(redrawn=(slot,) * count)))):
                return True
        return False
