"""The place of a loader that Accelerate has prepared, after the last batch that the script was given.

Accelerate reads one step ahead, and takes a whole state before each batch. Here that becomes a note, which is
written out only for a checkpoint. The loader inside is torch's under `resumable`, or torchdata's.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..reporting.loader_record import keeps_its_place
from ..resume import state_format
from ..resume.checkpointer import checkpointer_of
from ..state.generators import Generators, only_global
from ..state.snapshots import States
from .torchdata import extra_key
from .trainer_state import TrainerState, global_generators


class Note(NamedTuple):
    """A loader's state between two fetches."""

    write: Callable[[], dict[str, Any]]
    generators: States


class Point(NamedTuple):
    """A prepared loader's place."""

    note: Note
    iteration: int
    """Accelerate's number for the epoch that is open, or else for the next."""
    batches: int
    """How many the script has been given in the latest epoch."""
    is_over: bool

    def write(self) -> dict[str, Any]:
        counts = {"iteration": self.iteration, "batches": self.batches, "is_over": self.is_over}
        return {
            "state": self.note.write(),
            "generators": state_format.write_generators(self.note.generators),
            **counts,
        }

    @classmethod
    def read(cls, plain: Mapping[str, Any]) -> Point:
        state = dict(plain["state"])
        note = Note(state.copy, state_format.read_generators(plain["generators"]))
        return cls(note, int(plain["iteration"]), int(plain["batches"]), bool(plain["is_over"]))


class Loaded(NamedTuple):
    """A point from a checkpoint, which waits for the loader's next `iter()`."""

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


def _is_torchdatas(base: Any) -> bool:
    return hasattr(base._iterator, "parts_of_state")


def _note_of(place: state_format.LoaderState | None) -> Note | None:
    if place is None:
        return None
    return Note(lambda: state_format.write(place), place.sampler.now.states)


def _torchdatas_note(base: Any, is_over: bool) -> Note:
    theirs, extra, has_begun = base._iterator.parts_of_state()
    theirs["_iterator_finished"] = is_over
    generators = _generators_of_the_sampler(base) if is_over else global_generators()
    return Note(lambda: extra_key.added_to(theirs, extra, has_begun), generators.capture())


def _generators_of_the_sampler(base: Any) -> Generators:
    """torchdata's state does not have them once Accelerate has wrapped its sampler for several ranks."""
    return Generators({"generator": base.generator, "sampler": base._index_sampler})


def _note_before_a_fetch(base: Any) -> Note | None:
    if keeps_its_place(base):
        return _note_of(checkpointer_of(base).place_before_next(base))
    return _torchdatas_note(base, is_over=False)


def _fetches_per_batch(prepared: Any) -> int:
    """A dispatcher's rank 0 fetches a batch for every rank."""
    if not is_dispatcher(prepared) or prepared.split_batches or getattr(prepared, "submesh_tp", None):
        return 1
    return int(prepared.state.num_processes)


def is_dispatcher(prepared: Any) -> bool:
    return hasattr(type(prepared), "_fetch_batches")


