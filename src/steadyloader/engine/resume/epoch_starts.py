"""Keep a resumed script from repeating an earlier epoch's shuffle and augmentations.

torch draws an epoch's seeds from the trainer's generators. A script that seeds at its start, and saves only
the loader, puts those back where they were before the first epoch. So a state remembers how each epoch has
found them, and a generator that a resume has left behind is moved on before it can repeat itself.
"""

from __future__ import annotations

import xxhash

from ..state.generators import GLOBAL_NAMES, Generators, only_global
from ..state.snapshots import States
from ..state.state_bytes import are_equal
from .state_format import LoaderState

_DIGESTS_KEPT = 2000 * len(GLOBAL_NAMES)
_RESEEDED = b"reseeded"
"""In place of a state: the script has begun two epochs with the same one, so it wants them alike."""


def _digest(name: str, state: bytes) -> int:
    return xxhash.xxh3_64_intdigest(name.encode() + state) >> 1


def digests_of(states: States) -> tuple[int, ...]:
    return tuple(_digest(name, state) for name, state in only_global(states).items())


def undo_half_made_draws(state: LoaderState, generators: Generators) -> None:
    """Take back what an interrupted `iter()` or `next()` had drawn, if the script has restored just that."""
    saved = state.sampler.now.states
    for name, found in only_global(generators.capture()).items():
        if name in saved and _digest(name, found) in state.interrupted_at:
            generators.restore({name: saved[name]})


class EpochStarts:
    """The states in which one loader's epochs have found the trainer's generators, across resumes."""

    def __init__(self) -> None:
        self.digests: tuple[int, ...] = ()
        self._not_restored: States = {}
        """The checkpoint's states of those generators that the script has not brought back."""

    def note(self, states: States) -> None:
        """Remember the states from which an epoch, or its sampler, is about to draw."""
        self._add(digests_of(states))

    def _add(self, digests: tuple[int, ...]) -> None:
        self.digests = tuple(dict.fromkeys(self.digests + digests))[-_DIGESTS_KEPT:]

    def resume(self, state: LoaderState, generators: Generators) -> None:
        start, saved, found = state.sampler.start, state.sampler.now.states, generators.capture()
        self.digests = state.epoch_starts or digests_of(start.states if start else {})
        self._not_restored = {}
        for name in GLOBAL_NAMES:
            if name not in found or name not in saved or are_equal(found[name], saved[name]):
                continue
            if not (state.is_over and _digest(name, _RESEEDED) in self.digests):
                self._not_restored[name] = saved[name]
        if not state.is_over:  # now, so that any later repeat is known to be the script's own wish
            self._move_on(generators)
            self.note({name: found[name] for name in self._not_restored})

    def begin(self, generators: Generators) -> None:
        self._move_on(generators)
        states = only_global(generators.capture())
        reseeded = [name for name, state in states.items() if _digest(name, state) in self.digests]
        self._add(tuple(_digest(name, _RESEEDED) for name in reseeded) + digests_of(states))

    def _move_on(self, generators: Generators) -> None:
        """Give each generator that is about to repeat itself the checkpoint's state, or one after that."""
        for name in [name for name in self._not_restored if self._would_repeat(generators, name)]:
            generators.restore({name: self._not_restored.pop(name)})
            while self._would_repeat(generators, name):
                generators.advance([name])

    def _would_repeat(self, generators: Generators, name: str) -> bool:
        return _digest(name, generators.capture()[name]) in self.digests
