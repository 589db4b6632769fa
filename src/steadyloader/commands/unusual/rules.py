"""When do a field's most extreme samples stand out? No I/O.

Of any n samples one is the greatest, so being past all the others means nothing. Each rule asks for more: a
gap that the others' own tail cannot explain, or an edge at which their values stop short.

Each function gets the greatest numbers in falling order, the least in rising order, and how many there are
in all. It returns how many stand out at the top, and how many at the bottom.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

KEPT = 256
"""How many of a field's greatest and least numbers the rules look at."""
LARGEST_GROUP = 64
FEWEST_OTHERS = 16
_SCALE_RATIO, _SIZE_RATIO = 10, 4
_OFFSET = 4
"""It is added to sizes and integers, so that 4 is not far from 1."""
_TINY = 1e-30
_SPREADS = 4
"""A gap counts if it is so many times the tail's spread. In any power law, one set in 55 has such a gap."""
_AT_A_CROWDED_EDGE, _AT_A_FLAT_EDGE = 20, 6


def sizes_far_off(highs: Sequence[int], lows: Sequence[int], count: int) -> tuple[int, int]:
    above = _past_a_gap([math.log(size + _OFFSET) for size in highs], count, _SIZE_RATIO)
    below = _past_a_gap([-math.log(size + _OFFSET) for size in lows], count, _SIZE_RATIO)
    return above, below


def scales_far_off(
    highs: Sequence[float], lows: Sequence[float], count: int, is_single: bool
) -> tuple[int, int]:
    """A single number may be near zero by chance, and among zeros no number is large."""
    above = _past_a_gap([math.log(scale) for scale in highs if scale], count, _SCALE_RATIO)
    below = _past_a_gap([-math.log(scale + _TINY) for scale in lows], count, _SCALE_RATIO)
    return above, 0 if is_single else below


def integers_out_of_range(
    highs: Sequence[int], lows: Sequence[int], count: int, is_single: bool
) -> tuple[int, int]:
    """A flag that is seldom set has no range. Nor does a rare token below the usual ones leave it."""
    negated = [-value for value in lows]
    above, below = _past_an_edge(highs, count), _past_an_edge(negated, count)
    if highs[above] == lows[below]:
        return 0, 0
    if not is_single:
        below = sum(value < 0 for value in lows[:below])
    for_a_gap = [[math.log(max(value, 0) + _OFFSET) for value in side] for side in (highs, negated)]
    far_above, far_below = (_past_a_gap(side, count, _SCALE_RATIO) for side in for_a_gap)
    return max(above, far_above), max(below, far_below)


def may_be_past_an_edge(values: Sequence[int], count: int) -> bool:
    """Say whether more samples could show the first of these integers to be out of range, as a label."""
    is_alone = len(values) > FEWEST_OTHERS and values[0] != values[1]
    return is_alone and len(set(values)) < len(values) and not _past_an_edge(values, count)


def _largest_group(kept: int, count: int) -> int:
    """Return how many samples can stand out together. More are a kind of their own."""
    return min(max(count // 1000, 3), LARGEST_GROUP, kept - FEWEST_OTHERS)


def _past_a_gap(logarithms: Sequence[float], count: int, ratio: float) -> int:
    """Count the numbers that are `ratio` times all the rest, and further off than the rest's tail reaches.

    The tail's spread is Hill's estimate: the mean by which the top tenth's logarithms exceed the next one.
    """
    for group in range(_largest_group(len(logarithms), count), 0, -1):
        *top, base = logarithms[group:][: min(max(count // 10, FEWEST_OTHERS), 64)]
        spread = sum(top) / len(top) - base
        if logarithms[group - 1] - top[0] >= max(math.log(ratio), _SPREADS * spread):
            return group
    return 0


def _past_an_edge(values: Sequence[int], count: int) -> int:
    """Count the integers past a value that many samples have, or up to which they do not thin out."""
    for group in range(_largest_group(len(values), count), 0, -1):
        edge = values[group]
        if values[group - 1] == edge:
            continue
        counts = Counter(edge - value for value in values[group:])
        near, further = (sum(counts[step] for step in steps) for steps in (range(3), range(3, 6)))
        is_crowded = counts[0] >= min(_AT_A_CROWDED_EDGE * group, KEPT - group)
        is_flat = near >= max(_AT_A_FLAT_EDGE * group, 0.7 * further) and counts[0] >= near / 5
        is_all_known = len(values) == count or values[-1] <= edge - 6
        if is_crowded or (is_flat and is_all_known):
            return group
    return 0
