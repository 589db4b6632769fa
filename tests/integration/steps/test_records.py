"""`record` and `recent_batches`: the batches that are made again are those that training saw."""

import gc
import itertools
import json
import os
import random
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import STORED, Noisy, NoisyStream, command, error, ids, noise, segfault, write_script
from torch.utils import data

from steadyloader import DataLoader, StatefulDataLoader
from steadyloader.commands.mailbox import Mailbox
from steadyloader.commands.replay import choice
from steadyloader.commands.replay.in_job.batches import BatchReplay
from steadyloader.engine.recipes import trail
from steadyloader.report.reading import BadReport

REPORTS = "steadyloader-reports"
SIZE = 150


class Habitual(Noisy):
    def __init__(self, habits):
        faults = {7: error, 90: error} if "has bad samples" in habits else {}
        super().__init__(SIZE, faults)
        self.habits, self.epoch, self.is_seeded = habits, 0, False
        self.own, self.lazy = np.random.default_rng(), None

    def __getitem__(self, index):
        if "seeds lazily" in self.habits and not self.is_seeded:
            self.is_seeded = True
            random.seed(3)
        if "makes a generator lazily" in self.habits and self.lazy is None:
            self.lazy = random.Random(5)
        more = [
            self.own.random() if "owns a generator" in self.habits else 0,
            self.lazy.random() if self.lazy else 0,
            self.epoch,
        ]
        return torch.cat([super().__getitem__(int(index)), torch.tensor(more)])


class Shuffled(data.IterableDataset):
    def __init__(self, habits):
        self.rows, self.epoch = Habitual(habits - {"has bad samples"}), 0

    def __iter__(self):
        return (self.rows[index] + self.epoch for index in random.sample(range(SIZE), 60))


def mixed(samples):
    return data.default_collate(samples) + torch.tensor([0, 0, *noise(), 0, 0, 0])


def remade(loader, numbers, **wanted):
    """Do in this process what `replay --save` does in the job, and return its batches and their entries."""
    parts = choice.choose_batches(REPORTS, choice.Wanted(numbers, wanted.get("selector"), None))
    with tempfile.TemporaryDirectory() as folder:
        mailbox = Mailbox(folder)
        mailbox.write("request", loader=str(loader._steadyloader_record.number), save=True, html=False)
        mailbox.write("recipes", parts=parts)
        with mock.patch("steadyloader.forensics.opened_files.watch"):  # its audit hook would outlive the test
            assert BatchReplay(mailbox).on_loader(loader)
        entries = sorted(mailbox.read("batches")[0]["batches"], key=lambda entry: entry["batch"])
        assert [entry["error"] for entry in entries] == [None] * len(numbers)
        batches = torch.load(os.path.join(folder, choice.SAVED))
    return (batches if len(numbers) > 1 else [batches]), entries


