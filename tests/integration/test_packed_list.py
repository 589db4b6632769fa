import copy
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import needs

from steadyloader import DataLoader, PackedList
from steadyloader.dataset import file_tables
from steadyloader.diagnosis.advisories import how_to_share
from steadyloader.system import memory

ITEMS = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(ITEMS, max_size=6), st.integers(-8, 8), st.slices(6))
def test_it_reads_as_the_list_does(items, index, part):
    packed = PackedList(iter(items))
    assert packed == items == list(packed) and packed[part] == items[part] and len(packed) == len(items)
    assert pickle.loads(pickle.dumps(packed)) == copy.deepcopy(packed) == packed != [*items, 0]
    if -len(items) <= index < len(items):
        assert packed[index] == packed[np.int32(index)] == packed[torch.tensor(index)] == items[index]
    else:
        with pytest.raises(IndexError):
            packed[index]


def test_items_are_independent_and_cannot_be_changed():
    shared = [1]
    packed = PackedList([{"boxes": shared}, {"boxes": shared}, np.zeros(2)])
    packed[0]["boxes"].append(2)
    packed[2][0] = 1
    assert packed[:2] == [{"boxes": [1]}] * 2 and not packed[2].any()
    with pytest.raises(TypeError):
        packed[0] = {}


def test_a_row_of_a_tensor_is_kept_without_the_rest():
    table = torch.rand(100, 1000)
    packed = PackedList(table)
    assert torch.equal(packed[7], table[7]) and len(pickle.dumps(packed)) < 2 * 4 * table.numel()


def test_what_would_lose_data_is_refused():
    with pytest.raises(TypeError, match="only the keys"):
        PackedList({"a.jpg": 1})
    with pytest.raises(TypeError, match="item 1"):
        PackedList([0, sys.stdout])


@needs("pandas")
def test_a_frame_is_refused():
    import pandas

    with pytest.raises(TypeError, match="to_dict"):
        PackedList(pandas.DataFrame({"path": ["a.jpg"]}))


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]["label"]


def private_memory(_):
    return memory.private_memory(os.getpid())


def test_a_worker_copies_a_list_and_not_this():
    def growth(rows):
        sizes = list(DataLoader(Rows(rows), 1000, num_workers=1, collate_fn=private_memory))
        return sizes[-1] - sizes[3]

    rows = [{"path": f"/data/{number}.jpg", "label": number} for number in range(100_000)]
    assert growth(PackedList(rows)) < growth(rows) / 10


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
def test_workers_that_are_not_forks_share_it(kind):
    rows = PackedList({"label": number} for number in range(6))
    loader = kind(Rows(rows), 3, num_workers=1, multiprocessing_context="forkserver")
    assert torch.cat(list(loader)).tolist() == [row["label"] for row in rows] == list(range(6))
    assert rows._buffer.is_shared()


def test_a_report_finds_a_samples_file_in_it():
    dataset = Rows(PackedList({"path": f"/data/{number}.jpg"} for number in range(3)))
    assert file_tables.files_of(dataset, {"index": 2}) == ["/data/2.jpg"]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("dataset.dataset.samples", "dataset.dataset.samples"),
        ("__main__.ROWS", "ROWS"),
        ("dataset.load.<rows>", "rows"),
    ],
)
def test_the_advice_has_the_line_to_type(path, name):
    assert f"`{name} = steadyloader.PackedList({name})`" in how_to_share(path, 1 << 30, is_a_list=True)
    assert " = " not in how_to_share(path, 1 << 30, is_a_list=False)
