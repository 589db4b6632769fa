"""Batches of a TensorDataset's rows in one call per tensor, instead of one per row."""

from __future__ import annotations

import array
import math
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from ... import torch_private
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


class Table:
    """The rows of a TensorDataset, or of a Subset of one."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._examined: tuple[Any, ...] = ()
        self._row_bytes = 0.0

    def gather(self, keys: list[Any]) -> list[torch.Tensor] | None:
        """Return what `default_collate` would make of those rows, or None if it must be left to do so."""
        dataset = self._dataset
        try:
            while type(dataset) is Subset:
                keys, dataset = [dataset.indices[key] for key in keys], dataset.dataset
            tensors = tuple(dataset.tensors)
            if tensors is not self._examined:
                self._row_bytes, self._examined = max(map(_row_bytes_of, tensors)), tensors
            if len(keys) * self._row_bytes >= LARGE:  # better stacked into a slab
                return None
            if set(map(type, keys)) != {int}:
                return None
            rows = torch.frombuffer(array.array("q", keys), dtype=torch.int64)
            return [tensor.index_select(0, rows) for tensor in tensors]
        except Exception as error:  # such as a negative index, or one whose error should name it
            raise_if_from_a_handler(error)
            return None


def _row_bytes_of(tensor: Any) -> float:
    """Return the size of one row, or infinity for what `index_select` may not treat as `stack` does."""
    if type(tensor) is torch.Tensor and is_plain(tensor) and tensor.is_contiguous():
        return tensor.stride(0) * tensor.element_size()
    return math.inf
