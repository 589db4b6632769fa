"""The place of a loader that Accelerate has prepared, as it is noted, stored and loaded.

Accelerate reads one step ahead, and takes a whole state before each batch. Here that becomes a note, which is
written out only for a checkpoint. The loader inside is torch's under `resumable`, or torchdata's.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..resume import state_format
from ..shuffles import library as shuffles
from ..state.generators import Generators
from ..state.snapshots import States
from ..worker import dataset_state
from .torchdata import extra_key
from .trainer_state import TrainerState, global_generators


class Note(NamedTuple):
    """A loader's state between two fetches."""

    write: Callable[[], dict[str, Any]]
    generators: States
    with_shuffles: bytes | None = None
    """The dataset's pickled state with its shuffle buffers, which torchdata's lacks without workers."""

    @classmethod
    def of(cls, place: state_format.LoaderState) -> Note:
        return cls(lambda: state_format.write(place), place.sampler.now.states)

    @classmethod
    def of_torchdatas(cls, base: Any, iterator: Any, is_over: bool) -> Note:
        theirs, extra, has_begun = iterator.parts_of_state()
        theirs["_iterator_finished"] = is_over
        generators = generators_of_the_sampler(base) if is_over else global_generators()
        with_shuffles = None
        if not is_over and theirs.get("dataset_state") and shuffles.running():
            with_shuffles = dataset_state.take(base.dataset, None)
        return cls(lambda: extra_key.added_to(theirs, extra, has_begun), generators.capture(), with_shuffles)

    def state_to_load(self) -> dict[str, Any]:
        state = self.write()
        if self.with_shuffles:
            states = pickle.loads(self.with_shuffles)
            shuffles.prepare_to_load(states)
            state["dataset_state"] = states[0]
        return state

    def stored(self) -> dict[str, Any]:
        plain = {"state": self.write(), "generators": state_format.write_generators(self.generators)}
        if self.with_shuffles:
            plain["with_shuffles"] = pickle.loads(self.with_shuffles)
        return plain

    @classmethod
    def read(cls, plain: Mapping[str, Any]) -> Note:
        with_shuffles = pickle.dumps(plain["with_shuffles"]) if "with_shuffles" in plain else None
        return cls(
            dict(plain["state"]).copy, state_format.read_generators(plain["generators"]), with_shuffles
        )


def generators_of_the_sampler(base: Any) -> Generators:
    """Find the generators that torchdata's state lacks once Accelerate has wrapped its sampler for ranks."""
    return Generators({"generator": base.generator, "sampler": base._index_sampler})


class Skipping(NamedTuple):
    """A loader that `skip_first_batches` has made, and that the script reads in place of the prepared one."""

    batches: int
    sources_iteration: int
    """The prepared loader's number for the epoch, which does not move on meanwhile."""


class Point(NamedTuple):
    """A prepared loader's place."""

    note: Note
    iteration: int
    """Accelerate's number for the epoch that is open, or else for the next."""
    batches: int
    """How many the script has been given in the latest epoch."""
    is_over: bool
    skipping: Skipping | None = None
    for_a_new_epoch: Note | None = None
    """Only if the script has left its loop early, which may have been its way of ending the epoch."""
    padding: Sequence[Any] = ()
    """The tensors of the epoch's first samples, with which a dispatcher fills up the last batch."""

    @property
    def is_in_mid_epoch(self) -> bool:
        return bool(self.batches) and not self.is_over

    def write(self) -> dict[str, Any]:
        plain = self.note.stored()
        plain |= {"iteration": self.iteration, "batches": self.batches, "is_over": self.is_over}
        if self.skipping:
            plain["skipping"] = list(self.skipping)
        if self.for_a_new_epoch:
            plain["for_a_new_epoch"] = self.for_a_new_epoch.stored()
        if self.padding:
            plain["padding"] = list(self.padding)
        return plain

    @classmethod
    def read(cls, plain: Mapping[str, Any]) -> Point:
        point = cls(Note.read(plain), int(plain["iteration"]), int(plain["batches"]), bool(plain["is_over"]))
        if "skipping" in plain:
            point = point._replace(skipping=Skipping(*map(int, plain["skipping"])))
        if "for_a_new_epoch" in plain:
            point = point._replace(for_a_new_epoch=Note.read(plain["for_a_new_epoch"]))
        return point._replace(padding=plain.get("padding", ()))


class Loaded(NamedTuple):
    """A point from a checkpoint, which waits for the script's loop."""

    point: Point
    trainer: TrainerState
    number: int
    """Of this loader, among those of `trainer`."""
    before_resuming: Callable[[], object] = bool
    skips_across_epochs: bool = False
    """Whether the count to skip is of all steps so far, as the Trainer's is for a stream with no length."""

    def is_reached_by_skipping(self, count: int) -> bool:
        if self.skips_across_epochs:
            return True
        return count == self.point.batches or (self.point.is_over and count == 0)

    def as_an_epochs_end(self) -> Loaded | None:
        """Return what a script goes on from if it begins a whole epoch, or None if that is not known."""
        point = self.point
        if point.is_over:
            return self
        if point.for_a_new_epoch is None:
            return None
        return self._replace(point=Point(point.for_a_new_epoch, point.iteration, 0, True, point.skipping))
