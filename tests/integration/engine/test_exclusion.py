"""`exclude`: samples that a scan or a report lists are never loaded."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from support import STORED, Batched, Noisy, command, error, ids, segfault, write_script
from torch.utils import data

from steadyloader import DataLoader

pytestmark = pytest.mark.usefixtures("_no_clean_probe")
BAD = (2, 8, 9, 10, 11, 23)
GOOD = [index for index in range(24) if index not in BAD]


def listing(dataset, folder="found", **arguments):
    list(DataLoader(dataset, **arguments, on_bad_sample="skip", max_bad_samples=99, report_dir=folder))
    return folder


def damaged(kind=Noisy, fault=error, size=24):
    return kind(size, dict.fromkeys(BAD, fault))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Noisy, Batched])
def test_under_skip_they_are_dropped_at_no_cost_to_the_budget(kind, workers, caplog):
    found = listing(damaged(kind))
    settings = {"num_workers": workers, "on_bad_sample": "skip", "max_bad_samples": 0, "exclude": found}
    loader = DataLoader(damaged(kind, segfault), 4, **settings)
    assert ids(loader) == ids(loader) == GOOD and not loader.incidents
    assert caplog.text.count("6 listed samples will not be loaded") == 1


@pytest.mark.parametrize("policy", ["raise", "replace"])
@pytest.mark.parametrize("order", [range(24), [*BAD, *GOOD]], ids=["in order", "the bad first"])
@pytest.mark.parametrize("size", [4, None])
def test_otherwise_they_are_replaced(size, order, policy):
    found = listing(damaged())
    loader = DataLoader(damaged(), size, sampler=order, num_workers=2, on_bad_sample=policy, exclude=found)
    seen = ids(batch.reshape(-1, 5) for batch in loader)
    assert set(seen) == set(GOOD) and not loader.incidents
    assert all(got == asked for got, asked in zip(seen, order, strict=True) if asked in GOOD)


def test_a_shrunk_batch_is_refilled_for_a_collate_function_that_needs_it():
    def even(samples):
        return torch.stack(samples).reshape(-1, 2, 5).flatten(0, 1)

    loader = DataLoader(
        damaged(), 4, num_workers=2, collate_fn=even, on_bad_sample="skip", exclude=listing(damaged())
    )
    assert sorted(set(ids(loader))) == GOOD and not loader.incidents


def splits(seed, dataset):
    return data.random_split(dataset, [16, 8], torch.Generator().manual_seed(seed))


def test_another_split_makes_no_difference():
    for part in splits(0, damaged()):
        found = listing(part)
    loaders = [DataLoader(part, 4, on_bad_sample="skip", exclude=found) for part in splits(1, damaged())]
    assert (
        sorted(ids(loaders[0]) + ids(loaders[1])) == GOOD and not loaders[0].incidents + loaders[1].incidents
    )


def test_the_members_of_a_concat_dataset_are_told_apart():
    def mixed(seed):
        return data.ConcatDataset([Noisy(24), *splits(seed, damaged()), damaged()])

    loader = DataLoader(mixed(1), 4, on_bad_sample="skip", exclude=listing(mixed(0)))
    assert sorted(ids(loader)) == sorted([*range(24), *GOOD, *GOOD]) and not loader.incidents


def test_other_datasets_are_left_alone():
    found = listing(damaged())
    validation, training = (DataLoader(each, 4, exclude=found) for each in (Noisy(12), damaged()))
    assert ids(validation) == list(range(12)) and set(ids(training)) == set(GOOD)
    assert ids(DataLoader(Batched(24), 4, exclude=found)) == list(range(24))


def test_a_stale_list_is_an_error_that_shows_both_sizes():
    with pytest.raises(ValueError, match="Noisy with 24 samples, but this one has 25"):
        iter(DataLoader(damaged(size=25), exclude=listing(damaged())))


def test_every_sample_excluded_is_an_error():
    with pytest.raises(ValueError, match="every sample"):
        list(DataLoader(damaged(), 2, sampler=BAD, exclude=listing(damaged())))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read"),
        ("", "is empty"),
        ("3\nseven\n", "line 2 is no index"),
        ((STORED / "scan-1.json").read_text()[:500], "is damaged"),
        ('{"format": 1, "kind": "scan"}', "is damaged"),
        ('{"format": 2, "kind": "scan"}', "newer steadyloader"),
    ],
)
def test_a_bad_list_is_refused_before_the_script_starts(content, complaint):
    if content is not None:
        Path("scan.json").write_text(content)
    status, output, errors = command("run", "--exclude", "scan.json", write_script("print('started')"))
    assert (status, output) == (2, "") and complaint in errors


class Records(Noisy):
    pass


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "listed"), [("scan-1.json", {2, 13, 20}), ("report-1.jsonl", {2, 13})])
def test_stored_files_work_however_they_were_saved(name, listed, encoding, newline):
    Path(name).write_text((STORED / name).read_text(), encoding, newline=newline)
    seen = ids(DataLoader(Records(24), 4, on_bad_sample="skip", exclude=Path(name)))
    assert set(range(24)) - set(seen) == listed


def test_a_stored_list_for_a_subset_says_what_it_cannot_check(caplog):
    scan = json.loads((STORED / "scan-1.json").read_text())
    scan["loaders"][0]["bad_samples"][0]["sample"]["sampler_index"] = 7
    Path("scan.json").write_text(json.dumps(scan))
    subset = data.Subset(Records(30), range(3, 27))
    seen = ids(DataLoader(subset, 4, on_bad_sample="skip", exclude="scan.json"))
    assert set(subset.indices) - set(seen) == {13, 20} and "cannot be noticed" in caplog.text


def test_a_scan_ends_with_the_command_that_trains_without_its_finds():
    shutil.copy(STORED / "train.py", "train.py")
    status, output, _ = command("scan", "train.py")
    words = shlex.split(output.splitlines()[-1].partition(": steadyloader ")[2])
    assert status == 1 and words[:2] == ["run", "--exclude"] and words[3:] == ["train.py"]
    status, _, errors = command(*words[:3], "--exclude", "steadyloader-reports", *words[3:])
    assert status == 0 and "3 listed samples" in errors and "incident" not in errors


def test_of_two_datasets_with_one_class_and_size_each_gets_its_own():
    script = write_script("""
        from support import Noisy, error, ids
        from torch.utils.data import DataLoader
        first = DataLoader(Noisy(4, {1: error}))
        second = DataLoader(Noisy(4))
        print(ids(first), ids(second))
    """)
    command("run", "--on-bad-sample", "skip", script)
    flags = ["--on-bad-sample", "skip", "--exclude", "steadyloader-reports"]
    assert command("run", *flags, script)[:2] == (0, "[0, 2, 3] [0, 1, 2, 3]\n")


class Transformed:
    def __init__(self, subset):
        self.subset = subset

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, index):
        return self.subset[index]


def test_another_split_inside_a_wrapper_is_an_error():
    found = listing(Transformed(splits(0, damaged())[0]))
    assert set(ids(DataLoader(Transformed(splits(0, damaged())[0]), exclude=found))) < set(GOOD)
    with pytest.raises(ValueError, match="another split"):
        iter(DataLoader(Transformed(splits(1, damaged())[0]), exclude=found))
