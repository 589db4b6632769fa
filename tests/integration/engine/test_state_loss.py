"""After a death or a storage error an epoch goes on only with the right records, unless the user says so."""

import errno
import multiprocessing
import os
import random
import time
from pathlib import Path

import pytest
import torch
import with_state
from support import Noisy, Times, kill, outline, raised_by, recoveries, segfault
from torch.utils import data
from with_state import Trouble

from steadyloader import DataLoader, WorkerError

pytestmark = pytest.mark.uses_torchs_workers


def read_error():
    raise OSError(errno.EIO, "Input/output error")


def troubled(kind, fault, record=30):
    return kind(Trouble({record: fault}, "."))


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (with_state.Cursor, "dataset.position"),
        (with_state.Curriculum, "dataset.counts['seen']"),
        (with_state.ReopensAGenerator, "dataset.records"),
        (with_state.PopsAList, "dataset.waiting"),
        (with_state.SharedCounter, "dataset.claimed"),
    ],
)
def test_the_error_names_the_death_the_attribute_and_the_flag(kind, named):
    incident, text = raised_by(DataLoader(troubled(kind, "kill"), 4, num_workers=1))
    assert (incident.cause, incident.evidence["caused_by"]) == ("state-lost", "external-signal")
    assert "SIGKILL" in text and named in text and "--on-state-loss continue" in text


@pytest.mark.parametrize(
    "options",
    [{"on_state_loss": "continue"}, {"on_bad_sample": "skip"}, {"max_worker_memory": "8GB"}],
    ids=str,
)
def test_whoever_asks_for_new_workers_goes_on(options):
    loader = DataLoader(troubled(with_state.Cursor, "kill"), 4, num_workers=1, **options)
    assert len(list(loader)) == 12 and recoveries(loader) == ["differs"]


def test_raise_can_be_asked_for_with_skip():
    dataset = troubled(with_state.Cursor, "kill")
    loader = DataLoader(dataset, 4, num_workers=1, on_bad_sample="skip", on_state_loss="raise")
    assert raised_by(loader)[0].cause == "state-lost"


def test_a_loop_that_catches_the_error_gets_no_batch_from_the_new_worker():
    batches, errors = iter(DataLoader(troubled(with_state.Cursor, "kill", 40), 4, num_workers=1)), 0
    for number in range(12):
        try:
            assert next(batches)[1][0] == 4 * number + 1
        except WorkerError:
            errors += 1
    assert errors == 2


class Unrepeatable:
    """Its augmentation draws from the system, which nothing can restore."""

    def __init__(self, describe, faults):
        self.describe, self.faults = describe, faults

    def __len__(self):
        return 80

    def __getitem__(self, index):
        self.faults.get(index, int)()
        return self.describe(torch.tensor(list(os.urandom(8))), index)


TELLING = {
    "a name": lambda picture, index: (picture, f"{index}.jpg"),
    "two classes": lambda picture, index: (picture, random.Random(index).randrange(2)),
    "an id in a target": lambda picture, index: (
        picture,
        {"boxes": picture / 2, "id": torch.tensor([7 * index])},
    ),
}
NOT_TELLING = {
    "nothing": lambda picture, index: picture,
    "the index": lambda picture, index: (picture, index, str(index), torch.tensor([index])),
    "a constant": lambda picture, index: (picture, "train", 1),
}


@pytest.mark.parametrize("fault", [kill, read_error])
@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("field", TELLING)
def test_unrepeatable_augmentations_survive_if_a_field_tells_the_records_apart(field, batch_size, fault):
    dataset = Unrepeatable(TELLING[field], {42: Times(fault)})
    loader = DataLoader(dataset, batch_size, num_workers=1, collate_fn=list)
    assert sum(map(len, loader)) == 80 and recoveries(loader) == ["differs"]


@pytest.mark.parametrize("field", NOT_TELLING)
def test_otherwise_they_do_not(field):
    loader = DataLoader(Unrepeatable(NOT_TELLING[field], {42: Times(kill)}), 8, num_workers=1)
    assert raised_by(loader)[0].cause == "state-lost"


class Caches:
    """Its numbers are set on first use, follow the index, or only measure."""

    pid, shard, seconds = 0, -1, 0.0

    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.pid, self.shard = os.getpid(), index // 6
        self.seconds += random.SystemRandom().random()
        if index == 30:
            self.fault()
        return 2 * index


