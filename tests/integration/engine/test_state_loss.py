"""After a death or a storage error an epoch goes on only with the right records, unless the user says so."""

import contextlib
import errno
import multiprocessing
import os
import queue
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import with_state
from support import Noisy, Times, kill, outline, raised_by, recoveries, segfault
from torch.utils import data
from with_state import Trouble

from steadyloader import DataLoader, WorkerError
from steadyloader.engine.faults.streams import attempts

pytestmark = pytest.mark.uses_torchs_workers


def read_error():
    raise OSError(errno.EIO, "Input/output error")


def troubled(kind, fault, record=30):
    return kind(Trouble({record: fault}, "."))


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (with_state.Cursor, "dataset.position"),
        (with_state.Curriculum, "dataset.counts"),
        (with_state.EditsInPlace, "dataset.labels"),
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
def test_a_process_that_an_error_has_damaged_loads_no_more(batch_size, record, workers):
    kind = with_state.OwnConnection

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


@pytest.mark.needs_linux
@pytest.mark.parametrize(("position", "is_survived"), [(17, True), (33, False)], ids=["second", "third"])
def test_a_stream_that_reads_on_is_not_begun_again_at_the_start_of_an_epoch(position, is_survived):
    plan = with_state.Plan(with_state.ReadsOnEachEpoch, 1, 3, True, {position: "kill"})
    assert with_state.problem_with(plan) == (None, is_survived)


def values_of(loader):
    return [int(value) for _, values, _ in loader for value in values]


class HalfATable(with_state.Plain):
    table = None

    def read(self, index):
        if self.table is None:
            self.table = {}
            for key in range(with_state.SIZE):
                self.trouble(key)
                self.table[key] = key + 1
        return self.table.get(index, 0)


class ScalesThenCaches(with_state.Plain):
    def __init__(self, trouble):
        super().__init__(trouble)
        self.records = [{"box": 8.0 * index} for index in range(with_state.SIZE)]

    def read(self, index):
        if "picture" not in (record := self.records[index]):
            record["box"] /= 2
            self.trouble(index)
            record["picture"] = True
        return record["box"]


class ScalesAnew(ScalesThenCaches):
    def read(self, index):
        if "picture" not in (record := self.records[index]):
            record["box"] = record["box"] / 2
            self.trouble(index)
            record["picture"] = True
        return record["box"]


class RareLabels(with_state.OwnConnection):
    def read(self, index):
        return super().read(index) % 10 == 7


@pytest.mark.parametrize("kind", [HalfATable, ScalesThenCaches, ScalesAnew, RareLabels])
def test_damage_that_loading_again_does_not_show_is_left_behind_with_its_worker(kind):
    loader = DataLoader(troubled(kind, "error"), 4, num_workers=2)
    assert values_of(loader) == values_of(data.DataLoader(kind(int), 4, num_workers=2))


@pytest.mark.parametrize("kind", [HalfATable, ScalesThenCaches, ScalesAnew, RareLabels])
def test_without_workers_such_an_error_is_raised(kind):
    with pytest.raises(OSError, match="Input/output"):
        list(DataLoader(troubled(kind, "error"), 4))


class AppendsHalf(with_state.Plain):
    def __init__(self, trouble):
        super().__init__(trouble)
        self.names = []

    def read(self, index):
        if not self.names:
            for key in range(with_state.SIZE):
                self.names.append(self.trouble(key) or key)
        return self.names[index % len(self.names)]


def test_so_it_is_when_half_of_a_list_has_been_appended():
    with pytest.raises(OSError, match="Input/output"):
        list(DataLoader(troubled(AppendsHalf, "error"), 4))


class Ordinary(with_state.Plain):
    handle = None

    def read(self, index):
        if self.handle is None:
            self.handle = object()
        self.current, clip = index, {}
        for frame in range(2):
            clip[frame] = super().read(index)
        return clip[1]


@pytest.mark.parametrize("record", [0, 28, 30])
def test_lazy_handles_and_local_containers_are_retried_without_workers(record):
    assert values_of(DataLoader(troubled(Ordinary, "error", record), 4)) == [
        3 * index + 1 for index in range(48)
    ]


def test_an_error_that_was_harmless_once_does_not_clear_an_edit_in_place():
    def dataset(faults):
        made = ScalesAnew(Trouble(dict.fromkeys(faults, "error"), "."))
        made.records[6]["box"] = 0.0
        return made

    assert values_of(DataLoader(dataset([6, 30]), 4, num_workers=1)) == values_of(
        data.DataLoader(dataset([]), 4)
    )


def test_errors_that_have_been_found_harmless_cost_no_more_workers():
    dataset = with_state.Plain(Trouble(dict.fromkeys([5, 15, 25, 35], "error"), "."))
    loader = DataLoader(dataset, 2, num_workers=1, prefetch_factor=1)
    assert values_of(loader) == [3 * index + 1 for index in range(48)]
    assert ["replaced" in incident.done for incident in loader.incidents] == [True, False, False, False]


