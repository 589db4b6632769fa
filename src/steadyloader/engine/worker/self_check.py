"""In a worker: answer what the trainer cannot see from outside, before it calls a wait endless.

The trainer asks with a signal, and only a worker that already looks stuck. The answers go in the
progress page.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import signal
import sys

from ...forensics.progress import OVERFLOWS, OWN_HANDLERS, RECURSION_LIMIT, Progress
from ...system import libc

SIGNAL = getattr(signal, "SIGURG", 0)
"""The signal with which the trainer asks. It is ignored by default, so asking can never kill."""

_ENGINE_FRAMES = 40
"""Room for the engine's frames beneath the dataset, which must be able to recurse as deep as under torch."""
_NEAR_THE_LIMIT = 40
_EXTENSION = 2 * _NEAR_THE_LIMIT
_REQUESTS_TO_END = (signal.SIGINT, signal.SIGTERM, SIGNAL)


class SelfCheck:
    """A worker's handler for the trainer's question."""

    def __init__(self, progress: Progress) -> None:
        """Note the inherited handlers. Call this before any of the user's code runs."""
        self._cells = progress.cells
        self._inherited = _handlers()
        self._limit = self._extended = 0

    def listen(self) -> None:
        """Install the handler, for a trainer on Linux."""
        if libc.action_on(SIGNAL).handler is None:
            signal.signal(SIGNAL, self._answer)

    def start_loading(self) -> None:
        sys.setrecursionlimit(min(sys.getrecursionlimit() + _ENGINE_FRAMES, 2**31 - 1))

    def start_batch(self) -> None:
        """Take back any extension of the recursion limit, and show the limit in the progress page."""
        if self._extended == sys.getrecursionlimit():
            sys.setrecursionlimit(self._limit)
        self._cells[RECURSION_LIMIT] = sys.getrecursionlimit()

    def _answer(self, number: int, frame: object) -> None:
        """Write in the progress page whether the stack is nearly full, and whether the user has handlers."""
        try:
            _descend(_NEAR_THE_LIMIT)
        except RecursionError:
            # A recursion that would have ended under torch leaves the extra room unused.
            if (limit := sys.getrecursionlimit()) != self._extended:
                self._limit = limit
            self._extended = limit + _EXTENSION
            sys.setrecursionlimit(self._extended)
            self._cells[OVERFLOWS] += 1
        self._cells[OWN_HANDLERS] = any(
            callable(handler) and handler is not inherited
            for number, (handler, inherited) in enumerate(zip(_handlers(), self._inherited, strict=True), 1)
            if number not in _REQUESTS_TO_END
        )


def _handlers() -> list[object]:
    """Return the handlers from signal 1 on. `signal.getsignal` would spend a millisecond on enums."""
    return list(map(_signal.getsignal, range(1, signal.NSIG)))


def _descend(levels: int) -> None:
    if levels:
        _descend(levels - 1)