HABITS = ["seeds lazily", "makes a generator lazily", "owns a generator", "has bad samples"]
WAYS = ["shuffled", "split", "numpy keys", "unbatched", "stream"]
POOLS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "autoscale": {"num_workers": 2, "autoscale": True},
}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.usefixtures("_no_clean_probe")
@settings(max_examples=30)
@given(
    habits=st.sets(st.sampled_from(HABITS)),
    way=st.sampled_from(WAYS),
    pool=st.sampled_from(list(POOLS)),
    policy=st.sampled_from(["skip", "replace"]),
    place=st.floats(0, 1),
    resumes_at=st.sampled_from([None, 5, 90]),
)
@example(set(HABITS), "shuffled", "two", "skip", 0.0, None)
@example(set(HABITS), "split", "none", "replace", 0.0, None)
@example(set(HABITS), "shuffled", "autoscale", "replace", 0.6, 90)
@example({"owns a generator"}, "stream", "persistent", "skip", 0.7, None)
def test_replayed_batches_are_those_that_training_saw(habits, way, pool, policy, place, resumes_at):
    shutil.rmtree(REPORTS, ignore_errors=True)

    def build(record, split_seed=0):
        inner = dataset = Shuffled(habits) if way == "stream" else Habitual(habits)
        arguments = {"batch_size": 2, "collate_fn": mixed, "shuffle": way != "stream"}
        if way == "split":
            dataset = data.random_split(inner, [120, 30], torch.Generator().manual_seed(split_seed))[0]
        elif way == "numpy keys":
            arguments |= {"shuffle": False, "sampler": np.arange(SIZE)[::-1]}
        elif way == "unbatched":
            arguments = {"batch_size": None, "shuffle": True}
        options = {"on_bad_sample": policy, "record": record, **POOLS[pool]}
        return inner, StatefulDataLoader(dataset, **arguments, **options)

    seen, recent = {}, {}

    def train(inner, loader, epochs, until=None):
        for epoch in epochs:
            inner.epoch = epoch if pool != "persistent" else 0
            for batch in loader:
                last = loader.recent_batches[-1]
                assert (last["batch"], last["epoch"]) == (len(seen), epoch)
                seen[last["batch"]], recent[last["batch"]] = batch.clone(), last["samples"]
                noise()  # as the model would
                if len(seen) == until:
                    return epoch, loader.state_dict()
        return None

    torch.manual_seed(0)
    if stop := train(*build(record=True), range(2), resumes_at):
        inner, loader = build(record=True)
        loader.load_state_dict(stop[1])
        train(inner, loader, range(stop[0], 2))
        del loader
    gc.collect()

    first = int(place * (len(seen) - 60))
    numbers = range(first, first + 60) if "has bad samples" in habits else range(first + 50, first + 55)
    batches, entries = remade(build(record=False, split_seed=1)[1], numbers)
    for number, batch, entry in zip(numbers, batches, entries, strict=True):
        assert torch.equal(batch, seen[number]) and entry["check"] == "verified", number
        assert [sample["index"] for sample in entry["samples"]] == [s["index"] for s in recent[number]]
        if way != "stream":
            assert [sample["index"] for sample in entry["samples"]] == ids([batch.view(-1, 8)])


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_batch_that_lost_a_crashing_sample_and_an_excluded_one():
    Path("bad.txt").write_text("5\n")
    options = {"num_workers": 1, "on_bad_sample": "skip"}
    loader = DataLoader(Noisy(12, {6: segfault}), 4, record=True, exclude="bad.txt", **options)
    seen = list(loader)
    assert [sample["index"] for sample in loader.recent_batches[1]["samples"]] == [4, 7]
    (batch,), (entry,) = remade(DataLoader(Noisy(12, {6: segfault}), 4, **options), range(1, 2))
    assert torch.equal(batch, seen[1]) and entry["check"] == "verified"


class Clocked:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"label": index, "x": torch.tensor(list(os.urandom(8)))}


@pytest.mark.parametrize("workers", [0, 1])
def test_what_cannot_be_repeated_is_not_called_verified(workers):
    list(DataLoader(Clocked(), 4, num_workers=workers, record=True))
    _, (entry,) = remade(DataLoader(Clocked(), 4, num_workers=workers), range(1, 2))
    assert (entry["check"], entry["differing_parts"]) == ("differs", ["batch['x']"])


