"""Bring what other ranks have to rank 0, through the process group's store.

A collective would not do. A signal handler runs at another point on each rank, and not at all on one that
waits in an all-reduce. So each rank leaves its data under a name, and rank 0 waits a while for it. For a rank
that waits, a thread can do that.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from ... import torch_private

_CHUNK_BYTES = 4 << 20
"""A TCPStore refuses a value of more than 8 MiB."""
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_IDLE_LOOKS = 0.005, 1.0
_WANTED = "steadyloader/wanted"
"""The key with the name that rank 0 is waiting for."""

_offered: list[str] = []
_lock = threading.RLock()


def _key(name: str, rank: int) -> str:
    return f"steadyloader/{name}/{rank}"


def offer(name: str, value: Any) -> None:
    store, key = torch_private.default_store(), _key(name, torch_private.world_size_and_rank()[1])
    data = pickle.dumps(value)
    starts = range(0, len(data), _CHUNK_BYTES)
    with _lock:
        if key in _offered:  # rank 0 may be reading it
            return
        for number, start in enumerate(starts):
            store.set(f"{key}/{number}", data[start : start + _CHUNK_BYTES])
            _offered.append(f"{key}/{number}")
        store.set(key, str(len(starts)))
        _offered.append(key)


def withdraw_offers() -> None:
    """Delete this rank's offers, once rank 0 is known to have finished with them."""
    with _lock:
        while _offered:
            key = _offered.pop()
            with contextlib.suppress(RuntimeError):  # not every kind of store can delete
                torch_private.default_store().delete_key(key)


def gather(name: str, seconds: float) -> dict[int, Any]:
    """Return, by rank, the offers of that name that have been made within that time."""
    store, deadline = torch_private.default_store(), time.monotonic() + seconds
    values = {}
    store.set(_WANTED, name)
    for rank in range(1, torch_private.world_size_and_rank()[0]):
        key = _key(name, rank)
        while not (is_there := store.check([key])) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if is_there:
            chunks = [store.get(f"{key}/{number}") for number in range(int(store.get(key)))]
            values[rank] = pickle.loads(b"".join(chunks))
    store.set(_WANTED, "")
    return values


class OfferingThread:
    """A thread that offers what rank 0 is waiting for, if `find` has a value for that name."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        self._find, self._store, self._has_to_stop = find, torch_private.default_store(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="steadyloader-offers", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # the store has gone, or the process group
            while not self._has_to_stop.wait(_SECONDS_BETWEEN_IDLE_LOOKS):
                name = self._store.get(_WANTED).decode() if self._store.check([_WANTED]) else ""
                if name and (value := self._find(name)) is not None:
                    offer(name, value)

    def stop(self) -> None:
        self._has_to_stop.set()
        self._thread.join(_SECONDS_BETWEEN_IDLE_LOOKS)
