"""What can be told about a sampler without running it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch.utils import data
from torch.utils.data import BatchSampler, SequentialSampler

from .lengths import length_if_only_read

_TORCHS_OWN = (
    BatchSampler,
    SequentialSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_DRAWN_AT_ONCE = 32
"""How many indices a `RandomSampler` with replacement draws at a time."""


def layers(sampler: Any) -> Iterator[Any]:
    """Yield the sampler, and then each one that it wraps, as frameworks do."""
    for _ in range(5):
        if sampler is None:
            return
        yield sampler
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))


def shard_of(sampler: Any) -> int | None:
    """Return which part of the dataset a sampler takes, as torch's, Accelerate's and Megatron's name that."""
    names = ("rank", "process_index", "data_parallel_rank")
    values = (getattr(layer, "__dict__", {}).get(name) for layer in layers(sampler) for name in names)
    return next((value for value in values if type(value) is int), None)


def shuffles(sampler: Any) -> bool:
    """Say whether a sampler may shuffle. The answer is False only when the order is known to be fixed."""
    return not any(
        isinstance(layer, SequentialSampler | range | list | tuple)
        or getattr(layer, "__dict__", {}).get("shuffle") is False
        for layer in layers(sampler)
    )


def has_length(sampler: Any) -> bool:
    """Say whether a sampler has a length, without calling `len()`.

    Some samplers count by iterating, which draws random numbers.
    """
    length = getattr(type(sampler), "__len__", None)
    return has_length(sampler.sampler) if length is BatchSampler.__len__ else length is not None


def is_torchs_own(sampler: Any) -> bool:
    """Say whether a sampler, and each one that it wraps, is one of torch's, unchanged."""
    return all(
        type(layer) in _TORCHS_OWN and type(layer).__iter__.__module__ == type(layer).__module__
        for layer in layers(sampler)
    )


def innermost(sampler: Any) -> Any:
    *_, last = layers(sampler)
    return last


def size_of_order(sampler: Any) -> int | None:
    """Return the length of what one of torch's samplers draws from, or None if asking might change it."""
    attributes = vars(innermost(sampler))
    name = next(name for name in ("data_source", "dataset", "indices", "weights") if name in attributes)
    return length_if_only_read(attributes[name])


def settled_at_the_start(sampler: Any) -> float:
    """Return how many indices one of torch's samplers has settled when it has given its first.

    Drawing those sooner can be seen by nothing, and changed by nothing.
    """
    if type(sampler) is BatchSampler:
        settled = settled_at_the_start(sampler.sampler)
        return settled if settled == math.inf else settled // sampler.batch_size
    if type(sampler) is data.SubsetRandomSampler:  # it looks each index up when it gives it
        return math.inf if type(sampler.indices) in (range, tuple) else 0
    if type(sampler) is not data.RandomSampler:
        return math.inf
    # After one permutation it looks at the dataset's length again, and draws from its generator again.
    size = size_of_order(sampler) or 0
    count = min(size, sampler._num_samples or size)
    if not sampler.replacement:
        return count
    return 0 if sampler.generator is not None else count - count % _DRAWN_AT_ONCE
