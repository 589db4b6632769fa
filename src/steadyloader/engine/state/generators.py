"""Capture and restore all the random generators of a dataset, cheaply enough to do it for every batch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import random
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import xxhash

from ...system.signal_handlers import raise_if_from_a_handler, suppress_faults
from . import object_walk
from .generator_kinds import Part, another_like, wrapped
from .snapshots import States

GLOBAL_NAMES = ("torch", "random", "numpy")
_DRAWS_TO_SKIP = 97
_FEW_OBJECTS = 300
"""A search of no more objects is repeated whenever it is due. A larger one waits for its share of time."""
_SHARE_OF_TIME = 0.01
_SECONDS_BEFORE_A_FULL_SEARCH = 5


@functools.cache
def _global_generators() -> dict[str, Any]:
    generators = {"torch": torch.default_generator, "random": random._inst}
    try:
        import numpy.random
    except ImportError:
        return generators
    return generators | {"numpy": numpy.random.mtrand._rand}


@functools.cache
def prepare_for_forks() -> None:
    """Do the imports and layout checks once in the trainer, not in every worker."""
    table = torch.utils.data.TensorDataset(torch.empty(0, device="cpu"))
    Generators({"": (table, [], {}, torch.utils.data.default_collate)})


def only_global(states: States) -> States:
    return {name: states[name] for name in GLOBAL_NAMES if name in states}


class HeldGenerator:
    """Whichever generator is now in one place, such as an attribute of the dataset."""

    def __init__(self, value: Any, read: Callable[[], Any]) -> None:
        self.read = read
        self.value = value
        self.generator = wrapped(value)

    def follow(self) -> None:
        """Go over to the new generator, if the place has been given one."""
        if (value := self.read()) is not self.value and object_walk.is_generator(value):
            self.value, self.generator = value, wrapped(value)


class RawStates(NamedTuple):
    """The raw memory of some generators at one moment, which only this process can go back to."""

    parts: list[Part]
    values: list[Any]

    @classmethod
    def of(cls, parts: list[Part]) -> RawStates:
        return cls(parts, [save() for save, _ in parts])

    def rewind(self) -> None:
        for part, value in zip(self.parts, self.values, strict=True):
            if part.save() != value:
                part.rewind(value)


class Generators:
    """All the generators that loading may draw from: the global ones, and those found under `roots`."""

    def __init__(self, roots: dict[str, Any] | None = None, is_quick: bool = False) -> None:
        """Search `roots` for generators.

        `is_quick` is for whoever calls `batch_made`, which makes up for a quick search in a long epoch.
        """
        self._roots = roots or {}
        self._held = {name: HeldGenerator(value, type(None)) for name, value in _global_generators().items()}
        self.owned: dict[str, HeldGenerator] = {}
        self._states: States = {}
        self._batches = 0
        self._is_search_due = False
        self._made_at = time.monotonic()
        self._index()
        self.search(is_quick)

    def _index(self) -> None:
        """Lay the parts out flat, so that a look at all of them runs hardly any Python code."""
        held = self._held.items()
        self._parts = [part for _, each in held for part in each.generator.parts]
        self._names = [name for name, each in held for _ in each.generator.parts]
        self._reads = [each.read for each in self.owned.values()]
        self._values = [read() for read in self._reads]
        self._captured: list[Any] = [object()] * len(self._parts)
        """What the parts held when `_states` was made."""

    def search(self, is_quick: bool = False) -> None:
        """Walk the user's objects for new generators, and set when that may next be done."""
        began = time.monotonic()
        visited = 0
        has_added = False
        known = {id(each.value) for each in self._held.values()}
        with suppress_faults():  # such as another thread changing a container under the walk
            for place in object_walk.walk(self._roots, is_quick=is_quick):
                visited += 1
                is_new = place.kind is object_walk.Kind.GENERATOR and id(place.value) not in known
                if is_new and self._add(place):
                    has_added = True
        if has_added:
            self._index()
        ended = time.monotonic()
        if visited > _FEW_OBJECTS:
            self._next_search = ended + (ended - began) / _SHARE_OF_TIME
        else:
            self._next_search = 0

    def _add(self, place: object_walk.Place) -> bool:
        """Start following the generator in `place`. Returns False if it cannot be followed."""
        if not object_walk.is_generator(place.value):
            return False
        try:
            held = HeldGenerator(place.value, place.reader())
        except Exception as error:  # one that will not tell its state is left alone
            raise_if_from_a_handler(error)
            return False
        path = place.path
        self.owned[path] = self._held[path] = held
        return True

    def search_if_affordable(self) -> None:
        """Search again for a new epoch or worker, or put that off if the last search was slow and recent."""
        self._batches, self._made_at = 0, time.monotonic()
        self._is_search_due = self._made_at < self._next_search
        if not self._is_search_due:
            self.search(is_quick=True)

    @property
    def is_costly_to_find(self) -> bool:
        return self._next_search > 0

    def are_those_of(self, roots: dict[str, Any]) -> bool:
        return all(value is self._roots[name] for name, value in roots.items())

    @property
    def can_be_forked(self) -> bool:
        """Say whether a fork may use these generators, which it may unless one is on a device.

        In a fork, asking a CUDA generator for its state can start CUDA, which kills the process.
        """
        values = (held.value for held in self.owned.values())
        return all(value.device.type == "cpu" for value in values if isinstance(value, torch.Generator))

    def batch_made(self) -> None:
        """Count a batch, and search again at growing intervals: many generators are made on first use."""
        self._batches += 1
        if self._batches.bit_count() == 1 and self._batches.bit_length() % 2 == 1:  # 1, 4, 16, 64 and so on
            self._is_search_due = True
        if self._is_search_due and (now := time.monotonic()) >= self._next_search:
            self._is_search_due = False
            self.search(is_quick=now < self._made_at + _SECONDS_BEFORE_A_FULL_SEARCH)

    def _follow_new_generators(self) -> None:
        if self._reads and not all(map(operator.is_, [read() for read in self._reads], self._values)):
            for held in self.owned.values():
                held.follow()
            self._index()

    def save(self) -> RawStates:
        self._follow_new_generators()
        return RawStates.of(self._parts)

    def parts_of(self, names: Iterable[str]) -> list[Part]:
        return [part for name in names for part in self._held[name].generator.parts]

    def moved_between(self, earlier: RawStates, later: RawStates) -> set[str]:
        """Return the names of the generators that have moved, or of all if any was replaced or added."""
        if not earlier.parts is later.parts is self._parts:
            return set(self._held)
        return set(itertools.compress(self._names, map(operator.ne, earlier.values, later.values)))

    def capture(self) -> States:
        """Return every generator's state. Only those that have moved are asked for a new one."""
        values = self.save().values
        if values != self._captured:
            moved = itertools.compress(self._names, map(operator.ne, values, self._captured))
            states = dict(self._states)
            for name in dict.fromkeys(moved):
                if (state := self._held[name].generator.capture()) != states.get(name):
                    states[name] = state
            self._states, self._captured = states, values
        return dict(self._states)

    def states_at(self, saved: RawStates) -> States:
        """Return the states that the generators had when `saved` was taken. They are left as they are now."""
        now = RawStates.of(saved.parts)
        saved.rewind()
        try:
            return self.capture()
        finally:
            now.rewind()

    def drawn_since(self, earlier: States) -> States:
        """Return the earlier states of the generators that have moved since `earlier`."""
        now = self.capture()
        return {name: state for name, state in earlier.items() if now.get(name) != state}

    def restore(self, states: States) -> None:
        for name, state in self.capture().items():
            if states.get(name, state) != state:
                # A place in the dataset may have been given another kind of generator.
                ignored = (TypeError, ValueError) if name in self.owned else ()
                with contextlib.suppress(*ignored):
                    self._held[name].generator.restore(states[name])

    def search_and_restore(self, states: States) -> None:
        """Restore `states`, also into the generators that the dataset has made since the last search."""
        self.search()
        self.restore(states)

    def seed(self, seed: int) -> None:
        """Seed each generator differently. torch's gets `seed` itself, as `get_worker_info()` promises."""
        self._follow_new_generators()
        for name, held in self._held.items():
            held.generator.seed(_seed_of(name, seed))

    def states_after_seeding(self, seed: int) -> States:
        """Return the states that `self.seed(seed)` would give. No generator moves."""
        copies = {name: another_like(held.value) for name, held in self._held.items()}
        for name, copy in copies.items():
            copy.seed(_seed_of(name, seed))
        return {name: copy.capture() for name, copy in copies.items()}

    def advance(self, names: Iterable[str] | None = None) -> None:
        """Move the named generators, or all, so far that a sample with several draws repeats none."""
        self._follow_new_generators()
        for name in self._held if names is None else names:
            for _ in range(_DRAWS_TO_SKIP):
                self._held[name].generator.advance()


def _seed_of(name: str, seed: int) -> int:
    return seed if name == "torch" else xxhash.xxh3_64_intdigest(name.encode(errors="replace"), seed) >> 1


class GeneratorSearch:
    """What one loader remembers of the search for its dataset's generators, if that search is slow."""

    def __init__(self) -> None:
        self._found: Generators | None = None

    def for_an_epoch(self, roots: dict[str, Any]) -> Generators:
        """Return the generators under `roots`, from the last epoch's search if that was slow."""
        found = self._found
        if found and found.are_those_of(roots):
            found.search_if_affordable()
        else:
            found = Generators(roots, is_quick=True)
        self._found = found if found.is_costly_to_find else None
        return found
