"""Put every rank's place into Lightning's checkpoint, whenever that is saved.

Lightning saves from hooks between steps, but also from a signal handler or after an exception, in the middle
of anything. So before each step, validation and epoch, this notes a *point* from which training can go on
exactly. Until the weights have changed, a checkpoint gets the latest point. Otherwise it gets the present.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .... import torch_private
from ....report.console import warn
from ...resume import state_format
from .. import gathering
from ..trainer_state import TrainerState
from .loaders import Loaders, Places
from .progress import Progress, Stage

KEY = "lightning"
"""Of the loop's record, in the first of our loaders' states."""
_POINTS_KEPT = 3
"""For a rank that is a step ahead of rank 0 when a signal comes."""
_SECONDS_FOR_RANKS, _SECONDS_IN_A_HURRY = 60, 10
_SECONDS_IF_MAYBE_ALONE = 2
"""Every rank calls `save_checkpoint`, but a script may take a checkpoint by other means on rank 0 alone."""


class Point(NamedTuple):
    """One rank's state at a moment from which training can go on exactly."""

    progress: Progress
    places: Places
    trainer: TrainerState
    global_step: int
    name: str
    """The same on every rank, for moments between which nothing is trained or validated."""


class Saving:
    """The points of one fit loop. It holds nothing that leads back to the loop."""

    def __init__(self, loaders: Loaders) -> None:
        self.loaders = loaders
        self.stage = Stage.EPOCH_ENDED
        self.is_updating_weights = self.is_in_a_handler = self.is_on_every_rank = False
        self.deferred_handlers: list[Callable[[], object]] = []
        self._point: Point | None = None
        self._latest_points: deque[Point] = deque(maxlen=_POINTS_KEPT)
        self._before_last_fetch: Places | None = None
        self._has_been_alone = False

    # What Lightning does

    def epoch_begins(self, loop: Any) -> None:
        self._note(loop, Stage.EPOCH_ENDED)

    def step_begins(self, loop: Any) -> None:
        gathering.withdraw_offers()
        if self._point is None:  # or the epoch has just begun, or gradients are being accumulated
            self._note(loop, Stage.STEP_ENDED, is_before_a_fetch=True)

    def fetch_begins(self, loop: Any) -> None:
        fetched = loop._data_fetcher.fetched or loop.epoch_loop.batch_progress.current.ready  # 0 in `iter()`
        self._before_last_fetch = self.loaders.within_an_epoch(loop, fetched, is_before_a_fetch=True)

    def batch_trained(self, loop: Any) -> None:
        self.stage, self.is_updating_weights = Stage.BATCH_TRAINED, False
        if not loop.epoch_loop._should_accumulate():
            self._point = None

    def validation_begins(self, loop: Any) -> None:
        if self._point is None:
            self._note(loop, Stage.VALIDATION_BEGINS)

    def validated(self) -> None:
        self.stage = Stage.VALIDATED
        if self._point and self._point.progress.stage is Stage.VALIDATION_BEGINS:
            self._point = None

    def epoch_ends(self, loop: Any) -> None:
        """An epoch that `max_steps` or `should_stop` has cut short stays open for a resume."""
        epoch_loop = loop.epoch_loop
        was_stopped = loop.trainer.should_stop or 0 <= loop.max_steps <= epoch_loop.global_step
        if was_stopped and not epoch_loop._num_ready_batches_reached():
            self.stage = Stage.STEP_ENDED
        else:
            self.stage, self._point = Stage.EPOCH_ENDED, None

    def _note(self, loop: Any, stage: Stage, is_before_a_fetch: bool = False) -> None:
        self._point = self._now(loop, stage, is_before_a_fetch)
        self._latest_points.append(self._point)

    def _now(self, loop: Any, stage: Stage, is_before_a_fetch: bool = False) -> Point:
        progress, fetcher = Progress.of(loop, stage), loop._data_fetcher
        if progress.has_all_batches(loop):
            places = self.loaders.between_epochs()
        elif self._before_last_fetch and (fetcher is None or getattr(fetcher, "batches", None)):
            places = self._before_last_fetch  # Lightning reads one batch ahead of a loader with no length
        else:
            places = self.loaders.within_an_epoch(loop, progress.batches, is_before_a_fetch)
        name = f"{progress.epoch}/{progress.total_batches}"
        if progress.may_validate_next and loop.epoch_loop._should_check_val_fx(fetcher):
            name += "/to-validate"
        trainer = TrainerState.now(self.loaders.own, _lasting_validation_loaders(loop))
        return Point(progress, places, trainer, loop.epoch_loop.global_step, name)

    # The checkpoint

    def add_to(self, states: list[dict[str, Any]], loop: Any) -> None:
        """Replace the places in the states that Lightning has just taken of this rank's loaders."""
        point = self._point
        if point is None:
            point = self._now(loop, self.stage)
        elif point.global_step != loop.epoch_loop.global_step:
            point = self._now(loop, Stage.BATCH_TRAINED)
        parts = self._of_all_ranks(point, loop)
        for number, state in enumerate(states):
            for part in parts.values():
                state.update(part["loaders"][number] or {})
        trainers = {str(rank): part["trainer"] for rank, part in parts.items()}
        states[0][KEY] = point.progress.write() | {
            "trainers": trainers,
            "are_places_known": all(None not in part["loaders"] for part in parts.values()),
            "dataset_epochs": point.places.dataset_epochs,
            "has_cycled": {str(rank): part["has_cycled"] for rank, part in parts.items()},
        }

    def _of_all_ranks(self, point: Point, loop: Any) -> dict[int, dict[str, Any]]:
        world_size, rank = torch_private.world_size_and_rank()
        parts = {rank: _written(point)}
        is_in_a_hurry = self.is_in_a_handler or loop.trainer.interrupted
        if rank:
            gathering.offer(point.name, parts[rank])
            if is_in_a_hurry:
                self._offer_the_end_of_this_step(loop)
        elif world_size > 1:
            parts = self._gather(point.name, is_in_a_hurry) | parts
        return parts

    def _gather(self, name: str, is_in_a_hurry: bool) -> dict[int, dict[str, Any]]:
        if is_in_a_hurry:
            seconds = _SECONDS_IN_A_HURRY
        elif self.is_on_every_rank:
            seconds = _SECONDS_FOR_RANKS
        elif self._has_been_alone:
            return gathering.gather(name, 0)
        else:
            seconds = _SECONDS_IF_MAYBE_ALONE
        parts = gathering.gather(name, seconds)
        if missing := sorted(set(range(1, torch_private.world_size_and_rank()[0])) - parts.keys()):
            self._has_been_alone |= not self.is_on_every_rank
            warn(f"this checkpoint lacks the place of ranks {missing}, which gave none within {seconds} s")
        return parts

    def _offer_the_end_of_this_step(self, loop: Any) -> None:
        """Rank 0 can be that far only if this rank is past its backward pass, and so past its draws."""
        batches = loop.epoch_loop.batch_progress.total
        if batches.ready > batches.processed:
            point = self._now(loop, Stage.BATCH_TRAINED)
            gathering.offer(point.name, _written(point))

    def recent_point(self, name: str) -> dict[str, Any] | None:
        """Write a point for rank 0, from any thread."""
        named = [point for point in list(self._latest_points) if point.name == name]
        return _written(named[-1]) if named else None


def _lasting_validation_loaders(loop: Any) -> list[Any]:
    combined = loop.epoch_loop.val_loop._combined_loader
    if combined is None or loop.trainer.reload_dataloaders_every_n_epochs:
        return []
    return list(combined.flattened)


def _written(point: Point) -> dict[str, Any]:
    return {
        "loaders": [place and state_format.write(place) for place in point.places.states],
        "has_cycled": point.places.has_cycled,
        "trainer": point.trainer.write(),
    }