def test_an_error_that_each_new_process_meets_once_is_survived():
    def cold(index):
        if index == 9 and not warm:
            warm.append(index)
            read_error()

    warm = []
    loader = DataLoader(with_state.Plain(cold), 4, num_workers=1)
    assert values_of(loader) == [3 * index + 1 for index in range(48)] and len(loader.incidents) == 1


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("what", ["lock", "queue"])
def test_no_retry_waits_for_what_the_failed_load_has_taken(what, workers):
    lock = multiprocessing.Lock() if workers else threading.Lock()
    records = multiprocessing.SimpleQueue() if workers else queue.Queue()
    for record in range(4):
        records.put(record)

    def with_lock(index):
        lock.acquire()
        if index == 3:
            read_error()
        lock.release()

    def with_queue(index):
        if records.get() == 3:
            read_error()

    dataset = with_state.Plain(with_lock if what == "lock" else with_queue)
    with pytest.raises(OSError, match="Input/output"):
        list(DataLoader(dataset, 4, sampler=range(4), num_workers=workers))
    if workers:
        records.close()


@pytest.mark.parametrize(
    "table", [lambda: [0, 0], lambda: {0: 0, 1: 0}, lambda: np.zeros(2, int)], ids=["list", "dict", "array"]
)
def test_cursors_in_a_table_are_found(table):
    class TakesTurns(with_state.Plain):
        turns = table()

        def read(self, index):
            self.trouble(index)
            self.turns[index % 2] += 1
            return 0

    incident, text = raised_by(DataLoader(troubled(TakesTurns, "kill"), 4, num_workers=1))
    assert incident.cause == "state-lost" and "TakesTurns.turns" in text


@pytest.mark.needs_linux
def test_the_keys_of_a_datasets_dictionary_are_not_reported():
    dataset = troubled(with_state.Plain, "kill")
    dataset.patients = {"jane@clinic.example": [np.zeros(1, int)]}
    dataset.read = lambda index: (
        dataset.trouble(index) or dataset.patients["jane@clinic.example"][0].__iadd__(1)[0]
    )
    incident, text = raised_by(DataLoader(dataset, 4, num_workers=1))
    assert "dataset.patients[...][0]" in text and "jane" not in text + str(incident.to_dict())


def claim():
    """As from a server, which shows in none of the dataset's objects."""
    for number in range(100):
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"claim-{number}")
            return number
    raise AssertionError("all are claimed")


class ClaimsRecords(with_state.Plain):
    def __getitem__(self, index):
        self.trouble(index)
        return index, claim()


class ClaimsUnseenShards(with_state.Stream):
    def __iter__(self):
        shard = claim()
        for item in range(8):
            self.trouble(item)
            yield 8 * shard + item


@pytest.mark.parametrize(
    ("kind", "cause"), [(ClaimsRecords, "state-lost"), (ClaimsUnseenShards, "stream-diverged")]
)
def test_a_first_batch_that_two_new_workers_make_differently_is_refused(kind, cause):
    assert raised_by(DataLoader(troubled(kind, "kill", 2), 4, num_workers=1))[0].cause == cause


def test_a_queue_that_is_only_written_to_is_no_obstacle():
    log = multiprocessing.SimpleQueue()

    class Logs(with_state.Plain):
        def read(self, index):
            log.put({}.get("name", index))
            return super().read(index)

    loader = DataLoader(troubled(Logs, "kill"), 4, num_workers=1)
    assert len(values_of(loader)) == 48 and recoveries(loader) == ["verified"]
    log.close()


def test_a_state_that_leaves_out_waiting_items_is_passed_over(monkeypatch):
    class Slow(with_state.HoldsItemsBack):
        def read(self, index):
            time.sleep(0.02)
            self.trouble(index)
            return 7 if index in (4, 12) else 7 * index + 1

    monkeypatch.setattr(attempts, "_SECONDS_TO_REPEAT", 0.001)
    loader = DataLoader(troubled(Slow, "kill", 44), 2, num_workers=1)
    assert len(values_of(loader)) == 48
    assert "from the start" in loader.incidents[0].evidence["recovery_note"]


def test_items_that_a_persistent_stream_carries_over_are_not_lost():
    class Packs(with_state.Stream):
        def __init__(self, trouble):
            super().__init__(trouble)
            self.waiting, self.epoch = [], multiprocessing.RawValue("i")

        def __iter__(self):
            self.trouble(self.epoch.value)
            for token in range(50):
                self.waiting.append(token)
                if len(self.waiting) == 7:
                    packed, self.waiting = self.waiting, []
                    yield packed

    def through(kind, dataset):
        loader = kind(dataset, None, num_workers=1, persistent_workers=True)
        return [list(loader) for dataset.epoch.value in range(3)]

    assert through(DataLoader, troubled(Packs, "kill", 1)) == through(data.DataLoader, Packs(int))
