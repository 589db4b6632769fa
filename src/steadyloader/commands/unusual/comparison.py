"""Compare samples field by field, in bounded memory. Imports no torch, and does no I/O."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import rules

WHOLE, REAL = "whole", "real"
"""The kinds of column that have values. Any other kind is the unit of a size, such as "characters"."""
COMPARED = (
    "values that are not finite, integers outside the others' range, and sizes and scales far from theirs"
)

_MAX_FIELDS = 512
_MAX_EXAMPLES = 1000
_RARE = 0.2
"""A NaN or an infinity in more than this share of the samples is that field's way, as in a mask."""


class Column(NamedTuple):
    """One measure of one field, in the samples of a batch that have it."""

    path: str
    kind: str
    is_single: bool
    """Whether each sample has just one number there."""
    owners: list[int]
    """The positions of those samples."""
    lows: list[Any]
    highs: list[Any]


class Lead(NamedTuple):
    """A sample that stands out, with the reason and the measure that it goes by."""

    sample: Any
    reason: str
    path: str
    kind: str
    value: float


class Tail:
    """The greatest of some numbers, each with its sample."""

    def __init__(self) -> None:
        self._found: list[tuple[Any, Any]] = []
        self._floor = -math.inf

    def add(self, values: Sequence[Any], samples: Sequence[Any]) -> None:
        floor = self._floor
        if values and max(values) > floor:
            self._found += [pair for pair in zip(values, samples, strict=True) if pair[0] > floor]
            if len(self._found) > 2 * rules.KEPT:
                self._floor = self.greatest()[-1][0]

    def greatest(self) -> list[tuple[Any, Any]]:
        self._found.sort(key=operator.itemgetter(0), reverse=True)
        del self._found[rules.KEPT :]
        return self._found


@dataclass
class _Field:
    """One measure of one field over all samples. For real numbers it is the greatest magnitude."""

    is_single: bool
    count: int = 0
    """The samples whose measure is finite."""
    high: Tail = field(default_factory=Tail)
    low: Tail = field(default_factory=Tail)
    """The least numbers, negated."""
    non_finite: dict[str, list[Any]] = field(default_factory=dict)
    """For "NaN" and "infinite": how many samples have such a value, and the first of them."""

    def note(self, name: str, count: int, samples: Sequence[Any]) -> None:
        entry = self.non_finite.setdefault(name, [0, []])
        entry[0] += count
        entry[1] += samples[: _MAX_EXAMPLES - len(entry[1])]