@pytest.mark.parametrize("workers", [0, 2])
def test_recent_batches_are_the_last_eight(workers):
    parts = data.ConcatDataset([Noisy(10), Noisy(30)])
    loader = DataLoader(data.Subset(parts, range(39, -1, -1)), 4, num_workers=workers)
    assert loader.recent_batches == []
    list(loader)
    next(iter(loader))
    recent = loader.recent_batches
    assert [(batch["batch"], batch["epoch"]) for batch in recent] == [(n, n // 10) for n in range(3, 11)]
    assert recent[-1]["samples"][0] == {
        "index": 39,
        "sampler_index": 0,
        "part": {"dataset": "Noisy", "index": 29},
    }
    assert not Path(REPORTS).exists()


def test_recent_batches_of_a_stream_and_after_an_error():
    loader = DataLoader(NoisyStream(), 4, num_workers=2)
    list(loader)
    assert [(item["worker"], item["position"]) for item in loader.recent_batches[-1]["samples"]] == [
        (1, 12),
        (1, 13),
    ]

    loader = DataLoader(Noisy(12, {5: error}), 4, num_workers=1)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ValueError, match="broken record"):
        next(batches)
    next(batches)
    assert [(batch["batch"], batch["samples"][0]["index"]) for batch in loader.recent_batches] == [
        (0, 0),
        (1, 8),
    ]


class Hooked:
    calls = 0

    def __init__(self, samples):
        self.samples = samples

    def __getstate__(self):
        Hooked.calls += 1


def test_without_workers_a_batchs_hooks_are_not_run():
    list(DataLoader(range(8), 4, collate_fn=Hooked, record=True))
    lines = [json.loads(line) for line in record_file().read_text().splitlines()]
    assert lines[2]["fingerprint"] != lines[3]["fingerprint"] and not Hooked.calls


def record_file():
    (file,) = Path(REPORTS, "batches").iterdir()
    return file


def numbers_in(numbers, selector=None):
    parts = choice.choose_batches(REPORTS, choice.Wanted(numbers, selector, None))
    return [(part["epoch"]["loader"]["size"], number) for part in parts for number in part["wanted"]]


def test_a_record_has_no_contents_and_no_secrets():
    texts = {f"https://user:hunter22@host/{n}.txt": f"private note {n}" for n in range(4)}
    list(DataLoader(texts, 2, sampler=list(texts), num_workers=1, record=True))
    assert (
        "host/3.txt" in (text := record_file().read_text()) and "private" not in text and "hunter" not in text
    )
    assert record_file().stat().st_mode & 0o077 == 0


def test_the_training_loader_is_meant_unless_another_is_named(capsys):
    train, validation = DataLoader(range(40), 4, record=True), DataLoader(range(8), 4, record=True)
    list(validation)
    list(train)
    assert numbers_in(range(1, 2)) == [(40, 1)]
    assert "give --loader size=8" in capsys.readouterr().err
    assert numbers_in(range(1, 2), "size=8") == [(8, 1)]


def as_another_run(loader, state=None, until=None):
    """Read a loader as a new process would, and return its batches and its last state."""
    trail._process_token.cache_clear()
    if state:
        loader.load_state_dict(state)
    return [batch.tolist() for batch in itertools.islice(loader, until)], loader.state_dict()


def keys_in(numbers):
    parts = choice.choose_batches(REPORTS, choice.Wanted(numbers, None, None))
    return [line["keys"] for part in parts for line in part["lines"] if line["batch"] in part["wanted"]]


def test_runs_are_joined_only_where_one_has_resumed_the_other(capsys):
    def build():
        return StatefulDataLoader(range(80), 4, shuffle=True, record=True)

    old, _ = as_another_run(build())
    first, state = as_another_run(StatefulDataLoader(range(80), 4, shuffle=True, record=True), until=5)
    second, _ = as_another_run(build(), state, until=3)
    assert keys_in(range(2, 8)) == (first + second)[2:] and not capsys.readouterr().err
    assert keys_in(range(6, 10)) == old[6:10]
    assert "the latest run has no such batch" in capsys.readouterr().err


def test_loaders_that_are_built_for_each_epoch_are_told_apart(capsys):
    seen = [[batch.tolist() for batch in DataLoader(range(20), 4, True, record=True)] for _ in range(3)]
    assert keys_in(range(2, 3)) == [seen[2][2]]
    assert capsys.readouterr().err.count("has such a batch too; for that one, give --loader") == 2


class Together:
    """Sample 71 has a label that is too high. It takes a list of keys, and sorts them in `__getitems__`."""

    def __len__(self):
        return 400

    def __getitem__(self, keys):
        return {"label": torch.tensor([10 if key == 71 else int(key) % 10 for key in keys])}

    def __getitems__(self, keys):
        return [{"label": self[[key]]["label"][0]} for key in sorted(keys)]


BACKWARDS = [list(range(start + 7, start - 1, -1)) for start in range(0, 400, 8)]


@pytest.mark.parametrize(
    ("arguments", "index"),
    [
        ({"batch_sampler": BACKWARDS}, 71),
        ({"batch_sampler": torch.tensor(BACKWARDS), "num_workers": 1}, 71),
        ({"sampler": BACKWARDS, "batch_size": None}, [71]),
        ({"sampler": np.array(BACKWARDS), "batch_size": None}, [71]),
    ],
)
def test_where_keys_load_together_the_right_one_is_named(arguments, index):
    list(DataLoader(Together(), record=True, **arguments))
    _, (entry,) = remade(DataLoader(Together(), **arguments), range(8, 9))
    assert entry["check"] == "verified"
    assert [sample["index"] for sample in entry["samples"] if sample["unusual"]] == [index]


def test_a_check_of_only_some_values_says_so():
    for size, is_a_spot_check in ((100, False), (1 << 18, True)):
        loader = DataLoader(data.TensorDataset(torch.rand(8, size)), 4, record=True)
        list(loader)
        _, (entry,) = remade(loader, range(1), selector=str(loader._steadyloader_record.number))
        assert (entry["check"], entry["is_a_spot_check"]) == ("verified", is_a_spot_check)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda text: text.replace('"format":1', '"format":2'),
            "has format 2, which needs a newer steadyloader",
        ),
        (lambda text: text.replace('"keys":[4,', '"keys":[4'), "is damaged at line 4"),
        (lambda text: text.replace('"keys":[4,5,6,7]', '"keys":7'), "is damaged after batch 0"),
        (lambda text: text.replace('"keys":[4,', '"slots":[9],"keys":[4,'), "is damaged after batch 0"),
        (lambda text: text.replace('"workers":0', '"workers":"x"'), "is damaged near its start"),
        (lambda text: text[: text.index('{"batch":1')], "has batch 1; the last is 0"),
        (lambda text: text.replace('"keys":[4,', '"keys":[{"literal":5},'), "is damaged after batch 0"),
    ],
)
def test_a_record_that_cannot_be_used_says_why(edit, message):
    list(DataLoader(range(12), 4, record=True))
    record_file().write_text(edit(record_file().read_text()).replace("[45,", "[4 5,"))
    with pytest.raises(BadReport, match=message):
        numbers_in(range(1, 2))


