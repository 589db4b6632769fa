"""Which samples a scan of one loader reads, and in what batches.

torch's own samplers are not run, since their keys are known. Another may be endless, drop keys or map them.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import data

from ....dataset import samplers
from ....dataset.indices import size_of
from ...inject.peers import Share

_OPENING = 8
"""So many batches from all over the dataset come first, so that a damaged start is not taken for the whole.
"""
_COUNTED_BY = {
    "torch.SequentialSampler": "data_source",
    "torch.RandomSampler": "data_source",
    "torch.WeightedRandomSampler": "weights",
    "torch.DistributedSampler": "dataset",
    "accelerate.SeedableRandomSampler": "data_source",
}
"""Samplers whose keys are the positions in one of their attributes."""
_PASS_BATCHES_ON = (
    "accelerate.BatchSamplerShard",
    "accelerate.SkipBatchSampler",
    "lightning._IndexBatchSamplerWrapper",
    "pytorch_lightning._IndexBatchSamplerWrapper",
)


class Batch(NamedTuple):
    """Some keys that a scan loads together."""

    keys: list[Any]
    added: int
    """How much it adds to the count of samples read."""
    is_real: bool = True
    """Whether the loader could make one like it."""


@dataclass(frozen=True)
class Plan:
    """Which of a loader's samples a scan reads, and in which batches."""

    total: int | None
    """The number of samples in all the shares together."""
    batches: Iterable[Batch] | None
    """The batches, which can be read once; None for a stream."""
    scope: Hashable
    """A key that is equal for plans that read the same samples of one dataset."""
    share: Share
    may_not_end: bool = False
    mixes: bool | None = False
    """Whether any samples may meet in a batch. None: they may, unless the sampler proves to sort them."""
    lists: Iterable[Batch] = ()
    """Lists of the real size, for a dataset that takes a list of keys.

    They are read once each key has been read alone.
    """


def plan_for(loader: Any, share: Share) -> Plan:
    size = size_of(loader.dataset)
    if isinstance(loader.dataset, data.IterableDataset):
        return Plan(size, None, "all", Share(), may_not_end=True)
    layers = list(samplers.layers(loader._index_sampler))
    outermost = next((layer for layer in layers if _kind(layer) not in _PASS_BATCHES_ON), None)
    batcher = outermost if type(outermost) is data.BatchSampler else None
    is_batched, shuffles = loader.batch_sampler is not None, samplers.shuffles(loader._index_sampler)
    batch_size, drops = (1, False) if batcher is None else (batcher.batch_size, batcher.drop_last)
    keys = _known_keys(batcher.sampler if batcher is not None else None if is_batched else outermost)

    if keys is None:
        if not is_batched:
            return _plan_for_single_keys(loader.sampler, size, share)
        batches = _own_batches(map(list, loader.batch_sampler), size, share)
        return Plan(size, batches, id(layers[-1]), share, True, mixes=None if shuffles else False)

    scope = "all" if isinstance(keys, range) and keys == range(size or 0) else id(keys)
    mixes = batch_size > 1 and (share.parts > 1 or shuffles)
    batches = _grouped(keys, batch_size, mixes, drops, share)
    if is_batched or batcher is None:
        return Plan(len(keys), batches, scope, share, mixes=mixes)
    alone = (Batch([one.keys], 1) for one in _grouped(keys, 1, False, False, share))
    lists = _as_lists(batches, keys, batch_size, mixes)
    return Plan(len(keys), alone, (scope, "lists"), share, lists=lists)


def _plan_for_single_keys(sampler: Any, size: int | None, share: Share) -> Plan:
    keys = iter(sampler)
    opening = list(itertools.islice(keys, 1))
    keys = itertools.chain(opening, keys)
    if opening and type(opening[0]) is list:  # which the dataset may need whole, as it would a triplet
        return Plan(size, _own_lists(keys, size or 0), id(sampler), Share(), True)
    return Plan(size, _own_batches(([key] for key in keys), size, share), id(sampler), share, True)


