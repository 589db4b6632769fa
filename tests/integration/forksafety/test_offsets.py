"""Files that were opened before the fork."""

import fcntl
import io
import itertools
import multiprocessing
import os
import random
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Times, kill, outline, raised_by
from torch.utils import data

from steadyloader import DataLoader

RECORDS = [bytes([number]) * 20_000 for number in range(8)]
# Workers that start on neighbouring records can be right by luck: one reads on where the other stopped.
ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class Crossing(io.FileIO):
    """Makes the race certain: both workers seek, and only then does either read."""

    barrier = None

    def seek(self, *arguments):
        position = super().seek(*arguments)
        if self.barrier and data.get_worker_info():
            barrier, self.barrier = self.barrier, None
            barrier.wait(30)
        return position


def plain():
    Path("records").write_bytes(b"".join(RECORDS))
    file = Crossing("records")
    return file, lambda index: (file.seek(20_000 * index), file.read(20_000))[1]


def zipped():
    with zipfile.ZipFile("records", "w") as archive:
        for number, record in enumerate(RECORDS):
            archive.writestr(str(number), record)
    archive = zipfile.ZipFile(file := Crossing("records"))
    return file, lambda index: archive.read(str(index))


def tarred():
    with tarfile.open("records", "w") as archive:
        for number, record in enumerate(RECORDS):
            archive.addfile(_member(number), io.BytesIO(record))
    archive = tarfile.TarFile(fileobj=(file := Crossing("records")))
    members = archive.getmembers()
    return file, lambda index: archive.extractfile(members[index]).read()


def _member(number):
    member = tarfile.TarInfo(str(number))
    member.size = 20_000
    return member


def hdf5():
    h5py = pytest.importorskip("h5py")
    with h5py.File("records", "w") as store:
        store["rows"] = np.frombuffer(b"".join(RECORDS), "u1").reshape(8, -1)
    rows = h5py.File(file := Crossing("records"), "r")["rows"]
    return file, lambda index: rows[index].tobytes()


def read_all(kind, opener):
    file, read = opener()
    file.barrier = multiprocessing.Barrier(2)

    def read_or_fail(index):
        try:
            return read(index)
        except Exception as error:
            return repr(error)

    with file:
        records = list(kind(ORDER, None, collate_fn=read_or_fail, num_workers=2))
    return [records[ORDER.index(index)] for index in range(8)]


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize("opener", [plain, zipped, tarred, hdf5])
def test_plain_pytorch_reads_wrong_records_and_steadyloader_does_not(opener):
    assert read_all(data.DataLoader, opener) != RECORDS
    assert read_all(DataLoader, opener) == RECORDS


def test_lmdb_opened_before_the_fork():
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open("store") as store, store.begin(write=True) as writing:
        for number, record in enumerate(RECORDS):
            writing.put(bytes([number]), record)
    with lmdb.open("store", readonly=True, lock=False) as store:

        def read(index):
            with store.begin() as reading:
                return reading.get(bytes([index]))

        loader = DataLoader(range(8), None, collate_fn=read, num_workers=2)
        assert list(loader) == RECORDS and loader.incidents == []


class Lines(data.IterableDataset):
    def __init__(self, file, sharded, fault=None):
        self.file, self.sharded, self.fault = file, sharded, fault
        file.readline()  # a header, which leaves the buffer part full

    def __iter__(self):
        info = data.get_worker_info()
        shard = (info.id, None, info.num_workers) if self.sharded else (None,)
        for line in itertools.islice(self.file, *shard):
            if self.fault and int(line) == 5001:
                self.fault()
            yield int(line)


@pytest.fixture
def numbers():
    Path("numbers").write_text("header\n" + "".join(f"{number}\n" for number in range(9000)))
    with open("numbers") as file:
        yield file


def test_a_sharded_stream_gets_every_line_each_epoch_and_after_a_kill(numbers):
    loader = DataLoader(Lines(numbers, sharded=True, fault=Times(kill)), 100, num_workers=2)
    os.remove("numbers")
    for _ in range(2):
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(9000))
    assert numbers.readline() == "0\n"


@pytest.mark.parametrize("batch_size", [10, 4000])
def test_a_stream_that_relied_on_the_shared_offset_raises(numbers, batch_size):
    incident, text = raised_by(DataLoader(Lines(numbers, sharded=False), batch_size, num_workers=2))
    assert incident.cause == "shared-handle" and "numbers" in incident.summary and "islice" in text


