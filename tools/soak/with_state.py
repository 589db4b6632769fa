"""Datasets with state, under kills and storage errors: an epoch must give torch's records, or an error.

Each sample is a name, a record and a random number. The name goes by the index alone, so it is always right,
and a check that trusted it would be fooled. The tests use these too.
"""

import errno
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import data

import steadyloader

SIZE = 48


class Trouble:
    """Strikes once at each of some records, in whichever process gets there first."""

    def __init__(self, faults, folder):
        self.faults, self.folder = faults, folder

    def __call__(self, record):
        if record not in self.faults:
            return
        try:
            Path(self.folder, str(record)).mkdir()
        except FileExistsError:
            return
        if self.faults[record] == "kill" and data.get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.EIO, "Input/output error")


class Plain:
    def __init__(self, trouble):
        self.trouble = trouble

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        noise = random.random()
        return f"{index}.jpg", self.read(index), noise

    def read(self, index):
        self.trouble(index)
        return 3 * index + 1

    def in_the_loop(self, step):
        pass


class Cursor(Plain):
    position = 0

    def read(self, index):
        self.position += 1
        self.trouble(index)
        return self.position


class ReopensAGenerator(Plain):
    records = None

    def read(self, index):
        self.records = self.records or self.open()
        if (record := next(self.records, None)) is None:
            self.records = None
            return self.read(index)
        return record

    def open(self):
        for record in range(10 * SIZE):
            self.trouble(record)
            yield record


class PopsAList(Plain):
    def __init__(self, trouble):
        super().__init__(trouble)
        self.waiting = list(range(10 * SIZE))

    def read(self, index):
        record = self.waiting.pop()
        self.trouble(index)
        return record


class Curriculum(Plain):
    """Its batches look alike until the count gets there."""

    def __init__(self, trouble):
        super().__init__(trouble)
        self.counts = {"seen": 0}

    def read(self, index):
        self.counts["seen"] += 1
        self.trouble(index)
        return self.counts["seen"] // 20


class OwnConnection(Plain):
    """A pipe that echoes stands for it. After an error, the reply is still waiting there."""

    ends = None

    def read(self, index):
        if self.ends is None:
            self.ends = [os.fdopen(fd, mode, 0) for fd, mode in zip(os.pipe(), ("rb", "wb"), strict=True)]
        self.ends[1].write(bytes([index + 100]))
        self.trouble(index)
        return self.ends[0].read(1)[0]

    def __del__(self):
        for end in self.ends or ():
            end.close()


class EditsInPlace(Plain):
    def __init__(self, trouble):
        super().__init__(trouble)
        self.labels = torch.arange(1, SIZE + 1)

    def read(self, index):
        self.labels[index] *= 2
        self.trouble(index)
        return int(self.labels[index])


class ChangedByTheLoop(Plain):
    first = 0

    def read(self, index):
        return self.first + super().read(index)

    def in_the_loop(self, step):
        self.first = 1000 * step


class SharedCounter(Plain):
    def __init__(self, trouble):
        super().__init__(trouble)
        self.claimed = multiprocessing.Value("i")

    def read(self, index):
        with self.claimed.get_lock():
            record = self.claimed.value = self.claimed.value + 1
        self.trouble(index)
        return record


class Stream(Plain, data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return map(self.__getitem__, range(*((info.id, SIZE, info.num_workers) if info else (SIZE,))))


class PlainStream(Stream):
    def __iter__(self):
        yield from super().__iter__()


class HoldsItemsBack(Stream):
    """Its state leaves out the rare items that wait for the end."""

    done = 0

    def __iter__(self):
        held = []
        for item in itertools.islice(super().__iter__(), self.done, None):
            self.done += 1
            if item[1] % 7:
                yield item
            else:
                held.append(item)
        self.done = 0
        yield from held

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class ReadsOnEachEpoch(Stream):
    position = 0

    def __iter__(self):
        for _ in range(SIZE // 3):
            self.position += 1
            self.trouble(self.position)
            yield "", self.position, 0


class ClaimsShards(Stream, SharedCounter):
    def __iter__(self):
        while True:
            with self.claimed.get_lock():
                shard, self.claimed.value = self.claimed.value, self.claimed.value + 6
            if shard >= SIZE:
                return
            yield from (("", Plain.read(self, index), 0) for index in range(shard, shard + 6))


MUST_SURVIVE = (Plain, ChangedByTheLoop, PlainStream, HoldsItemsBack)
KINDS = (
    *MUST_SURVIVE,
    *(
        ReadsOnEachEpoch,
        Cursor,
        ReopensAGenerator,
        PopsAList,
        Curriculum,
        OwnConnection,
        EditsInPlace,
        SharedCounter,
        ClaimsShards,
    ),
)


class Plan(NamedTuple):
    kind: type
    workers: int
    batch_size: int
    is_persistent: bool
    faults: dict


def random_plan(chance):
    faults = {chance.randrange(SIZE): chance.choice(["kill", "error"]) for _ in range(chance.randint(1, 3))}
    return Plan(
        chance.choice(KINDS), chance.randrange(3), chance.choice([1, 3, 8]), chance.random() < 0.3, faults
    )


def run(loader_class, plan, faults, **options):
    """The samples of three epochs, and the error that ended them."""
    seen = []
    with tempfile.TemporaryDirectory() as folder:
        dataset = plan.kind(Trouble(faults, folder))
        # torch's own persistent workers would edit the labels again in each epoch.
        is_persistent = plan.is_persistent and plan.workers > 0 and plan.kind is not EditsInPlace
        loader = loader_class(
            dataset,
            plan.batch_size,
            num_workers=plan.workers,
            persistent_workers=is_persistent,
            collate_fn=list,
            **options,
        )
        torch.manual_seed(0)
        random.seed(0)
        try:
            for _ in range(3):
                for step, batch in enumerate(loader):
                    seen += batch
                    dataset.in_the_loop(step)
        except (OSError, steadyloader.WorkerError) as error:
            return seen, repr(error)
    return seen, None


def problem_with(plan):
    """None if all is well. The second value says whether the job went on to its end."""
    expected, _ = run(data.DataLoader, plan, {})
    seen, error = run(steadyloader.DataLoader, plan, plan.faults, report_dir=False)
    if issubclass(plan.kind, SharedCounter):  # which worker gets a record is a race
        records, all_records = (sorted(sample[1] for sample in samples) for samples in (seen, expected))
        is_right = len(set(records)) == len(records) if error else records == all_records
    else:
        is_right = seen == (expected[: len(seen)] if error else expected)
    if error and plan.kind in (MUST_SURVIVE if plan.workers else [Plain]):
        return f"{plan} was not survived: {error}", False
    return None if is_right else f"{plan} gave other records than torch, and {error=}", not error
