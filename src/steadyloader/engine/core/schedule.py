"""Which worker makes which batch, and in what order they are handed over. No I/O.

The default rules are torch's. Each change is made in such an order that, after an interruption at any line,
`rebuild` can finish it from `tasks`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

State = Any
"""All that a new worker needs to go on where another left off. It is never changed, only replaced.

That includes the index and fingerprint of the last batch, so that the new worker can make it again.
The core asks it one thing: `has_ended_in(epoch)`, which says whether the worker's stream is over.
"""


class Batch(NamedTuple):
    """A batch as the user will get it."""

    data: Any


@dataclass(slots=True)
class Answer:
    """What became of a task, and the state that it left its worker in."""

    result: Any
    """A `Batch`. Anything else is the fault policy's: an error to raise, or a reason to give nothing."""
    state: State
    failures: tuple[Any, ...] = ()
    """The samples that failed on the way. This and the rest are only for the fault policy's reports."""
    pid: int | None = None
    check: Any = None
    """What a new worker found when it made its predecessor's last batch again, if this is its first."""
    contents: Any = None
    """Which samples the batch holds, where its index does not tell. This is for listeners."""


@dataclass(slots=True, eq=False)
class Task:
    """One of the sampler's indices, from the moment that it is pulled until its batch is handed over."""

    worker: int
    number: int
    """Its position among the epoch's indices."""
    index: Any
    serial: int = 0
    """Unique over all epochs, and rising. A reply names its request by this."""
    answer: Answer | None = None
    is_followed: bool = False
    """Whether the sampler has been asked for the index that takes this task's place."""
    overrides: Any = None
    """The fault policy's instructions to the worker, such as a sample to leave out."""
    seed: int | None = None
    """Where all its random numbers come from. With None the worker goes on from its previous batch."""
    recheck: Any = None
    """Another worker's batch, which this worker is to make again first and compare."""
    notes_inputs: bool = False
    """Whether the worker is to tell what the batch was made from."""
    is_early: bool = False
    """Whether its batch may yet be thrown away. It is sent only when `ReadAhead` allows."""


@dataclass(slots=True, eq=False)
class WorkerQueue:
    """The unanswered tasks and the state of one worker id, whichever process serves it."""

    id: int
    state: State
    """After its last answer. A new worker starts from here."""
    handed_over: State
    """After the last of its batches that the user has been given, or else at the epoch's start.

    A checkpoint has this one.
    """
    pending: deque[Task] = field(default_factory=deque)
    """Oldest first, which is the order in which the worker answers them."""
    has_ended: bool = False
    """Whether its stream has no more batches in this epoch."""
    has_lost_early_batches: bool = False
    """Whether a worker was let go for having read ahead, and its successor has yet to pass its check."""


class EpochPosition(NamedTuple):
    """How far an epoch has been handed over: all that another schedule needs to go on from there."""

    epoch: int
    states: list[State]
    turn: int = 0
    """The worker that is to get the next index."""
    tasks: Sequence[tuple[int, int, Any]] = ()
    """The number, worker and index of each task that has been pulled, and not handed over."""


Assignment = Callable[["Schedule", Task | None], int | None]
"""Chooses the worker for a new task, or None if no worker will take it.

Its second argument is the task that is being handed over, and so no longer takes up room.
"""
Seeding = Callable[[int, int], int]
"""Gives a task's seed, from the numbers of its epoch and of the task."""


def take_turns(schedule: Schedule, leaving: Task | None) -> int | None:
    """Choose the next worker in turn whose stream has not ended. Out of order, it must also have room.

    This is for a fixed number of workers, so it takes every queue to be open.
    """
    for _ in schedule.queues:
        queue = schedule.queues[schedule.turn]
        schedule.turn = (schedule.turn + 1) % len(schedule.queues)
        if queue.has_ended:
            continue
        if schedule.in_order or _has_room(schedule, queue, leaving):
            return queue.id
    return None


def _has_room(schedule: Schedule, queue: WorkerQueue, leaving: Task | None) -> bool:
    held = sum(task.worker == queue.id and task is not leaving for task in schedule.tasks)
    working = sum(not other.has_ended for other in schedule.queues)
    return held < schedule.window // working


