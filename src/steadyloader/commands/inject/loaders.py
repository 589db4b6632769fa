"""Find the loaders of this process, and pick among them."""

from __future__ import annotations

import os
import traceback
from collections.abc import Mapping
from typing import Any

import torch.distributed

from ...engine.reporting import loader_record
from ...engine.reporting.loader_names import name_of
from ...engine.reporting.loader_record import record_of

IS_BARE = "_steadyloader_bare"
"""The attribute that marks a loader built here, around a dataset whose real collate function is not known."""
_BEFORE_TRAINING = ("_run_sanity_check", "run_sanity_check")
"""The functions in which Lightning tries its validation loader, before it builds the one for training."""


def existing(iterated: Any) -> list[Any]:
    """Return this process's loaders, in the order in which they were built."""
    others = [loader for _, loader in sorted(loader_record.loaders.items()) if hasattr(loader, "dataset")]
    return others if any(loader is iterated for loader in others) else [*others, iterated]


def is_before_training() -> bool:
    """Say whether a loader is only being tried out, and the one for training is yet to be built."""
    return any(frame.f_code.co_name in _BEFORE_TRAINING for frame, _ in traceback.walk_stack(None))


def is_still_to_come(recorded: Mapping[str, Any], loaders: list[Any]) -> bool:
    """Say whether an earlier run had built more loaders than these before the one that it has named so."""
    number = recorded.get("number")
    return isinstance(number, int) and number > max(record_of(loader).number for loader in loaders)


def those_named(recorded: Mapping[str, Any], loaders: list[Any]) -> list[Any]:
    """Return the loaders that fit the name from an earlier run, the likeliest first.

    The script may have been edited since, so each sign only narrows the choice.
    """
    alike = [loader for loader in loaders if name_of(loader)["dataset"] == recorded.get("dataset")]
    alike = [one for one in alike if _line(name_of(one)) == _line(recorded)] or alike
    alike = [one for one in alike if name_of(one)["size"] == recorded.get("size")] or alike
    number = recorded.get("number")
    return sorted(alike, key=lambda one: abs(record_of(one).number - number) if type(number) is int else 0)


def _line(name: Mapping[str, Any]) -> str:
    """Return the file and line that built a loader, without the folder, since the job may have moved."""
    return os.path.basename(str(name.get("built_at")))


def rank_and_world() -> tuple[int, int]:
    """Return this process's rank and the world size.

    Slurm's variables do not count: there each task has a command of its own.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world)) if rank.isdecimal() and world.isdecimal() else (0, 1)
