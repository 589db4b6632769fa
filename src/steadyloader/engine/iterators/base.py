"""`__next__` with the loader's counters, and without torch's costly profiler range."""

from __future__ import annotations

import os
import sys
from typing import Any

from ... import torch_private
from ...dataset import indices
from ...forensics.status_page import StatusPage
from ...system.attribution import caller_at
from ..recipes.trail import Trail
from ..reporting.counters import Counters
from ..reporting.loader_record import record_of
from ..resume.checkpointer import Checkpointer


class TorchIterator(torch_private.BaseIterator):
    """The base of both iterators: torch's, with a cheaper `__next__` that is timed."""

    _counters: Counters
    _page: StatusPage
    _checkpointer: Checkpointer | None = None
    """Only if the loader keeps its place."""
    _trail: Trail | None = None
    """Only if the job is training."""

    def _begin_counting(self, loader: Any, start_method: str | None, autoscale: bool = False) -> None:
        loader_record, (world_size, rank) = record_of(loader), torch_private.world_size_and_rank()
        if world_size == 1 and (from_variable := os.environ.get("RANK", "")).isdecimal():
            rank = int(from_variable)
        description = {
            "number": loader_record.number,
            "dataset": type(indices.past_subsets(loader.dataset)).__name__,
            "built_at": loader_record.built_at,
            "role": loader_record.role,
            "rank": rank,
            "world_size": world_size,
            "is_stream": loader._dataset_kind == torch_private.STREAM_KIND,
            "sampler": type(loader.sampler).__name__,
            "start_method": start_method,
            "num_workers": indices.plain(loader.num_workers),
            "prefetch_factor": indices.plain(loader.prefetch_factor),
            "autoscale": autoscale,
            "persistent_workers": bool(loader.persistent_workers),
        }
        self._counters = loader_record.counters
        self._page = self._counters.begin_epoch(loader_record.epoch + 1, description)

    def __next__(self) -> Any:
        counters, page, checkpointer = self._counters, self._page, self._checkpointer
        counters.before_waiting(page)
        try:
            if checkpointer:
                checkpointer.before_next()
            length = self._IterableDataset_len_called
            if length is not None and self._num_yielded >= length:
                # torch's own warns its caller that the stream outruns its length.
                batch = caller_at(sys._getframe(1)).call(super().__next__)
            elif torch_private.is_profiling():
                batch = super().__next__()
            else:
                batch = self._next_data()
                self._num_yielded += 1
        except StopIteration:
            counters.end_epoch(page)
            if self._trail:
                self._trail.on_exhaustion()
            if checkpointer:
                checkpointer.after_next()
            raise
        except BaseException:
            counters.after_waiting(page, 0)
            if self._trail:
                self._trail.on_error()
            if checkpointer:
                checkpointer.after_error()
            raise
        counters.after_waiting(page, 1)
        if checkpointer:
            checkpointer.after_next()
        return batch
