"""Make the checkpoints of the transformers `Trainer` resume exactly, on every rank.

Its loader is one that Accelerate has prepared, and it resumes through `skip_first_batches`, which is served
from the loader's place. This module saves that place with the generators, as they were before the batches of
the first step that the checkpoint does not hold. A checkpoint on SIGTERM may come after those were fetched.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ... import options
from ...diagnosis import resumes
from ...report.console import warn
from ..reporting.loader_record import keeps_its_place
from ..resume import started_workers
from . import rank_files
from .hooks import wrap
from .loops import Loop
from .points import Loaded
from .rank_files import RankState
from .readings import Reading, reading_of
from .trainer_state import TrainerState

Original = Callable[..., Any]


@dataclasses.dataclass
class Training:
    """What is kept about one call of `train()`."""

    checkpoint: str | None = None
    """The one to resume from, until the first epoch begins."""
    loop: Loop | None = None
    """The Trainer's own over its loader, whatever others a callback may have begun."""
    before_step: tuple[int, RankState] | None = None
    """The global step, and the state before its batches were fetched."""
    loaded: RankState | None = None
    has_restored_generators: bool = False

    def restore_generators(self) -> None:
        assert self.loaded is not None
        if not self.has_restored_generators:
            self.loaded.trainer.restore()
        self.has_restored_generators = True


_trainings: weakref.WeakKeyDictionary[Any, Training] = weakref.WeakKeyDictionary()
"""By the trainer's callback handler, which is all that `on_epoch_begin` knows."""
_hooked_classes: weakref.WeakSet[type] = weakref.WeakSet()


def hook(package: str) -> None:
    trainer = importlib.import_module(f"{package}.trainer").Trainer
    callback_handler = importlib.import_module(f"{package}.trainer_callback").CallbackHandler
    wrap(
        {
            (trainer, "set_initial_training_values"): _before_training,
            (trainer, "_load_optimizer_and_scheduler"): _before_loading,
            (callback_handler, "on_epoch_begin"): _on_epoch_begin,
            (trainer, "get_batch_samples"): _around_fetching,
            (trainer, "_save_rng_state"): _save,
            (trainer, "_load_rng_state"): _load_generators,
        }
    )
    _hooked_classes.add(trainer)


def _reading_for(callback_handler: Any) -> Reading | None:
    prepared = callback_handler.train_dataloader
    reading = reading_of(prepared)
    return reading if reading and keeps_its_place(prepared.base_dataloader) else None


def _before_training(original: Original, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    _trainings[trainer.callback_handler] = Training()
    started_workers.expect(())
    owner = next(kind for kind in type(trainer).__mro__ if "get_batch_samples" in vars(kind))
    if owner not in _hooked_classes:
        _hooked_classes.add(owner)
        wrap({(owner, "get_batch_samples"): _around_fetching})
    return original(trainer, *arguments, **keywords)


def _before_loading(original: Original, trainer: Any, checkpoint: str | None) -> None:
    _trainings.setdefault(trainer.callback_handler, Training()).checkpoint = checkpoint
    original(trainer, checkpoint)


def _on_epoch_begin(
    original: Original, handler: Any, args: Any, state: Any, control: Any, **more: Any
) -> Any:
    """Load the place after the callbacks, which may peek, unless the first run had them still to come."""
    begin = functools.partial(original, handler, args, state, control, **more)
    training, reading = _trainings.get(handler), _reading_for(handler)
    if not (training and training.checkpoint) or args.ignore_data_skip:
        return begin()
    folder, training.checkpoint, prepared = training.checkpoint, None, handler.train_dataloader
    if reading is None:
        if options.is_resumable():
            warn(resumes.not_followed(type(prepared).__name__))
        return begin()
    training.loaded = rank_files.load(folder, [prepared.base_dataloader], state.global_step, {})
    if not (training.loaded and (point := training.loaded.points[0])):
        return begin()

    has_length = sys.modules["transformers.trainer_utils"].has_length(prepared)
    loaded = Loaded(point, training.loaded.trainer, 0, training.restore_generators, not has_length)
    if point.is_over:
        training.restore_generators()
    if point.is_over and has_length:
        reading.load(loaded)
        return begin()
    result = begin()
    reading.load(loaded)
    return result


def _state_now(trainer: Any, training: Training, reading: Reading) -> RankState:
    prepared = trainer.callback_handler.train_dataloader
    kept_for_evaluation = getattr(trainer, "_eval_dataloaders", {}).values()
    others = [getattr(each, "base_dataloader", each) for each in kept_for_evaluation]
    return RankState(
        [reading.now(prepared, training.loop)], TrainerState.now([prepared.base_dataloader], others)
    )


def _around_fetching(original: Original, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    training, reading = _trainings.get(trainer.callback_handler), _reading_for(trainer.callback_handler)
    if not (training and reading):
        return original(trainer, *arguments, **keywords)
    if training.loaded and training.loop is None:
        state = training.loaded
    else:
        state = _state_now(trainer, training, reading)
    training.before_step = trainer.state.global_step, state
    result = original(trainer, *arguments, **keywords)
    training.loop = reading.loop
    if not result[0]:  # the stream has ended, so no step follows
        training.before_step = None
    return result


def _save(original: Original, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    training, reading = _trainings.get(trainer.callback_handler), _reading_for(trainer.callback_handler)
    if not (training and reading):
        return

    def take_state() -> RankState:
        if training.before_step and training.before_step[0] == trainer.state.global_step:
            return training.before_step[1]
        return _state_now(trainer, training, reading)

    rank_files.save(output_dir, take_state, trainer.state.global_step)


def _load_generators(original: Original, trainer: Any, checkpoint: str | None) -> None:
    """Restore them once. In mid-epoch the Trainer does it after fetching, which undoes the draws of that."""
    training, reading = _trainings.get(trainer.callback_handler), _reading_for(trainer.callback_handler)
    if training and training.has_restored_generators:
        return
    original(trainer, checkpoint)
    if training and reading and reading.loaded:
        training.restore_generators()
