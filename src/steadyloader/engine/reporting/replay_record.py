"""An incident's `replay` field: what it takes to load its sample again, as plain data."""

from __future__ import annotations

import ast
import contextlib
import numbers
from collections.abc import Sequence
from typing import Any

from ...dataset import indices
from ...forensics.evidence import Draws
from ..state import state_text
from ..state.fingerprint import DIGEST_KIND

_MAX_KEY_TEXT = 20_000
_MAX_STATES = 64


def write(
    dataset: Any,
    keys: Sequence[Any] | None,
    slot: int,
    draws: Draws | None,
    base_seed: int,
    shared_seed: int | None = None,
) -> dict[str, Any]:
    """Return the `replay` field for the sample in `slot`. `keys` is None for a stream."""
    record: dict[str, Any] = {"base_seed": base_seed}
    if shared_seed is not None:
        record["shared_seed"] = shared_seed
    if keys is not None:
        record["key"] = key_text(keys[slot])
    if draws is not None:
        states = list(draws.states.items())[:_MAX_STATES]
        record["states"] = {name: state_text.write(state) for name, state in states}
        if draws.stream:
            batches, digest = draws.stream
            record["stream"] = {"batches": batches, "digest": f"{DIGEST_KIND}:{digest:x}"}
        if keys is not None and draws.after:
            record["after"] = key_text(
                [(keys[n], indices.describe(dataset, keys[n])["index"]) for n in draws.after]
            )
    return record


def key_text(key: Any) -> str | None:
    """Write a key as a Python literal, or return None if it is none. JSON would turn tuples into lists."""
    try:
        text = repr(_literal(key))
    except (TypeError, RecursionError):
        return None
    return text if len(text) <= _MAX_KEY_TEXT else None


def _literal(value: Any) -> Any:
    if value is None or type(value) in (bool, float, bytes):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, str):
        return str(value)
    if type(value) in (list, tuple):
        return type(value)(map(_literal, value))
    if type(value) is dict:
        return {_literal(key): _literal(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _literal(value.tolist())
    raise TypeError


def read_key(text: object) -> Any:
    """Return the key that was recorded as `text`. Raises ValueError if there is none that can be read."""
    if not isinstance(text, str) or len(text) > _MAX_KEY_TEXT:
        raise ValueError("no key was recorded")
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("the key is not a literal") from error


def read_stream(record: Any) -> tuple[int, int]:
    """Return how many batches came before the item's, and their digest: (0, 0) if they cannot be compared."""
    with contextlib.suppress(TypeError, LookupError, ValueError):
        kind, digest = str(record["digest"]).split(":")
        if kind == DIGEST_KIND and int(digest, 16) >= 0:
            return int(record["batches"]), int(digest, 16)
    return 0, 0
