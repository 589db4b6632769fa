"""Keep reading further ahead than torch does from changing the order that a sampler gives."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from torch.utils import data

from ...dataset import samplers
from ..sampling.index_stream import IndexWatcher
from ..state.generators import Generators
from ..state.snapshots import States


class SamplerWatch(IndexWatcher):
    """What one epoch's sampler has shown of itself."""

    def __init__(self, sampler: Any) -> None:
        layers = self._layers = list(samplers.layers(sampler))
        is_known = samplers.is_torchs_own(sampler)
        self.length: float = len(sampler) if is_known and hasattr(layers[-1], "__len__") else math.inf
        self.safe_pulls = math.inf
        """How many indices may be drawn early."""
        self.shares_generators = False
        """Whether it draws from global generators as it goes, so its order depends on the trainer's draws."""
        self.pulls = 0
        self.last_change = 0
        """The pull in which the sampler last changed what it keeps for itself, such as a cursor."""
        self.needs_watching = not is_known
        self._generators: Generators | None = None
        self._before: tuple[States, list[Any]] | None = None
        # It draws from a given generator again at its end, which an epoch that is broken off may not reach.
        last = layers[-1]
        if type(last) is data.RandomSampler and last.generator is not None:
            self.safe_pulls = 0 if last.replacement or last._num_samples else self.length - 1

    def before_drawing(self, drawn: int) -> None:
        self.pulls += 1
        if self.pulls > 1 and not self.shares_generators:  # the first comes at the same time as in torch
            self._before = self._states()

    def after_drawing(self, drawn: int) -> None:
        if self._before is None:
            return
        shared_before, own_before = self._before
        self._before = None
        shared, own = self._states()
        if shared != shared_before:
            self.shares_generators, self.safe_pulls = True, 0
        if own != own_before:
            self.last_change = self.pulls

    def _states(self) -> tuple[States, list[Any]]:
        """Return the states of the global generators, and what the sampler keeps for itself."""
        if self._generators is None:
            self._generators = Generators({"sampler": self._layers[0]})
        generators = self._generators
        states = generators.capture()
        values = [value for layer in self._layers for value in getattr(layer, "__dict__", {}).values()]
        own = [states.pop(name) for name in generators.owned]
        numbers = [value for value in values if isinstance(value, int)]
        lengths = [len(value) for value in values if isinstance(value, list | deque)]
        return states, [*own, *numbers, *lengths]
