"""The file in which one rank keeps its loaders' places, in a checkpoint of Accelerate or transformers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import torch_private
from ...report.console import warn
from ...report.redaction import printable
from ...system.signal_handlers import raise_if_from_a_handler
from ..reporting.loader_record import keeps_its_place
from ..resume import state_format
from ..resume.identity import check_identity, identity_of
from . import plain_data
from .points import Point
from .trainer_state import TrainerState

FORMAT, KIND = 1, "rank-state"


class RankState(NamedTuple):
    """All that one rank adds to a checkpoint."""

    points: Sequence[Point | None]
    """One for each prepared loader, or None if its place is not known."""
    trainer: TrainerState


def _path(folder: str | os.PathLike[str]) -> Path:
    return Path(folder, f"steadyloader_rank_{torch_private.world_size_and_rank()[1]}.pt")


def save(folder: str | os.PathLike[str], take_state: Callable[[], RankState], checkpoint_id: int) -> None:
    """Write this rank's file. `checkpoint_id` will show if the folder is saved over without it."""
    path = _path(folder)
    try:
        state = take_state()
        content = {
            "format": FORMAT,
            "kind": KIND,
            "world_size": torch_private.world_size_and_rank()[0],
            "checkpoint_id": checkpoint_id,
            "loaders": plain_data.write([point and point.write() for point in state.points]),
            "trainer": state.trainer.write(),
        }
        torch.save(content, unfinished := path.with_suffix(".tmp"))
        unfinished.replace(path)
    except Exception as error:  # the rest of the checkpoint is worth more
        raise_if_from_a_handler(error)
        path.unlink(missing_ok=True)
        warn(printable(f"{path} could not be written ({error}), so that checkpoint will not resume exactly"))


def load(
    folder: str | os.PathLike[str],
    loaders: Sequence[Any],
    checkpoint_id: int,
    load_arguments: Mapping[str, Any],
) -> RankState | None:
    """Read this rank's file, by Accelerate's rules for what may be unpickled, or say why it is no use."""
    path = _path(folder)
    try:
        content = sys.modules["accelerate.utils"].load(path, **{"map_location": "cpu", **load_arguments})
        return _checked(content, loaders, checkpoint_id, load_arguments.get("weights_only") is not False)
    except FileNotFoundError:
        reason = "there is no such file"
    except Exception as error:
        raise_if_from_a_handler(error)
        reason = str(error) if type(error) is ValueError else f"it does not open ({error!r})"
    warn(printable(f"the resume goes on without {path}, so it may not be exact: {reason}"))
    return None


def _checked(
    content: Mapping[str, Any], loaders: Sequence[Any], checkpoint_id: int, weights_only: bool
) -> RankState:
    world_size, rank = torch_private.world_size_and_rank()
    if content["format"] > FORMAT:
        raise ValueError(f"it has format {content['format']}, which needs a newer steadyloader")
    if content["world_size"] != world_size:
        raise ValueError(f"it is for {content['world_size']} ranks, not {world_size}")
    if content["checkpoint_id"] != checkpoint_id:
        raise ValueError("it is left over from an earlier checkpoint in that folder")
    if len(content["loaders"]) != len(loaders):
        raise ValueError(f"it is for {len(content['loaders'])} prepared loaders, not {len(loaders)}")
    if None in content["loaders"]:
        raise ValueError("a loader's place was not known when it was saved")
    points = list(map(Point.read, plain_data.read(content["loaders"], weights_only)))
    for point, loader in zip(points, loaders, strict=True):
        if keeps_its_place(loader):
            check_identity(state_format.read(point.note.write(), rank).identity, identity_of(loader))
        elif state_format.is_a_state(point.note.write()):
            raise ValueError("it was saved under --resumable, without use_stateful_dataloader")
    return RankState(points, TrainerState.read(content["trainer"]))
