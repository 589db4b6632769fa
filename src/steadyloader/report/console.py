"""The two ways in which steadyloader prints a message. The caller makes the user's text `printable`."""

from __future__ import annotations

import contextlib
import logging
import sys

from ..system.signal_handlers import raise_if_from_a_handler
from .redaction import printable

_failed_tasks: set[str] = set()


def warn(message: str) -> None:
    """Warn from the library, through its logger. With no handler configured, that prints on stderr."""
    logging.getLogger("steadyloader").warning("steadyloader: %s", message)


def say(message: str) -> None:
    """Print a command's message straight to stderr, since the job's logging may be set to hide a warning."""
    if sys.stderr is None:  # it was closed at the start, and `print` would use standard output
        return
    with contextlib.suppress(OSError, ValueError):  # the terminal may be gone
        print(f"steadyloader: {message}", file=sys.stderr, flush=True)


def carry_on(task: str, error: Exception) -> None:
    """Warn once of a failure in this package's own checks.

    It must neither stop the run nor pass for the user's.
    """
    raise_if_from_a_handler(error)
    if task not in _failed_tasks:
        _failed_tasks.add(task)
        warn(printable(f"a fault of steadyloader's own while {task} ({type(error).__name__}); carrying on"))
