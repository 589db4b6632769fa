"""Batches of a TensorDataset's rows in one call per tensor, instead of one per row."""

from __future__ import annotations

import array
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from ... import torch_private
from ...dataset.indices import past_subsets
from ...system.signal_handlers import raise_if_from_a_handler
from ...transport import collation
from ...transport.tensors import LARGE, is_plain
from ..fetch_spec import FetchSpec


def is_a_table(spec: FetchSpec) -> bool:
    """Say whether the dataset is a TensorDataset with only torch's own code between it and the batch."""
    dataset = spec.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return (
        spec.auto_collation
        and spec.collate_fn is default_collate
        and type(dataset) is TensorDataset
        and TensorDataset.__getitem__.__module__ == TensorDataset.__module__
        and collation.is_standard(torch_private.collate_functions)
    )


def gather(dataset: Any, keys: list[Any]) -> list[torch.Tensor] | None:
    """Return what `default_collate` would make of those rows, or None if it must be left to do so."""
    tensors = past_subsets(dataset).tensors
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or not (is_plain(tensor) and tensor.is_contiguous()):
            return None
        if len(keys) * tensor.stride(0) * tensor.element_size() >= LARGE:  # better stacked into a slab
            return None
    try:
        while type(dataset) is Subset:
            keys, dataset = [dataset.indices[key] for key in keys], dataset.dataset
        if set(map(type, keys)) != {int}:
            return None
        rows = torch.frombuffer(array.array("q", keys), dtype=torch.int64)
        return [tensor.index_select(0, rows) for tensor in tensors]
    except Exception as error:  # such as a negative index, or one whose error should name it
        raise_if_from_a_handler(error)
        return None
