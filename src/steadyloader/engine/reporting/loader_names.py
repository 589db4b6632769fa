"""A loader's name, by which another run knows it."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset

from ...dataset.indices import past_subsets, sizes_of
from ...report.loader_choice import fits
from .loader_record import record_of


def name_of(loader: Any) -> dict[str, Any]:
    """Return the name. A stream's has no size, since asking for that may read the whole stream."""
    record = record_of(loader)
    sizes: dict[str, int | None] = dict.fromkeys(("size", "inner_size", "split"))
    if not isinstance(loader.dataset, IterableDataset):
        sizes = sizes_of(loader.dataset)
    return {
        "number": record.number,
        "dataset": type(past_subsets(loader.dataset)).__name__,
        "built_at": record.built_at,
        "built_in": record.built_in,
        "role": record.role,
        **sizes,
    }


def answers_to(loader: Any, selector: str) -> bool:
    """Say whether a selector means this loader. It may also give the class of a Subset."""
    return fits(name_of(loader), selector, type(loader.dataset).__name__)
