"""Serve Accelerate's `skip_first_batches` from a checkpoint's place, if that is where it skips to.

It makes a new loader around the same sampler and dataset. If that one is read instead, its place counts as
the prepared loader's, and a resume reads another that is made in the same way.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ... import torch_private
from ..reporting.loader_record import keeps_its_place
from ..resume.checkpointer import checkpointer_of
from ..resume.in_process_restore import restore_at_once
from .loops import is_dispatcher
from .points import Skipping
from .readings import all_prepared, reading_of


def _skipper_in(prepared: Any) -> Any:
    samplers = (prepared.batch_sampler, prepared.sampler)
    return next((each for each in samplers if type(each).__name__ == "SkipBatchSampler"), None)


def source_of(prepared: Any) -> Any:
    """Return the loader from which `skip_first_batches` has made this one, if it has."""
    if "_is_accelerate_prepared" in vars(prepared):
        return None
    skipper = _skipper_in(prepared)
    for other in all_prepared():
        if "_is_accelerate_prepared" not in vars(other) or not keeps_its_place(other.base_dataloader):
            continue
        if skipper is None:
            is_its_source = (
                other.dataset is prepared.dataset and other._dataset_kind == torch_private.STREAM_KIND
            )
        else:
            is_its_source = (
                skipper.batch_sampler is other.batch_sampler or skipper.batch_sampler is other.sampler
            )
        if is_its_source and other.collate_fn is prepared.collate_fn:
            return other
    return None


def batches_of(iterate: Callable[[Any], Iterator[Any]], skipping: Any, source: Any) -> Iterator[Any]:
    """Give the batches of a loader that skips. `iterate` is Accelerate's own `__iter__`."""
    reading, skipper = reading_of(source), _skipper_in(skipping)
    assert reading is not None
    loaded, count = reading.loaded, (skipping if skipper is None else skipper).skip_batches
    if loaded and not count and not loaded.skips_across_epochs:
        loaded = loaded.as_an_epochs_end() or loaded
    is_served = loaded is not None and loaded.is_reached_by_skipping(count)
    if is_dispatcher(skipping) and count:  # whose ranks skip together
        is_served = all(sys.modules["accelerate.utils"].gather_object([is_served]))

    if loaded and is_served and not count and loaded.point.skipping:  # the script does so in every epoch
        source.base_dataloader.load_state_dict(loaded.point.note.write())
        restore_at_once(source.base_dataloader)
        reading.load(None)
        is_served = False
    if not is_served:
        reading.warn_of_another_count(count)
        reading.load(None)
        yield from reading.follow(skipping, iterate(skipping), None, Skipping(count, source.iteration))
        return

    assert loaded is not None
    point, reader, how = loaded.point, source, None
    if point.is_over and count and not loaded.skips_across_epochs:
        loaded.before_resuming()
        return
    if point.skipping and not point.is_over:
        how = point.skipping
        # A stream's state is from beneath the skipping, and a sampler's from above.
        reader = sys.modules["accelerate"].skip_first_batches(source, 0 if skipper is None else how.batches)
    reader.iteration = point.iteration
    checkpointer_of(reader.base_dataloader).may_read_again = True
    yield from reading.going_on(reader, iterate(reader), loaded, how)
