"""A worker that autoscale adds must get the dataset as the first ones did."""

import functools
import multiprocessing
import os
import queue
import subprocess
import threading
import time

import pytest
from autoscaling import Augmented, autoscaled, stepping
from support import (
    Times,
    ids,
    kill,
)

from steadyloader import DataLoader
from steadyloader.engine.autoscale import autoscaler
from steadyloader.engine.autoscale.controller import Controller


@pytest.mark.parametrize(
    "change",
    [
        lambda d: setattr(d, "scale", 2),
        lambda d: setattr(d, "extra", 2),
        lambda d: d.labels.__setitem__(119, 2),
    ],
    ids=["an attribute", "a new one", "one member"],
)
def test_workers_that_start_later_do_not_see_a_change_that_the_others_cannot(change):
    class Scaled(Augmented):
        scale = 1

        def draw(self):
            return [self.scale * getattr(self, "extra", 1) * self.labels[119]]

    (dataset := Scaled(120, seconds=0.01)).labels = [1] * 120
    scales = set()
    for batch in stepping(autoscaled(dataset, 1)):
        scales.update(batch[:, 1].tolist())
        change(dataset)
    assert scales == {1}


def test_workers_that_start_later_do_not_hold_the_trainers_pipe_open():
    batches = iter(loader := autoscaled(Augmented(10_000, seconds=0.01), 1))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as program:
        next(batch for batch in stepping(batches) if loader.stats["workers"] > 1)
        program.stdin.close()
        assert program.wait(20) == 0


class AsksAProgram(Augmented):
    program = None

    def __getitem__(self, index):
        if self.program is None:
            self.program = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.program.stdin.write(b"%d\n" % index)
        return super().__getitem__(int(self.program.stdout.readline()))


def test_workers_that_start_later_do_not_share_a_program_with_the_trainer():
    batches = iter(loader := autoscaled(dataset := AsksAProgram(100, seconds=0.01), 1))
    dataset[0]
    with dataset.program:
        assert ids(stepping(batches)) == list(range(100))
    assert loader.stats["workers"] > 1 and not loader.incidents


class OpensOnFirstUse(Augmented):
    handle = None

    def __init__(self, opening):
        super().__init__(100, seconds=0.01)
        self.new_pipe, self.handles, self.pipes = opening, {}, queue.SimpleQueue()

    def opening(self):
        self.pipes.put(pipe := self.new_pipe())
        return pipe

    def as_attribute(self):
        if self.handle is None:
            self.handle = self.opening()
        return self.handle

    def as_member(self):
        if "only" not in self.handles:
            self.handles["only"] = self.opening()
        return self.handles["only"]

    @functools.cached_property
    def as_property(self):
        return self.opening()


class PipeInAThreadsValues(OpensOnFirstUse):
    def __init__(self, opening):
        super().__init__(opening)
        self.local = threading.local()

    def opened(self):
        if not hasattr(self.local, "pipe"):
            self.local.pipe = self.opening()
        return self.local.pipe

    def __getitem__(self, index):
        return super().__getitem__(echoed(self.opened(), index))


class PipeInACache(OpensOnFirstUse):
    @functools.lru_cache  # noqa: B019
    def opened(self):
        return self.opening()

    def __getitem__(self, index):
        return super().__getitem__(echoed(self.opened(), index))


class PipeAttribute(OpensOnFirstUse):
    def __getitem__(self, index):
        return super().__getitem__(echoed(self.as_attribute(), index))


class PipeMember(OpensOnFirstUse):
    def __getitem__(self, index):
        return super().__getitem__(echoed(self.as_member(), index))


class PipeProperty(OpensOnFirstUse):
    def __getitem__(self, index):
        return super().__getitem__(echoed(self.as_property, index))


def echoed(pipe, index):
    reading, writing = (end if isinstance(end, int) else end.fileno() for end in pipe)
    os.write(writing, bytes([index]))
    return os.read(reading, 1)[0]


@pytest.mark.parametrize(
    "opening", [os.pipe, lambda: multiprocessing.Pipe(False)], ids=["os", "multiprocessing"]
)
@pytest.mark.parametrize(
    "kind", [PipeAttribute, PipeMember, PipeProperty, PipeInAThreadsValues, PipeInACache]
)
def test_workers_that_start_later_do_not_share_a_handle_with_the_trainer(kind, opening):
    batches = iter(loader := autoscaled(dataset := kind(opening), 1))
    dataset[0]
    assert ids(stepping(batches)) == list(range(100))
    assert loader.stats["workers"] > 1 and not loader.incidents
    for end in dataset.pipes.get():
        os.close(end) if isinstance(end, int) else end.close()


def test_a_replacement_does_not_use_a_program_that_the_trainer_started_later():
    dataset = AsksAProgram(100, {50: Times(kill)})
    batches = iter(DataLoader(dataset, num_workers=1))
    dataset[0]
    with dataset.program:
        assert ids(batches) == list(range(100))


def deciding(monkeypatch, workers):
    """The controller takes its count from `workers()`, at every step."""

    def observe(controller, news, longest_batch, present, machine):
        controller.workers, controller.window = min(workers(), machine.most_workers), 6

    monkeypatch.setattr(Controller, "observe", observe)
    monkeypatch.setattr(autoscaler, "TICK", 0)


class Scaled(Augmented):
    scale = 1

    def draw(self):
        return [self.scale]


def test_a_change_is_seen_while_another_worker_is_being_set_up(monkeypatch):
    deciding(monkeypatch, lambda: 1 + dataset.scale)
    dataset, scales = Scaled(400, seconds=0.01), set()
    batches = iter(autoscaled(dataset, 1, worker_init_fn=lambda number: time.sleep(0.5 * bool(number))))
    for batch in stepping(batches):
        scales.update(batch[:, 1].tolist())
        if len(batches._workers) > 1:
            dataset.scale = 2
    assert scales == {1} and dataset.scale == 2


@pytest.mark.parametrize("persistent", [False, True])
def test_after_a_change_the_count_that_was_asked_for_can_still_be_had(persistent, monkeypatch):
    deciding(monkeypatch, lambda: 1 if dataset.scale <= 2 else 3)
    loader = autoscaled(dataset := Scaled(80, seconds=0.01), 3, persistent_workers=persistent)
    for _ in range(3):
        for step, _ in enumerate(loader):
            dataset.scale += step == 0
    assert loader.stats["workers"] == 3
