"""Finish an epoch of torch's `DistributedSampler` with another number of ranks.

Its ranks take turns at one order. After each has had the same number of batches, together they have had a
prefix of that order, so any number of ranks can take turns at the rest.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from ... import torch_private
from ..sampling.index_stream import digest_of_first
from .sampler_tracker import Attributes
from .state_format import LoaderState, Share


def _distributed_sampler(index_sampler: Any) -> Any:
    """Return torch's own sampler, if nothing but torch's batching stands between it and the loader."""
    sampler: Any = index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler
    is_torchs = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    return sampler if is_torchs else None


def share_of(loader: Any) -> Share | None:
    sampler = _distributed_sampler(loader._index_sampler)
    return None if sampler is None else Share(int(sampler.num_replicas), int(sampler.rank))


def ranks_of(state: LoaderState) -> int:
    return state.share.ranks if state.share else state.identity.world_size


def is_divided_anew(state: LoaderState, loader: Any) -> bool:
    """Say whether the ranks that go on from this state divide the order in another way than its own did."""
    own = share_of(loader)
    if own is None:
        return False
    if state.share is None:  # an earlier release's state, or another sampler's
        world_size = torch_private.world_size_and_rank()[0]
        return state.identity.world_size not in (1, own.ranks, world_size)
    if state.share.ranks != own.ranks:
        return True
    if state.identity.rank != torch_private.world_size_and_rank()[1]:
        return bool(state.share.taken_before)  # or else it can skip as many of its own sampler's indices
    return state.share.rank != own.rank


def only_the_epoch(attributes: Attributes) -> Attributes:
    return {path: value for path, value in attributes.items() if path.endswith(".epoch")}


def samples_taken(state: LoaderState, index_sampler: Any) -> int:
    """Count the samples that all of the state's ranks have had. Raises ValueError if that is not known."""
    share = state.share or Share(state.identity.world_size, state.identity.rank)
    theirs = rest_of_the_epoch(index_sampler, share, state.identity.batch_size)
    refusal = f"the loader's state is for {share.ranks} ranks, and others cannot divide the rest of its epoch"
    if digest_of_first(state.sampler.pulled, theirs) != state.sampler.digest:
        raise ValueError(f"{refusal}: this sampler gives another order, so check its seed and shuffle")
    if any(number < state.handed_over for number, _, _ in state.tasks):
        raise ValueError(f"{refusal}: with in_order=False, its ranks have not had the same batches")
    return share.taken_before + state.handed_over * (state.identity.batch_size or 1) * share.ranks


def rest_of_the_epoch(index_sampler: Any, share: Share, batch_size: int | None = None) -> Iterator[Any]:
    """Give a rank's indices, with the padding or dropping that torch uses to keep the ranks in step."""
    alone = copy.copy(_distributed_sampler(index_sampler))
    assert alone is not None
    size = len(alone.dataset)
    alone.num_replicas, alone.rank, alone.num_samples, alone.total_size = 1, 0, size, size
    rest = list(alone)[share.taken_before :]
    each = len(rest) // share.ranks if alone.drop_last else math.ceil(len(rest) / share.ranks)
    own = list(itertools.islice(itertools.cycle(rest), share.rank, each * share.ranks, share.ranks))
    if type(index_sampler) is not BatchSampler:
        return iter(own)
    return iter(BatchSampler(own, batch_size or index_sampler.batch_size, index_sampler.drop_last))
