"""Find bad samples whose indices fall in a pattern, which files do not make. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

_FEWEST_PERIODS = 4
_MOST_IN_A_PERIOD = 16
_FEWEST_AT_THE_END = 2


def warnings_about(bad_samples: Sequence[Mapping[str, Any]], size: int | None) -> list[dict[str, Any]]:
    """Return a warning for each line whose bad samples have a pattern, in a dataset that was read whole."""
    by_line: dict[tuple[Any, ...], set[int]] = {}
    for entry in bad_samples:
        if entry["error"] and type(index := entry["sample"]["index"]) is int:
            by_line.setdefault((entry["where"], entry["error"].partition(":")[0]), set()).add(index)
    found = []
    for (where, error), indices in by_line.items():
        if size and (pattern := _pattern_of(sorted(indices), size, error)):
            summary = f"The {len(indices):,} samples that raise {error} at {where} are {pattern}"
            advice = (
                "Suspect the code that turns an index into a place in the data, or __len__, before the files."
            )
            found.append({"cause": "bad-sample", "summary": summary, "advice": advice})
    return found


def _pattern_of(indices: list[int], size: int, error: str) -> str | None:
    count = len(indices)
    is_the_end = _FEWEST_AT_THE_END <= count < size and indices == list(range(size - count, size))
    if is_the_end and error in ("IndexError", "KeyError"):
        return "the last of the dataset"
    for each in range(1, min(count // _FEWEST_PERIODS, _MOST_IN_A_PERIOD) + 1):
        period = indices[each] - indices[0]
        places = sorted(index % period for index in indices[:each])
        expected = (start + place for start in range(0, size, period) for place in places)
        if each < period and indices == [index for index in expected if index < size]:
            return f"exactly those whose index, modulo {period:,}, is {' or '.join(map(str, places))}"
    return None
