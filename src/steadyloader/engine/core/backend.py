"""What the supervisor needs of whatever runs the workers: processes, or the trainer's own thread."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

from .interruption import InterruptionGuard
from .messages import Died, Epoch, Event, Parting
from .schedule import State, Task


class Attention(enum.IntEnum):
    """How much a worker's progress matters just now. A closer look at a silent worker costs more time."""

    IDLE = 0
    """It has no task."""
    AHEAD = 1
    """The trainer has a batch to take, and is not waiting."""
    WAITING = 2
    """The trainer is waiting for another worker."""
    AWAITED = 3
    """The trainer is waiting for this very worker."""
    SUSPECT = 4
    """It is a throwaway worker in an experiment."""


class TerminatedByUser(Exception):
    """The user has terminated a worker through `iterator._workers`, which ends the iterator.

    Its argument is the worker's pid.
    """


class Backend(Protocol):
    """The workers of one iterator, by their ids. It decides nothing about tasks."""

    @property
    def serving(self) -> Collection[int]:
        """The ids that have a worker. One is removed when it is dismissed, or just before its `Died`."""

    @property
    def is_due_for_a_look(self) -> bool:
        """Whether `events` should be called even if a batch is ready, so that deaths are noticed."""

    def start(self, worker: int, state: State, plan: Any) -> None:
        """Start a worker that goes on from `state`. It may raise any exception."""

    def finish_starting(self) -> None:
        """Do what must follow a round of starts, while those workers load their first batches."""

    def send(self, task: Task, epoch: Epoch) -> None:
        """Give a task to its worker, without waiting. A worker answers its tasks in order."""

    def respond(self, worker: int, response: Any) -> None:
        """Answer the question on which a worker waits."""

    def events(
        self, may_wait: bool, attention_of: Callable[[int], Attention], guard: InterruptionGuard
    ) -> Iterable[Event]:
        """Give what has happened. With `may_wait`, wait a short while for it, inside `guard.pause_for`.

        Each event is acted on before the next is taken, and a worker that is dismissed has no more.
        It may raise `TerminatedByUser`. A backend that loads on this thread lets the dataset's own
        exception through, and replies to that task with nothing when it is next asked.
        """

    def activities(self) -> Mapping[int, Any]:
        """Return what each worker is doing, for the message of a timeout."""

    def dismiss(self, worker: int, parting: Parting) -> None:
        """Let a worker go, without waiting for it to leave."""

    def dismiss_all(self) -> None:
        """End every worker in a hurry, whatever has been left half done. Others may be started later."""

    def last_deaths(self) -> Sequence[Died]:
        """Return the deaths in the middle of a task that `events` has not given yet."""

    def shut_down(self, hurry: bool) -> None:
        """End every worker and free everything. Workers that are started later count as the first."""
