"""Bring what other ranks have to rank 0, through the process group's store.

A collective would not do. A signal handler runs at another point on each rank, and perhaps not at all on one
that waits in an all-reduce. So each rank leaves its data under a name, and rank 0 waits a while for it.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import Any

from ... import torch_private

_CHUNK_BYTES = 4 << 20
"""A TCPStore refuses a value of more than 8 MiB."""
_SECONDS_BETWEEN_LOOKS = 0.005

_offered: list[str] = []


def _key(name: str, rank: int) -> str:
    return f"steadyloader/{name}/{rank}"


def offer(name: str, value: Any) -> None:
    store, key = torch_private.default_store(), _key(name, torch_private.world_size_and_rank()[1])
    if key in _offered:  # rank 0 may be reading it
        return
    data = pickle.dumps(value)
    starts = range(0, len(data), _CHUNK_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", data[start : start + _CHUNK_BYTES])
        _offered.append(f"{key}/{number}")
    store.set(key, str(len(starts)))
    _offered.append(key)


def withdraw_offers() -> None:
    """Delete this rank's offers, once rank 0 is known to have finished with them."""
    while _offered:
        key = _offered.pop()
        with contextlib.suppress(RuntimeError):  # not every kind of store can delete
            torch_private.default_store().delete_key(key)


def gather(name: str, seconds: float) -> dict[int, Any]:
    """Return, by rank, the offers of that name that have been made within that time."""
    store, deadline = torch_private.default_store(), time.monotonic() + seconds
    values = {}
    for rank in range(1, torch_private.world_size_and_rank()[0]):
        key = _key(name, rank)
        while not (is_there := store.check([key])) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if is_there:
            chunks = [store.get(f"{key}/{number}") for number in range(int(store.get(key)))]
            values[rank] = pickle.loads(b"".join(chunks))
    return values
