"""The iterators for `num_workers=0`: torch's own, with the bad-sample policy and named samples."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator
from typing import Any, cast

from ... import torch_private
from ...diagnosis import checks, resumes
from ...diagnosis.errors import judge_exception
from ...forensics.evidence import NOT_TRIED
from ...forensics.exceptions import ignore_current_exception
from ...forensics.progress import Progress
from ...options import Options
from ...report.console import warn
from ..excluding import without_excluded
from ..fetch_spec import IterableSpec, MapSpec, fetch_spec_of, spec_class
from ..loader_history import LoaderHistory, history_of
from ..observer import BatchContext, Observer
from ..recovery.bad_samples import BadSamples
from ..recovery.reporter import Reporter
from ..resume.bookmark import Bookmark
from ..resume.in_process import InProcessEpoch, InProcessMapEpoch, InProcessStreamEpoch
from ..resume.saved import Saved
from ..worker import dataset_state
from ..worker.fetcher import Fetcher, describe_failure
from ..worker.map_fetcher import MapFetcher
from ..worker.referee import Referee
from ..worker.retry import NoSampleLeft, NothingLoads
from ..worker.retry_check import Damaged
from ..worker.stream_fetcher import EndOfStream, StreamFetcher
from .own_referee import OwnReferee
from .sampler_reader import SamplerReader
from .torch_iterator import TorchIterator

_NEVER = object()


class InProcessIterator(TorchIterator, torch_private.InProcessIterator, abc.ABC):
    """The iterator of a loader without workers, which loads with a worker's fetcher."""

    _fetcher: Fetcher
    _sampler: SamplerReader
    _epoch: InProcessEpoch | None = None

    def __init__(self, loader: Any, options: Options, opened: Any = None) -> None:
        """`opened` is another class's iterator, which has begun the epoch."""
        bookmark = self._bookmark = None if opened is not None else history_of(loader).bookmark
        saved = bookmark.take(loader) if bookmark else None
        self._begin_counting(loader, None)
        rank = torch_private.world_size_and_rank()[1]
        is_own = saved is not None and saved.identity.rank == rank and saved.identity.num_workers == 0
        self._options, self._batches_per_state = options, vars(loader).get("snapshot_every_n_steps") or 1
        if bookmark:
            if saved and is_own and saved.dataset_state and (saved.is_over or not saved.identity.is_stream):
                with bookmark.stream_starts.loading_into(loader.dataset):
                    dataset_state.load_into_dataset(loader.dataset, saved.dataset_state)
            bookmark.stream_starts.put_back()

        def reopen() -> Iterator[Any]:
            if opened is not None:
                vars(self).update(vars(opened))
                return iter(opened._next_index, _NEVER)
            torch_private.InProcessIterator.__init__(self, loader)
            return cast(Iterator[Any], self._sampler_iter)

        def chain(indices: Iterator[Any]) -> tuple[Iterator[Any], SamplerReader]:
            self._spec = fetch_spec_of(self, options)
            return self._chain(indices, history_of(loader))

        kept, self._sampler = bookmark.reader(saved, reopen, chain) if bookmark else chain(reopen())
        self._profile_name = f"enumerate(DataLoader)#{torch_private.InProcessIterator.__name__}.__next__"
        observer = Observer(history_of(loader), options)
        self._reporter = Reporter(loader, self._spec, options, observer, None, int(self._base_seed))
        self._bad_samples = BadSamples(self._spec, options, self._reporter)
        self._progress = self._page.own_progress()
        self._reporter.history.epoch += 1
        self._make_fetcher()
        if bookmark:
            self._epoch = self._new_epoch(bookmark, kept, saved, is_own)
            if saved:
                self._epoch.resume(saved, is_own)
                self._num_yielded = self._epoch.handed_over
            while bookmark.findings:
                self._reporter.record(bookmark.findings.pop(0), BatchContext(None), "warned", resumes.GOES_ON)
            bookmark.follow(loader, self._epoch, saved)
        self._counters.after_waiting(self._page, 0)

    def __del__(self) -> None:
        if page := vars(self).get("_page"):
            page.drop()

    @abc.abstractmethod
    def _make_fetcher(self) -> None: ...

    @abc.abstractmethod
    def _new_epoch(
        self, bookmark: Bookmark, kept: Iterator[Any], saved: Saved | None, is_own: bool
    ) -> InProcessEpoch: ...

    @abc.abstractmethod
    def _fetch(self, number: int, index: Any) -> Any: ...

    @abc.abstractmethod
    def _context_of(self, index: Any) -> BatchContext:
        """Of the batch that has just been fetched."""

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._reporter.history.epoch += 1
        self._sampler = self._chain(self._sampler_iter, self._reporter.history)[1]

    def _chain(self, indices: Iterator[Any], history: LoaderHistory) -> tuple[Iterator[Any], SamplerReader]:
        kept = without_excluded(indices, history, self._spec)
        return kept, SamplerReader(kept, 0, _kept, self._spec.keys_in)

    def _next_data(self) -> Any:
        self._reporter.watch_memory(tuple)
        while True:
            try:
                number, index = self._sampler.pull()
                load = functools.partial(self._load, number, index)
                batch = self._epoch.watching(load, index, self._fetcher) if self._epoch else load()
            except (StopIteration, EndOfStream):
                if self._epoch:
                    self._epoch.is_over = True
                self._reporter.observer.on_epoch_end()
                raise StopIteration from None
            except NoSampleLeft:
                continue
            return torch_private.pin(batch, self._pin_memory_device) if self._pin_memory else batch

    def _load(self, number: int, index: Any) -> Any:
        ignore_current_exception()
        fetcher = self._fetcher
        try:
            self._page.show_thread(is_loading=True)
            batch = self._fetch(number, index)
        except EndOfStream:
            raise
        except NoSampleLeft:
            self._bad_samples.account_for(fetcher.failures, self._context_of(index))
            raise
        except Damaged as damaged:
            self._explain(damaged, index)
            raise damaged.error from damaged.error.__cause__
        except Exception as error:
            self._explain(error, index)
            raise
        finally:
            fetcher.forget()
            self._page.show_thread(is_loading=False)
        if fetcher.failures:
            self._bad_samples.account_for(fetcher.failures, self._context_of(index))
        return batch

    def _explain(self, error: BaseException, index: Any) -> None:
        """Add the report to the error, or raise a clearer one."""
        failure, context = (
            describe_failure(error, self._progress.position, self._fetcher),
            self._context_of(index),
        )
        self._bad_samples.report_failed_batch(self._fetcher.failures, context)
        if isinstance(error, Damaged):
            failure, error = checks.retry_given_up(failure, error.reason, False), error.error
        finding = judge_exception(failure, self._num_yielded > 0, lambda cycle: None, lambda: NOT_TRIED)
        # A RecursionError's own chain would print thousands of lines.
        if isinstance(error, NothingLoads | StopIteration) or finding.cause == "retry-recursion":
            raise self._reporter.error_from_worker(failure, finding, context) from None
        text = self._reporter.raised(finding, context)[1]
        if hasattr(error, "add_note"):
            error.add_note(text)
        else:  # Python 3.10
            warn(text)


