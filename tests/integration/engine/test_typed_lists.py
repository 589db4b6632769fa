"""`exclude` with a list that a person has typed."""

import re
from pathlib import Path

import pytest
from support import Noisy, NoisyStream, ids
from torch.utils.data import Subset

import steadyloader
from steadyloader import DataLoader
from steadyloader.engine.reporting import loader_record

CLEAN = "3\n7\n"


@pytest.fixture(autouse=True)
def _without_other_tests_loaders():
    loader_record.loaders.clear()


def left_out(loader, size=12):
    return sorted(set(range(size)) - set(ids(loader)))


def listing(content):
    Path("bad.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "bad.txt"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "# from Tuesday's run\r\n\r\n  3   # a wrong label\r\n7",
        "3\r7\r",
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-8-sig"),
        'index\n"3",\n7.0;\n,\n3\n',
        "sample 3\nSample 7\n",
    ],
)
def test_however_it_is_saved(content):
    assert left_out(DataLoader(Noisy(12), 4, exclude=listing(content), on_bad_sample="skip")) == [3, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("3\n1,371\n", "line 2 is no index: '1,371'"),
        ("-3\n", "line 1 is no index"),
        ("3-7\n", "line 1 is no index"),
        ("3\n12\n", "has the index 12, but Noisy has only 12 samples"),
    ],
)
def test_what_is_no_index_is_refused(content, message):
    with pytest.raises(ValueError, match=message):
        iter(DataLoader(Noisy(12), 4, exclude=listing(content)))


def test_a_stream_has_no_indices():
    with pytest.raises(ValueError, match="NoisyStream is a stream"):
        iter(DataLoader(NoisyStream(), exclude=listing(CLEAN)))


def test_its_indices_are_those_that_reports_show():
    steadyloader.install(exclude=listing(CLEAN), on_bad_sample="skip")
    dataset = Noisy(12)
    train, validation = (DataLoader(Subset(dataset, part), 4) for part in (range(6), range(6, 12)))
    assert left_out([*train, *validation]) == [3, 7]


def test_among_several_loaders_the_error_shows_how_to_choose():
    steadyloader.install(exclude=listing(CLEAN), on_bad_sample="skip")
    train = DataLoader(Noisy(12), 4)
    validation = DataLoader(Noisy(10), 4)
    with pytest.raises(ValueError, match="could be for several loaders") as error:
        iter(validation)
    for_training, _ = re.findall("`(loader: .*?)`", str(error.value))
    listing(f"{for_training}\n{CLEAN}loader: validation\n9\n")
    assert (left_out(train), left_out(validation, 10)) == ([3, 7], [9])


def test_a_list_that_only_one_loader_has_room_for_is_its():
    steadyloader.install(exclude=listing("11\n3\n"), on_bad_sample="skip")
    train, validation = DataLoader(Noisy(12), 4), DataLoader(Noisy(10), 4)
    assert (left_out(train), left_out(validation, 10)) == ([3, 11], [])


def test_a_name_that_no_loader_has_is_warned_of(caplog):
    steadyloader.install(exclude=listing("loader: trian\n3\n"))
    assert left_out(DataLoader(Noisy(12), 4)) == []
    assert "is for the loader 'trian'" in caplog.text


def test_a_list_is_not_taken_by_two_datasets_in_turn():
    def read(size):
        return left_out(DataLoader(Noisy(size), 4), size)

    steadyloader.install(exclude=listing(CLEAN), on_bad_sample="skip")
    assert read(12) == read(12) == [3, 7]
    with pytest.raises(ValueError, match="could be for several loaders"):
        read(10)
