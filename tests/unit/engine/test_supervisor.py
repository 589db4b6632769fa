"""The engine's loop as a state machine, with workers that exist only on paper.

A worker's batch tells how many it has made, so a task that is lost, repeated, misplaced or made from the
wrong state shows in every later batch.
"""

import itertools
import os
import random
import sys
from collections import deque
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from steadyloader.engine import core
from steadyloader.engine.core.messages import (
    Asked,
    Died,
    Dismiss,
    FailedToStart,
    Replied,
    Respond,
    Settle,
    Start,
    Told,
    Vacant,
)
from steadyloader.engine.core.policies import EpochStart
from steadyloader.engine.core.schedule import Answer, Batch, Schedule
from steadyloader.engine.core.supervisor import Supervisor
from steadyloader.engine.sampling.index_stream import IndexStream

CORE = os.path.dirname(core.__file__)
BAD_INDEX, QUESTION_INDEX = 3, 5


class State(NamedTuple):
    made: int = 0
    """Over all epochs for a map-style dataset, and in this one for a stream."""
    epoch: int = -1
    has_ended: bool = False

    def has_ended_in(self, epoch):
        return self.has_ended and self.epoch == epoch


class Worker:
    def __init__(self, id, state, length):
        self.id, self.state, self.length = id, state, length
        self.inbox, self.outbox = deque(), deque()
        self.is_alive, self.has_asked, self.response = True, False, None

    def work(self):
        if not (self.is_alive and self.inbox):
            return
        serial, index, epoch = self.inbox[0]
        if index == QUESTION_INDEX and self.response is None:
            if not self.has_asked:
                self.outbox.append(Asked(self.id, serial, index))
            self.has_asked = True
            return
        assert self.response in (None, index)
        self.has_asked, self.response = False, None
        self.inbox.popleft()
        self.outbox.append(Replied(self.id, serial, Answer(self.load(index, epoch), self.state)))

    def load(self, index, epoch):
        made = self.state.made
        if self.length is not None and self.state.epoch != epoch:
            made = 0
        if made == self.length:
            self.state = State(made, epoch, has_ended=True)
            return None
        self.state = State(made + 1, epoch)
        if index == BAD_INDEX:
            return ValueError((self.id, made, index))
        return Batch((self.id, made, index))

    def die(self):
        if self.is_alive:
            self.outbox.append(Died(self.id, None))
        self.is_alive = False


class FakeBackend:
    def __init__(self, lengths, chance):
        self.lengths, self.chance = lengths, chance
        self.serving = {}
        self.refusals = 0
        self._waits = 0

    @property
    def is_due_for_a_look(self):
        return self.chance.random() < 0.3

    def start(self, worker, state, plan):
        assert worker not in self.serving
        if self.refusals:
            self.refusals -= 1
            raise BlockingIOError
        self.serving[worker] = Worker(worker, state, self.lengths[worker])

    def finish_starting(self):
        pass

    def send(self, task, epoch):
        self.serving[task.worker].inbox.append((task.serial, task.index, epoch.number))
        self._waits = 0

    def respond(self, worker, response):
        self.serving[worker].response = response

    def events(self, may_wait, attention_of, guard):
        self._waits += may_wait
        if self._waits > 2000:
            pytest.fail("the supervisor waits for something that will never come")
        for worker in self.chance.sample(list(self.serving.values()), len(self.serving)):
            attention_of(worker.id)
            if may_wait and self.chance.random() < 0.5:
                guard.pause_for(worker.work)
            if self.chance.random() < 0.03:
                worker.die()
            while worker.outbox and worker.id in self.serving:
                if type(worker.outbox[0]) is Died:
                    del self.serving[worker.id]
                yield worker.outbox.popleft()

    def dismiss(self, worker, parting):
        del self.serving[worker]

    def dismiss_all(self):
        self.serving.clear()

    def last_deaths(self):
        return []

    def shut_down(self, hurry):
        self.serving.clear()


