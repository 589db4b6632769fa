"""Find the sample that does not stack with the rest of its batch."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..forensics.evidence import Caught

Outline = dict[str, str]
"""What a sample has at each path, as far as stacking cares."""

_STACKING_ERROR = re.compile(
    "equal size|not resizable|Sizes of tensors must match|same shape|inhomogeneous"
    "|expected sequence of length|same number of dimensions|must match exactly"
)
_MAX_PARTS = 200
_ABSENT = "nothing"


class Mismatch(NamedTuple):
    """The sample that does not stack with its batch, and how it differs."""

    position: int | None
    """The sample's slot in its batch; None when no form is the usual one."""
    facts: dict[str, Any]


def outline(sample: Any, brief: bool = False) -> Outline:
    """Return the form of each part of a sample, by path.

    A `brief` outline looks at less of each list, and tells mappings apart by their keys.
    """
    return dict(itertools.islice(_parts(sample, "sample", 0, brief), _MAX_PARTS))


def _parts(value: Any, path: str, depth: int, brief: bool) -> Iterator[tuple[str, str]]:
    if isinstance(shape := getattr(type(value), "shape", None) and value.shape, tuple) and shape:
        is_numeric = getattr(getattr(value, "dtype", None), "kind", "f") not in "OSU"
        yield path, f"shape {list(shape)}" if is_numeric else "an array of text or objects"
    elif isinstance(value, Mapping) and depth < 6:
        yield path, f"the keys {sorted(map(str, value))}"[:300] if brief else "a mapping"
        for key, item in value.items():
            yield from _parts(item, f"{path}[{key!r}]", depth + 1, brief)
    elif isinstance(value, list | tuple) and depth < 6:
        yield path, f"{len(value)} items"
        for position, item in enumerate(value[: 8 if brief else 64]):
            yield from _parts(item, f"{path}[{position}]", depth + 1, brief)
    elif shape == () or isinstance(value, int | float):
        yield path, "a number"
    else:
        yield path, "None" if value is None else f"a {type(value).__name__}"


def _could_explain(forms: set[str], message: str) -> bool:
    """Say whether a field with these forms could have caused the error with this message.

    Fields that the collate function pads differ too, and must not be blamed for another's error.
    """
    if " at entry " in message:  # torch.stack quotes both shapes
        return sum(form.replace("a number", "[]").removeprefix("shape ") in message for form in forms) > 1
    if _STACKING_ERROR.search(message):
        return len(forms) > 1
    return len({re.sub(r"\d+ items|shape .*", "sized", form) for form in forms}) > 1


def find_mismatch(samples: Sequence[Any], error: Caught, usual: Outline | None) -> Mismatch | None:
    """Return the sample that differs from its batch, or None if the error is not about a difference.

    `usual` is the outline of a sample from a batch that did stack.
    """
    in_default_collate = bool(error.stack) and error.stack[0].file.endswith("_utils/collate.py")
    if not (in_default_collate or _STACKING_ERROR.search(error.message)):
        return None
    outlines = [outline(sample) for sample in samples]
    paths = dict.fromkeys(path for one in outlines for path in one)
    forms = {path: [one.get(path, _ABSENT) for one in outlines] for path in paths}
    differing = [path for path in paths if _could_explain(set(forms[path]), error.message)]
    if not differing:
        return None

    path = max(differing, key=lambda path: max(Counter(forms[path]).values()))  # the most uniform
    counts = Counter(forms[path])
    (common, count), (other, other_count) = counts.most_common(2)
    if usual and usual.get(path, _ABSENT) in counts and len(counts) == 2:
        common = usual.get(path, _ABSENT)
    elif count == other_count:
        description = f"{path} has {common} in some samples and {other} in others"
        return Mismatch(None, {"path": path, "forms": list(counts)[:8], "description": description})
    position, found = next(pair for pair in enumerate(forms[path]) if pair[1] != common)
    description = f"{path} has {found}, where others have {common}"
    return Mismatch(position, {"path": path, "found": found, "usual": common, "description": description})
