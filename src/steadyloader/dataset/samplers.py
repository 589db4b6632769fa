"""What can be told about a sampler without running it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, SequentialSampler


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
