"""Name the loaders of this process, and pick among them."""

from __future__ import annotations

import linecache
import os
import re
from typing import Any

import torch.distributed

from ...dataset.indices import past_subsets, sizes_of
from ...engine.reporting import loader_record
from ...engine.reporting.loader_record import record_of

IS_BARE = "_steadyloader_bare"
"""The attribute that marks a loader built here, around a dataset whose real collate function is not known."""


def existing(iterated: Any) -> list[Any]:
    """Return this process's loaders, in the order in which they were built."""
    others = [loader for _, loader in sorted(loader_record.loaders.items()) if hasattr(loader, "dataset")]
    return others if any(loader is iterated for loader in others) else [*others, iterated]


def name_of(loader: Any) -> dict[str, Any]:
    record = record_of(loader)
    dataset = type(past_subsets(loader.dataset)).__name__
    return {
        "number": record.number,
        "dataset": dataset,
        "built_at": record.built_at,
        **sizes_of(loader.dataset),
    }


def answers_to(loader: Any, selector: str) -> bool:
    """Say whether a selector means this loader.

    It may give its number, its dataset's class, its file and line, or a name in the code that built it.
    """
    record, name = record_of(loader), name_of(loader)
    if selector.isdecimal():
        return int(selector) == record.number
    file, _, line = (record.built_at or "?:0").rpartition(":")
    if ":" in selector:
        return f"{os.sep}{record.built_at}".endswith(os.sep + selector.lstrip(os.sep))
    assigned = re.split(r"[\w.]*\(", linecache.getline(file, int(line)))[0]
    names = [
        name["dataset"],
        type(loader.dataset).__name__,
        *record.built_in,
        *re.findall(r"\w+", assigned),
    ]
    return any(f"_{selector}_".lower() in f"_{word}_".lower() for word in names)


def rank_and_world() -> tuple[int, int]:
    """Return this process's rank and the world size.

    Slurm's variables do not count: there each task has a command of its own.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world)) if rank.isdecimal() and world.isdecimal() else (0, 1)
