"""Check that a process still loads the right records after a storage error.

The error may have left it damaged: a late reply waits on its socket, a generator has ended, or a label has
been scaled once already. So the sample that loaded at last is loaded once more, and so is another that loaded
before the error. Both must be the same as they were, and no counter in the dataset may move. Replies that
are out of step can be equal by chance, so a dataset that holds a connection or a pipe never passes.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ...forensics.exceptions import is_storage_trouble
from ..protocol import RetriedInPlace
from ..state import half_done, kept_numbers, shared_sources
from ..state.fingerprint import Fingerprint, fingerprint_of
from ..state.generators import Generators
from ..state.snapshots import States
from .storage_errors import BACK_OFF

_ATTEMPTS = 20
_OTHERS_TRIED = 4

Load = Callable[[], Any]


class Damaged(BaseException):
    """After that storage error, this process cannot be shown to load the right records.

    It is no Exception, so that it also ends a load whose errors are of no interest.
    """

    def __init__(self, error: BaseException, slot: int, reason: str) -> None:
        self.error, self.slot, self.reason = error, slot, reason


def refuse_late_replies(error: BaseException, slot: int, roots: dict[str, Any]) -> None:
    """Raise `Damaged` if `error` may have left one of the dataset's connections out of step."""
    if is_storage_trouble(error) and (path := shared_sources.connection_in(roots)):
        raise Damaged(error, slot, f"a late reply may be waiting on {path}")


class Reference(NamedTuple):
    """A load that has been made, with what it gave."""

    load: Load
    states: Callable[[], States]
    """A function that gives the generators' states in which the load began."""
    digest: Callable[[Any], object]
    expected: object

    @classmethod
    def of(cls, load: Load, states: States, sample: Any) -> Reference:
        return cls(load, functools.partial(dict, states), fingerprint_of, fingerprint_of(sample))


class RetryCheck:
    """The storage errors that one batch has met, and the loads that show whether they did harm."""

    def __init__(
        self, roots: dict[str, Any], generators: Generators, earlier: Reference | None, is_on: bool
    ) -> None:
        """Prepare to check one batch. `earlier` is a sample of another, for when none of this one loads."""
        self._roots = roots
        self._generators = generators
        self._earlier = earlier
        self._is_on = is_on
        self._latest: Reference | None = None
        """The last of this batch's samples that loaded."""
        self._first: tuple[BaseException, int] | None = None
        self._unchecked_errors = 0
        self.has_assigned = False
        """Whether the user's code may have assigned to something before any of the errors."""
        self._edited_in: set[str] = set()
        self._unfinished = half_done.UnfinishedLines()
        self._troubled: set[int] = set()
        """The slots that have met a storage error since they were last confirmed."""
        self.expected: dict[int, Fingerprint] = {}
        """By slot, what the batch's first attempt gave before its storage error."""

    @property
    def notice(self) -> RetriedInPlace | None:
        return RetriedInPlace(self.has_assigned) if self._first else None

    def expect(self, samples: list[Any]) -> None:
        """Remember the samples that loaded before the error, which must come out the same again."""
        self.expected = dict(enumerate(map(fingerprint_of, samples))) if self._is_on else {}

    def note(self, error: BaseException, slot: int) -> None:
        """Record a storage error in `slot`. Raises `Damaged` if nothing may be loaded again."""
        if not self._is_on:
            return
        if self._first is None:
            self._first = error, slot
            if obstacle := shared_sources.obstacle_to_retrying(self._roots):
                raise self._damaged(obstacle)
        stops = half_done.stops_of(error)
        if any(stop.has_assigned for stop in stops):
            self.has_assigned = True
        if get_worker_info() is None:  # otherwise a new worker shows what is half done
            self._edited_in |= {stop.code.co_name for stop in stops if stop.has_edited_in_place}
            self._unfinished.add(stops)
        self._unchecked_errors += 1
        self._troubled.add(slot)

    def load(self, slot: int, load: Load, states: States, others: Iterable[Load]) -> Any:
        """Load a sample, and check it if its slot has met an error. Raises `Damaged`, or a storage error.

        `states` are the generators' present ones. `others` load other samples, in case none has loaded yet.
        """
        with self._unfinished.watched():
            sample = load()
        if not self._is_on:
            return sample
        if slot in self.expected:
            self._compare(sample, self.expected.pop(slot), fingerprint_of)
        reference = Reference.of(load, states, sample)
        if slot in self._troubled:
            self._refuse_what_is_half_done()
            self._confirm([reference, *self._references(others)])
            self._troubled.discard(slot)
        self._latest = reference
        return sample

    def _refuse_what_is_half_done(self) -> None:
        if self._edited_in:
            raise self._damaged(f"{min(self._edited_in)} had edited a value in place before it failed")
        for code, line in self._unfinished.left:
            raise self._damaged(f"the retry skipped line {line}, at which {code.co_name} had failed")

    def finish(self, others: Iterable[Load]) -> None:
        """Check the errors that no load has yet: those of a sample that was left out, or only a spare."""
        if self._unchecked_errors:
            self._confirm(self._references(others))

    def _references(self, others: Iterable[Load]) -> list[Reference]:
        """Return loads of other samples, whose repeats would show the replies to be out of step."""
        if self._latest:
            return [self._latest]
        earlier = [self._earlier] if self._earlier and self._earlier.expected else []
        return earlier + self._new_reference(others)

    def _new_reference(self, others: Iterable[Load]) -> list[Reference]:
        """Make a reference of the first of `others` that loads, if any does.

        Each failed attempt may have left a reply behind, so it is loaded until those are used up.
        """
        states = self._generators.capture()
        for load in itertools.islice(others, _OTHERS_TRIED):
            try:
                for _ in range(self._unchecked_errors + 1):
                    self._generators.restore(states)
                    reference = Reference.of(load, states, load())
                return [reference]
            except Exception:
                continue
            finally:
                self._generators.restore(states)
        return []

    def _compare(self, sample: Any, expected: object, digest: Callable[[Any], object]) -> None:
        if expected == () or digest(sample) != expected:
            raise self._damaged("a sample came out differently when it was loaded again")

    def _confirm(self, references: list[Reference]) -> None:
        """Raise `Damaged` unless the references load as before and move no counter. No generator moves."""
        assert self._first is not None
        refuse_late_replies(*self._first, self._roots)
        states = self._generators.capture()
        try:
            # The first time, the last load may have been another sample's.
            if self._counters_moved_by(references) and (counters := self._counters_moved_by(references)):
                raise self._damaged(f"loading changes {counters[0]}")
        finally:
            self._generators.restore(states)
        self._unchecked_errors = 0

    def _counters_moved_by(self, references: list[Reference]) -> list[str]:
        before = kept_numbers.look(self._roots, is_quick=True)
        self._load_all(references)
        return kept_numbers.counters(before, kept_numbers.look(self._roots, is_quick=True))

    def _load_all(self, references: list[Reference]) -> None:
        """Load and compare the references until all load in a row, since another error could do harm."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                for reference in references:
                    self._generators.restore(reference.states())
                    self._compare(reference.load(), reference.expected, reference.digest)
                return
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
        """Drop the error, whose traceback holds the frames that hold this object."""
        self._first = self._latest = None