def test_a_torn_last_line_and_other_line_ends_are_no_damage():
    list(DataLoader(range(12), 4, record=True))
    record_file().write_bytes(b"\xef\xbb\xbf" + record_file().read_bytes().replace(b"\n", b"\r\n")[:-9])
    assert numbers_in(range(2)) == [(12, 0), (12, 1)]


def test_a_record_that_cannot_be_written_stops_no_run(caplog):
    Path("taken").touch()
    assert len(list(DataLoader(range(12), 4, record=True, report_dir="taken"))) == 3
    assert caplog.text.count("cannot record batches") == 1


def test_a_stored_record_is_made_again():
    shutil.copytree(STORED / "batches-1", "stored")
    status, output, errors = command(
        "replay", "--batch=68-71", "--json", "--save=made.pt", "stored", "stored/train.py"
    )
    batches = json.loads(output)["batches"]
    assert (status, [(batch["epoch"], batch["check"]) for batch in batches]) == (
        0,
        [(0, "verified")] * 2 + [(1, "verified")] * 2,
    ), errors
    assert [batch.tolist() for batch in torch.load("made.pt")] == json.loads(
        Path("stored/seen.json").read_text()
    )


def test_a_stored_failure_is_made_again():
    shutil.copytree(STORED / "batches-1", "stored")
    status, output, errors = command("replay", "stored/report.jsonl", "stored/train.py")
    assert status == 0 and "batches 70 to 71, of epoch 1: verified" in output, errors
    assert "None of the 4 samples stands out" in output


def test_one_sample_needs_no_report():
    write_script("""
        import torch
        rows = torch.utils.data.TensorDataset(torch.rand(300, 16), torch.arange(300) % 3)
        rows.tensors[1][7] = -1
        list(torch.utils.data.DataLoader(torch.utils.data.random_split(rows, [200, 100])[0], 4))
    """)
    status, output, errors = command("replay", "--sample", "7", "train.py")
    assert status == 0 and "batch[0]: float32 [16], from" in output, errors
    assert "sample 7: batch[1] is -1; in" in output and "it is 0 to 2" in output
    status, output, _ = command("replay", "--sample", "300", "train.py")
    assert status == 2 and "has only 300 samples" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch=3-1"], "must be a batch's number"),
        (["--batch=0-9999"], "at most 256 batches"),
        (["--sample=-1"], "takes an index from 0"),
        (["--batch=1", "--pdb"], "are for batches"),
        (["--batch=1", "--html=nowhere/page.html"], "cannot write nowhere/page.html"),
        (["--batch=1", "."], "has no record of batches"),
    ],
)
def test_what_cannot_be_asked_for(arguments, message):
    status, _, errors = command("replay", *arguments, write_script("pass"))
    assert status == 2 and message in errors
