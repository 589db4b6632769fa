"""From a sampler's index to the sample that it means."""

from __future__ import annotations

import bisect
import functools
import itertools
import numbers
import operator
import reprlib
import zlib
from collections.abc import Callable, Hashable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from ..forensics.progress import Progress
from ..system.signal_handlers import raise_if_from_a_handler, suppress_faults
from ..transport.unpacking import pack_index


def size_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception as error:
        raise_if_from_a_handler(error)
        return None


def hidden_split(dataset: Any) -> int | None:
    """Return a digest of the Subset that a class of the user's wraps, which decides what its indices mean."""
    parts = list(getattr(past_subsets(dataset), "__dict__", {}).values())
    subset = next((part for part in parts if isinstance(part, Subset)), None)
    if subset is None:
        return None
    return zlib.crc32(repr(plain(list(itertools.islice(subset.indices, 256)))).encode())


def sizes_of(dataset: Any) -> dict[str, int | None]:
    """Return a dataset's sizes and split, as reports and scans store them."""
    size, inner = size_of(dataset), past_subsets(dataset)
    return {
        "size": size,
        "inner_size": size if inner is dataset else size_of(inner),
        "split": hidden_split(dataset),
    }


def one_at_a_time(dataset: Any) -> Callable[[Any], Any] | None:
    """Return a function that loads one sample of a batch, or None if the dataset loads whole batches.

    `Subset` has a `__getitems__` that only loops, and it would hide which sample is being loaded.
    """
    if not getattr(dataset, "__getitems__", None):
        return functools.partial(operator.getitem, dataset)
    if isinstance(dataset, Subset) and type(dataset).__getitems__ is getattr(Subset, "__getitems__", None):
        load = one_at_a_time(dataset.dataset)
        return load and (lambda key: load(dataset.indices[key]))
    return None


def past_subsets(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def describe(dataset: Any, key: Any) -> dict[str, Any]:
    """Return the `sample` of an incident on this key."""
    dataset, index = _through_subsets(dataset, key)
    sample = {"index": plain(index), "sampler_index": plain(key)}
    inner = dataset
    while isinstance(inner, ConcatDataset) and isinstance(plain(index), int) and 0 <= index < len(inner):
        part = bisect.bisect_right(inner.cumulative_sizes, index)
        inner, index = _through_subsets(inner.datasets[part], index - [0, *inner.cumulative_sizes][part])
        sample["part"] = {"dataset": type(inner).__name__, "index": plain(index)}
    return sample


def member_ids(dataset: Any) -> set[int]:
    """Return the ids of the innermost datasets in a ConcatDataset, and none for any other kind."""
    if not isinstance(dataset := past_subsets(dataset), ConcatDataset):
        return set()
    return {each for member in dataset.datasets for each in member_ids(member) or {id(past_subsets(member))}}


def member_with(dataset: Any, key: Any) -> Any:
    """Return the innermost dataset that holds this sample."""
    dataset, index = _through_subsets(dataset, key)
    while isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        dataset, index = _through_subsets(dataset.datasets[part], index - start)
    return dataset


def show_in(progress: Progress, dataset: Any, keys: list[Any]) -> None:
    """Write a batch's keys in the progress page, so that other processes can name the sample being loaded."""
    indices = innermost(dataset, keys) if Subset in type(dataset).__mro__ else keys
    try:
        progress.show_numbers(keys, indices)
    except Exception as error:  # the keys' own `__index__` may raise anything
        raise_if_from_a_handler(error)
        with suppress_faults():
            progress.show_others([], [])
            progress.show_others(list(map(plain, keys)), list(map(plain, indices)))


def innermost(dataset: Any, keys: list[Any]) -> list[Any]:
    """Return the keys' indices past all Subsets."""
    try:
        while isinstance(dataset, Subset):
            dataset, keys = dataset.dataset, list(map(dataset.indices.__getitem__, keys))
    except Exception as error:  # lists of keys, or one that is out of range
        raise_if_from_a_handler(error)
        return [_through_subsets(dataset, key)[1] for key in keys]
    return keys


def identity(dataset: Any, key: Any) -> Hashable:
    """Return a value that is equal for keys that mean the same sample."""
    index = _through_subsets(dataset, key)[1]
    if isinstance(simple := plain(index), int):
        return simple
    try:
        return pack_index(index)
    except Exception as error:
        raise_if_from_a_handler(error)
        return repr(index)


def _through_subsets(dataset: Any, index: Any) -> tuple[Any, Any]:
    while isinstance(dataset, Subset):
        try:
            indices = dataset.indices
            dataset, index = (
                dataset.dataset,
                [indices[i] for i in index] if isinstance(index, list) else indices[index],
            )
        except Exception as error:  # an index that is out of range is reported as the sampler gave it
            raise_if_from_a_handler(error)
            break
    return dataset, index


def plain(index: Any, depth: int = 0) -> Any:
    """Return an index as JSON can hold it, cut short if it is long."""
    if index is None or isinstance(index, bool):
        return index
    if isinstance(index, numbers.Integral):
        return int(index)
    if isinstance(index, str):
        return str(index)[:2000]
    if depth < 3 and hasattr(index, "tolist"):
        return plain(index.tolist(), depth + 1)
    if depth < 3 and isinstance(index, list | tuple):
        return [plain(item, depth + 1) for item in index[:256]]
    shortener = reprlib.Repr()
    shortener.maxother = shortener.maxstring = 2000
    return shortener.repr(index)
