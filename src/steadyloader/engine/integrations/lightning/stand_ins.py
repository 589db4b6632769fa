"""What takes a loader's place in Lightning's list for a moment, so that its `iter()` does something else."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from . import stored


class StandIn:
    """A loader's length and batches, without its state."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def __len__(self) -> int:
        return len(self.loader)


class Held(StandIn):
    """A loader's length, without its batches."""

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class Resumed(StandIn):
    """A loader that is given its state just before `iter()`, since it may be in the list twice."""

    def __init__(self, loader: Any, state: Any, has_ended: bool) -> None:
        """One that `has_ended` gives no batch, and keeps its state for the next epoch."""
        super().__init__(loader)
        self._state, self._has_ended, self._has_begun = state, has_ended, False

    def __iter__(self) -> Iterator[Any]:
        if self._has_begun:
            return super().__iter__()
        self._has_begun = True
        self.loader.load_state_dict(self._state)
        if self._has_ended:
            return iter(())
        return super().__iter__()


def hold_loaders(loop: Any) -> None:
    loop._combined_loader._flattened = list(map(Held, loop._combined_loader.flattened))


def release_loaders(loop: Any) -> None:
    combined = loop._combined_loader
    combined._flattened = [each.loader if isinstance(each, StandIn) else each for each in combined.flattened]


@contextlib.contextmanager
def in_place_of_loaders(loop: Any, stand_ins: list[Any]) -> Iterator[None]:
    loop._combined_loader._flattened = stand_ins
    try:
        yield
    finally:
        release_loaders(loop)


def without_added_states(loop: Any) -> contextlib.AbstractContextManager[None]:
    """Let Lightning see as stateful only the loaders that are so without steadyloader."""
    loaders = loop._combined_loader.flattened
    return in_place_of_loaders(
        loop, [StandIn(each) if stored.has_an_added_state(each) else each for each in loaders]
    )
