"""What it takes for Lightning's checkpoints to resume exactly. Lightning tells a loader nothing of this.

It stops at a loader's length, so an epoch that is over looks as if its loop were still running. It reads one
batch ahead of a loader that has no length. And on a resume it iterates before it has set the sampler's epoch,
with random generators that it has not restored.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from typing import Any

from ...forensics.frame_locals import locals_of
from .sampler_place import SamplerPlace
from .saved import Saved

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_FRAMES_BETWEEN = 20


def _fit_loop(method: str) -> Any:
    if not any(map(sys.modules.__contains__, _MODULES)):
        return None
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_BETWEEN):
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") in _MODULES:
            return locals_of(frame).get("self")
    return None


def view_of_the_epoch() -> tuple[bool, int]:
    """If Lightning is saving a checkpoint: whether its epoch is over, and how many batches it holds."""
    with contextlib.suppress(AttributeError):
        loop = _fit_loop("on_save_checkpoint")
        return bool(loop.epoch_loop._num_ready_batches_reached()), len(
            getattr(loop._data_fetcher, "batches", ())
        )
    return False, 0


def is_the_caller() -> bool:
    return _fit_loop("setup_data") is not None


def state_left_unloaded(loader: Any) -> Any:
    """It does not load those of a checkpoint from an epoch's end, and the next epoch repeats the first.

    Nor any, if `estimated_stepping_batches` makes it iterate before it has restored its loops.
    """
    with contextlib.suppress(AttributeError, ValueError, LookupError):
        loop = _fit_loop("setup_data")
        stateful = [id(each) for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
        if loop.is_resuming:
            return loop._combined_loader_states_to_load[stateful.index(id(loader))]
        checkpoint = loop.trainer._checkpoint_connector._loaded_checkpoint
        return checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][stateful.index(id(loader))]
    return None


def make_up_for_what_it_does_not_restore(sampler: SamplerPlace, state: Saved, rank: int) -> None:
    if state.is_over:
        sampler.set_epochs(state.sampler.now.attributes, later_by=1)
    if rank == state.identity.rank:  # or the next epoch would be shuffled as the first was
        sampler.restore_generators(state.sampler.now.states, with_globals=True)
