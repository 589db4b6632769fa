"""One loop of the script over a loader that Accelerate has prepared, and how far it has got."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ...diagnosis import resumes
from ...report.console import warn
from ...system.signal_handlers import suppress_faults
from ..reporting.loader_record import keeps_its_place
from ..resume.checkpointer import Checkpointer, checkpointer_of
from ..shuffles import library as shuffles
from ..state.generators import only_global
from ..worker import dataset_state
from . import padding
from .points import Loaded, Note, Point, Skipping, generators_of_the_sampler
from .trainer_state import global_generators

_backward_passes = 0


def count_a_backward_pass() -> None:
    global _backward_passes
    _backward_passes += 1


def is_dispatcher(prepared: Any) -> bool:
    return hasattr(type(prepared), "_fetch_batches")


def _fetches_per_batch(prepared: Any) -> int:
    """Count the fetches for one batch. A dispatcher's rank 0 makes one for every rank."""
    if not is_dispatcher(prepared) or prepared.split_batches or getattr(prepared, "submesh_tp", None):
        return 1
    return int(prepared.state.num_processes)


class Loop:
    """The place of one iterator of a prepared loader. It holds nothing that leads back to the loader."""

    def __init__(self, prepared: Any, point: Point | None, skipping: Skipping | None) -> None:
        """`point` is the place until the first batch."""
        self.point, self.skipping = point, skipping
        """The place after the last batch that the script was given, or None if it is not known."""
        self.given = skipping.batches if skipping else 0
        self.is_open = True
        self.checkpointer: Checkpointer | None = None
        """That of the iterator inside, once there is one, unless that is torchdata's."""
        self._torchdatas: Any = None
        self._calls = 0
        self._backward_passes_before = _backward_passes
        self._padding: list[Any] = []
        self._fetches = 0 if is_dispatcher(prepared) else 1  # only that tells of its first fetch
        self._before_reading_ahead: Note | None = None
        self._end_of_reading_ahead: tuple[int, Callable[[], None]] | None = None
        """After a resume: how many fetches bring it back to the checkpoint's moment, and what to do then."""
        self._rebuilds_shuffles = False

    @property
    def has_trained(self) -> bool:
        """Whether the script has made a backward pass since this loop began."""
        return _backward_passes != self._backward_passes_before

    @property
    def is_a_peek(self) -> bool:
        """Whether the script has, so far, only had a look at one batch."""
        return self._calls <= 1 and not self.has_trained

    def resume(self, prepared: Any, loaded: Loaded) -> None:
        """Load the state. The batches that had been read ahead are made again with the generators of then."""
        base, point, generators = prepared.base_dataloader, loaded.point, global_generators()
        found = generators.capture()
        base.load_state_dict(point.note.state_to_load())
        if not keeps_its_place(base):
            prepared.set_epoch(prepared.iteration)
            base.state_dict()  # which builds the iterator, with draws that the first run did not make here
            if point.is_over:
                generators_of_the_sampler(base).restore(point.note.generators)
            generators.restore(found)
        self.point = point._replace(for_a_new_epoch=None)
        self._rebuilds_shuffles = bool(point.note.with_shuffles)

        def catch_up() -> None:
            generators.restore(found)
            if keeps_its_place(base):
                loaded.trainer.restore_own_generators(loaded.number, base, point.note.generators)

        if point.is_in_mid_epoch:
            self.given, self._padding = point.batches, list(point.padding)
            generators.restore(only_global(point.note.generators))
            self._end_of_reading_ahead = _fetches_per_batch(prepared), catch_up

    def next_batch(self, prepared: Any, batches: Iterator[Any]) -> Any:
        """Return the next of Accelerate's own iterator, and note the place after it."""
        self._calls += 1
        # Another loop over the loader may have set this flag, and only a new one clears it.
        was_set, prepared.end_of_dataloader = prepared.end_of_dataloader and self._calls > 1, False
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self._finish_reading_ahead)
                if self._calls == 1:
                    self._prepare_for_the_first_batch(prepared, stack)
                batch = next(batches)
            is_last = prepared.end_of_dataloader
        except StopIteration:
            if self.point is None or not self.point.is_over:
                self._end(prepared, prepared.iteration)
            raise
        finally:
            prepared.end_of_dataloader |= was_set
        self.given += 1
        if is_last:
            self._end(prepared, prepared.iteration + 1)
        else:
            self._pass_on(prepared)
        if self._rebuilds_shuffles and self._calls == 1 and shuffles.rebuilt_other_rows():
            warn(resumes.OTHER_ROWS_IN_THE_BUFFER)
        return batch

    def _prepare_for_the_first_batch(self, prepared: Any, stack: contextlib.ExitStack) -> None:
        base = prepared.base_dataloader
        if not (keeps_its_place(base) or base.num_workers):
            dataset_state.prepare(base.dataset)
        if padding.pads(prepared):
            stack.enter_context(padding.kept_in(self._padding, prepared))

    def close(self, prepared: Any) -> None:
        """Note that the script has dropped the iterator. torchdata's would resume an evaluation's too."""
        is_an_evaluation = _backward_passes and not self.has_trained
        if is_an_evaluation and self._torchdatas is not None and self.point and not self.point.is_over:
            with suppress_faults():
                self._end(prepared, prepared.iteration)
        self.is_open, self._torchdatas = False, None

    def before_a_fetch(self, prepared: Any) -> None:
        if self._end_of_reading_ahead and self._end_of_reading_ahead[0] == self._fetches:
            self._finish_reading_ahead()
        if self._fetches % _fetches_per_batch(prepared) == 0 and not prepared.end_of_dataloader:
            self._before_reading_ahead = self._note(prepared.base_dataloader)
        self._fetches += 1

    def _note(self, base: Any, is_over: bool = False) -> Note | None:
        """Note the state of this loop's own iterator, which is the loader's latest only at first."""
        if not keeps_its_place(base):
            if self._torchdatas is None:
                self._torchdatas = base._iterator
            return Note.of_torchdatas(base, self._torchdatas, is_over)
        self.checkpointer = self.checkpointer or checkpointer_of(base)
        if is_over:
            # The checkpointer is asked at a checkpoint, since the script may yet draw from its generator.
            return Note(dict, {})
        place = self.checkpointer.place_before_next(base)
        return Note.of(place) if place else None

    def _pass_on(self, prepared: Any) -> None:
        note = self._before_reading_ahead
        if not self._fetches:  # of a dispatcher's ranks, only the first fetches at all
            note = self._note(prepared.base_dataloader)
        self.point = note and Point(
            note, prepared.iteration, self.given, False, self.skipping, padding=self._padding
        )

    def _end(self, prepared: Any, next_iteration: int) -> None:
        note = self._note(prepared.base_dataloader, is_over=True)
        self.point = note and Point(note, next_iteration, self.given, True, self.skipping)

    def _finish_reading_ahead(self) -> None:
        if ending := self._end_of_reading_ahead:
            self._end_of_reading_ahead = None
            ending[1]()
