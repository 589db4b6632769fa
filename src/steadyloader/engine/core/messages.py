"""Events, which the supervisor passes to the fault policy, and the actions with which a policy answers.

A field of type `Any` goes between the backend and the policy, and the core does not look into it.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from .schedule import Answer, Task


class Epoch(NamedTuple):
    """One pass of an iterator's workers. Only persistent workers see a number above 0."""

    number: int
    shared_seed: int | None
    """The seed that all of them give to an `IterDataPipe`'s shufflers."""


# Events from the backend


class Replied(NamedTuple):
    """A worker has finished the task with that serial number: with a batch, an error or its stream's end."""

    worker: int
    serial: int
    reply: Any


class Asked(NamedTuple):
    """A worker waits for a `Respond` in the middle of a task, as when it needs a substitute for a sample."""

    worker: int
    serial: int
    question: Any


class Told(NamedTuple):
    """A worker has news that settles no task, such as that it is over its memory limit."""

    worker: int
    notices: Any


class CatchingUp(NamedTuple):
    """A new worker is making earlier batches again. This comes at each look, so that no timeout runs out."""

    worker: int


class Died(NamedTuple):
    """A worker has exited, crashed or hung for good. It is gone, and all its replies have been given."""

    worker: int
    evidence: Any
    is_excused: bool = False
    """Whether the backend suspects the way in which it started that worker, and will try another."""


class Stalled(NamedTuple):
    """The worker that the trainer waits for is alive, and has made no progress for a long time."""

    worker: int
    evidence: Any


class Tick(NamedTuple):
    """It is time for what is looked at now and then, such as the memory of the workers with these pids."""

    pids: Sequence[int]


# Events from the supervisor itself


class Need(enum.Enum):
    """Why a queue needs a worker."""

    FIRST = enum.auto()
    """The iterator is starting its workers."""
    EXTRA = enum.auto()
    """`Scaling` has asked for one more, which has no task yet."""
    REPLACEMENT = enum.auto()
    """It has tasks, and its worker is gone."""


class Vacant(NamedTuple):
    """A queue needs a worker. The policy answers with `Start`, or gives the oldest task up with `Settle`.

    It is asked again until the queue has a worker, or is a `REPLACEMENT` with no task left.
    """

    worker: int
    need: Need


class FailedToStart(NamedTuple):
    """The backend has raised at a `Start`. The policy may raise too. A queue with tasks is `Vacant` again."""

    start: Start
    error: Exception


class Interrupted(NamedTuple):
    """An exception has cut the bookkeeping short, so the supervisor is about to dismiss every worker."""


class Closing(NamedTuple):
    """The workers are about to be shut down. These have died since the last look, and are not replaced."""

    deaths: Sequence[Died]


class Closed(NamedTuple):
    """The workers have been shut down, so whatever was waiting for a new worker's check can be reported."""


Event = (
    Replied
    | Asked
    | Told
    | CatchingUp
    | Died
    | Stalled
    | Tick
    | Vacant
    | FailedToStart
    | Interrupted
    | Closing
    | Closed
)


# Actions on the schedule


class Settle(NamedTuple):
    """Give the worker's oldest task its answer."""

    worker: int
    answer: Answer


class SetState(NamedTuple):
    """Replace the state from which the next worker of that id will start."""

    worker: int
    state: Any


class Amend(NamedTuple):
    """Replace a task's instructions. Only a worker that is sent the task after this will see them."""

    task: Task
    overrides: Any
    recheck: Any = None


class Resize(NamedTuple):
    """Give new tasks to only the first so many workers."""

    workers: int


class Withdraw(NamedTuple):
    """Take the newest so many tasks off the schedule. A worker that was sent one has to be dismissed."""

    tasks: int


class Reopen(NamedTuple):
    """Take away the answers to a task and to its worker's later ones. That worker has to be dismissed."""

    task: Task


# Actions on the workers


class Start(NamedTuple):
    """Start a worker from its queue's state, and send it the queue's tasks. It answers only `Vacant`."""

    worker: int
    need: Need
    plan: Any = None
    """How the backend is to start it, if not in the usual way."""


class Add(NamedTuple):
    """Have a worker started although its queue has no task."""

    worker: int


class Respond(NamedTuple):
    """Answer a worker's question."""

    worker: int
    response: Any


class Parting(enum.Enum):
    """How a living worker is let go."""

    REPLACED = enum.auto()
    """It finishes the sample in hand, and a new worker is expected to go on with its work."""
    RETIRED = enum.auto()
    """It finishes the sample in hand, and is not needed any more."""
    KILLED = enum.auto()
    """It is ended at once, because it would never leave."""


class Dismiss(NamedTuple):
    """Let a worker go, and ignore whatever else it has sent. A queue with tasks is then `Vacant`."""

    worker: int
    parting: Parting = Parting.REPLACED


class Pause(NamedTuple):
    """Wait before the next action, as for storage to come back."""

    seconds: float


Action = Settle | SetState | Amend | Resize | Withdraw | Reopen | Start | Add | Respond | Dismiss | Pause
