"""A random generator's state as bytes. Imports no torch, so that the launcher can store one."""

from __future__ import annotations

import json
import pickle
from typing import Any

_PICKLED = b"pickled:"


def is_pickled(state: bytes) -> bool:
    """Say whether `state` is pickled, as are the states of all generators but torch's."""
    return state.startswith(_PICKLED)


def dump_state(value: Any) -> bytes:
    return _PICKLED + pickle.dumps(value)


def are_equal(one: bytes, other: bytes) -> bool:
    """Say whether two states are the same, though they may have pickled differently."""
    return one == other or (is_pickled(one) and is_pickled(other) and as_json(one) == as_json(other))


def as_json(state: bytes) -> str:
    return json.dumps(load_state(state), default=lambda array: array.tolist())


def load_state(state: bytes) -> Any:
    if not is_pickled(state):
        raise ValueError("the state of another kind of generator")
    return pickle.loads(state[len(_PICKLED) :])
