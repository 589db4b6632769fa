"""A recipe as it is kept in memory, and as a line of a batch record. Imports no torch, for the launcher."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

from ...report.redaction import environment_secrets, redact
from ..state import state_text
from ..state.snapshots import States

Keys = bytes | list[Any] | tuple[Any]
"""A batch's keys: a packed index, or a list of stored keys. Without recipes, also a tuple of the index."""
More = dict[str, Any]
"""The other fields of its line that say which samples it held, such as `position` or `slots`."""
Recipe = tuple[int, int | None, Keys, More, int | None, tuple[int, ...], States]
"""The batch's number, its worker, its keys, more, its own seed, its fingerprint, and the states before it."""

_OF_THE_USER = ("keys", "indices", "item_keys")


def line_of(recipe: Recipe, is_batched: bool, start_states: States | None) -> dict[str, Any]:
    """Return a recipe's line. If its index is packed, that holds only Python's numbers and strings."""
    number, worker, keys, more, seed, fingerprint, states = recipe
    if isinstance(keys, bytes):
        index = pickle.loads(keys)
        keys = list(index) if is_batched else [index]
    line = {"batch": number, "worker": worker, "keys": keys, **more, "fingerprint": list(fingerprint)}
    for name in _OF_THE_USER:
        if line.get(name) and not {int}.issuperset(map(type, line[name])):
            line[name] = redact(line[name], environment_secrets())
    if seed is not None:
        line["seed"] = seed
    if states:
        line["states"] = _as_texts(states)
    if start_states is not None:
        line["start_states"] = _as_texts(start_states)
    return line


def _as_texts(states: States) -> dict[str, str]:
    texts = {}
    for name, state in states.items():
        with contextlib.suppress(ImportError):  # the launcher's Python may lack the job's numpy
            texts[name] = state_text.write(state)
    return texts
