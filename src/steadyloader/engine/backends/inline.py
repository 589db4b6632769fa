"""The backend for `num_workers=0`: the trainer's own thread makes each batch when `next()` needs it.

As in torch, it draws from the trainer's generators, and the dataset's exception comes out as the very same
object. It uses a worker's fetchers, so a batch is retried, skipped and explained in the same way.
"""

from __future__ import annotations

import abc
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ...forensics.evidence import Caught
from ...forensics.exceptions import ignore_current_exception
from ...forensics.progress import Progress
from ...forensics.status_page import StatusPage
from ..core.backend import Attention
from ..core.interruption import InterruptionGuard
from ..core.messages import Died, Epoch, Event, Parting, Replied, Tick
from ..core.schedule import Answer, Batch, Task
from ..faults.inline import InlineFaults
from ..fetch_spec import FetchSpec
from ..protocol import AllSkipped, StreamEnded
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from ..sampling.index_stream import IndexStream
from ..state.generators import Generators
from ..state.snapshots import StreamPosition, WorkerState
from ..worker.fetcher import Fetcher, describe_failure
from ..worker.map_fetcher import MapFetcher
from ..worker.retry import NoSampleLeft
from ..worker.retry_check import Damaged
from ..worker.stream_fetcher import EndOfStream, StreamFetcher
from ..worker.trainer_link import TrainerLink

STATE = WorkerState({})
"""The state of the one worker. It never moves, since nothing could replace that worker."""
_SECONDS_BETWEEN_TICKS = 0.05


class Loading(abc.ABC):
    """How the trainer loads one kind of dataset."""

    fetcher: Fetcher
    indices: IndexStream

    @abc.abstractmethod
    def fetch(self, number: int, index: Any) -> Any:
        """Make the batch of the epoch's index with that number."""

    @abc.abstractmethod
    def context_of(self, index: Any) -> BatchContext:
        """Describe the batch that has just been fetched."""


class MapLoading(Loading, TrainerLink):
    """The loading of a map-style dataset. With no fork to suspect, a sample that keeps raising is bad."""

    fetcher: MapFetcher

    def __init__(
        self, spec: FetchSpec, progress: Progress, generators: Generators, reporter: Reporter
    ) -> None:
        self._spec = spec
        self.generators = generators
        self._reporter = reporter
        # Not BaseException: here SystemExit and KeyboardInterrupt are meant for the trainer.
        self.fetcher = MapFetcher(spec, progress, generators, Exception)
        self._number = self._pages = 0
        self._substitutes: list[Any] = []

    def fetch(self, number: int, index: Any) -> Any:
        self._number, self._pages, self._substitutes = number, 0, []
        batch = self.fetcher.fetch(index, None, None, self)
        self.generators.batch_made()
        return batch

    def context_of(self, index: Any) -> BatchContext:
        return BatchContext(self._spec.keys_in(index) + self._substitutes)

    def more_substitutes(self) -> list[Any] | None:
        page = self.indices.substitutes(self._number, self._pages)
        if page is not None:
            self._pages += 1
            self._substitutes += page
        return page

    def warn_of_outage(self, error: Caught) -> None:
        self._reporter.warn_of_outage(error, BatchContext(None))


class StreamLoading(Loading):
    """The loading of an `IterableDataset`."""

    fetcher: StreamFetcher

    def __init__(self, fetcher: StreamFetcher) -> None:
        self.fetcher = fetcher

    def fetch(self, number: int, index: Any) -> Any:
        return self.fetcher.fetch(index)

    def context_of(self, index: Any) -> BatchContext:
        return BatchContext(None)


class Recorder(Protocol):
    """The keeper of what a checkpoint or a recipe needs of each batch."""

    def watching(self, fetch: Callable[[], Any], index: Any, fetcher: Fetcher) -> Any:
        """Return what `fetch` does, and note what it takes to make that batch again."""


class InlineBackend:
    """The supervisor's backend with one worker, which is the calling thread, and one task at a time."""

    def __init__(
        self,
        loading: Loading,
        faults: InlineFaults,
        page: StatusPage,
        progress: Progress,
        recorders: Sequence[Recorder],
    ) -> None:
        """Each of the `recorders` wraps those before it."""
        self._loading = loading
        self._faults = faults
        self._recorders = recorders
        self._page, self._progress = page, progress
        self.serving: set[int] = set()
        self.has_made_a_batch = False
        self._begun = 0
        """The serial number of the last task that was begun. None is begun twice."""
        self._next_tick = 0.0

    @property
    def is_due_for_a_look(self) -> bool:
        return time.monotonic() >= self._next_tick

    def start(self, worker: int, state: WorkerState, plan: None) -> None:
        self.serving.add(worker)

    def finish_starting(self) -> None:
        pass

    def send(self, task: Task, epoch: Epoch) -> None:
        # Not the task itself, which would keep its batch alive until the next.
        self._request, self._epoch = (task.serial, task.number, task.index), epoch

    def events(
        self, may_wait: bool, attention_of: Callable[[int], Attention], guard: InterruptionGuard
    ) -> Sequence[Event]:
        if not may_wait:
            self._next_tick = time.monotonic() + _SECONDS_BETWEEN_TICKS
            return (Tick(()),)
        serial, number, index = self._request
        if serial == self._begun:  # an exception has ended it, so it is lost to the loop, as in torch
            return (Replied(0, serial, Answer(AllSkipped(), STATE)),)
        self._begun = serial
        return (Replied(0, serial, guard.pause_for(self._answer, number, index)),)

    def _answer(self, number: int, index: Any) -> Answer:
        fetcher = self._loading.fetcher
        load = functools.partial(self._load, number, index)
        for recorder in self._recorders:
            load = functools.partial(recorder.watching, load, index, fetcher)
        try:
            batch = load()
        except EndOfStream:
            ended = StreamPosition(*self._epoch, start_states={}, ended=True)
            return Answer(StreamEnded(), STATE._replace(stream=ended))
        except NoSampleLeft:
            return Answer(AllSkipped(), STATE, fetcher.failures)
        self.has_made_a_batch = True
        return Answer(Batch(batch), STATE, fetcher.failures)

    def _load(self, number: int, index: Any) -> Any:
        """Fetch a batch. The dataset's exception is explained, and then raised as the very same object."""
        ignore_current_exception()
        try:
            self._page.show_thread(is_loading=True)
            return self._loading.fetch(number, index)
        except (EndOfStream, NoSampleLeft):
            raise
        except Damaged as damaged:
            self._explain(damaged, index)
            raise damaged.error from damaged.error.__cause__
        except Exception as error:
            self._explain(error, index)
            raise
        finally:
            self._loading.fetcher.forget()
            self._page.show_thread(is_loading=False)

    def _explain(self, error: BaseException, index: Any) -> None:
        fetcher = self._loading.fetcher
        failure = describe_failure(error, self._progress.position, fetcher)
        self._faults.explain(error, failure, fetcher.failures, index, self.has_made_a_batch)

    def respond(self, worker: int, response: Any) -> None:
        raise NotImplementedError("a fetcher in the trainer is answered directly")

    def activities(self) -> dict[int, Any]:
        return {}

    def dismiss(self, worker: int, parting: Parting) -> None:
        self.serving.discard(worker)

    def dismiss_all(self) -> None:
        self.serving.clear()

    def last_deaths(self) -> Sequence[Died]:
        return ()

    def shut_down(self, hurry: bool) -> None:
        self.serving.clear()
