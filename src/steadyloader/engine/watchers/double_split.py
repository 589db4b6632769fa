"""Warn when Accelerate divides among the ranks a stream that has been divided already."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from torch.utils.data import IterableDataset

from ... import torch_private
from ...report.console import warn
from ..reporting.loader_record import LoaderRecord

_ACCELERATE = "accelerate.data_loader"
_ADVICE = (
    "Remove your own split; or keep it, do not pass this loader to prepare(), and move its batches to the "
    "device yourself"
)


def look(dataset: Any, loader_record: LoaderRecord) -> None:
    """Look at a loader's dataset before its first epoch."""
    if loader_record.epoch > 0 or _ACCELERATE not in sys.modules or not isinstance(dataset, IterableDataset):
        return
    stream, ranks = _divided_by_accelerate(dataset)
    if ranks > 1 and (how := _own_split_of(stream)) and loader_record.is_first_warning("double-split"):
        warn(
            f"this stream is already split by rank ({how}), and Accelerate splits it again, so only one item "
            f"in {ranks} is trained on. {_ADVICE}"
        )


def _divided_by_accelerate(dataset: Any) -> tuple[Any, int]:
    """Return the stream that Accelerate divides, and among how many ranks."""
    module: Any = sys.modules[_ACCELERATE]
    if isinstance(dataset, module.IterableDatasetShard):
        return dataset.dataset, dataset.num_processes
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self") if frame.f_globals is vars(module) else None
        if isinstance(caller, module.DataLoaderDispatcher):  # rank 0 alone reads, and deals its batches out
            return dataset, torch_private.world_size_and_rank()[0]
    return dataset, 1


def _own_split_of(stream: Any) -> str | None:
    """Return how a stream divides itself among the ranks, if it is known to."""
    attributes = getattr(stream, "__dict__", {})
    if getattr(attributes.get("_distributed"), "world_size", 1) > 1:
        return "split_dataset_by_node"
    stages = attributes.get("pipeline")
    if type(stages) is list and any(getattr(stage, "__name__", None) == "split_by_node" for stage in stages):
        return "split_by_node"
    for kind in type(stream).__mro__:
        if kind.__name__ == "StreamingDataset" and kind.__module__.startswith(("litdata.", "streaming.")):
            return "as every StreamingDataset is"
    return None
