"""A random generator's state as text, for reports and loader states. Reading one unpickles nothing."""

from __future__ import annotations

import base64
import json
import zlib
from typing import Any

from . import state_bytes

_MAX_STATE_BYTES = 1 << 20


def write(state: bytes) -> str:
    kind, data = "raw", state
    if state_bytes.is_pickled(state):
        kind, data = "json", state_bytes.as_json(state).encode()
    return f"{kind}:{base64.b64encode(zlib.compress(data, 1)).decode()}"


def read(text: object) -> bytes:
    """Turn what `write` gave back into a state. Raises ValueError for any other text."""
    kind, _, encoded = str(text).partition(":")
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(encoded), _MAX_STATE_BYTES)
        if kind == "json":
            return state_bytes.dump_state(_with_tuples(json.loads(data)))
    except (zlib.error, RecursionError) as error:
        raise ValueError("the state is damaged") from error
    # A file must never get bytes of its own unpickled.
    if kind != "raw" or state_bytes.is_pickled(data):
        raise ValueError("the state is of no known kind")
    return data


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_tuples(item) for name, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
