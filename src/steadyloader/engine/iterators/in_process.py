"""The iterator for `num_workers=0`: torch's own, with its batches from the inline backend."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, cast

from ... import torch_private
from ...forensics.progress import Progress
from ...options import Options
from ...report.console import warn
from ..backends import inline
from ..core.policies import EpochStart, Listener
from ..core.schedule import Schedule
from ..core.supervisor import Supervisor
from ..faults.inline import InlineFaults
from ..fetch_spec import fetch_spec_of, spec_class
from ..recipes.origins import FromTheTrainer
from ..recipes.trail import Trail, wants_recipes
from ..reporting.loader_record import record_of
from ..reporting.observer import Observer, ObserverFeed
from ..reporting.reporter import Reporter
from ..resume.checkpointer import Checkpointer
from ..resume.in_process import InProcessEpoch
from ..resume.in_process_restore import Restore
from ..sampling.excluding import excluder_for
from ..sampling.index_stream import IndexStream
from ..state.fingerprint import FULL_DETAIL
from ..state.generators import Generators, GeneratorSearch
from ..watchers import epoch_start
from ..worker.stream_fetcher import StreamFetcher
from .base import TorchIterator

_NEVER = object()


class InProcessIterator(TorchIterator, torch_private.InProcessIterator):
    """The iterator of a loader without workers."""

    _epoch: InProcessEpoch | None = None
    """Only if the loader keeps its place."""

    def __init__(
        self, loader: Any, options: Options, checkpointer: Checkpointer | None = None, opened: Any = None
    ) -> None:
        """`opened` is another class's iterator, which has begun the epoch."""
        self._options, self._checkpointer, self._loader_record = options, checkpointer, record_of(loader)
        restore = Restore(checkpointer, loader) if checkpointer else None
        self._begin_counting(loader, None)
        generators = start_states = None
        if wants_recipes(options) and not spec_class(loader).loads_by_index:  # before the stream is opened
            generators = self._generators_in({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
            start_states = (restore and restore.start_states) or generators.capture()
        reopen = functools.partial(self._reopen, loader, opened)
        if restore:
            indices = restore.open_indices(reopen, self._stream_of)
        else:
            indices = self._stream_of(reopen())
        self._torchs_fetcher = self._dataset_fetcher
        self._profile_name = f"enumerate(DataLoader)#{torch_private.InProcessIterator.__name__}.__next__"

        observer = Observer(self._loader_record, options)
        reporter = Reporter(loader, self._spec, options, observer, None, int(self._base_seed))
        progress = self._page.own_progress()
        self._loader_record.epoch += 1
        self.loading = self._new_loading(progress, reporter)
        if restore:
            self._epoch = restore.finish(self._spec, self.loading, indices, progress, options, reporter)
            self._num_yielded = self._epoch.handed_over

        faults = InlineFaults(self._spec, options, reporter, self.loading.context_of)
        if wants_recipes(options) and isinstance(self.loading, inline.MapLoading):
            generators = self.loading.generators
        origin = FromTheTrainer(self._spec, self.loading, generators, start_states)
        origin.position = (self._num_yielded or getattr(opened, "_num_yielded", 0)) * (loader.batch_size or 1)
        if options.record:
            origin.detail = FULL_DETAIL
        self._trail = Trail(loader, self._spec, options, origin)
        recorders = [each for each in (generators and origin, self._epoch) if each]
        backend = inline.InlineBackend(self.loading, faults, self._page, progress, recorders)
        backend.has_made_a_batch = self._num_yielded > 0
        schedule = Schedule([inline.STATE], window=0)
        listeners: list[Listener] = [ObserverFeed(observer, self._spec), self._trail]
        listeners += record_of(loader).listeners
        # As in torch, `next()` after the end asks the sampler again.
        self._supervisor = Supervisor(schedule, backend, faults, listeners=listeners, is_persistent=True)
        self._start_epoch(loader, indices)
        epoch_start.look(loader, reporter)
        self._counters.after_waiting(self._page, 0)

    def _reopen(self, loader: Any, opened: Any) -> Iterator[Any]:
        if opened is not None:
            vars(self).update(vars(opened))
            return iter(opened._next_index, _NEVER)
        torch_private.InProcessIterator.__init__(self, loader)
        return cast(Iterator[Any], self._sampler_iter)

    def _stream_of(self, indices: Iterator[Any]) -> IndexStream:
        spec = self._spec = fetch_spec_of(self, self._options)
        excluder = excluder_for(self._loader_record, spec)
        return IndexStream(indices, _copied, spec.keys_in, excluder=excluder, is_batched=spec.auto_collation)

    def _new_loading(self, progress: Progress, reporter: Reporter) -> inline.Loading:
        spec = self._spec
        if not spec.loads_by_index:
            return inline.StreamLoading(StreamFetcher(spec, progress, torch_private.items_of(self)))
        return inline.MapLoading(spec, progress, self._generators_in(spec.roots), reporter)

    def _generators_in(self, roots: dict[str, Any]) -> Generators:
        return self._loader_record.memory(GeneratorSearch).for_an_epoch(roots)

    def _start_epoch(self, loader: Any, indices: IndexStream) -> None:
        if self._trail:
            self._trail.start_epoch(loader, shared_seed=self._shared_seed)
        self.loading.indices = indices
        self._supervisor.start_epoch(lambda: EpochStart(indices), timeout=0)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._loader_record.epoch += 1
        self._start_epoch(loader, self._stream_of(self._sampler_iter))

    def _next_data(self) -> Any:
        if self._dataset_fetcher is not self._torchs_fetcher:
            if self._loader_record.is_first_warning("fetcher"):
                warn(
                    "a loader has replaced its iterator's fetcher, so it is not protected and keeps no place"
                )
            return torch_private.InProcessIterator._next_data(self)
        try:
            batch = self._supervisor.next_batch(timeout=0)
        except StopIteration:
            if self._epoch:
                self._epoch.is_over = True
            raise
        if self._pin_memory:
            return torch_private.pin(batch, self._pin_memory_device)
        return batch

    def __del__(self) -> None:
        if self._trail:
            self._trail.on_drop()
        if page := vars(self).get("_page"):
            page.drop()


def _copied(index: Any) -> Any:
    """Return an index that is safe from a sampler which reuses its list."""
    return index.copy() if type(index) is list else index