@pytest.mark.parametrize("fault", [kill, read_error])
def test_numbers_that_hold_no_position_are_no_obstacle(fault):
    loader = DataLoader(Caches(Times(fault)), 4, num_workers=2)
    assert torch.cat(list(loader)).tolist() == list(range(0, 80, 2)) and len(loader.incidents) == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("record", [0, 8, 10], ids=["at the start", "first of its batch", "in its batch"])
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("kind", [with_state.OwnConnection, with_state.EditsInPlace])
def test_a_process_that_an_error_has_damaged_loads_no_more(kind, batch_size, record, workers):
    def records(loader_class, dataset):
        loader = loader_class(dataset, batch_size, num_workers=workers)
        return [int(value) for _, values, _ in loader for value in values]

    if not workers:
        with pytest.raises(OSError, match="Input/output"):
            records(DataLoader, troubled(kind, "error", record))
    else:
        expected = records(data.DataLoader, kind(int))
        assert records(DataLoader, troubled(kind, "error", record)) == expected


def test_where_a_new_worker_cannot_help_the_storage_error_is_raised():
    with pytest.raises(OSError, match=r"(?s)Input/output.*dataset\.position.*--on-state-loss"):
        list(DataLoader(troubled(with_state.Cursor, "error"), 4, num_workers=1))


def test_a_sample_that_is_left_out_leaves_no_late_reply_for_the_next():
    def always(index):
        if index == 10:
            read_error()

    loader = DataLoader(with_state.OwnConnection(always), 4, num_workers=1, on_bad_sample="skip")
    assert [int(value) - 100 for _, values, _ in loader for value in values] == [*range(10), *range(11, 48)]
    assert outline(loader) == [("bad-sample", "skipped", 10)]


@pytest.mark.usefixtures("_no_clean_probe")
def test_a_load_that_tests_for_an_outage_is_timed():
    faults = {5: read_error, 6: lambda: time.sleep(600)}
    dataset = Noisy(12, faults)
    loader = DataLoader(dataset, 4, num_workers=1, sample_timeout=0.5)
    assert raised_by(loader)[0].sample["index"] == 6


class FromAQueue:
    def __init__(self, faults):
        self.queue, self.faults = multiprocessing.SimpleQueue(), faults
        for record in range(20):
            self.queue.put(record)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.faults.get(index, int)()
        return self.queue.get()


def test_a_first_batch_that_had_taken_from_a_queue_is_not_made_again():
    dataset = FromAQueue({2: Times(kill)})
    incident, text = raised_by(DataLoader(dataset, 4, num_workers=1))
    assert incident.cause == "state-lost" and "dataset.queue" in text
    dataset.queue.close()


@pytest.mark.usefixtures("_no_clean_probe")
@pytest.mark.parametrize("fault", [Times(kill), segfault], ids=["a check", "an experiment"])
def test_a_load_for_evidence_takes_no_record(fault, tmp_path):
    if isinstance(fault, Times):
        fault.path = tmp_path / "fuse"
    dataset, seen = FromAQueue({8: fault}), []
    try:
        seen.extend(DataLoader(dataset, None, num_workers=1, on_state_loss="continue"))
    except WorkerError:
        assert fault is segfault
    assert seen == list(range(len(seen))) and len(seen) >= 8
    assert dataset.queue.get() <= 11 + (fault is not segfault)
    dataset.queue.close()


@pytest.mark.parametrize("fault", ["kill", "error"])
@pytest.mark.parametrize("record", [0, 30])
def test_a_stream_that_claims_shards_is_not_restarted(record, fault):
    _, text = raised_by(DataLoader(troubled(with_state.ClaimsShards, fault, record), 2, num_workers=2))
    assert "dataset.claimed" in text and "--on-stream-loss continue" in text


def test_it_goes_on_when_asked_and_loses_only_the_shard_in_hand():
    dataset = troubled(with_state.ClaimsShards, "kill", 32)
    loader = DataLoader(dataset, None, num_workers=1, on_stream_loss="continue")
    assert [record // 3 for _, record, _ in loader] == [*range(32), *range(36, 48)]


def test_a_shared_number_that_the_loop_sets_between_epochs_is_nothing_to_take_from():
    dataset = with_state.PlainStream(Trouble({}, "."))
    dataset.epoch, dataset.trouble = multiprocessing.Value("i"), lambda index: struck_in_second(index)
    fuse = Times(kill)

    def struck_in_second(index):
        if dataset.epoch.value and index == 30:
            fuse()

    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=True)
    for dataset.epoch.value in range(2):
        assert len(list(loader)) == 12
    assert recoveries(loader) == ["verified"] and Path(fuse.path).exists()


@pytest.mark.parametrize(("position", "is_survived"), [(17, True), (33, False)], ids=["second", "third"])
def test_a_stream_that_reads_on_is_not_begun_again_at_the_start_of_an_epoch(position, is_survived):
    plan = with_state.Plan(with_state.ReadsOnEachEpoch, 1, 3, True, {position: "kill"})
    assert with_state.problem_with(plan) == (None, is_survived)
