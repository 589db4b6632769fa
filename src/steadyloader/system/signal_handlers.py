"""Tell an exception that a signal handler has raised from a fault of the code that it interrupted.

Python runs a handler between any two lines of the main thread. What it raises, such as a script's own
`Preempted`, is meant for the script, so bookkeeping that shrugs off its own faults must let that through.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import signal
import traceback
from types import CodeType, FrameType, TracebackType
from typing import Any


def signal_behind(error: BaseException) -> int | None:
    """Return the signal whose handler has raised `error`, or None if no handler has."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if len(frames) < 2:
        return None
    installed = {_code_of(signal.getsignal(number)): number for number in signal.valid_signals()}
    for interrupted, frame in itertools.pairwise(frames):
        # A handler may have removed itself, or deleted its arguments, but is unlikely to have done both.
        if number := _signal_in_arguments(frame, interrupted) or installed.get(frame.f_code):
            return number
    return None


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _signal_in_arguments(frame: FrameType, interrupted: FrameType) -> int | None:
    """Return the signal's number if the frame was called as a handler is: with that and its caller."""
    names, extra, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if extra and type(values.get(extra)) is tuple:
        arguments += values[extra]
    for number, following in itertools.pairwise(arguments):
        if following is interrupted and type(number) is int:
            return number
    return None


def raise_if_from_a_handler(error: BaseException) -> None:
    if signal_behind(error):
        raise error


class suppress_faults(contextlib.AbstractContextManager[None]):
    """Like `contextlib.suppress(Exception)`, but for what a signal handler raises."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        return isinstance(error, Exception) and not signal_behind(error)
