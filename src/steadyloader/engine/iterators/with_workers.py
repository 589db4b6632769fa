"""The iterator that stands in for torch's multi-process one.

It offers what torch and the frameworks expect of that class. For the work, it gives a `Supervisor` a backend
and its policies.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import util
from typing import Any

from ... import torch_private
from ...forensics.stalls import WaitHistory
from ...options import Options
from ...spawning.modes import Modes
from ...spawning.worker_pickling import PicklingFailed
from ...transport.unpacking import pack_index, unpack_index
from ..backends.this_system import new_backend
from ..core.policies import EpochStart, Listener
from ..core.supervisor import Supervisor
from ..faults.handler import FaultHandler
from ..fetch_spec import FetchSpec, can_recycle, fetch_spec_of
from ..protocol import KnownFaults, WorkerConfig
from ..recipes.origins import FromWorkers
from ..recipes.trail import Trail, wants_recipes
from ..reporting.loader_record import record_of
from ..reporting.observer import Observer, ObserverFeed
from ..reporting.reporter import Reporter
from ..sampling.excluding import excluder_for
from ..sampling.index_stream import IndexStream
from ..state.generators import Generators, GeneratorSearch
from ..watchers import epoch_start
from ..watchers.duplicate_generators import Duplicates
from ..watchers.stale_dataset import StaleDataset
from ..worker.seeding import with_sharding
from .base import TorchIterator
from .policies import Epochs, FixedPool, NewEpoch, Pool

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

    _owner = 0
    """The process that started the workers."""

    def __init__(
        self,
        loader: Any,
        options: Options,
        context: Any,
        observer: Observer | None = None,
        epochs: Epochs | None = None,
        new_pool: Callable[[Any, Options], Pool] = FixedPool,
    ) -> None:
        self._options, self._context, self._new_pool = options, context, new_pool
        self._epochs = epochs or Epochs()
        self._checkpointer = self._epochs.checkpointer
        self._pool = new_pool(loader, options)
        self._epochs.construct(self, loader, self._pool.is_autoscaled)

        self._profile_name = f"enumerate(DataLoader)#{torch_private.WorkerIterator.__name__}.__next__"
        self._prefetch_factor = loader.prefetch_factor
        self._in_order = getattr(loader, "in_order", True)
        if self._prefetch_factor is None or self._prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter")
        self._worker_init_fn = with_sharding(
            loader.worker_init_fn, self._dataset, self._world_size, self._rank
        )
        self._begin_counting(loader, context.get_start_method(), self._pool.is_autoscaled)
        try:
            self._assemble(loader, observer or Observer(record_of(loader), options))
            self._reset(loader, first_iter=True)
        except BaseException:
            self._shutdown_workers()
            raise

    # Putting the engine together

    def _assemble(self, loader: Any, observer: Observer) -> None:
        options, pool, loader_record = self._options, self._pool, record_of(loader)
        config = self._config = pool.configured(
            self._epochs.configured(self._config_for(loader, observer), loader)
        )
        method = self._context.get_start_method()
        self.reporter = Reporter(loader, config.spec, options, observer, method, config.base_seed)

        backend = self._backend = new_backend(
            config, self._context, options, loader_record.memory(WaitHistory)
        )
        backend.pool.show_in(self._page)
        schedule = pool.new_schedule(config, self._in_order, backend)
        self._counters.workers = len(schedule.open)
        probes = backend.probes()
        faults = FaultHandler(
            config, options, schedule, self.reporter, probes, self._checkpointer, pool.has_scaled_up
        )
        listeners: list[Listener] = [ObserverFeed(observer, config.spec), *self._epochs.listeners]
        listeners += loader_record.listeners
        if pool.scaling:
            listeners.append(pool.scaling)
        if observer.is_training:
            origin = FromWorkers(config.spec, wants_recipes(options))
            workers = {"workers": int(config.num_workers), "base_seed": config.base_seed}
            self._trail = Trail(loader, config.spec, options, origin, **workers)
            listeners.append(self._trail)
        self._supervisor = Supervisor(
            schedule, backend, faults, pool.scaling, listeners, config.is_persistent, pool.read_ahead
        )

        self._stale_dataset = None
        if config.is_persistent and observer.is_training:
            self._stale_dataset = StaleDataset(config.users_objects, self.reporter)
        self._owner = os.getpid()
        _close_at_exit(self._owner)
        _open_iterators.add(self)

    def _config_for(self, loader: Any, observer: Observer) -> WorkerConfig:
        options, loader_record = self._options, record_of(loader)
        spec = fetch_spec_of(self, options, in_step_with_ranks=observer.is_training)
        assert self._prefetch_factor is not None
        return WorkerConfig(
            spec,
            self._worker_init_fn,
            self._num_workers,
            self._prefetch_factor,
            int(self._base_seed),
            self._shared_seed,
            Modes.current(),
            max_memory=options.max_worker_memory if can_recycle(self._dataset) else None,
            compare_generators=self._num_workers > 1 and not loader_record.memory(Duplicates).are_found,
            finalises_dataset=torch_private.workers_finalise_dataset(loader),
            is_persistent=self._persistent_workers,
            is_training=observer.is_training,
            standby_interval=options.max_recovery_time / 4 if options.stream_standby else None,
            takes_full_fingerprints=options.record and observer.is_training,
            known=loader_record.memory(KnownFaults),
            generators=self._generators_for_forks(loader, spec),
            watches_for_swallowed_errors=options.clean_start
            and observer.is_training
            and loader_record.epoch < 0,
        )

    def _generators_for_forks(self, loader: Any, spec: FetchSpec) -> Generators | None:
        """Search for the dataset's generators once here, if the workers can inherit them."""
        if self._context.get_start_method() != "fork":
            return None
        generators = record_of(loader).memory(GeneratorSearch).for_an_epoch(spec.roots)
        if not generators.can_be_forked:
            return None
        generators.capture()
        return generators

    # An epoch

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._prepare_for_a_later_epoch(loader)
        reopen = functools.partial(self._reopen, loader, first_iter)
        epoch = NewEpoch(
            loader, self, first_iter, self._supervisor, self._config, self.reporter, reopen, self._stream_of
        )
        try:
            # As in torch, workers are forked before the sampler runs, which may change the dataset.
            if not (self._epochs.is_resuming or self._pool.samples_first):
                self._supervisor.start_workers()
            self._supervisor.start_epoch(functools.partial(self._begin, epoch), self._timeout)
        except PicklingFailed as obstacle:
            raise self.reporter.error_at_start(obstacle) from None
        finally:
            self._counters.after_waiting(self._page, 0)
        if self._trail:
            self._trail.start_epoch(loader, self._supervisor.schedule.epoch, self.reporter.shared_seed)
        # Only now, since asking for the device starts CUDA, which no later fork can use.
        if self._pin_memory:
            self._backend.pool.start_pinning(self._pin_memory_device)
        self._epochs.after_beginning(epoch)
        epoch_start.look(loader, self.reporter)

    def _prepare_for_a_later_epoch(self, loader: Any) -> None:
        self._begin_counting(loader, self._context.get_start_method(), self._pool.is_autoscaled)
        if self._owner != os.getpid():  # a forked copy of a loader with persistent workers
            self._pool = self._new_pool(loader, self._options)
            self._assemble(loader, Observer(record_of(loader), self._options))
            return
        self._backend.pool.show_in(self._page)
        if self._stale_dataset and self._backend.serving:
            self._stale_dataset.look()

    def _begin(self, epoch: NewEpoch) -> EpochStart:
        start = self._epochs.begin(epoch)
        assert isinstance(start.indices, IndexStream)
        start.indices.watchers += self._pool.index_watchers()
        self.reporter.loader_record.epoch += 1
        return start

    def _reopen(self, loader: Any, first_iter: bool) -> Iterator[Any]:
        torch_private.BaseIterator._reset(self, loader, first_iter)
        indices: Iterator[Any] = self._sampler_iter
        return indices

    def _stream_of(self, indices: Iterator[Any]) -> IndexStream:
        spec = self._config.spec
        return IndexStream(
            indices,
            freeze=pack_index,
            keys_of=lambda index: spec.keys_in(unpack_index(index)),
            window=self._pool.longest_window,
            excluder=excluder_for(self.reporter.loader_record, spec),
            is_batched=spec.auto_collation,
        )

    def _next_data(self) -> Any:
        if self._owner != os.getpid():
            raise RuntimeError("this DataLoader iterator belongs to the process that forked this one")
        return self._supervisor.next_batch(self._timeout)

    # What torch's iterator has, and frameworks use

    @property
    def _shutdown(self) -> bool:
        return not self._owner or self._supervisor.is_closed

    @_shutdown.setter
    def _shutdown(self, value: bool) -> None:
        self._supervisor.is_closed = value

    @property
    def _workers(self) -> list[Any]:  # type: ignore[override]
        return self._backend.pool.processes

    @property
    def _pin_memory_thread(self) -> threading.Thread:  # type: ignore[override]
        if thread := self._backend.pool.pinning_thread:
            return thread
        raise AttributeError("_pin_memory_thread")

    def _shutdown_workers(self) -> None:
        """Stop the workers if they run. It does nothing in a process that merely inherited this object."""
        if not self._shutdown and self._owner == os.getpid():  # `os` may be gone at exit
            self._supervisor.close()
            self._page.drop()

    def __del__(self) -> None:
        if self._trail:
            self._trail.on_drop()
        self._shutdown_workers()
