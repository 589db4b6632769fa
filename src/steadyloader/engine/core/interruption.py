"""Survive an exception that lands on any line of the bookkeeping.

Ctrl-C, or any signal handler that raises, can strike between reading a worker's message and recording
it. Making each step atomic is not possible in Python. So nothing is repaired: if an update was cut
short, the next call throws all workers away and starts new ones from the schedule's record, which is
valid after every line. Nearly all the time in `next()` is spent in waits that change nothing, so an
interruption seldom costs that.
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
        self.was_cut_short = False
        """Whether the last call ended with any exception."""

    def begin(self) -> None:
        self.is_updating = self.was_cut_short = True

    def end(self) -> None:
        self.is_updating = self.was_cut_short = False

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
