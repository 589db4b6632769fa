"""Tell `Saving` and `Resuming` what Lightning's loops are about to do.

A `Callback` would not do: none is called before a batch is fetched or before a loader is iterated. The hooks
do nothing for a trainer whose training loaders keep no place.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import signal
import weakref
from collections.abc import Callable
from typing import Any

from .... import options, torch_private
from ....diagnosis import resumes
from ....report.console import warn
from ....report.redaction import printable
from ...resume import started_workers, state_format
from ..gathering import OfferingThread
from ..hooks import wrap
from ..trainer_state import TrainerState
from . import stand_ins, stored
from .loaders import Loaders
from .progress import Stage
from .resuming import NotExact, Resuming, leave_to_lightning
from .saving import Saving

Original = Callable[..., Any]


@dataclasses.dataclass
class Fit:
    """What is kept about one fit loop."""

    saving: Saving
    resuming: Resuming | None = None
    is_preparing_a_resume: bool = False
    offering: OfferingThread | None = None


_fits: weakref.WeakKeyDictionary[Any, Fit] = weakref.WeakKeyDictionary()


def hook(package: str) -> None:
    def module(name: str) -> Any:
        return importlib.import_module(f"{package}.{name}")

    fit_loop = module("loops.fit_loop")._FitLoop
    epoch_loop = module("loops.training_epoch_loop")._TrainingEpochLoop
    checkpoints = module("trainer.connectors.checkpoint_connector")._CheckpointConnector
    wrap(
        {
            (fit_loop, "_load_combined_loader_states"): _before_the_first_iter,
            (fit_loop, "reset"): _before_the_fit,
            (fit_loop, "on_run_start"): _after_on_train_start,
            (fit_loop, "on_advance_start"): _before_an_epoch,
            (fit_loop, "teardown"): _before_the_teardown,
            (epoch_loop, "on_run_start"): _before_the_first_step,
            (epoch_loop, "advance"): _around_a_step,
            (epoch_loop, "_save_loggers_on_train_batch_end"): _after_a_step,
            (module("loops.fetchers")._DataFetcher, "__iter__"): _before_an_iter,
            (module("loops.fetchers")._DataFetcher, "__next__"): _before_a_fetch,
            (module("loops.evaluation_loop")._EvaluationLoop, "reset"): _before_a_validation,
            (module("trainer.call"), "_call_callback_hooks"): _before_callbacks,
            (module("trainer.connectors.signal_connector")._HandlersCompose, "__call__"): _around_a_handler,
            (module("trainer.trainer").Trainer, "save_checkpoint"): _around_saving,
            (checkpoints, "dump_checkpoint"): _after_dumping,
        }
    )


def _before_the_first_iter(original: Original, loop: Any) -> None:
    loaders = Loaders(loop._combined_loader.flattened)
    if not loaders.own:
        _fits.pop(loop, None)
        original(loop)
        return
    fit = _fits.setdefault(loop, Fit(Saving(loaders)))
    fit.saving.loaders = loaders
    if fit.is_preparing_a_resume or stored.are_coming(loop):
        stand_ins.hold_loaders(loop)
        return
    with stand_ins.without_added_states(loop):
        original(loop)
    if loop.trainer.current_epoch == 0 and not loop.restarting:
        fit.saving.epoch_begins(loop)


def _begin_a_resume(fit: Fit, loop: Any) -> None:
    fit.saving, fit.is_preparing_a_resume = Saving(fit.saving.loaders), True
    try:
        fit.resuming = Resuming(loop)
    except NotExact as obstacle:
        warn(printable(resumes.left_to_the_framework(str(obstacle))))
        leave_to_lightning(loop)
        return
    finally:
        fit.is_preparing_a_resume = False
    if fit.resuming.progress.is_the_very_start:  # whose `iter()` comes before `on_train_start`
        fit.resuming.restore(loop)
        fit.resuming = None
        fit.saving.epoch_begins(loop)
        iter(loop._data_fetcher)


def _warn_of_a_resume_without_states(loop: Any) -> None:
    if not (loop.trainer.ckpt_path and loop.epoch_loop.global_step and options.is_resumable()):
        return
    for loader in loop._combined_loader.flattened:
        if not stored.is_stateful(loader):
            reason = f"the training data's {type(loader).__name__} has no state_dict()"
        elif stored.has_an_added_state(loader):
            reason = "the checkpoint was not saved under --resumable"
        else:
            continue
        warn(printable(resumes.left_to_the_framework(reason)))
        return


def _before_the_fit(original: Original, loop: Any) -> None:
    fit = _fits.get(loop)
    if loop._combined_loader is not None:
        started_workers.expect(())
        stand_ins.release_loaders(loop)
        if fit and stored.are_coming(loop):
            _begin_a_resume(fit, loop)
        else:
            _warn_of_a_resume_without_states(loop)
    if fit:
        is_requeued = getattr(loop.trainer._accelerator_connector.cluster_environment, "auto_requeue", False)
        if is_requeued and torch_private.world_size_and_rank()[1] and not fit.offering:
            fit.offering = OfferingThread(lambda name: fit.saving.recent_point(name))
    original(loop)


def _before_the_teardown(original: Original, loop: Any) -> None:
    if fit := _fits.get(loop):
        fit.saving.loaders.look_at_iterators(loop)
        if fit.offering:
            fit.offering.stop()
            fit.offering = None
    original(loop)


def _after_on_train_start(original: Original, loop: Any) -> None:
    original(loop)
    if (fit := _fits.get(loop)) and fit.resuming:
        fit.resuming.restore(loop)
        fit.saving.stage = fit.resuming.progress.stage
        fit.resuming.finish_the_step(loop)
        if fit.resuming.progress.stage is Stage.EPOCH_ENDED:
            fit.resuming = None
        else:
            fit.saving.stage = Stage.STEP_ENDED


def _before_an_epoch(original: Original, loop: Any) -> None:
    fit = _fits.get(loop)
    if fit and loop.trainer.current_epoch > 0 and not (fit.resuming or loop.restarting):
        fit.saving.epoch_begins(loop)
    # Before 2.5, `on_train_epoch_start` runs again in mid-epoch, and may draw random numbers.
    generators = TrainerState.now([]) if fit and fit.resuming and fit.resuming.progress.batches else None
    original(loop)
    if generators:
        generators.restore_generators()


def _before_the_first_step(original: Original, epoch_loop: Any, *arguments: Any) -> None:
    original(epoch_loop, *arguments)
    loop = epoch_loop.trainer.fit_loop
    if (fit := _fits.get(loop)) and fit.resuming:
        fit.resuming.go_on(loop)
        fit.resuming = None


def _around_a_step(original: Original, epoch_loop: Any, *arguments: Any) -> None:
    loop = epoch_loop.trainer.fit_loop
    if fit := _fits.get(loop):
        fit.saving.step_begins(loop)
    try:
        original(epoch_loop, *arguments)
    finally:
        if fit:
            _run_deferred_handlers(fit.saving)


def _after_a_step(original: Original, epoch_loop: Any) -> None:
    if fit := _fits.get(epoch_loop.trainer.fit_loop):
        fit.saving.stage = Stage.STEP_ENDED
    original(epoch_loop)


def _before_an_iter(original: Original, fetcher: Any) -> Any:
    for loop, fit in list(_fits.items()):
        if loop._data_fetcher is fetcher:
            fit.saving.loaders.note_dataset_epochs()
    return original(fetcher)


def _before_a_fetch(original: Original, fetcher: Any) -> Any:
    if fetcher.length is None and hasattr(fetcher, "batches"):
        for loop, fit in list(_fits.items()):
            if loop._data_fetcher is fetcher:
                fit.saving.fetch_begins(loop)
    return original(fetcher)


def _before_a_validation(original: Original, validation_loop: Any) -> None:
    trainer = validation_loop.trainer
    fit = _fits.get(trainer.fit_loop)
    if fit and trainer.validating and validation_loop is trainer.fit_loop.epoch_loop.val_loop:
        fit.saving.validation_begins(trainer.fit_loop)
    original(validation_loop)


def _before_callbacks(original: Original, trainer: Any, name: str, *arguments: Any, **keywords: Any) -> None:
    loop = trainer.fit_loop
    if (fit := _fits.get(loop)) and trainer.state.fn == "fit" and not trainer.sanity_checking:
        if name == "on_before_optimizer_step":
            fit.saving.is_updating_weights = True
        elif name == "on_train_batch_end":
            fit.saving.batch_trained(loop)
            _run_deferred_handlers(fit.saving)
        elif name == "on_validation_end":
            fit.saving.validated()
        elif name == "on_train_epoch_end":
            fit.saving.epoch_ends(loop)
    original(trainer, name, *arguments, **keywords)


def _around_a_handler(original: Original, handlers: Any, number: int, frame: Any) -> None:
    """Slurm's requeue saves at once, so in the optimizer's step it would save half-updated weights."""
    savings = [fit.saving for fit in list(_fits.values())]
    updating = [saving for saving in savings if saving.is_updating_weights]
    if updating and number != signal.SIGTERM:
        updating[0].deferred_handlers.append(functools.partial(handlers, number, None))
        return
    for saving in savings:
        saving.is_in_a_handler = True
    try:
        original(handlers, number, frame)
    finally:
        for saving in savings:
            saving.is_in_a_handler = False


def _run_deferred_handlers(saving: Saving) -> None:
    saving.is_updating_weights = False
    while saving.deferred_handlers:
        saving.deferred_handlers.pop(0)()


def _around_saving(original: Original, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    fit = _fits.get(trainer.fit_loop)
    if fit is None:
        return original(trainer, *arguments, **keywords)
    fit.saving.is_on_every_rank = True
    try:
        return original(trainer, *arguments, **keywords)
    finally:
        fit.saving.is_on_every_rank = False


def _after_dumping(original: Original, connector: Any, *arguments: Any, **keywords: Any) -> Any:
    checkpoint, loop = original(connector, *arguments, **keywords), connector.trainer.fit_loop
    own_states = list(filter(None, map(state_format.state_within, stored.states_in(checkpoint))))
    if (fit := _fits.get(loop)) and len(own_states) == len(fit.saving.loaders.own):
        fit.saving.add_to(own_states, loop)
    if own_states:
        stored.move_added_states(checkpoint, loop._combined_loader.flattened)
    return checkpoint