def test_a_stream_that_repeats_itself_without_a_file_is_the_users_business(numbers):
    class Same(data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    loader = DataLoader(Same(), 4, num_workers=2)
    assert len(list(loader)) == 2 and outline(loader) == []


def test_writable_files_pipes_and_locks_stay_shared():
    Path("locked").write_text("0123456789")
    read_end, write_end = os.pipe()
    os.write(write_end, b"abcd")
    with open("log", "wb", buffering=0) as log, open("locked", "rb", buffering=0) as locked:
        fcntl.flock(locked, fcntl.LOCK_EX)

        def use(_):
            fcntl.flock(locked, fcntl.LOCK_EX | fcntl.LOCK_NB)
            log.write(b"x")
            return os.read(read_end, 1)

        assert sorted(DataLoader(range(4), collate_fn=use, num_workers=2)) == [b"a", b"b", b"c", b"d"]
        assert log.tell() == 4
    os.close(read_end)
    os.close(write_end)


class Whole(data.IterableDataset):
    def __init__(self, file, arrange):
        self.file, self.arrange = file, arrange

    def __iter__(self):
        with self.file:
            lines = self.file.readlines()[1:]
        return map(int, self.arrange(lines))


def test_a_stream_that_closes_the_file_is_caught_too(numbers):
    assert raised_by(DataLoader(Whole(numbers, list), 100, num_workers=2))[0].cause == "shared-handle"


@pytest.mark.parametrize(
    "arrange",
    [
        lambda lines: random.sample(lines, 9000),
        lambda lines: ["0"] * 100 + lines[data.get_worker_info().id :: 2],
    ],
    ids=["shuffled and not sharded", "sharded with an equal start"],
)
def test_a_stream_that_may_repeat_records_raises(numbers, arrange):
    assert raised_by(DataLoader(Whole(numbers, arrange), 100, num_workers=2))[0].cause == "shared-handle"


class Records:
    def __init__(self, file, seeks):
        self.file, self.seeks = file, seeks

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        if self.seeks:  # as a reader of chunks does, so that workers stop at the same offsets
            self.file.seek(index // 100 * 800)
            return int(np.frombuffer(self.file.read(800), "i8")[index % 100]), random.random()
        return int.from_bytes(self.file.read(8), "little"), random.random()


class AugmentedRecords(data.IterableDataset):
    def __init__(self, file, sharded):
        self.file, self.sharded = file, sharded

    def __iter__(self):
        records = iter(lambda: self.file.read(8), b"")
        for record in itertools.islice(records, *((self.worker, None, 2) if self.sharded else (None,))):
            yield int.from_bytes(record, "little") + self.rng.random()


def set_up_dataset(worker):
    info = data.get_worker_info()
    info.dataset.rng, info.dataset.worker = np.random.default_rng(info.seed), worker


@pytest.fixture(params=[0, 4096], ids=["unbuffered", "buffered"])
def records(request):
    np.arange(4000).tofile("records")
    with open("records", "rb", buffering=request.param) as file:
        yield file


def test_a_map_style_dataset_that_reads_in_turn_raises(records):
    incident, text = raised_by(DataLoader(Records(records, seeks=False), 10, num_workers=2))
    assert (incident.cause, incident.confidence) == ("shared-handle", "proved") and "file.seek" in text


@pytest.mark.parametrize("seek", [lambda file: io.BytesIO().seek(0), lambda file: file.seek(0, 1)])
@pytest.mark.parametrize("is_a_stream", [False, True])
def test_no_call_named_seek_hides_that(records, seek, is_a_stream):
    def read(index):
        seek(records)
        return int.from_bytes(records.read(8), "little")

    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(read, range(2000))

    dataset = Stream() if is_a_stream else Through(read)
    assert raised_by(DataLoader(dataset, 10, num_workers=2))[0].cause == "shared-handle"


class Through:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return self.read(index)


def test_workers_that_seek_to_the_same_places_are_left_alone(records):
    loader = DataLoader(Records(records, seeks=True), 10, num_workers=2)
    assert [int(i) for batch, _ in loader for i in batch] == list(range(4000)) and loader.incidents == []


def test_a_stream_that_augments_the_same_records_raises(records):
    loader = DataLoader(AugmentedRecords(records, False), 10, num_workers=2, worker_init_fn=set_up_dataset)
    assert raised_by(loader)[0].cause == "shared-handle"


def test_a_stream_that_augments_its_own_share_is_left_alone(records):
    loader = DataLoader(AugmentedRecords(records, True), 10, num_workers=2, worker_init_fn=set_up_dataset)
    assert sorted(torch.cat(list(loader)).long().tolist()) == list(range(4000)) and loader.incidents == []


def test_a_dataset_that_seeks_is_never_tried_in_another_worker(records):
    starts = multiprocessing.Value("i")

    def count(worker):
        starts.value += 1

    loader = DataLoader(Records(records, seeks=True), 500, num_workers=1, worker_init_fn=count)
    assert len(list(loader)) == len(list(loader)) == 8 and starts.value == 2


def test_a_stream_that_seeks_may_give_every_worker_every_record(records):
    class Views(data.IterableDataset):
        def __iter__(self):
            return (Records(records, seeks=True)[index] for index in range(400))

    loader = DataLoader(Views(), 10, num_workers=2)
    assert len(list(loader)) == 80 and loader.incidents == []


@pytest.mark.parametrize("kills", [0, 1])
def test_a_lone_worker_reads_on_from_epoch_to_epoch(kills):
    fuse = Times(kill, kills)

    class Some(data.IterableDataset):
        def __iter__(self):
            for _ in range(100):
                if (record := int.from_bytes(file.read(8), "little")) == 150:
                    fuse()
                yield record

    np.arange(4000).tofile("records")
    with open("records", "rb", buffering=0) as file:
        loader = DataLoader(Some(), 10, num_workers=1)
        assert torch.cat([*loader, *loader, *loader]).tolist() == list(range(300))
        assert len(loader.incidents) == kills and file.tell() == 2400


def test_a_replacement_has_its_own_offset_in_a_writable_file_that_the_trainer_opened_later():
    Path("records").write_bytes(b"".join(RECORDS))
    die, opened = Times(kill), []

    class OpensOnFirstUse:
        def __len__(self):
            return len(RECORDS)

        def __getitem__(self, index):
            if not opened:
                opened.append(io.FileIO("records", "r+"))
            if index == 5:
                die()
            opened[0].seek(20_000 * index)
            return opened[0].read(20_000)

    batches = iter(loader := DataLoader(dataset := OpensOnFirstUse(), None, num_workers=1))
    dataset[0]
    with opened[0] as file:
        assert list(batches) == RECORDS and len(loader.incidents) == 1
        assert file.tell() == 20_000


def test_a_member_that_reads_in_turn_is_found_whenever_it_is_first_used(records):
    dataset = data.ConcatDataset([[(0, 0.0)] * 200, Records(records, seeks=False)])
    order = [*range(103), *range(200, 400), *range(103, 200)]
    assert raised_by(DataLoader(dataset, 10, sampler=order, num_workers=2))[0].cause == "shared-handle"


def test_workers_that_come_to_the_same_files_in_other_orders_are_found():
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            for file in random.sample(files, len(files)):
                yield from iter(lambda file=file: file.read(8), b"")

    for number in range(6):
        np.arange(40 * number, 40 * number + 40).tofile(f"records-{number}")
    files = [io.FileIO(f"records-{number}") for number in range(6)]
    torch.manual_seed(0)
    try:
        assert raised_by(DataLoader(Shuffled(), 4, num_workers=2))[0].cause == "shared-handle"
    finally:
        for file in files:
            file.close()


def test_a_stream_that_seeks_at_random_and_cannot_be_repeated_is_left_alone():
    class Draws(data.IterableDataset):
        def __iter__(self):
            chance = random.SystemRandom()
            for _ in range(200):
                (file := chance.choice(files)).seek(8 * chance.randrange(40))
                yield int.from_bytes(file.read(8), "little")

    for number in range(30):
        np.arange(40).tofile(f"records-{number}")
    files = [io.FileIO(f"records-{number}") for number in range(30)]
    try:
        assert len(list(loader := DataLoader(Draws(), 4, num_workers=2))) == 100 and not loader.incidents
    finally:
        for file in files:
            file.close()
