"""Check that a process still loads the right records after a storage error.

The error may have left it damaged: a late reply waits on its socket, a generator has ended, or a label has
been scaled once already. So the sample that loaded at last is loaded once more, and so is another that loaded
before the error. Both must be the same as they were, and no counter in the dataset may move.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...forensics.exceptions import is_storage_trouble
from ..state import kept_numbers
from ..state.fingerprint import fingerprint_of
from ..state.generators import Generators
from ..state.snapshots import States
from .storage_errors import BACK_OFF

_ATTEMPTS = 20


class Damaged(Exception):
    """After that storage error, this process cannot be shown to load the right records."""

    def __init__(self, error: BaseException, slot: int, reason: str) -> None:
        self.error, self.slot, self.reason = error, slot, reason


class Reference(NamedTuple):
    """A load that has been made, with what it gave."""

    load: Callable[[], Any]
    states: Callable[[], States]
    """Those in which it began."""
    digest: Callable[[Any], object]
    expected: object

    @classmethod
    def of(cls, load: Callable[[], Any], states: States, sample: Any) -> Reference:
        return cls(load, functools.partial(dict, states), fingerprint_of, fingerprint_of(sample))


class RetryCheck:
    """The storage errors that one batch has met, and the loads that show whether they did harm."""

    def __init__(self, roots: dict[str, Any], generators: Generators) -> None:
        self._roots, self._generators = roots, generators
        self._first: tuple[BaseException, int] | None = None
        self.unchecked_errors = 0

    def note(self, error: BaseException, slot: int) -> None:
        self._first = self._first or (error, slot)
        self.unchecked_errors += 1

    def compare(
        self, sample: Any, expected: object, digest: Callable[[Any], object] = fingerprint_of
    ) -> None:
        if expected == () or digest(sample) != expected:
            raise self._damaged("a sample came out differently when it was loaded again")

    def confirm(self, references: list[Reference]) -> None:
        """Raises Damaged, or a storage error that does not pass. The generators stay as they are."""
        states = self._generators.capture()
        try:
            before = kept_numbers.look(self._roots, is_quick=True)
            self._load_all(references)
            if counters := kept_numbers.counters(before, kept_numbers.look(self._roots, is_quick=True)):
                raise self._damaged(f"loading changes {counters[0]}")
        finally:
            self._generators.restore(states)
        self.unchecked_errors = 0

    def _load_all(self, references: list[Reference]) -> None:
        """Until they have all loaded in a row, since another error could do the harm."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                for reference in references:
                    self._generators.restore(reference.states())
                    self.compare(reference.load(), reference.expected, reference.digest)
                return
            except Damaged:
                raise
            except Exception as error:
                if not is_storage_trouble(error):
                    raise self._damaged(f"a sample raised {type(error).__name__} when loaded again") from None
                if not attempts_left:
                    raise
            time.sleep(BACK_OFF[0])

    def _damaged(self, reason: str) -> Damaged:
        assert self._first is not None
        return Damaged(*self._first, reason)

    def close(self) -> None:
        """An error's traceback holds the frames that hold this."""
        self._first = None
