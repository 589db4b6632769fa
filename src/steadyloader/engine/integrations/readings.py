"""Which of the script's loops over a prepared loader is its place, and which goes on from a checkpoint.

It is the loop that has given the latest batch. A *peek*, which takes one batch and trains on none, neither
takes the place from a loop that is still open nor uses up a place in mid-epoch that has been loaded.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ...diagnosis import resumes
from ...report.console import warn
from ..reporting.loader_record import keeps_its_place
from ..resume.checkpointer import checkpointer_of
from ..state.snapshots import States
from .loops import Loop
from .points import Loaded, Note, Point, Skipping
from .trainer_state import global_generators


class Reading:
    """How far the script has read one prepared loader. It holds nothing that leads back to that."""

    def __init__(self) -> None:
        self.loop: Loop | None = None
        """The one whose place is the loader's."""
        self.fetching: Loop | None = None
        """The one for which Accelerate is fetching from this very loader."""
        self.has_met_a_checkpoint = False
        self._given_state: Point | None = None
        """From `load_state_dict`, until the next loop."""
        self._loaded: Loaded | None = None
        self._first_loop: tuple[Loop, States] | None = None
        """The first since a point was loaded, and the trainer's generators before it."""
        self._batches_to_skip = 0
        """Those of a point in mid-epoch, until a loop has gone on from there or a warning has been given."""
        self._was_left = False
        """Whether the script had left its loop at that point."""
        self._counts_epochs = False
        """Whether the loader's own count of epochs overrules the script's, which has begun again at 0."""

    # Saving

    def now(self, prepared: Any, loop: Loop | None = None) -> Point | None:
        """Return the place, or None if it is not known. `loop` is the training's, if the caller knows it."""
        base, loop = prepared.base_dataloader, loop or self.loop
        if self.loaded and loop is None:
            return self.loaded.point
        if loop is None:
            return self._given_state or self._before_any_loop(prepared)
        point = loop.point
        if point is None or not keeps_its_place(base):
            return point
        if point.is_over:
            iteration = max(prepared.iteration, point.iteration)
            return point._replace(note=_between_epochs(base, loop), iteration=iteration)
        if loop.is_open:
            return point
        return point._replace(for_a_new_epoch=_between_epochs(base, loop))

    def _before_any_loop(self, prepared: Any) -> Point:
        base = prepared.base_dataloader
        if keeps_its_place(base):
            return Point(_between_epochs(base, None), prepared.iteration, 0, is_over=True)
        return Point(Note.of_torchdatas(base, base._iterator, False), prepared.iteration, 0, is_over=False)

    # Loading

    @property
    def loaded(self) -> Loaded | None:
        """The point from a checkpoint, for as long as a loop can go on from it."""
        if self._first_loop and not self._first_loop[0].is_a_peek:
            self._loaded = self._first_loop = None
        return self._loaded

    def load(self, loaded: Loaded | None) -> None:
        self._loaded, self._first_loop, self._batches_to_skip = loaded, None, 0
        if loaded:
            self.loop, self._was_left = None, loaded.point.for_a_new_epoch is not None
            if not loaded.point.is_over:
                self._batches_to_skip = loaded.point.batches

    def has_been_given(self, prepared: Any, state: Mapping[str, Any]) -> None:
        """Note that the script, or Accelerate, has loaded a state into the loader itself."""
        self.load(None)
        self.loop = None
        self._given_state = Point(Note(dict(state).copy, {}), prepared.iteration, 0, is_over=False)

    def warn_of_another_count(self, count: int) -> None:
        batches = self._batches_to_skip
        if batches or (count and self.loaded):
            self._batches_to_skip = 0
            warn(resumes.skipped_otherwise(batches, count))

    # The script's loops

    def whole_epoch(self, prepared: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Pass on the batches of a loop that has not asked to skip any."""
        loaded = self.loaded
        if loaded and not keeps_its_place(prepared.base_dataloader):  # torchdata's goes on by itself
            yield from self.going_on(prepared, batches, loaded)
        elif loaded and not self._first_loop:
            yield from self.follow(prepared, batches, loaded.as_an_epochs_end())
        else:
            yield from self.follow(prepared, batches)

    def going_on(
        self,
        prepared: Any,
        batches: Iterator[Any],
        loaded: Loaded,
        skipping: Skipping | None = None,
    ) -> Iterator[Any]:
        """Pass on the batches that follow the loaded point, as if there had been no peek since."""
        if self._first_loop:
            global_generators().restore(self._first_loop[1])
        loaded.before_resuming()
        self._batches_to_skip, self._first_loop = 0, None
        yield from self.follow(prepared, batches, loaded, skipping)

    def follow(
        self,
        prepared: Any,
        batches: Iterator[Any],
        loaded: Loaded | None = None,
        skipping: Skipping | None = None,
    ) -> Iterator[Any]:
        """Pass on the batches of Accelerate's own iterator. With `skipping`, `prepared` is a stand-in."""
        earlier, own = self.loop, reading_of(prepared)
        assert own is not None
        loop = self.loop = self._begin(prepared, loaded, skipping)
        try:
            while True:
                self.loop = own.fetching = loop
                try:
                    batch = loop.next_batch(prepared, batches)
                except StopIteration:
                    return
                finally:
                    own.fetching = None
                yield batch
                if self._batches_to_skip and loop.has_trained:
                    self._check_the_scripts_skipping(loop)
        finally:
            loop.close(prepared)
            if self.loop is loop and loop.is_a_peek:
                self._after_a_peek(loop, earlier)

    def _begin(self, prepared: Any, loaded: Loaded | None, skipping: Skipping | None) -> Loop:
        earlier = self.loop.point if self.loop else self._given_state
        if earlier and self._counts_epochs and not loaded:
            prepared.iteration = earlier.iteration
        if keeps_its_place(prepared.base_dataloader):
            batches = earlier.batches if earlier else 0
            earlier = Point(Note(dict, {}), prepared.iteration, batches, True, skipping)
        loop, self._given_state = Loop(prepared, earlier, skipping), None
        if self._loaded and not self._loaded.point.is_in_mid_epoch:
            self._loaded = None  # the first run may have had this very peek
        elif self._loaded and not self._first_loop:
            self._first_loop = loop, global_generators().capture()
        if loaded:
            loop.resume(prepared, loaded)
            self._counts_epochs = loaded.skips_across_epochs
        return loop

    def _check_the_scripts_skipping(self, loop: Loop) -> None:
        """Warn at the first step on a whole epoch, unless that is known to follow the checkpoint's."""
        if self._was_left and loop.given <= max(self._batches_to_skip, 1):
            self._batches_to_skip = 0
        self.warn_of_another_count(0)

    def _after_a_peek(self, peek: Loop, earlier: Loop | None) -> None:
        if self.loaded:
            self.loop = None
        elif earlier and earlier.is_open:
            self.loop = earlier
            if peek.checkpointer and peek.checkpointer is earlier.checkpointer:
                earlier.point = None  # with persistent workers, the peek has begun its epoch again


def _between_epochs(base: Any, loop: Loop | None) -> Note:
    """Note the state from which a loader that keeps its place would now begin an epoch."""
    place = checkpointer_of(base).place(base, is_over=True)
    if loop and loop.skipping and loop.checkpointer and not base.num_workers:  # that has read the dataset
        theirs = loop.checkpointer.place(base, is_over=True)
        place = dataclasses.replace(
            place, dataset_state=theirs.dataset_state, earlier=theirs.earlier, last=theirs.last
        )
    return Note.of(place)


_readings: weakref.WeakKeyDictionary[Any, Reading] = weakref.WeakKeyDictionary()


def reading_of(prepared: Any) -> Reading | None:
    """Return None for anything but a prepared loader whose place this package keeps."""
    attributes = getattr(prepared, "__dict__", {})
    base = attributes.get("base_dataloader")
    if base is None or "iteration" not in attributes:
        return None
    if keeps_its_place(base) or hasattr(base._iterator, "parts_of_state"):
        return _readings.get(prepared) or _readings.setdefault(prepared, Reading())
    is_between_iterators = prepared.use_stateful_dataloader and base._iterator is None
    return _readings.get(prepared) if is_between_iterators else None


def all_prepared() -> list[Any]:
    return list(_readings)
