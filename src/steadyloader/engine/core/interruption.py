"""Survive an exception that lands on any line of the bookkeeping.

Ctrl-C, or any signal handler that raises, can strike between reading a worker's message and recording
it. Making each step atomic is not possible in Python. So if an update was cut short, the next call
throws all workers away, has the schedule derive its queues again, and starts new workers from those.
Nearly all the time in `next()` is spent in waits that change nothing, so an interruption seldom costs that.

Two things cannot be had back. A batch that has left the schedule goes with the exception, as in torch. And
if an index may have left the sampler without reaching the schedule, the rest of the epoch is an error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

_Result = TypeVar("_Result")


class InterruptionGuard:
    """A record of whether the last call ended in the middle of an update."""

    def __init__(self) -> None:
        self.is_updating = False
        """Between calls, this means that an update was cut short."""
        self.has_raised = False
        """Whether the last update has raised, even where that left nothing half done."""

    def begin(self) -> None:
        self.is_updating = self.has_raised = True

    def end(self) -> None:
        self.is_updating = self.has_raised = False

    def pause_for(self, call: Callable[..., _Result], *arguments: Any) -> _Result:
        """Within an update, make a call that leaves nothing half done if it raises."""
        self.is_updating = False
        result = call(*arguments)
        self.is_updating = True
        return result

    def fail(self, error: BaseException) -> NoReturn:
        """Within an update, raise an error after which the workers can go on."""
        self.is_updating = False
        try:
            raise error
        finally:
            del error  # or its traceback would keep the iterator, and so the workers, in a cycle
