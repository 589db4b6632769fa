"""Keep a resumed script from repeating an earlier epoch's shuffle and augmentations.

torch draws an epoch's seeds from the trainer's generators. A script that seeds at its start, and saves only
the loader, puts those back where they were before the first epoch. So a state remembers how each epoch has
found them, and a generator that a resume has left behind is moved on before it can repeat itself.
"""

from __future__ import annotations

import xxhash

from ..state.generator_kinds import are_equal
from ..state.generators import GLOBAL_NAMES, Generators, only_global
from ..state.snapshots import States
from .saved import Saved

_DIGESTS_KEPT = 1000 * len(GLOBAL_NAMES)


def _digest(name: str, state: bytes) -> int:
    return xxhash.xxh3_64_intdigest(name.encode() + state) >> 1


def _digests(states: States) -> tuple[int, ...]:
    return tuple(_digest(name, state) for name, state in only_global(states).items())


class EpochStarts:
    """The states in which one loader's epochs have found the trainer's generators, across resumes."""

    def __init__(self) -> None:
        self.digests: tuple[int, ...] = ()
        self._not_restored: States = {}
        """The checkpoint's states of those generators that the script has not brought back."""

    def resume(self, state: Saved, found: States) -> None:
        start, saved = state.sampler.start, state.sampler.now.states
        self.digests = state.epoch_starts or _digests(start.states if start else {})
        names = [name for name in GLOBAL_NAMES if name in found and name in saved]
        self._not_restored = {name: saved[name] for name in names if not are_equal(found[name], saved[name])}

    def begin(self, generators: Generators) -> None:
        for name, saved in self._not_restored.items():
            if self._would_repeat(generators, name):
                generators.restore({name: saved})
            while self._would_repeat(generators, name):
                generators.advance([name])
        self.digests = tuple(dict.fromkeys(self.digests + _digests(generators.capture())))[-_DIGESTS_KEPT:]

    def _would_repeat(self, generators: Generators, name: str) -> bool:
        return _digest(name, generators.capture()[name]) in self.digests
