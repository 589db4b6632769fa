"""The iterator that stands in for torch's multi-process one.

It offers what torch and the frameworks expect of that class, and leaves all the work to a `Supervisor`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from multiprocessing import util
from typing import Any

from ... import torch_private
from ...diagnosis import advisories, resumes
from ...options import Options
from ...spawning.modes import Modes
from ...spawning.worker_pickling import PicklingFailed
from ...system.signal_handlers import suppress_faults
from ...transport.unpacking import pack_index, unpack_index
from ..excluding import without_excluded
from ..fetch_spec import can_recycle, fetch_spec_of
from ..loader_history import history_of
from ..observer import BatchContext, Observer
from ..protocol import KnownFaults, WorkerConfig
from ..recovery.reporter import Reporter
from ..resume import with_workers
from ..resume.bookmark import Bookmark, PlaceNotReached
from ..resume.saved import Saved
from ..state.dataset_changes import DatasetChanges
from ..state.generators import Generators
from ..worker.seeding import with_sharding
from .pinning import PinThread
from .sampler_reader import SamplerReader
from .scheduler import Scheduler
from .supervisor import Beginning, Supervisor
from .torch_iterator import TorchIterator

_open_iterators: weakref.WeakSet[MultiProcessIterator] = weakref.WeakSet()


@functools.cache
def _close_at_exit(pid: int) -> None:
    # Unlike atexit, this also runs when the trainer is itself a multiprocessing child. It comes before
    # multiprocessing's own clean-up, which would wait for ever on a worker that ignores SIGTERM.
    util.Finalize(None, _close_all, exitpriority=50)


def _close_all() -> None:
    for iterator in list(_open_iterators):
        iterator._shutdown_workers()


class MultiProcessIterator(TorchIterator, torch_private.WorkerIterator):
    """The iterator of a loader with workers.

    It subclasses torch's for the sake of `isinstance`, and of torch's code uses only the base iterator's.
    """

    is_autoscaled = False
    _owner = 0
    """The process that started the workers."""

    def __init__(self, loader: Any, options: Options, context: Any, observer: Observer | None = None) -> None:
        self._bookmark = history_of(loader).bookmark
        self._resuming = self._bookmark.take(loader, self.is_autoscaled) if self._bookmark else None
        with self._bookmark.building(self._resuming) if self._bookmark else contextlib.nullcontext():
            torch_private.init_base_iterator(self, loader)
        if saved := self._resuming:
            self._base_seed = with_workers.seed_for(saved, int(self._base_seed), self._rank)
            self._shared_seed = saved.shared_seed if saved.workers else self._shared_seed
            if saved.is_over and not saved.workers:
                self._resuming = None
        self._start(loader, options, context, observer)

    def _start(self, loader: Any, options: Options, context: Any, observer: Observer | None) -> None:
        self._profile_name = f"enumerate(DataLoader)#{torch_private.WorkerIterator.__name__}.__next__"
        self._prefetch_factor = loader.prefetch_factor
        self._in_order = getattr(loader, "in_order", True)
        if self._prefetch_factor is None or self._prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter")
        self._worker_init_fn = with_sharding(
            loader.worker_init_fn, self._dataset, self._world_size, self._rank
        )
        self._options, self._context = options, context
        self._begin_counting(loader, context.get_start_method(), self.is_autoscaled)
        try:
            self._start_workers(loader, observer)
            self._reset(loader, first_iter=True)
        except BaseException:
            self._shutdown_workers()
            raise

    def _start_workers(self, loader: Any, observer: Observer | None = None) -> None:
        options, history = self._options, history_of(loader)
        observer = observer or Observer(history, options)
        spec = self._spec = fetch_spec_of(self, options, in_step_with_ranks=observer.is_training)
        assert self._prefetch_factor is not None
        history.known = history.known or KnownFaults()
        config = WorkerConfig(
            spec,
            self._worker_init_fn,
            self._num_workers,
            self._prefetch_factor,
            int(self._base_seed),
            self._shared_seed,
            Modes.current(),
            max_memory=options.max_worker_memory if can_recycle(self._dataset) else None,
            compare_generators=self._num_workers > 1 and "duplicate-rng" not in history.warned_of,
            finalises_dataset=torch_private.workers_finalise_dataset(loader),
            is_persistent=self._persistent_workers,
            is_training=observer.is_training,
            standby_interval=options.max_recovery_time / 4 if options.stream_standby else None,
            known=history.known,
            generators=self._generators_for_forks(loader),
            watches_for_swallowed_errors=options.clean_start and observer.is_training and history.epoch < 0,
            **self._state_settings(loader),
        )
        self._config = self._configured(config, options)
        method = self._context.get_start_method()
        self.reporter = Reporter(loader, spec, options, observer, method, config.base_seed)
        self._supervisor = self._new_supervisor(loader)
        self._supervisor.pool.show_in(self._page)
        self._changes: DatasetChanges | None = None
        if self._persistent_workers and observer.is_training:
            with suppress_faults():  # such as another thread changing a container under the walk
                self._changes = DatasetChanges(spec.roots | {"worker_init_fn": self._worker_init_fn})
        self._owner = os.getpid()
        _close_at_exit(self._owner)
        _open_iterators.add(self)
        if not self._is_resuming:
            self._start_eagerly()

    def _generators_for_forks(self, loader: Any) -> Generators | None:
        if self._context.get_start_method() != "fork":
            return None
        generators = history_of(loader).generators_in(self._spec.roots)
        if not (generators.is_costly_to_find and generators.can_be_forked):
            return None
        generators.capture()  # once here, and not in each worker
        return generators

    def _configured(self, config: WorkerConfig, options: Options) -> WorkerConfig:
        return config

    def _new_supervisor(self, loader: Any) -> Supervisor:
        scheduler = Scheduler(self._num_workers, self._config.prefetch, self._in_order)
        self._longest_window = scheduler.window
        self._counters.workers = self._num_workers
        return Supervisor(self._config, self._context, self._options, self.reporter, scheduler)

    def _start_eagerly(self) -> None:
        try:
            self._supervisor.start_workers()
        except PicklingFailed as obstacle:
            raise self.reporter.error_at_start(obstacle) from None
        self._start_pinning()

    @property
    def _is_resuming(self) -> bool:
        return self._resuming is not None

    def _state_settings(self, loader: Any) -> dict[str, Any]:
        if self._bookmark is None:
            return {}
        default = 1 if self._spec.loads_by_index else None
        every = vars(loader).get("snapshot_every_n_steps") or default
        return {
            "batches_per_state": every,
            "takes_cheap_states": "snapshot_every_n_steps" not in vars(loader),
        }

    def _start_pinning(self) -> None:
        if self._pin_memory:  # only now: asking for the device starts CUDA, which no later fork can use
            self._supervisor.pool.start_pinning(PinThread(self._pin_memory_device))

    @property
    def _shutdown(self) -> bool:
        return not self._owner or self._supervisor.is_closed

    @_shutdown.setter
    def _shutdown(self, value: bool) -> None:
        self._supervisor.is_closed = value

    @property
    def _workers(self) -> list[Any]:  # type: ignore[override]
        return self._supervisor.pool.processes

    @property
    def _pin_memory_thread(self) -> threading.Thread:  # type: ignore[override]
        pin_thread = self._supervisor.pool.pin_thread
        if pin_thread is None or pin_thread.thread is None:
            raise AttributeError("_pin_memory_thread")
        return pin_thread.thread

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._begin_counting(loader, self._context.get_start_method(), self.is_autoscaled)
            self._supervisor.pool.show_in(self._page)
        if self._owner != os.getpid():  # a forked copy of a loader with persistent workers
            self._start_workers(loader)
        elif not first_iter:
            self._warn_of_changes()
        is_resuming, saved = self._is_resuming, self._resuming
        try:
            self._supervisor.start_epoch(lambda: self._begin(loader, first_iter), self._timeout)
        finally:
            self._counters.after_waiting(self._page, 0)
        self._resuming = None
        if is_resuming:
            self._start_pinning()
        if self._bookmark:
            self._after_beginning(loader, self._bookmark, saved)

    def _warn_of_changes(self) -> None:
        changes = []
        if self._changes and self._changes.is_due and self._supervisor.pool.serving:
            with suppress_faults():
                changes = self._changes.find()
        if changes:
            self._changes = None
            self.reporter.warn_once(advisories.stale_dataset(changes))

    def _reopen(self, loader: Any, first_iter: bool) -> Iterator[Any]:
        torch_private.BaseIterator._reset(self, loader, first_iter)
        indices: Iterator[Any] = self._sampler_iter
        return indices

    def _chain(self, indices: Iterator[Any]) -> tuple[Iterator[Any], SamplerReader]:
        kept, keys_in = self._without_excluded(indices), self._spec.keys_in
        return kept, SamplerReader(
            self._watched(kept), self._longest_window, pack_index, lambda index: keys_in(unpack_index(index))
        )

    def _watched(self, indices: Iterator[Any]) -> Iterator[Any]:
        return indices

    def _without_excluded(self, indices: Iterator[Any]) -> Iterator[Any]:
        return without_excluded(indices, self.reporter.history, self._spec)

    def _begin(self, loader: Any, first_iter: bool) -> Beginning:
        reopen, saved = functools.partial(self._reopen, loader, first_iter), self._resuming
        if self._bookmark is None:
            return Beginning(self._chain(reopen())[1], self._shared_seed)
        if not first_iter:
            self._bookmark.before_an_epoch()
        kept, reader = self._bookmark.reader(saved, reopen, self._chain)
        self._epoch = with_workers.WorkersEpoch(self._supervisor, self._config, kept, reader)
        return Beginning(
            reader,
            self._shared_seed,
            with_workers.place_of(saved, reader, self._supervisor.scheduler) if saved else None,
        )

    def _after_beginning(self, loader: Any, bookmark: Bookmark, saved: Saved | None) -> None:
        is_within_a_stream = saved and saved.identity.is_stream and saved.workers and not saved.is_over
        if is_within_a_stream and bookmark.may_read_again and self._supervisor.discard_failures():
            raise PlaceNotReached
        while bookmark.findings:
            self.reporter.record(bookmark.findings.pop(0), BatchContext(None), "warned", resumes.GOES_ON)
        if saved and not saved.is_over:
            if saved.identity.is_stream and not saved.workers:  # nothing but their count is of use
                deque(itertools.islice(self, saved.handed_over), maxlen=0)
            self._num_yielded = saved.handed_over
        bookmark.follow(loader, self._epoch, saved)

    def _next_data(self) -> Any:
        if self._owner != os.getpid():
            raise RuntimeError("this DataLoader iterator belongs to the process that forked this one")
        return self._supervisor.next_batch(self._timeout)

    def _shutdown_workers(self) -> None:
        """Repeatable, and does nothing in a process that merely inherited this object."""
        if not self._shutdown and self._owner == os.getpid():  # `os` may be gone at exit
            self._supervisor.close()
            self._page.drop()

    def __del__(self) -> None:
        self._shutdown_workers()
