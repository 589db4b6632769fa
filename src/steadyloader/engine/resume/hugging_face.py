"""Hugging Face's streams begin every later epoch at a state that they were once given.

And until an epoch's first item, their state is still that of the end of the epoch before. A worker finds this
out in a copy of itself. The trainer's dataset may not survive a fork, so here it goes by the attribute.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..state import object_walk

_LOADED_STATE = "_starting_state_dict"


def streams_in(dataset: Any) -> list[Any]:
    parts = (place.value for place in object_walk.walk({"": dataset}))
    return [
        part
        for part in parts
        if str(type(part).__module__).startswith("datasets.") and hasattr(part, _LOADED_STATE)
    ]


class StreamStarts:
    """Where the script had its streams begin, before a resume gave them a state."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, Any, Any]] = []
        """Each stream, the script's start, and the resume's."""

    @contextlib.contextmanager
    def loading_into(self, dataset: Any) -> Iterator[None]:
        before = [(stream, getattr(stream, _LOADED_STATE)) for stream in streams_in(dataset)]
        yield
        self._replaced += [(stream, start, getattr(stream, _LOADED_STATE)) for stream, start in before]

    def put_back(self) -> None:
        while self._replaced:
            stream, start, loaded = self._replaced.pop()
            if getattr(stream, _LOADED_STATE) is loaded:  # or the script has set another since
                setattr(stream, _LOADED_STATE, start)