class ReplaceEveryWorker:
    def start_epoch(self, epoch, indices, is_a_resume):
        pass

    def decide(self, event):
        match event:
            case Replied(worker, _, answer):
                return [Settle(worker, answer)]
            case Asked(worker, _, question):
                return [Respond(worker, question)]
            case Told(worker, _):
                return [Dismiss(worker)]
            case Vacant(worker, need):
                return [Start(worker, need)]
            case FailedToStart(_, error) if not isinstance(error, BlockingIOError):
                raise error
        return []

    def account_for(self, task):
        if isinstance(task.answer.result, ValueError):
            raise task.answer.result

    def report_unused(self, task, result):
        pass


def interrupt_after(lines):
    """Return a trace function that raises KeyboardInterrupt on a later line of the core."""
    count = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(CORE) or frame.f_code.co_name == "<genexpr>":
            return None
        if event == "line" and next(count) == lines:
            raise KeyboardInterrupt
        return trace

    return trace


class Training(RuleBasedStateMachine):
    @initialize(
        lengths=st.lists(st.none(), min_size=1, max_size=4)
        | st.lists(st.integers(0, 5), min_size=1, max_size=4),
        prefetch=st.integers(0, 3),
        in_order=st.booleans(),
        chance=st.randoms(use_true_random=True),
    )
    def build(self, lengths, prefetch, in_order, chance):
        """A length of None stands for a map-style dataset, and a prefetch of 0 for num_workers=0."""
        self.lengths = lengths if prefetch else lengths[:1]
        self.is_stream = lengths[0] is not None
        self.window, self.chance = prefetch * len(self.lengths), chance
        self.in_order = in_order or not prefetch
        self.build_supervisor()
        self.indices = None
        self.start_epoch(size=12)

    def build_supervisor(self):
        self.backend = FakeBackend(self.lengths, self.chance)
        self.schedule = Schedule([State()] * len(self.lengths), self.window, self.in_order)
        self.supervisor = Supervisor(self.schedule, self.backend, ReplaceEveryWorker(), is_persistent=True)

    def sampler(self):
        indices = itertools.repeat(None) if self.is_stream else iter(range(self.size))
        return IndexStream(indices, lambda index: index, list)

    @rule(size=st.integers(0, 20))
    def start_epoch(self, size):
        workers = len(self.lengths)
        if self.indices is None:
            self.made_before = [0] * workers
        elif not self.is_stream:  # the batches that were read ahead count too
            for number in range(self.indices.pulled):
                self.made_before[number % workers] += 1
        self.size = size
        self.indices = self.sampler()
        self.supervisor.start_epoch(lambda: EpochStart(self.indices), timeout=0)
        self.expected = self.batches_of_the_epoch()
        self.may_be_lost = 0

    def batches_of_the_epoch(self):
        workers = len(self.lengths)
        if self.is_stream:
            turns = itertools.product(range(max(self.lengths)), range(workers))
            return [(worker, made, None) for made, worker in turns if made < self.lengths[worker]]
        return [(k % workers, self.made_before[k % workers] + k // workers, k) for k in range(self.size)]

    def next_batch(self):
        try:
            return self.supervisor.next_batch(timeout=0)
        except ValueError as error:
            assert error.args[0][2] == BAD_INDEX
            return error.args[0]
        except StopIteration:
            return None

    def check(self, batch):
        if batch is None:
            assert len(self.expected) <= self.may_be_lost
        elif self.in_order:
            lost = self.expected.index(batch)
            assert lost <= self.may_be_lost
            del self.expected[: lost + 1]
            self.may_be_lost = 0
        elif self.is_stream:
            self.expected.remove(batch)
        else:  # any worker may have made it
            [same_index] = [each for each in self.expected if each[2] == batch[2]]
            self.expected.remove(same_index)

    @rule(count=st.integers(1, 8))
    def take_batches(self, count):
        for _ in range(count):
            self.check(self.next_batch())

    @rule(lines=st.integers(0, 150))
    def press_ctrl_c(self, lines):
        """As in torch, the batch in hand may go with the exception. A lost index must be an error."""
        before = sys.gettrace()
        sys.settrace(interrupt_after(lines))
        try:
            # A tracer can raise where no signal does, and leave an exception as the one being handled.
            [batch] = (self.next_batch() for _ in "1")  # a generator has its own
        except KeyboardInterrupt:
            self.may_be_lost += 1
            try:
                batch = self.next_batch()
            except RuntimeError as error:
                assert "may have lost a batch" in str(error)
                self.build_supervisor()
                self.indices = None
                self.start_epoch(self.size)
                return
        finally:
            sys.settrace(before)
        self.check(batch)

    @precondition(lambda self: self.backend.serving)
    @rule(what=st.sampled_from(["works", "dies", "asks to be replaced"]))
    def meanwhile_a_worker(self, what):
        worker = self.chance.choice(list(self.backend.serving.values()))
        if what == "works":
            for _ in list(worker.inbox):
                worker.work()
        elif what == "dies":
            worker.die()
        else:
            worker.outbox.append(Told(worker.id, None))

    @rule(count=st.integers(1, 3))
    def refuse_forks(self, count):
        self.backend.refusals = count

    @precondition(lambda self: not self.schedule.has_finished)
    @rule()
    def resume_from_a_checkpoint(self):
        position, mark = self.schedule.position(), self.indices.mark(with_substitutes=False)
        self.supervisor.close()
        assert not self.backend.serving
        self.build_supervisor()
        self.indices = self.sampler()
        self.indices.skip_to(mark.pulled)
        self.indices.seek(mark)
        self.supervisor.start_epoch(lambda: EpochStart(self.indices, position=position), timeout=0)

    @invariant()
    def no_more_is_read_ahead_than_the_window(self):
        assert len(self.schedule.tasks) <= self.window + 1

    def teardown(self):
        if hasattr(self, "expected"):
            while batch := self.next_batch():
                self.check(batch)
            self.check(None)


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=300, stateful_step_count=30, deadline=None)


@pytest.mark.parametrize("lengths", [[None], [None, None], [1, 3]], ids=["inline", "map-style", "streams"])
@pytest.mark.parametrize("seed", range(3))
def test_ctrl_c_on_each_line_in_turn(lengths, seed):
    for lines in range(250):
        training = Training()
        training.build(lengths, prefetch=len(lengths) - 1, in_order=True, chance=random.Random(seed))
        training.take_batches(seed)
        training.press_ctrl_c(lines)
        training.teardown()


def test_workers_are_shut_down_although_closing_is_interrupted():
    class InterruptedScaling:
        def before_closing(self):
            raise KeyboardInterrupt

    backend = FakeBackend([None], random.Random(0))
    supervisor = Supervisor(Schedule([State()], 2), backend, ReplaceEveryWorker(), InterruptedScaling())
    supervisor.start_workers()
    assert backend.serving
    with pytest.raises(KeyboardInterrupt):
        supervisor.close()
    assert not backend.serving


def test_an_earlier_ctrl_c_at_a_prompt_hurries_no_shutdown(monkeypatch):
    monkeypatch.setattr(sys, "last_type", KeyboardInterrupt, raising=False)
    backend, hurried = FakeBackend([None], random.Random(0)), []
    backend.shut_down = hurried.append
    Supervisor(Schedule([State()], 2), backend, ReplaceEveryWorker()).close()
    assert hurried == [False]


def test_starting_over_keeps_a_state_that_the_policy_has_set():
    schedule = Schedule([State()], 2)
    schedule.start_epoch()
    schedule.assign(0, 0)
    schedule.settle(0, Answer(Batch(0), State(made=1)))
    schedule.set_state(0, State(made=7))
    schedule.rebuild()
    assert schedule.queues[0].state == State(made=7)
