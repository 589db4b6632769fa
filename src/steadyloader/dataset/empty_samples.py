"""Recognise the samples of a dataset that swallows its errors and returns None, whole or in part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .shapes import Outline, outline


def test_for(samples: Sequence[Any], message: str, usual: Outline | None) -> Callable[[Any], bool] | None:
    """Return a test for empty samples, if they explain the collate function's error with this message.

    A part counts only if another sample has a value there: a field that is always None is the code's doing.
    """
    if "NoneType" not in message:
        return None
    outlines = [usual or {}, *map(outline, samples)]
    filled = {"sample", *(path for one in outlines for path, form in one.items() if form != "None")}

    def is_empty(sample: Any) -> bool:
        return any(form == "None" and path in filled for path, form in outline(sample).items())

    return is_empty if any(map(is_empty, samples)) else None
