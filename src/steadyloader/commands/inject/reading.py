"""Load in a command's own workers, which have the engine's protections and report nothing."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ... import options
from ...engine.reporting.loader_record import record_of
from ...engine.reporting.observer import Observer
from ...engine.selection import given_options, without_what_needs_linux
from ...report.incident import Incident
from .reader import read_like


class Quiet(Observer):
    """The observer of such workers. It keeps the last incident, which says why one has died."""

    is_training = False
    last: Incident | None = None

    def on_death(self, line: str) -> None:
        pass

    def on_incident(self, incident: Incident) -> None:
        self.last = incident


@contextlib.contextmanager
def reading(
    loader: Any,
    collate_fn: Callable[[Any], Any],
    batches: Iterable[list[Any]] | None,
    timeout: float | None,
    stand_in: Any = None,
) -> Iterator[Iterator[Any]]:
    """Give an iterator like the loader's over `batches`, or over its stream. It passes over bad samples.

    A `stand_in` is read in the loader's place, by one worker.
    """
    chosen = _options_of(loader, timeout)
    observer = Quiet(record_of(loader).blank_copy(), chosen)
    workers = 1 if stand_in else loader.num_workers or 1
    reader = read_like(
        loader if stand_in is None else stand_in, chosen, observer, collate_fn, batches, workers
    )
    try:
        yield reader
    finally:
        reader._shutdown_workers()


def _options_of(loader: Any, timeout: float | None) -> options.Options:
    chosen = without_what_needs_linux(loader, options.resolve(given_options(loader)))
    return dataclasses.replace(chosen, sample_timeout=timeout, max_worker_memory=None, stream_standby=False)


@dataclasses.dataclass
class _OneCall:
    """A dataset of one sample, which is the result of a call; and a loader of it, as far as is read."""

    call: Callable[[], Any]
    num_workers: int
    multiprocessing_context: Any
    batch_size = batch_sampler = worker_init_fn = None

    @property
    def dataset(self) -> _OneCall:
        return self

    def __getitem__(self, key: int) -> Any:
        return self.call()


def as_it_is(value: Any) -> Any:
    return value


def in_a_new_worker(loader: Any, call: Callable[[], Any]) -> Any:
    """Return what `call` does in a worker that is started as the loader's are. Raises RuntimeError."""
    chosen = _options_of(loader, None)
    observer = Quiet(record_of(loader).blank_copy(), chosen)
    stand_in = _OneCall(call, loader.num_workers, loader.multiprocessing_context)
    reader = read_like(stand_in, chosen, observer, as_it_is, [[0]], workers=1)
    try:
        return next(reader)
    except Exception as error:
        incident = observer.last
        reason = f"its worker died ({incident.signal})" if incident and incident.signal else str(error)
        raise RuntimeError(reason.partition("\n")[0]) from None
    finally:
        reader._shutdown_workers()