class Comparison:
    """The samples that have been added, of which only the extremes are kept."""

    def __init__(self) -> None:
        self._fields: dict[tuple[str, str], _Field] = {}

    def add(self, columns: Sequence[Column], samples: Sequence[Any]) -> None:
        """Add a batch. `samples` has whatever is to stand for each of its samples."""
        for path, kind, is_single, owners, lows, highs in columns:
            if (found := self._field(path, kind, is_single)) is None:
                continue
            whose = samples if owners == list(range(len(samples))) else [samples[owner] for owner in owners]
            if kind == REAL:
                lows, whose = _finite_magnitudes(found, lows, highs, whose)
                highs = lows
            found.count += len(whose)
            found.high.add(highs, whose)
            found.low.add(list(map(operator.neg, lows)), whose)

    def _field(self, path: str, kind: str, is_single: bool) -> _Field | None:
        if (path, kind) not in self._fields and len(self._fields) < _MAX_FIELDS:
            self._fields[path, kind] = _Field(is_single)
        return self._fields.get((path, kind))

    def as_data(self, describe: Callable[[Any], Any]) -> list[Any]:
        """Return plain data for `merge`, in which the samples that could stand out are described."""

        def tail(found: Tail) -> list[Any]:
            pairs = enumerate(found.greatest())
            return [[value, describe(who) if n < rules.LARGEST_GROUP else None] for n, (value, who) in pairs]

        data = []
        for (path, kind), found in self._fields.items():
            non_finite = {
                name: [n, list(map(describe, some))] for name, (n, some) in found.non_finite.items()
            }
            data.append(
                [path, kind, found.is_single, found.count, tail(found.high), tail(found.low), non_finite]
            )
        return data

    def merge(self, data: Sequence[Any]) -> None:
        for path, kind, is_single, count, high, low, non_finite in data:
            if found := self._field(path, kind, is_single):
                found.count += count
                for tail, pairs in ((found.high, high), (found.low, low)):
                    tail.add([value for value, _ in pairs], [sample for _, sample in pairs])
                for name, entry in non_finite.items():
                    found.note(name, *entry)

    def unusual(self) -> Iterator[Lead]:
        """Yield each sample that stands out, with the reason. A sample may come more than once."""
        for (path, kind), found in self._fields.items():
            for name, (count, samples) in found.non_finite.items():
                if self._is_rare(count, path):
                    what = f"is {name}" if found.is_single else f"has {_A_VALUE[name]}"
                    text = f"{path} {what}; in {_others(self._finite(path))} it is finite"
                    yield from (Lead(sample, text, path, kind, math.nan) for sample in samples)
            yield from _extremes(path, kind, found)

    def non_finite(self) -> tuple[int, list[Any]]:
        """Return at least how many samples have a value that is not finite, and the first of them."""
        entries = [entry for found in self._fields.values() for entry in found.non_finite.values()]
        samples = {repr(sample): sample for _, some in entries for sample in some}
        return max([len(samples), *(count for count, _ in entries)]), list(samples.values())[:_MAX_EXAMPLES]

    def common_non_finite(self) -> list[str]:
        """Return a line for each field in which too many samples are not finite for any to stand out."""
        return [
            f"{path} has {_A_VALUE[name]} in {count:,} of {self._total(path):,} samples"
            for (path, _), found in self._fields.items()
            for name, (count, _) in found.non_finite.items()
            if not self._is_rare(count, path)
        ]

    def _finite(self, path: str) -> int:
        """Count the samples with finite numbers at a path. A NaN among integers is a real number."""
        return sum(self._fields[path, kind].count for kind in (WHOLE, REAL) if (path, kind) in self._fields)

    def _total(self, path: str) -> int:
        return self._finite(path) + sum(count for count, _ in self._fields[path, REAL].non_finite.values())

    def _is_rare(self, count: int, path: str) -> bool:
        return self._finite(path) > 0 and count <= max(_RARE * self._total(path), 1)

    def beyond_all_others(self) -> Iterator[Any]:
        """Yield the samples that alone have a field's greatest or least integer, and may yet stand out."""
        for (_, kind), found in self._fields.items():
            if kind == WHOLE:
                for pairs in (found.high.greatest(), found.low.greatest()):
                    if rules.may_be_past_an_edge([value for value, _ in pairs], found.count):
                        yield pairs[0][1]


_A_VALUE = {"NaN": "a NaN", "infinite": "an infinite value"}


def _others(count: int) -> str:
    return "1 other" if count == 1 else f"{count:,} others"


def _finite_magnitudes(
    found: _Field, lows: list[Any], highs: list[Any], samples: Sequence[Any]
) -> tuple[list[Any], Sequence[Any]]:
    """Return each finite sample's greatest magnitude, with those samples. The rest are noted in `found`."""
    magnitudes = list(map(max, map(operator.neg, lows), highs))
    if all(map(math.isfinite, magnitudes)):
        return magnitudes, samples
    finite = []
    for magnitude, sample in zip(magnitudes, samples, strict=True):
        if math.isfinite(magnitude):
            finite.append((magnitude, sample))
        else:
            found.note("NaN" if math.isnan(magnitude) else "infinite", 1, [sample])
    return [magnitude for magnitude, _ in finite], [sample for _, sample in finite]


def _extremes(path: str, kind: str, found: _Field) -> Iterator[Lead]:
    highest, lowest = found.high.greatest(), found.low.greatest()
    highs, lows = [value for value, _ in highest], [-value for value, _ in lowest]
    if kind == WHOLE:
        above, below = rules.integers_out_of_range(highs, lows, found.count, found.is_single)
        own, theirs = ("is {}", "it is") if found.is_single else ("has the value {}", "its values are")
    elif kind == REAL:
        above, below = rules.scales_far_off(highs, lows, found.count, found.is_single)
        own, theirs = "reaches a magnitude of {}", "it reaches"
    else:
        above, below = rules.sizes_far_off(highs, lows, found.count)
        own, theirs = "has {} " + kind, "it has"
    if not (above or below):
        return
    least, greatest = _number(lows[below]), _number(highs[above])
    usual = least if least == greatest else f"{least} to {greatest}"
    others = f"in {_others(found.count - above - below)} {theirs} {usual}"
    for value, sample in [*highest[:above], *((-value, sample) for value, sample in lowest[:below])]:
        yield Lead(sample, f"{path} {own.format(_number(value))}; {others}", path, kind, value)


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{abs(value):.3g}"
