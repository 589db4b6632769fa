"""Charge the sampled time to the user's innermost line, and to the transform that it was spent in."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ...forensics.evidence import Frame
from ...forensics.stacks import is_library
from .sampling import SAMPLER, Stack

_MOST = 20
_LEAST_SHARE = 0.005

Extents = Mapping[str, Sequence[tuple[str, int, int]]]
"""The file, and the first and last line, of each method of each transform."""


def charge(seconds: Mapping[Stack, float], transforms: Extents) -> dict[str, list[dict[str, Any]]]:
    total = sum(seconds.values())
    own: dict[Frame, Counter[Frame | None]] = defaultdict(Counter)
    libraries: dict[Frame, Counter[Frame | None]] = defaultdict(Counter)
    by_transform: dict[str, float] = defaultdict(float)
    for whole, time in seconds.items():
        stack = [frame for frame in whole if frame != SAMPLER]
        line = next((frame for frame in stack if not is_library(frame.file)), None)
        charged = own[line] if line else libraries[stack[-1]]
        charged[None if stack[0] == (line or stack[-1]) else stack[0]] += time / total  # type: ignore[assignment]
        if name := _transform_in(stack, transforms):
            by_transform[name] += time / total
    ranked = sorted(by_transform.items(), key=lambda item: -item[1])
    return {
        "lines": _ranked(own),
        "library_lines": _ranked(libraries),
        "transforms": [{"name": name, "share": round(share, 4)} for name, share in ranked[:_MOST]],
    }


def _ranked(lines: dict[Frame, Counter[Frame | None]]) -> list[dict[str, Any]]:
    """Return the lines that took the most time.

    `inside` is the library's line at which most of that time was spent, if any.
    """
    return [
        {**line._asdict(), "share": round(parts.total(), 4), "inside": inside and inside._asdict()}
        for line, parts in sorted(lines.items(), key=lambda item: -item[1].total())[:_MOST]
        for inside, _ in parts.most_common(1)
        if parts.total() >= _LEAST_SHARE
    ]


def _transform_in(stack: list[Frame], transforms: Extents) -> str | None:
    """Return the name of the transform that a stack is in, if that can be told.

    Transforms share their base classes' code, so each frame further in leaves fewer to choose from.
    """
    names: set[str] = set()
    for file, line, _ in reversed(stack):
        here = {
            name
            for name, extents in transforms.items()
            if any(first <= line <= last and file == its_file for its_file, first, last in extents)
        }
        names = (names & here) or here or names
    return " or ".join(sorted(names)) if 0 < len(names) <= 2 else None
