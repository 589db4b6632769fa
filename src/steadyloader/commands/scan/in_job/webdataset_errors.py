"""Hear of every error that a webdataset pipeline meets, through the handlers that its stages take.

An error ends a generator, so nothing outside the pipeline can step over a record. Its handlers can.
"""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ....engine.state import object_walk
from ....forensics.evidence import Caught
from ....forensics.exceptions import capture

_MOST_IN_A_ROW = 20
"""After so many with no item between them, the error is raised: it may be that nothing loads."""


class Met(NamedTuple):
    """An error in one record or shard."""

    worker: int
    position: int
    error: Caught
    is_swallowed: bool
    """Whether the job's own handler keeps it from being raised."""
    ends_the_stream: bool
    number: int
    """How many errors its worker had met before."""


def pipelines_in(dataset: Any) -> list[Any]:
    kind = getattr(sys.modules.get("webdataset"), "DataPipeline", None)
    places = object_walk.walk({"dataset": dataset}, is_quick=True) if kind else ()
    return [place.value for place in places if kind and issubclass(type(place.value), kind)]


def resamples(dataset: Any) -> bool:
    """Say whether the workers draw their shards with replacement, so that some are meant to repeat."""
    stages = (stage for pipeline in pipelines_in(dataset) for stage in pipeline.pipeline)
    return any(type(stage).__name__.startswith("Resampled") for stage in stages)


def listen(folder: str) -> None:
    """In a worker: have each error written to a file in `folder`, and go on past one in a record."""
    info = get_worker_info()
    assert info is not None
    listener = _Listener(Path(folder, str(info.id)), info.id)
    pipelines = pipelines_in(info.dataset)
    for pipeline in pipelines:
        for stage in pipeline.pipeline:
            listener.put_into(stage)
    for outermost in pipelines[:1]:
        outermost.pipeline.append(listener.count)


def read(folder: str) -> list[Met]:
    """Return what the workers have written. One that was replaced has told of some errors twice."""
    found: dict[Any, Met] = {}
    for path in sorted(Path(folder).iterdir()):
        with open(path, "rb") as file:
            while file.peek(1):
                try:
                    met: Met = pickle.load(file)
                except (EOFError, pickle.UnpicklingError):  # its worker was killed as it wrote
                    break
                names = tuple(part.shown for part in met.error.facts.get("item", {}).values())
                found.setdefault(names or (met.worker, met.number), met)
    return list(found.values())


class _Listener:
    """One worker's handlers."""

    def __init__(self, path: Path, worker: int) -> None:
        self._path, self._worker = path, worker
        self._position = self._in_a_row = self._errors = 0

    def count(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._position, self._in_a_row = self._position + 1, 0
            yield item

    def put_into(self, stage: Any) -> None:
        function, keywords = getattr(stage, "f", None), getattr(stage, "kw", None)
        if not (inspect.isfunction(function) and type(keywords) is dict):
            return
        parameter = inspect.signature(function).parameters.get("handler")
        given_by_position = inspect.signature(function).bind_partial(None, *stage.args).arguments
        if parameter and "handler" not in given_by_position:
            is_of_one_record = function.__module__ == "webdataset.filters"
            own = keywords.get("handler", parameter.default)
            keywords["handler"] = functools.partial(self._handle, own, is_of_one_record)

    def _handle(self, own: Callable[[Exception], Any], is_of_one_record: bool, error: Exception) -> Any:
        caught = capture(error)
        try:
            goes_on, is_swallowed = own(error), True
        except Exception:
            self._in_a_row += 1
            if not is_of_one_record or caught.cause or self._in_a_row >= _MOST_IN_A_ROW:
                raise
            goes_on, is_swallowed = True, False
        with open(self._path, "ab") as file:
            pickle.dump(
                Met(self._worker, self._position, caught, is_swallowed, not goes_on, self._errors), file
            )
        self._errors += 1
        self._position += not is_swallowed
        return goes_on
