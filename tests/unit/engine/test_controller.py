"""The controller on simulated machines. Each rank has its own, and all draw on the same cores and storage."""

import itertools
import math
import random
from dataclasses import dataclass, field

import pytest

from steadyloader.engine.autoscale.controller import Controller, Machine, Measurement

TICK, MB, GB = 0.1, 1e6, 1e9
MACHINES = [(2, 1), (2, 2), (4, 1), (8, 8), (16, 4), (24, 8), (64, 1), (96, 8), (256, 1), (256, 8)]
on_each_machine = pytest.mark.parametrize(("cores", "ranks"), MACHINES)


@dataclass
class Job:
    cores: int
    ranks: int
    computing: float = 0.001
    """Seconds for a batch, as are the next three."""
    storage: float = 0
    step: float = 0.02
    longest: float = 0
    storage_rate: float = math.inf
    """Batches a second, for all ranks."""
    memory: float = 1000 * GB
    worker_bytes: float = 50 * MB
    batch_bytes: float = MB
    asked: int = 4
    most_workers: int = 256
    counts: list = field(default_factory=list)
    peak_bytes: float = 0

    def __post_init__(self):
        self.controllers = [Controller(self.asked, 2 * self.asked) for _ in range(self.ranks)]
        self.noise = random.Random(0)

    def rate(self, workers, everyones):
        """A rank's batches a second."""
        shared = min(self.cores / self.computing, self.storage_rate) * workers / everyones
        return min(1 / self.step, workers / (self.computing + self.storage), shared)

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            counts = [controller.workers for controller in self.controllers]
            used = sum(c.workers * self.worker_bytes + c.window * self.batch_bytes for c in self.controllers)
            self.counts.append(counts)
            self.peak_bytes = max(self.peak_bytes, used)
            free = (self.memory - used) / self.ranks
            machine = Machine(
                self.cores / self.ranks, free, self.worker_bytes, self.batch_bytes, self.most_workers
            )
            for controller, workers in zip(self.controllers, counts, strict=True):
                controller.observe(self.measure(workers, sum(counts)), self.longest, workers, machine)
        return self

    def measure(self, workers, everyones):
        rate = self.rate(workers, everyones)
        made = rate * TICK * self.noise.uniform(0.9, 1)
        alone = (self.computing + self.storage) * self.noise.uniform(0.8, 1.2)
        is_fed = rate == 1 / self.step
        extra = 0 if is_fed else max(workers / rate - self.computing - self.storage, 0)
        slowed, queueing = (extra, 0) if self.storage_rate < self.cores / self.computing else (0, extra)
        computing = alone * self.computing / (self.computing + self.storage)
        waited = 0 if is_fed else max(TICK - made * self.step, 0)
        return Measurement(
            TICK, waited, made, made, made * (alone + slowed), made * computing, made * queueing
        )

    @property
    def share_of_the_best(self):
        best = max(self.rate(count, count * self.ranks) for count in range(1, self.most_workers + 1))
        return min(self.rate(count, sum(self.counts[-1])) for count in self.counts[-1]) / best

    def changes(self, seconds):
        """Of any one rank's count, at the end of the run."""
        latest = zip(*self.counts[-round(seconds / TICK) :], strict=True)
        return max(sum(a != b for a, b in itertools.pairwise(counts)) for counts in latest)


@on_each_machine
@pytest.mark.parametrize("computing", [0.002, 0.05, 0.4, 3])
@pytest.mark.parametrize("asked", [1, 16])
def test_work_that_computes_gets_what_it_needs_and_no_more_than_the_cores(cores, ranks, computing, asked):
    job = Job(cores, ranks, computing, asked=asked).run(200)
    share = math.ceil(cores / ranks)
    assert job.share_of_the_best > 0.95 and job.changes(100) == 0
    assert max(map(max, job.counts)) <= max(share, asked)
    assert max(job.counts[-1]) <= min(share, 2 * computing / job.step + 3)


@on_each_machine
@pytest.mark.parametrize("storage", [0.05, 0.32, 2])
def test_work_that_waits_for_storage_gets_more_workers_than_cores(cores, ranks, storage):
    job = Job(cores, ranks, storage=storage).run(120)
    assert job.share_of_the_best == 1 and job.changes(60) == 0
    assert max(job.counts[-1]) <= 2 * storage / job.step + 3


@on_each_machine
def test_work_that_does_both(cores, ranks):
    job = Job(cores, ranks, computing=0.1, storage=0.2).run(120)
    assert job.share_of_the_best > 0.9 and job.changes(60) == 0
    assert max(job.counts[-1]) <= 3.6 * cores / ranks + 1


@pytest.mark.parametrize("ranks", [1, 8])
def test_saturated_storage_is_not_given_ever_more_workers(ranks):
    job = Job(64, ranks, storage=0.3, storage_rate=25 * ranks).run(1000)
    assert job.share_of_the_best > 0.9
    assert job.changes(500) <= 4 and max(map(max, job.counts)) <= 50


@on_each_machine
@pytest.mark.parametrize(("worker_bytes", "batch_bytes"), [(2 * GB, MB), (50 * MB, GB)])
def test_memory_bounds_the_workers_and_the_read_ahead(cores, ranks, worker_bytes, batch_bytes):
    sizes = {"memory": 32 * GB * ranks, "worker_bytes": worker_bytes, "batch_bytes": batch_bytes}
    job = Job(cores, ranks, storage=2, longest=5, asked=2, **sizes).run(120)
    assert job.peak_bytes < 0.6 * job.memory
    assert min(job.counts[-1]) > 2 and job.changes(60) == 0


def test_a_slow_batch_deepens_the_read_ahead():
    even, uneven = (Job(8, 1, storage=0.05, longest=longest).run(10) for longest in (0.05, 1))
    assert even.controllers[0].window < 16 and uneven.controllers[0].window >= 1 / uneven.step


def test_batches_that_vary_a_little_get_no_larger_window():
    assert Job(2, 1, computing=0.1, longest=0.135, asked=2).run(30).controllers[0].window == 4


def test_it_follows_a_change_in_the_work():
    job = Job(16, 1, storage=0.5).run(30)
    busy, job.storage = job.counts[-1][0], 0.02
    assert busy >= 25 and job.run(60).counts[-1][0] <= 4
    job.storage = 0.5
    assert job.run(30).share_of_the_best == 1


def test_work_that_swings_does_not_swing_the_workers_for_long():
    job = Job(16, 1)
    for job.storage in [0.5, 0.02] * 40:
        job.run(10)
    assert job.changes(400) == 0 and job.counts[-1][0] >= 25


def test_max_workers_holds():
    assert max(Job(64, 1, storage=2, most_workers=7).run(30).counts) == [7]


def test_workers_go_at_once_when_they_no_longer_fit():
    job = Job(64, 1, storage=0.5, memory=32 * GB).run(30)
    assert job.counts[-1][0] >= 25
    job.worker_bytes = 2 * GB
    assert job.run(2 * TICK).counts[-1][0] * job.worker_bytes < 0.6 * job.memory
