"""Bring Lightning's fit loop, its loaders and its generators to the point that a checkpoint has recorded.

Left alone, Lightning iterates before it has restored its loops or set the sampler's epoch, loads no state
from an epoch's end, and leaves out a validation that was due. So its first `iter()` gets empty stand-ins, and
the real one comes after `on_train_start`.
"""

from __future__ import annotations

from typing import Any

from .... import torch_private
from ....report.console import warn
from ....report.redaction import printable
from ...resume import dataset_epochs, state_format
from ...resume.identity import check_identity, identity_of
from ...state.generators import only_global
from ..trainer_state import TrainerState, global_generators
from . import stand_ins, stored
from .progress import Progress, Stage
from .saving import KEY


class NotExact(Exception):
    """The resume has to be Lightning's own, for the reason given."""


def leave_to_lightning(loop: Any) -> None:
    """Load and iterate the loaders as Lightning would have, had they not been held."""
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    if loop.restarting:
        with stand_ins.without_added_states(loop):
            loop._combined_loader._load_state_dicts(states)
    iter(loop._data_fetcher)


def stop_restarting(*loops: Any) -> None:
    for loop in loops:
        loop._restarting = False
        getattr(loop, "on_iteration_done", bool)()  # since 2.5


class Resuming:
    """One resume of a fit loop, in the steps that Lightning's own start-up allows."""

    def __init__(self, loop: Any) -> None:
        """Take over the loaded states, before Lightning acts on its counters. Raises NotExact."""
        try:
            self._states = stored.take(loop)
        except ValueError as error:
            raise NotExact(str(error)) from None
        own_states = list(filter(None, map(state_format.state_within, self._states)))
        record, rank = own_states[0].get(KEY), torch_private.world_size_and_rank()[1]
        self._record = record or {}
        self._places = [state_format.read(state, rank) for state in own_states]
        self._is_own_ranks = self._places[0].identity.rank == rank
        self._trainer = None
        if record:
            self.progress = Progress.read(record)
            if str(rank) in record["trainers"]:
                self._trainer = TrainerState.read(record["trainers"][str(rank)])
        else:
            self.progress = Progress.in_lightnings_own_checkpoint(loop)
            if self.progress.stage is Stage.EPOCH_ENDED and not self._places[0].is_over:  # by `max_steps`
                self.progress = self.progress._replace(stage=Stage.STEP_ENDED, epoch=self.progress.epoch - 1)
            if self._is_own_ranks:
                self._trainer = TrainerState(only_global(self._places[0].sampler.now.states))

        self._build_loaders_as_then(loop)
        stateful = list(filter(stored.is_stateful, loop._combined_loader.flattened))
        if len(stateful) != len(self._states):
            raise NotExact(
                f"the checkpoint has the states of {len(self._states)} loaders, not {len(stateful)}"
            )
        pairs = zip(stateful, self._states, strict=True)
        self._own = [(loader, state) for loader, state in pairs if state_format.state_within(state)]
        self._loaders = [loader for loader, _ in self._own]
        if not self.progress.has_all_batches(loop):
            self._check_that_all_can_go_on(loop)
        loop._combined_loader_states_to_load = []
        self._put_into(loop)

    def _build_loaders_as_then(self, loop: Any) -> None:
        """Call `train_dataloader()` as in the epoch of its latest call, if the next call is not yet due."""
        then, every = self.progress.reloaded_in, loop.trainer.reload_dataloaders_every_n_epochs
        if then is None or then == loop._last_train_dl_reload_epoch or self.progress.epoch - then >= every:
            return
        epochs = loop.epoch_progress.current
        present = epochs.processed, epochs.completed
        epochs.processed = epochs.completed = int(then)
        loop._combined_loader = None
        try:
            loop.setup_data()
        finally:
            epochs.processed, epochs.completed = present
        stand_ins.release_loaders(loop)

    def _check_that_all_can_go_on(self, loop: Any) -> None:
        """Raise NotExact unless every loader can go on in mid-epoch, as they must to stay in step."""
        for loader in loop._combined_loader.flattened:
            if not stored.is_stateful(loader):
                raise NotExact(f"the training data's {type(loader).__name__} has no state_dict()")
        if not self._record.get("are_places_known", True):
            raise NotExact("a loader's place was not that of the batches which Lightning had trained on")
        for loader, place in zip(self._loaders, self._places, strict=True):
            try:
                check_identity(place.identity, identity_of(loader))
            except ValueError as error:
                if not stored.has_an_added_state(loader):  # Lightning would load its state all the same
                    raise
                raise NotExact(str(error)) from None

    def _put_into(self, loop: Any) -> None:
        self.progress.put_into(loop)
        if self.progress.stage is Stage.EPOCH_ENDED:
            stop_restarting(loop, loop.epoch_loop)
        else:
            loop.restarting = True
        stop_restarting(loop.epoch_loop.val_loop)

    def restore(self, loop: Any) -> None:
        """Bring back the loaders and the generators."""
        if self.progress.reloaded_in is not None and not self.progress.is_the_very_start:
            loop._last_train_dl_reload_epoch = self.progress.reloaded_in
        if self.progress.has_all_batches(loop):
            self._load_between_epochs(loop)
            loop._data_fetcher.done = True
        else:
            self._load_within_the_epoch(loop)
        if self._trainer:
            self._trainer.restore()
            for number, (loader, place) in enumerate(zip(self._loaders, self._places, strict=False)):
                self._trainer.restore_own_generators(number, loader, place.sampler.now.states)

    def _load_between_epochs(self, loop: Any) -> None:
        """A state that does not fit costs no record here, and plain Lightning would go on too."""
        for loader, state in self._own:
            try:
                loader.load_state_dict(state)
            except ValueError as error:
                if not loop.trainer.reload_dataloaders_every_n_epochs:
                    warn(printable(f"{error}, so the next epoch begins without it"))

    def _load_within_the_epoch(self, loop: Any) -> None:
        for loader, epoch in zip(self._loaders, self._record.get("dataset_epochs", ()), strict=False):
            dataset_epochs.set_epoch(loader.dataset, epoch)
        places, resumed = iter(self._places), []
        for loader, state in zip(loop._combined_loader.flattened, self._states, strict=True):
            is_over = bool(state_format.state_within(state)) and next(places).is_over
            resumed.append(
                stand_ins.Resumed(loader, state, has_ended=is_over and bool(self.progress.batches))
            )
        if self._is_own_ranks:  # a batch that was read ahead is made again as it was then
            place = next((each for each in self._places if not each.is_over), self._places[0])
            global_generators().restore(place.sampler.now.states)
        with stand_ins.in_place_of_loaders(loop, resumed):
            iter(loop._data_fetcher)

        combined, rank = loop._combined_loader._iterator, torch_private.world_size_and_rank()[1]
        for position, has_cycled in enumerate(self._record.get("has_cycled", {}).get(str(rank), ())):
            if has_cycled and hasattr(combined, "_consumed"):
                combined._consumed[position] = True

    def finish_the_step(self, loop: Any) -> None:
        """Do what the uninterrupted run did between the checkpoint and its next batch."""
        progress, epoch_loop = self.progress, loop.epoch_loop
        if progress.may_validate_next and epoch_loop._should_check_val_fx(loop._data_fetcher):
            epoch_loop.on_advance_end(loop._data_fetcher)
        elif progress.may_validate_next or progress.stage is Stage.VALIDATED:
            epoch_loop._batches_that_stepped += 1
        # Like Lightning, call no `on_train_epoch_end` here: it may need the outputs of a training step.
        if progress.stage is Stage.BATCH_TRAINED and progress.has_all_batches(loop):
            if _can_step_schedulers(loop.trainer):
                epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self.progress = Progress.of(loop, Stage.EPOCH_ENDED)._replace(epoch=progress.epoch + 1)
            self._put_into(loop)

    def go_on(self, loop: Any) -> None:
        """Switch Lightning's own restarting off, once that has kept its counters and spared the iterator."""
        stop_restarting(loop.epoch_loop)
        if not self.progress.has_all_batches(loop) or _can_step_schedulers(loop.trainer):
            stop_restarting(loop)


def _can_step_schedulers(trainer: Any) -> bool:
    """A checkpoint has none of the metrics that `ReduceLROnPlateau` follows."""
    followed = [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    return all(name in trainer.callback_metrics for name in followed)