class MapIterator(InProcessIterator):
    """The in-process iterator of a map-style dataset."""

    _fetcher: MapFetcher

    def _make_fetcher(self) -> None:
        self._generators = self._reporter.history.generators_in(self._spec.roots)
        # Not BaseException: here SystemExit and KeyboardInterrupt are meant for the trainer.
        self._fetcher = MapFetcher(self._spec, self._progress, self._generators, Exception)
        self._referee = OwnReferee(self._reporter)

    def _new_epoch(
        self, bookmark: Bookmark, kept: Iterator[Any], saved: Saved | None, is_own: bool
    ) -> InProcessEpoch:
        epoch = InProcessMapEpoch(
            bookmark,
            self._dataset,
            kept,
            self._sampler,
            self._batches_per_state,
            self._spec.policy != "raise",
        )
        if saved and is_own:
            fetcher = MapFetcher(self._spec, Progress(), self._generators, Exception, checks_retries=False)
            epoch.make_last_batches_again(saved, lambda index: fetcher.fetch(index, {}, None, Referee()))
        return epoch

    def _fetch(self, number: int, index: Any) -> Any:
        self._referee.start_batch(self._sampler, number)
        batch = self._fetcher.fetch(index, None, None, self._referee)
        self._generators.batch_made()
        return batch

    def _context_of(self, index: Any) -> BatchContext:
        return BatchContext(self._spec.keys_in(index) + self._referee.substitutes)


class IterableIterator(InProcessIterator):
    """The in-process iterator of an `IterableDataset`."""

    _fetcher: StreamFetcher

    def _make_fetcher(self) -> None:
        self._fetcher = StreamFetcher(self._spec, self._progress, torch_private.items_of(self))

    def _new_epoch(
        self, bookmark: Bookmark, kept: Iterator[Any], saved: Saved | None, is_own: bool
    ) -> InProcessEpoch:
        def reopen(pickled: bytes | None) -> StreamFetcher:
            if pickled is None:
                return StreamFetcher(self._spec, self._progress, iter(self._dataset))
            with bookmark.stream_starts.loading_into(self._dataset):
                dataset_state.load_into_dataset(self._dataset, pickled)
            dataset_state.load_into_iterator(items := iter(self._dataset), pickled)
            return StreamFetcher(self._spec, self._progress, items)

        epoch = InProcessStreamEpoch(bookmark, self._dataset, kept, self._sampler, self._batches_per_state)
        epoch.fetcher = self._fetcher
        if saved and not epoch.find_place(saved, is_own, reopen, next(iter(self._index_sampler))):
            if self._options.on_stream_loss != "continue":
                lost = resumes.stream_not_reached([resumes.READ_AGAIN_IN_VAIN], was_too_slow=False)
                raise self._reporter.worker_error(lost, BatchContext(None))
            bookmark.findings.append(resumes.stream_begins_again())
            epoch.fetcher, saved.handed_over = reopen(None), 0
        self._fetcher = epoch.fetcher
        return epoch

    def _fetch(self, number: int, index: Any) -> Any:
        return self._fetcher.fetch(index)

    def _context_of(self, index: Any) -> BatchContext:
        return BatchContext(None)


def in_process_iterator(loader: Any, options: Options, opened: Any = None) -> InProcessIterator:
    kinds: dict[type, type[InProcessIterator]] = {MapSpec: MapIterator, IterableSpec: IterableIterator}
    return kinds[spec_class(loader)](loader, options, opened)


def _kept(index: Any) -> Any:
    """A sampler may reuse its list."""
    return index.copy() if type(index) is list else index
