"""Find the field of a type that `default_collate` does not take."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate

from ..forensics.evidence import Caught
from ..forensics.stacks import is_library

_REFUSAL = "batch must contain tensors"
_MOST_DEPTH, _MOST_MEMBERS = 8, 64


def find_refused(samples: Sequence[Any], error: Caught) -> dict[str, str] | None:
    """Return the path and the type of what the error is about, if it is `default_collate`'s refusal."""
    if _REFUSAL not in error.message or not samples:
        return None
    if not all(frame.file.endswith("collate.py") and is_library(frame.file) for frame in error.stack):
        return None  # a function of the user's may have changed the samples first
    for path, value in _leaves(samples[0], "sample", _MOST_DEPTH):
        try:
            default_collate([value])
        except TypeError as refusal:
            if str(refusal) == error.message:
                return {"path": path, "type": _type_of(value)}
    return None


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    members: list[tuple[str, Any]]
    if isinstance(value, Mapping):
        members = [(f"[{key!r}]", member) for key, member in value.items()]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        members = [(f".{name}", member) for name, member in zip(value._fields, value, strict=True)]
    elif isinstance(value, list | tuple):
        members = [(f"[{position}]", member) for position, member in enumerate(value[:_MOST_MEMBERS])]
    else:
        yield path, value
        return
    for step, member in members if depth else ():
        yield from _leaves(member, path + step, depth - 1)


def _type_of(value: Any) -> str:
    if value is None:
        return "None"
    if type(value).__name__ == "ndarray":
        return f"an array of dtype {value.dtype}"
    return f"of type {type(value).__name__}"