class Schedule:
    """The tasks of one iterator, and the state of each of its workers."""

    def __init__(
        self,
        states: Sequence[State],
        window: int,
        in_order: bool = True,
        assignment: Assignment = take_turns,
        seeding: Seeding | None = None,
    ) -> None:
        """Make a queue for each of the workers' first `states`."""
        self.queues = [WorkerQueue(worker, state, state) for worker, state in enumerate(states)]
        self.open = self.queues
        """The first so many queues, which are in use. That is all of them, unless there is `Scaling`."""
        self.tasks: deque[Task] = deque()
        """Those that are assigned and not yet handed over, oldest first."""
        self.window = window
        """How many tasks are pulled ahead. With 0, each is pulled only when `next()` needs it."""
        self.in_order = in_order
        self.epoch = -1
        self.turn = 0
        self.has_finished = False
        """Whether the user has been told that the epoch is over."""
        self._assignment, self._seeding = assignment, seeding
        self._serial = 0

    @property
    def is_idle(self) -> bool:
        """Say whether every task has its answer."""
        return not any(queue.pending for queue in self.queues)

    def start_epoch(self) -> None:
        assert self.is_idle
        self.tasks.clear()
        self.turn, self.has_finished = 0, False
        for queue in self.queues:
            queue.has_ended, queue.handed_over = False, queue.state
        self.epoch += 1

    def position(self) -> EpochPosition:
        tasks = [(task.number, task.worker, task.index) for task in self.tasks]
        return EpochPosition(self.epoch, [queue.handed_over for queue in self.queues], self.turn, tasks)

    def go_to(self, position: EpochPosition) -> None:
        """Begin in the middle of an epoch, in place of `start_epoch`."""
        self.epoch, self.turn = position.epoch, position.turn
        for queue, state in zip(self.queues, position.states, strict=True):
            queue.state = queue.handed_over = state
        for number, worker, index in position.tasks:
            self.add(Task(worker, number, index))
        self.rebuild()

    def resize(self, count: int) -> None:
        """Give new tasks to only the first `count` workers. The others still answer those that they have."""
        self.open = self.queues[:count]

    def assign(self, number: int, index: Any, leaving: Task | None = None) -> Task | None:
        """Make an index a task. Return None if no worker will take it, as when all streams have ended."""
        worker = self._assignment(self, leaving)
        if worker is None:
            return None
        return self.add(Task(worker, number, index))

    def add(self, task: Task) -> Task:
        task.serial = self._serial = self._serial + 1
        if self._seeding:
            task.seed = self._seeding(self.epoch, task.number)
        self.tasks.append(task)
        self.queues[task.worker].pending.append(task)
        return task

    def settle(self, worker: int, answer: Answer) -> None:
        """Give the worker's oldest task its answer, and move the worker's state on."""
        queue = self.queues[worker]
        queue.pending[0].answer = answer
        queue.state = answer.state
        queue.pending.popleft()
        if answer.state.has_ended_in(self.epoch):
            self._end(queue)

    def set_state(self, worker: int, state: State) -> None:
        """Replace the state from which the next worker of that id will start."""
        self.queues[worker].state = state

    def _end(self, queue: WorkerQueue) -> None:
        queue.has_ended = True
        for task in queue.pending:
            self.tasks.remove(task)
        queue.pending.clear()

    def withdraw(self, count: int) -> None:
        """Take the newest tasks away, and put each worker's state and the turn back to before them."""
        for _ in range(count):
            self.turn = self.tasks.pop().worker
        for queue in self.queues:
            self._rewind(queue)

    def reopen(self, first: Task) -> None:
        """Take away the answers to a task and to its worker's later ones, and put its state back."""
        for task in self.tasks:
            if task.worker == first.worker and task.serial >= first.serial:
                task.answer = None
        self._rewind(self.queues[first.worker])

    def _rewind(self, queue: WorkerQueue) -> None:
        own = [task for task in self.tasks if task.worker == queue.id]
        answers = [task.answer for task in own if task.answer]
        queue.state = answers[-1].state if answers else queue.handed_over
        queue.pending = deque(own[len(answers) :])

    def ready(self) -> Task | None:
        """Return the task to hand over next, if it has been answered."""
        for task in self.tasks:
            if task.answer:
                return task
            if self.in_order:
                break
        return None

    def hand_over(self, task: Task) -> None:
        """Take an answered task off the schedule. This is what moves a checkpoint on."""
        assert task.answer is not None
        self.queues[task.worker].handed_over = task.answer.state
        self.tasks.remove(task)

    def discard(self, task: Task) -> Any:
        """Take away and return the result of a task that will never be handed over, or None without one."""
        if task.answer is None:
            return None
        result, task.answer.result = task.answer.result, None
        return result

    def rebuild(self) -> None:
        """Finish a change that was cut short, and derive every queue's pending tasks from `tasks` again."""
        for queue in self.queues:
            if queue.pending and queue.pending[0].answer:  # `settle` had not come to its end
                queue.state = queue.pending[0].answer.state
            own = [task for task in self.tasks if task.worker == queue.id]
            queue.pending = deque(task for task in own if not task.answer)
            if queue.state.has_ended_in(self.epoch):
                self._end(queue)
