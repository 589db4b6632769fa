"""The epoch's number that a script has given its dataset, with `set_epoch` or by assignment."""

from __future__ import annotations

from typing import Any

import torch

from ...dataset import indices

_NAMES = ("epoch", "_epoch", "current_epoch", "_current_epoch")


def _attribute_of(dataset: Any) -> tuple[str, Any]:
    attributes = getattr(indices.past_subsets(dataset), "__dict__", {})
    for name in _NAMES:
        value = attributes.get(name)
        if type(value) is int or (type(value) is torch.Tensor and value.numel() == 1):
            return name, value
    return "", None


def epoch_of(dataset: Any) -> int | None:
    """Return the number, or None if the dataset keeps none under a usual name."""
    value = _attribute_of(dataset)[1]
    if value is None:
        return None
    return int(value)


def is_shared_with_workers(dataset: Any) -> bool:
    """Say whether workers that are already running see a new number, as those of Hugging Face's do."""
    value = _attribute_of(dataset)[1]
    return type(value) is torch.Tensor and value.is_shared()


def set_epoch(dataset: Any, epoch: int | None) -> None:
    """Give the dataset that number as a script would, unless it has it already."""
    if epoch is None or epoch_of(dataset) in (None, epoch):
        return
    inner, (name, value) = indices.past_subsets(dataset), _attribute_of(dataset)
    if hasattr(inner, "set_epoch"):
        inner.set_epoch(epoch)
    elif type(value) is int:
        setattr(inner, name, epoch)
    else:
        value.fill_(epoch)
