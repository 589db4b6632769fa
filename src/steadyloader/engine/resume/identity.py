"""What a loader's state is for, and whether it fits another loader."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from ... import torch_private
from ...dataset import indices


class Identity(NamedTuple):
    """The settings of a loader on which its place depends."""

    dataset: str
    size: int | None
    batch_size: int | None
    world_size: int
    rank: int
    num_workers: int
    is_stream: bool


def identity_of(loader: Any) -> Identity:
    is_stream = isinstance(loader.dataset, IterableDataset)
    batch_sampler = loader.batch_sampler
    if type(batch_sampler).__name__ == "SkipBatchSampler":  # Accelerate's, around the script's
        batch_sampler = batch_sampler.batch_sampler
    batch_size = loader.batch_size or getattr(batch_sampler, "batch_size", None)
    return Identity(
        type(indices.past_subsets(loader.dataset)).__name__,
        None if is_stream else indices.size_of(loader.dataset),
        batch_size if type(batch_size) is int else None,
        *torch_private.world_size_and_rank(),
        loader.num_workers,
        is_stream,
    )


def check_identity(saved: Identity, own: Identity) -> None:
    """Raise ValueError, with both values, if a state for `saved` is of no use to a loader that is `own`."""
    names = {
        "dataset": "dataset",
        "size": "dataset size",
        "batch_size": "batch size",
        "world_size": "world size",
    }
    if own.is_stream:
        names["num_workers"] = "number of workers"
    for field, name in names.items():
        if (theirs := getattr(saved, field)) != (ours := getattr(own, field)):
            raise ValueError(f"the loader's state is for {name} {theirs}, but this loader has {ours}")
