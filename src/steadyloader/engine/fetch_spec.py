"""How batches are to be made, for each of torch's two kinds of dataset."""

from __future__ import annotations

import abc
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch.utils.data import IterableDataset

from .. import torch_private
from ..dataset import samplers
from ..options import Options, Policy
from ..transport.unpacking import unpack_index
from .ranks import has_other_ranks


@dataclass(frozen=True)
class FetchSpec(abc.ABC):
    """The dataset and the loader's settings for making a batch, which are the same in every worker."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    auto_collation: bool
    drop_last: bool
    policy: Policy
    refill_empty: bool
    """Under "skip", whether a batch that loses every sample is filled with others."""
    outage_seconds: float = 0

    loads_by_index: ClassVar[bool]
    """Whether one sample can be loaded, or left out, without the others."""

    @property
    def roots(self) -> dict[str, Any]:
        """Return the user's objects that run for each batch, by name."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def keys_in(self, index: Any) -> list[Any]:
        """Return the keys of the samples that one of the sampler's indices stands for."""
        return list(index) if self.auto_collation else [index]

    @abc.abstractmethod
    def keys_by_slot(self, packed_index: bytes | None, substitutes: Sequence[bytes] = ()) -> list[Any] | None:
        """Return a batch's keys followed by its substitutes, or None if samples are known by position."""


class MapSpec(FetchSpec):
    """A map-style dataset, whose samples are loaded by the sampler's keys."""

    loads_by_index = True

    def keys_by_slot(self, packed_index: bytes | None, substitutes: Sequence[bytes] = ()) -> list[Any]:
        keys = [] if packed_index is None else self.keys_in(unpack_index(packed_index))
        return keys + [key for page in substitutes for key in unpack_index(page)]


class IterableSpec(FetchSpec):
    """An `IterableDataset`, of which each worker reads its own stream."""

    loads_by_index = False

    def keys_by_slot(self, packed_index: bytes | None, substitutes: Sequence[bytes] = ()) -> None:
        return None


def can_recycle(dataset: Any) -> bool:
    """Say whether a new worker may cure a leak. A stream needs its own state: a fast-forward leaks again."""
    kind = type(dataset)
    if isinstance(dataset, IterableDataset) and inspect.isgeneratorfunction(kind.__iter__):
        return hasattr(kind, "load_state_dict")
    return True


def spec_class(loader: Any) -> type[MapSpec | IterableSpec]:
    """Return the class of spec for the dataset of a loader, or of one of its iterators."""
    return IterableSpec if loader._dataset_kind == torch_private.STREAM_KIND else MapSpec


def _is_lightnings_training_loader() -> bool:
    """Say whether Lightning's training loop is the caller.

    It validates after the batch whose number is the loader's length, and so never if one is dropped.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package, _, module = str(frame.f_globals.get("__name__")).rpartition(".")
        if package in ("lightning.pytorch.loops", "pytorch_lightning.loops") and module.endswith("_loop"):
            return module in ("fit_loop", "training_epoch_loop")
    return False


def fetch_spec_of(iterator: Any, options: Options, in_step_with_ranks: bool = True) -> FetchSpec:
    """Make a spec from the options and the attributes of torch's base iterator."""
    policy = options.on_bad_sample
    if policy == "skip" and in_step_with_ranks and has_other_ranks():
        policy = "replace"  # ranks need the same number of steps, and all_gather equal sizes
    refill_empty = False
    if policy == "skip":
        # Whoever reads an endless sampler counts batches to find the end of an epoch.
        refill_empty = not samplers.has_length(iterator._index_sampler) or _is_lightnings_training_loader()
    return spec_class(iterator)(
        iterator._dataset,
        iterator._collate_fn,
        auto_collation=iterator._auto_collation,
        drop_last=iterator._drop_last,
        policy=policy,
        refill_empty=refill_empty,
        outage_seconds=options.max_recovery_time,
    )
