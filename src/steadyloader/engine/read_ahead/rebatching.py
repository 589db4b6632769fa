"""Make batches anew of keys that were drawn before the loop changed the batch size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler


def rebatched(sampler: BatchSampler, old_size: int, keys: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    """Yield what the sampler's iterator, `rest`, would have given if it had not given those keys yet.

    Whether a new size takes effect at once depends on torch's version and on `drop_last`. So one of torch's
    own makes the batches, after it has been started at the old size.
    """
    all_keys = itertools.chain(range(old_size), keys, _one_by_one(sampler, rest))
    stand_in = BatchSampler(all_keys, old_size, sampler.drop_last)
    batches = iter(stand_in)
    next(batches)
    while True:
        stand_in.batch_size = sampler.batch_size
        if (batch := next(batches, None)) is None:
            return
        yield batch


def _one_by_one(sampler: BatchSampler, rest: Iterator[Any]) -> Iterator[Any]:
    while True:
        size, sampler.batch_size = sampler.batch_size, 1
        try:
            batch = next(rest, None)
        finally:
            sampler.batch_size = size
        if batch is None:
            return
        yield from batch