class Reading:
    """How far the script has read one prepared loader. It holds nothing that leads back to that."""

    def __init__(self) -> None:
        self.loaded: Loaded | None = None
        self._point: Point | None = None
        """None before the first batch."""
        self._is_known = True
        self._stand_in: Reading | None = None
        self._counts_epochs = False
        """Whether the loader's own count of epochs overrules the script's, which has begun again at 0."""
        self._fetches = 0
        self._before_reading_ahead: Note | None = None
        self._end_of_reading_ahead: tuple[int, Callable[[], None]] | None = None
        """After a resume: how many fetches bring it back to the checkpoint's moment, and what to do then."""

    def now(self, prepared: Any) -> Point | None:
        """Return the place, or None if it is not known."""
        base, point = prepared.base_dataloader, self._point
        if self.loaded:
            return self.loaded.point
        if not self._is_known:
            theirs = self._stand_in._point if self._stand_in and self._stand_in._is_known else None
            return None if theirs is None or theirs.is_over else theirs
        if not keeps_its_place(base):
            return point or Point(_torchdatas_note(base, is_over=False), prepared.iteration, 0, False)
        if point and not point.is_over:
            return point
        note = _note_of(checkpointer_of(base).place(base, is_over=True))
        assert note is not None
        if point is None:
            return Point(note, prepared.iteration, 0, is_over=True)
        return Point(note, max(prepared.iteration, point.iteration), point.batches, is_over=True)

    def has_been_given(self, prepared: Any, state: Mapping[str, Any]) -> None:
        """Note that the script, or Accelerate, has loaded a state into the loader itself."""
        self.loaded, self._is_known = None, True
        self._point = Point(Note(dict(state).copy, {}), prepared.iteration, 0, is_over=False)

    def give_way(self, stand_in: Reading | None) -> None:
        """Note that a loader that skips takes this one's place. A stream's states fit both."""
        self.loaded, self._point, self._is_known, self._stand_in = None, None, False, stand_in

    def follow(self, prepared: Any, batches: Iterator[Any], loaded: Loaded | None = None) -> Iterator[Any]:
        """Pass on the batches of Accelerate's own iterator, which is to go on from `loaded`."""
        self._fetches = 0 if is_dispatcher(prepared) else 1  # only that tells of its first fetch
        self._before_reading_ahead, given = None, prepared.skip_batches
        if loaded:
            self._resume(prepared, loaded)
            given = 0 if loaded.point.is_over else loaded.point.batches
        elif self._point and keeps_its_place(prepared.base_dataloader):
            if self._counts_epochs:
                prepared.iteration = self._point.iteration
            self._point = self._point._replace(is_over=True, iteration=prepared.iteration)
        self.loaded, self._is_known, self._stand_in = None, True, None
        try:
            for batch in batches:
                self._finish_reading_ahead()
                given += 1
                if prepared.end_of_dataloader:
                    self._end(prepared, prepared.iteration + 1, given)
                else:
                    self._pass_on(prepared, given)
                yield batch
        finally:
            self._finish_reading_ahead()
        if self._point is None or not self._point.is_over:  # the epoch had no more batches
            self._end(prepared, prepared.iteration, given)

    def before_a_fetch(self, prepared: Any) -> None:
        if self._end_of_reading_ahead and self._end_of_reading_ahead[0] == self._fetches:
            self._finish_reading_ahead()
        if self._fetches % _fetches_per_batch(prepared) == 0 and not prepared.end_of_dataloader:
            self._before_reading_ahead = _note_before_a_fetch(prepared.base_dataloader)
        self._fetches += 1

    def _pass_on(self, prepared: Any, given: int) -> None:
        note = self._before_reading_ahead
        if not self._fetches:  # of a dispatcher's ranks, only the first fetches at all
            note = _note_before_a_fetch(prepared.base_dataloader)
        self._is_known = note is not None
        if note:
            self._point = Point(note, prepared.iteration, given, is_over=False)

    def _end(self, prepared: Any, next_iteration: int, given: int) -> None:
        base = prepared.base_dataloader
        # `now` asks a loader that keeps its place, since the script may yet draw from its generator.
        note = Note(dict, {}) if keeps_its_place(base) else _torchdatas_note(base, is_over=True)
        self._point, self._is_known = Point(note, next_iteration, given, is_over=True), True

    def _resume(self, prepared: Any, loaded: Loaded) -> None:
        """Load the state. The batches that had been read ahead are made again with the generators of then."""
        base, point, generators = prepared.base_dataloader, loaded.point, global_generators()
        found = generators.capture()
        base.load_state_dict(point.note.write())
        if not keeps_its_place(base):
            prepared.set_epoch(prepared.iteration)
            base.state_dict()  # which builds the iterator, with draws that the first run did not make here
            if point.is_over:
                _generators_of_the_sampler(base).restore(point.note.generators)
            generators.restore(found)
        self._point, self._counts_epochs = point, loaded.skips_across_epochs

        def catch_up() -> None:
            generators.restore(found)
            if keeps_its_place(base):
                loaded.trainer.restore_own_generators(loaded.number, base, point.note.generators)

        if point.batches and not point.is_over:
            generators.restore(only_global(point.note.generators))
            self._end_of_reading_ahead = _fetches_per_batch(prepared), catch_up

    def _finish_reading_ahead(self) -> None:
        if ending := self._end_of_reading_ahead:
            self._end_of_reading_ahead = None
            ending[1]()


_readings: weakref.WeakKeyDictionary[Any, Reading] = weakref.WeakKeyDictionary()


def reading_of(prepared: Any) -> Reading | None:
    """Return None for anything but a prepared loader whose place this package keeps."""
    attributes = getattr(prepared, "__dict__", {})
    base = attributes.get("base_dataloader")
    if base is None or "iteration" not in attributes:
        return None
    if keeps_its_place(base) or _is_torchdatas(base):
        return _readings.get(prepared) or _readings.setdefault(prepared, Reading())
    is_between_iterators = prepared.use_stateful_dataloader and base._iterator is None
    return _readings.get(prepared) if is_between_iterators else None


def all_prepared() -> list[Any]:
    return list(_readings)
