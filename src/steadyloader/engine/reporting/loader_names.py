"""A loader's name, by which another run knows it."""

from __future__ import annotations

from typing import Any

from ...dataset.indices import past_subsets, sizes_of
from ...report.loader_choice import fits
from .loader_record import record_of


def name_of(loader: Any) -> dict[str, Any]:
    record = record_of(loader)
    return {
        "number": record.number,
        "dataset": type(past_subsets(loader.dataset)).__name__,
        "built_at": record.built_at,
        "built_in": record.built_in,
        **sizes_of(loader.dataset),
    }


def answers_to(loader: Any, selector: str) -> bool:
    """Say whether a selector means this loader. It may also give the class of a Subset."""
    return fits(name_of(loader), selector, type(loader.dataset).__name__)