def _as_lists(batches: Iterator[Batch], keys: Sequence[Any], size: int, mixes: bool) -> Iterator[Batch]:
    for batch in batches:
        if batch.added and (batch.is_real or mixes):  # in another epoch, the last keys are in a full list
            filling = [keys[place] for place in range(min(size, len(keys)) - len(batch.keys))] * mixes
            yield Batch([batch.keys + filling], batch.added)


def _own_lists(lists: Iterator[list[Any]], size: int) -> Iterator[Batch]:
    """Yield each of the sampler's lists of keys as a batch.

    A list may be one key or many, so the count is of lists or of distinct members, whichever is more.
    """
    seen, members, count = bytearray(size), 0, 0
    for number, keys in enumerate(lists, 1):
        for key in keys:
            if not _is_position(key, size):
                members += 1
            elif not seen[key]:
                seen[key], members = 1, members + 1
        yield Batch([keys], max(number, members) - count)
        count = max(number, members)


def _kind(sampler: Any) -> str:
    """Return the package and name of a sampler's class. A subclass has another, since it may do anything."""
    return f"{type(sampler).__module__.partition('.')[0]}.{type(sampler).__name__}"


def _known_keys(sampler: Any) -> Any:
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if attribute := _COUNTED_BY.get(_kind(sampler)):
        return range(len(getattr(sampler, attribute)))
    return sampler if type(sampler) in (list, tuple, range) else None


def _is_position(key: Any, size: int) -> bool:
    if isinstance(key, torch.Tensor) and not key.dim():
        key = key.item()
    return (type(key) is int or isinstance(key, numbers.Integral)) and 0 <= int(key) < size


def _own_batches(batches: Iterator[list[Any]], size: int | None, share: Share) -> Iterator[Batch]:
    """Yield a pass of the sampler; then, if its keys are positions, those that it left out.

    Such keys, and one that had a batch to itself, are put beside an earlier key, as another pass might.
    """
    size, are_positions = size or 0, bool(size)
    seen, given, largest, earlier = bytearray(size), 0, 1, list[Any]()
    for keys in batches:
        are_positions = are_positions and all(_is_position(key, size) for key in keys)
        if not are_positions:
            yield Batch(keys, len(keys))
            continue
        new = {int(key) for key in keys if not seen[key]}
        for key in new:
            seen[key] = 1
        if new:
            yield Batch(keys, sum(key % share.parts == share.part for key in new))
            if len(keys) == 1 < largest:
                yield Batch(earlier + keys, 0, is_real=False)
            earlier = keys[-1:]
        given, largest = given + (len(keys) or 1), max(largest, len(keys))
        if given > 2 * size:
            break
    kind = type(earlier[0]) if earlier else int
    make_key: Any = torch.tensor if kind is torch.Tensor else kind
    left_out = (key for key in range(share.part, size * are_positions, share.parts) if not seen[key])
    for keys in _chunks(map(make_key, left_out), max(largest - 1, 1)):
        yield Batch(earlier * (largest > 1) + keys, len(keys), is_real=False)
        earlier = keys[-1:]


def _chunks(keys: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while chunk := list(itertools.islice(keys, size)):
        yield chunk


def _grouped(keys: Sequence[Any], size: int, mixed: bool, drops: bool, share: Share) -> Iterator[Batch]:
    """Yield this share of the keys in batches, in constant memory."""
    total, stride = len(keys), 1
    if mixed and total:  # so that a stretch of odd samples meets the usual ones
        stride = next(n for n in itertools.count(int(total * 0.618) or 1) if math.gcd(n, total) == 1)
    own = range(share.part, math.ceil(total / size), share.parts)
    opening = dict.fromkeys(own[len(own) * step // _OPENING] for step in range(_OPENING)) if own else {}
    for number in itertools.chain(opening, (number for number in own if number not in opening)):
        start, end = number * size, min((number + 1) * size, total)
        group = [keys[place % total] for place in range(start * stride, end * stride, stride)]
        yield Batch(group, len(group), is_real=len(group) == size or not drops)
        if mixed and len(group) == 1 < total:  # an odd sample would pass in a batch of its own
            yield Batch([keys[0], *group], 0, is_real=False)
