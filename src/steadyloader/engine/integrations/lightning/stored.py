"""Where the loaders' states are in Lightning's checkpoint.

Lightning refuses a checkpoint whose list of states does not fit its loaders. So that list has only the states
of loaders that have one without steadyloader, and the whole list is stored beside it. That goes among the
counts of epochs, whose unknown keys Lightning keeps as attributes: it drops the rest of a checkpoint before
it builds a loader, which is when these hooks are set.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

from torch.utils.data import DataLoader

from ....forensics.frame_locals import locals_of
from ...reporting.loader_record import keeps_its_place
from ...resume import state_format
from .. import plain_data

KEY = "steadyloader"
_LIGHTNINGS_KEY = "combined_loader"


def is_stateful(loader: Any) -> bool:
    """Say whether Lightning asks this loader for a state."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def has_an_added_state(loader: Any) -> bool:
    """Say whether a loader has a state only because of `resumable`."""
    owners = [kind for kind in type(loader).__mro__ if "state_dict" in vars(kind)]
    return owners == [DataLoader] and keeps_its_place(loader)


def _without_added(states: list[Any], loaders: list[Any]) -> list[Any]:
    stateful = list(filter(is_stateful, loaders))
    if len(stateful) != len(states):
        return states
    return [state for loader, state in zip(stateful, states, strict=True) if not has_an_added_state(loader)]


def states_in(checkpoint: dict[str, Any]) -> list[Any]:
    """Return the states that Lightning has just put into a checkpoint."""
    states: list[Any] = checkpoint["loops"]["fit_loop"]["state_dict"].get(_LIGHTNINGS_KEY, [])
    return states


def move_added_states(checkpoint: dict[str, Any], loaders: list[Any]) -> None:
    """Leave in Lightning's list what it would have there without steadyloader."""
    of_the_loop, states = checkpoint["loops"]["fit_loop"], states_in(checkpoint)
    lightnings = _without_added(states, loaders)
    if len(lightnings) == len(states):
        return
    of_the_loop["epoch_progress"]["total"][KEY] = plain_data.write(states)
    of_the_loop["state_dict"][_LIGHTNINGS_KEY] = lightnings
    if not lightnings:
        del of_the_loop["state_dict"][_LIGHTNINGS_KEY]


def are_coming(loop: Any) -> bool:
    """Say whether there are states of ours to resume from, perhaps in a half-loaded checkpoint."""
    unloaded = loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop", {})
    if KEY in vars(loop.epoch_progress.total) or KEY in unloaded.get("epoch_progress", {}).get("total", {}):
        return True
    states = loop._combined_loader_states_to_load or unloaded.get("state_dict", {}).get(_LIGHTNINGS_KEY, [])
    return any(map(state_format.state_within, states))


def take(loop: Any) -> list[Any]:
    """Return every stateful loader's state, and leave Lightning those that it could load by itself.

    Raises ValueError if they cannot be read.
    """
    if KEY in vars(loop.epoch_progress.total):
        return list(plain_data.read(vars(loop.epoch_progress.total).pop(KEY), _is_weights_only()))
    states: list[Any] = loop._combined_loader_states_to_load
    loop._combined_loader_states_to_load = _without_added(states, loop._combined_loader.flattened)
    return states


def _is_weights_only() -> bool:
    """Say whether the running `fit` was not told to unpickle whatever its checkpoint holds."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_run" and frame.f_globals["__name__"].endswith(".trainer.trainer"):
            return locals_of(frame).get("weights_only", False) is not False  # before 2.6, it always did
    return True
