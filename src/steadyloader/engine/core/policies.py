"""What the supervisor is given besides a backend: where indices come from, and who decides.

A policy may read the schedule. It changes the schedule and the workers only by returning actions, which the
supervisor applies in order. `Assignment` and `Seeding`, which the schedule itself calls, are in that module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .messages import Action, Epoch, Event
from .schedule import EpochPosition, Task


class Indices(Protocol):
    """The sampler's indices for one epoch, each with its number."""

    pulled: int
    may_have_lost_one: bool
    """Whether an exception has ended a look ahead, so that an index may have been lost."""

    def pull(self) -> tuple[int, Any]:
        """Return the next. It raises StopIteration at the end, and lets the sampler's errors through."""

    def pull_early(self) -> tuple[int, Any] | None:
        """Return the next sooner than torch would, or None. An error is kept for `pull` to raise."""

    def put_back(self, frozen: Sequence[Any]) -> None:
        """Undo the latest pulls, which gave these."""


class Opening(NamedTuple):
    """A task that every worker answers before its first batch, to tell the state in which its epoch begins.

    torchdata's checkpoints need that.
    """

    index: Any
    overrides: Any


class EpochStart(NamedTuple):
    """What an epoch begins with."""

    indices: Indices
    shared_seed: int | None = None
    position: EpochPosition | None = None
    """Where to go on from, for a resume from a checkpoint."""
    opening: Opening | None = None


class FaultPolicy(Protocol):
    """Decides what each event means. It also runs experiments and writes reports, which take no action."""

    def start_epoch(self, epoch: Epoch, indices: Any, is_a_resume: bool) -> None:
        """Prepare for an epoch. `indices` is where substitutes for bad samples come from."""

    def decide(self, event: Event) -> Sequence[Action]:
        """Return what to do about an event. A `Replied` or an `Asked` is about its worker's oldest task."""

    def account_for(self, task: Task) -> None:
        """Report what a task that has been handed over lacks, or raise the error that takes its place."""

    def report_unused(self, task: Task, result: Any) -> None:
        """Report the crashes that were met on the way to a result which nobody will ask for."""

    def timeout_error(self, seconds: float, activities: Mapping[int, Any]) -> Exception:
        """Return the error for the loader's `timeout`, given what each worker is doing."""


class Scaling(Protocol):
    """Changes the number of workers."""

    def start_epoch(self) -> Sequence[Action]:
        """Choose the workers that an epoch begins with. The schedule still has the last epoch's tasks."""

    def adjust(self) -> Sequence[Action]:
        """Add or dismiss workers if it is time to. This is called often, within `next()`."""

    def after_pulling(self, task: Task, is_early: bool) -> Sequence[Action]:
        """Amend a new task if need be, before it is sent."""

    def before_closing(self) -> Sequence[Action]:
        """Deal with the workers that have not finished starting."""


class ReadAhead(Protocol):
    """Has indices pulled further ahead than the schedule's window."""

    def before_sending(self, task: Task, is_early: bool) -> None:
        """Set `notes_inputs` and `is_early` on a new task, if its batch is to be checked."""

    def may_send(self, task: Task) -> bool:
        """Say whether a task with `is_early` may go to its worker now."""

    def refuse(self, task: Task, arrival: Any) -> Sequence[Action]:
        """Return what to do in place of taking the reply to a task with `notes_inputs`, if anything."""

    @property
    def has_tasks_to_check(self) -> bool:
        """Whether to call `check` before the next batch is handed over."""

    def check(self, indices: Indices, is_sent: Callable[[Task], bool]) -> Iterable[Action] | None:
        """Clear `is_early` on the tasks that are due, or return what throws an outdated batch away.

        It is called until it returns None. Nothing is thrown away before the actions are iterated over.
        """

    def may_read_ahead(self, pulled: int) -> bool:
        """Say whether to pull one more index now, after so many in this epoch, though the window is full.

        This is asked before each wait for a worker, after it, and before each batch is handed over.
        """


class Listener(Protocol):
    """Follows what the user is given. It changes nothing."""

    def on_hand_over(self, task: Task) -> None:
        """Note a task whose turn has come. Its batch is about to be returned, or its error raised."""

    def on_epoch_end(self) -> None:
        """Note that an epoch has ended or been broken off. It may be told more than once."""
