import functools
import math

import numpy as np
import pytest
import torch
from torch.utils import data

from steadyloader import PackedList
from steadyloader.dataset.lengths import length_if_only_read

FACTOR, CALLS, COUNT = 3, [], 0


def times(self, factor):
    return factor * self.count


def dataset_with(length, **attributes):
    dataset = type(
        "Data", (), {"__len__": length, "times": times, "twice": property(lambda self: self.times(2))}
    )()
    vars(dataset).update(attributes)
    return dataset


class Slotted:
    __slots__ = ("rows",)

    def __init__(self):
        self.rows = "abcd"

    def __len__(self):
        return len(self.rows)


TABLE = data.TensorDataset(torch.zeros(7, 2))


@pytest.mark.parametrize(
    "dataset",
    [
        range(5),
        TABLE,
        data.Subset(TABLE, np.arange(3)),
        data.ConcatDataset([TABLE, TABLE]),
        data.BatchSampler(data.RandomSampler(TABLE), 2, False),
        Slotted(),
        dataset_with(lambda self: len(self.inner), inner=TABLE),
        dataset_with(lambda self: len(self.rows), rows=PackedList("abc")),
        dataset_with(lambda self: self.table["x"].shape[0], table={"x": np.zeros((4, 2))}),
        dataset_with(lambda self: math.ceil(self.twice / FACTOR), count=np.int64(5)),
        dataset_with(lambda self: self.limit if self.limit is not None else 9, limit=None),
    ],
)
def test_a_length_that_only_reads_is_found(dataset):
    assert length_if_only_read(dataset) == len(dataset)


def opens_lazily(self):
    if self.file is None:
        self.file = "open"
    return 1


def counts_in_a_global(self):
    global COUNT
    COUNT += 1
    return 1


def swallows_errors(self):
    try:
        self.calls.append(1)
    except BaseException:
        return 2
    return 1


def imports(self):
    import random

    return random.getrandbits(1)


@pytest.mark.parametrize(
    "length",
    [
        opens_lazily,
        counts_in_a_global,
        swallows_errors,
        imports,
        functools.wraps(opens_lazily)(functools.partialmethod(opens_lazily)),
        lambda self: CALLS.append(1) or 1,
        lambda self: self.calls.append(1) or 1,
        lambda self: self.rng.shuffle(self.rows) or 1,
        lambda self: self.rows.fill(0) or 1,
        lambda self: len(self.inner),
        lambda self: sum(1 for _ in self),
        lambda self: 1 // 0,
    ],
)
def test_any_other_is_not_called(length):
    inner, rows, rng = dataset_with(opens_lazily, file=None), np.arange(9), np.random.default_rng(0)
    dataset = dataset_with(length, file=None, calls=CALLS, inner=inner, rows=rows, rng=rng)
    assert length_if_only_read(dataset) is None
    assert (dataset.file, inner.file, CALLS, COUNT, rows.tolist()) == (None, None, [], 0, list(range(9)))
