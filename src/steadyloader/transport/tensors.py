"""Tensors as runs of bytes, and back."""

from __future__ import annotations

import functools
from typing import Any

import torch

LARGE = 64 << 10
"""From this size on, data arrives in a slab without a copy."""

NAMES = {value: name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
DTYPES = {name: dtype for dtype, name in NAMES.items()}
"""The dtypes by name. A name pickles several times faster than its dtype."""


@functools.cache
def item_size(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype, device="cpu").element_size()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether dtype, shape, strides and bytes say all that there is to say about it."""
    return tensor.is_cpu and not (
        tensor.layout is not torch.strided or tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    )


def is_on_an_accelerator(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta) and tensor.layout is torch.strided and not tensor.is_nested


def with_extent(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return an equal tensor, and the number of bytes from its first element to the end of its last."""
    size = tensor.numel() * tensor.element_size()
    if not size:
        return tensor, size
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    extent = (last + 1) * tensor.element_size()
    if extent > max(8 * size, 16 * LARGE):  # a column of a huge table: do not send the table
        return tensor.clone(), size
    return tensor, extent


def new_storage(size: int) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()


def tensor_on(
    storage: torch.UntypedStorage, offset: int, dtype: torch.dtype, shape: Any, strides: Any
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    return tensor.set_(storage, offset // tensor.element_size(), shape, strides)
