"""The places of the iterators that Lightning itself has over the training loaders.

A loader's own place is that of its latest iterator, which may be a callback's.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...reporting.loader_record import keeps_its_place
from ...resume import dataset_epochs
from ...resume.checkpointer import Checkpointer, checkpointer_of
from ...resume.state_format import LoaderState
from .stored import has_an_added_state


class Places(NamedTuple):
    """Where the training loaders are at one moment."""

    states: list[LoaderState | None]
    """One for each loader that keeps its place, or None if that is not known."""
    dataset_epochs: list[int | None]
    has_cycled: list[bool]
    """For each loader of any kind under `max_size_cycle`: whether it has begun again in this epoch."""


class Loaders:
    """The training loaders that keep their place. It holds nothing that leads back to the loop."""

    def __init__(self, flattened: list[Any]) -> None:
        self._positions = [position for position, each in enumerate(flattened) if keeps_its_place(each)]
        self.own = [flattened[position] for position in self._positions]
        self._dataset_epochs: list[int | None] = [None] * len(self.own)
        self._checkpointers: list[Checkpointer | None] = [None] * len(self.own)
        """As last seen, since Lightning drops its iterators when the fit ends. None for a subclass's own."""
        self._has_cycled: list[bool] = []

    def note_dataset_epochs(self) -> None:
        """Note the datasets' epochs before an `iter()`. A resume calls no hook that would set them."""
        for number, loader in enumerate(self.own):
            has_running_workers = loader._iterator is not None
            if not has_running_workers or dataset_epochs.is_shared_with_workers(loader.dataset):
                self._dataset_epochs[number] = dataset_epochs.epoch_of(loader.dataset)

    def look_at_iterators(self, loop: Any) -> None:
        combined: Any = getattr(loop._combined_loader, "_iterator", None)
        if getattr(combined, "iterators", None):
            iterators = [combined.iterators[position] for position in self._positions]
            self._checkpointers = [getattr(each, "_checkpointer", None) for each in iterators]
            self._has_cycled = list(getattr(combined, "_consumed", ()))

    def between_epochs(self) -> Places:
        states: list[LoaderState | None] = [
            checkpointer_of(each).place(each, is_over=True) for each in self.own
        ]
        return Places(states, [None] * len(self.own), [])

    def within_an_epoch(self, loop: Any, fetched: int, is_before_a_fetch: bool) -> Places:
        """Return the places after Lightning has fetched that many batches."""
        self.look_at_iterators(loop)
        states = []
        for loader, of_its_iterator in zip(self.own, self._checkpointers, strict=True):
            checkpointer = of_its_iterator or checkpointer_of(loader)
            state = (
                checkpointer.place_before_next(loader) if is_before_a_fetch else checkpointer.place(loader)
            )
            if of_its_iterator and self._checkpointers.count(of_its_iterator) > 1:
                state = None  # persistent workers have one iterator, which a resume would make two
            elif state and not of_its_iterator and not _agrees(loader, state, fetched):
                state = None
            states.append(state)
        return Places(states, list(self._dataset_epochs), self._has_cycled)


def _agrees(loader: Any, state: LoaderState, fetched: int) -> bool:
    """Compare the counts for a subclass with its own `__iter__`, which may read ahead of what it gives."""
    if not has_an_added_state(loader) or state.handed_over == fetched:
        return True
    if state.is_over:  # it may be shorter than another loader
        return state.handed_over < fetched
    try:
        return state.handed_over == (fetched - 1) % len(loader) + 1  # it may have begun again
    except (TypeError, NotImplementedError, ZeroDivisionError):
        return False
