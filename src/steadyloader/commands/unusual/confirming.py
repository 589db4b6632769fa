"""Find which key an unusual value belongs to, where a dataset loads several keys in one call.

`__getitems__` need not keep their order, and a dataset that is given a list of keys returns one whole batch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..inject.reading import reading
from .comparison import REAL, Column, Comparison, Lead
from .measures import measure

_MOST_LEADS = 256
_SECONDS_FOR_A_SAMPLE = 30


@dataclasses.dataclass(eq=False)
class Loaded:
    """A sample in a comparison, which is taken to be of `key` and may be of any of the `candidates`."""

    key: Any
    candidates: Sequence[Any] = ()


@dataclasses.dataclass
class _Measurer:
    """A collate function that returns the measures of a key that was loaded alone."""

    is_batched: bool

    def __call__(self, loaded: Any) -> list[Column]:
        return measure(loaded if self.is_batched and type(loaded) is list else [loaded])


def confirm(comparison: Comparison, loader: Any) -> None:
    """Give each sample that stands out the key that alone gives its value. If none does, it keeps its own."""
    leads = [
        lead for lead in comparison.unusual() if isinstance(lead.sample, Loaded) and lead.sample.candidates
    ]
    leads = leads[:_MOST_LEADS]
    alone = _loaded_alone(loader, [lead.sample.key for lead in leads])
    for lead, columns in zip(leads, alone, strict=False):
        sample = lead.sample
        if not (_has_the_value(columns, lead) and any(key is sample.key for key in sample.candidates)):
            others = zip(sample.candidates, _loaded_alone(loader, sample.candidates), strict=False)
            sample.key = next((key for key, found in others if _has_the_value(found, lead)), sample.key)


def _loaded_alone(loader: Any, keys: Sequence[Any]) -> list[list[Column]]:
    """Return the measures of each key, or none if any fails to load."""
    measurer, found = _Measurer(loader.batch_sampler is not None), []
    if keys:
        batches = [[key] for key in keys]
        with (
            contextlib.suppress(Exception),
            reading(loader, measurer, batches, _SECONDS_FOR_A_SAMPLE) as reader,
        ):
            found = list(reader)
    return found if len(found) == len(keys) else []


def _has_the_value(columns: list[Column], lead: Lead) -> bool:
    """Say whether a sample has a lead's value. With other augmentations, a magnitude is only near it."""
    own = [column for column in columns if (column.path, column.kind) == (lead.path, lead.kind)]
    values = [value for column in own for value in (*column.lows, *column.highs)]
    if lead.kind != REAL:
        return lead.value in values
    if not math.isfinite(lead.value):
        return not all(map(math.isfinite, values))
    return bool(values) and math.isclose(max(map(abs, values)), abs(lead.value), rel_tol=0.5)
