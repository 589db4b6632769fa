"""Follow one pass of a Hugging Face shuffle from outside, so that its buffer can be rebuilt.

The library shuffles in rounds. It fills the buffer, permutes it, gives half of the rows and keeps the rest.
The permutations come from a seeded generator alone, so a copy of that generator tells which rows are kept.
Each round halves a row's chance of staying, so all rows in a buffer of n were read in the last log2(n)
rounds or so.

Between rounds the follower notes a `Start`: the states of the source and of the generator. A `Place` names
the newest start that is older than every row in the buffer. To go back to it, the library's own shuffle is
run from that start, with blanks for the rows that it had kept, and its output is thrown away up to the place.
By then the last blank has left the buffer. No row is ever stored.
"""

from __future__ import annotations

import copy
import json
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from ...system.signal_handlers import suppress_faults
from ..state.fingerprint import LEAST_DETAIL, chained, fingerprint_of
from .rows import Form

Pieces = Iterator[tuple[Any, Any]]
"""The library's pairs of a key and a row or a table."""

_ROWS_BETWEEN_STARTS = 256
"""With a small buffer, a start at every round would cost more than the shuffle."""
_ROWS_BETWEEN_SAMPLES = 31
"""A prime, so that each of the shards that take turns has some of its rows in the digest."""
_DETAIL = 8 * LEAST_DETAIL
_BLANK = -1


class Start(NamedTuple):
    """A moment between two rounds, from which the shuffle can be run again."""

    source: Any
    """The state of what the shuffle reads."""
    generator: Any = None
    """The generator's state, or None for the shuffle's own, as it is at the start of an epoch."""
    kept: int = 0
    """How many rows are in the buffer."""
    read: int = 0
    """How many rows the shuffle has read."""
    given: int = 0
    """How many pieces the shuffle has given."""
    digest: int = 0
    """The digest of some of the rows that the shuffle has read."""

    def as_text(self) -> str:
        """Write it as JSON. The library copies states often, and a string costs nothing to copy."""
        return json.dumps(self, default=lambda array: array.tolist())


class Place(NamedTuple):
    """How far a shuffle has got, and the start from which it can get there again."""

    start: str
    given: int
    digest: int


class _NotedStart(NamedTuple):
    """A start that a row in the buffer may still need."""

    number: int
    text: str
    read: int
    seconds: float


class Follower:
    """What is known of one shuffle's buffer, from the pieces that go in and come out."""

    def __init__(self, shuffle: Any, form: Form, start: Start, source_state: Callable[[], Any]) -> None:
        self._form, self._source_state = form, source_state
        self._capacity: int = shuffle.buffer_size
        self.generator = copy.deepcopy(shuffle.generator)
        """A copy of the shuffle's generator, which draws what the library's copy draws."""
        if start.generator is not None:
            self.generator.bit_generator.state = start.generator
        self.given = start.given
        self._read = start.read
        self._digest = start.digest
        self._starts = deque([_NotedStart(0, start.as_text(), start.read, 0.0)])
        self._read_after = numpy.full(start.kept, _BLANK)
        """For each row that the last round kept, the number of the latest start before it was read."""
        self._full_at = start.read + self._capacity - start.kept
        """How many rows will have been read when the buffer is next full."""
        self._rounds = 0
        self._seconds = 0.0
        """The time that has been spent on reading the source."""
        self.has_blanks = start.kept > 0
        """Whether what the shuffle is now giving may be a blank."""
        self.source_draws = False
        """Whether reading the source was seen to move a global random generator."""

    def place(self) -> tuple[str, int, int]:
        """Give the fields of a `Place` as a plain tuple, which is much quicker to make and to copy."""
        return self._starts[0].text, self.given, self._digest

    @property
    def seconds_to_rebuild(self) -> float:
        return self._seconds - self._starts[0].seconds

    def feed(self, source: Pieces) -> Pieces:
        """Pass the source on to the shuffle, after blanks for what its buffer held at the start."""
        blanks, size_of = len(self._read_after), self._form.size
        began, generators = time.perf_counter(), None
        for key, piece in source:
            if blanks:
                yield from ((key, blank) for blank in self._form.blanks(blanks, piece))
                blanks = 0
            size = size_of(piece)
            self._read += size
            if self._read % _ROWS_BETWEEN_SAMPLES < size:
                self._add_to_digest(piece)
            if self._read < self._full_at:
                yield key, piece
                continue
            self._seconds += time.perf_counter() - began
            if generators is not None:
                self.source_draws = generators != _global_generators()
            self._permute()
            yield key, piece  # the shuffle asks for more only when it has given this round's rows
            self._note_start()
            began, generators = time.perf_counter(), self._generators_to_watch()
        self.has_blanks = bool((self._read_after == _BLANK).any())

    def _add_to_digest(self, piece: Any) -> None:
        with suppress_faults():  # such as a date that Python cannot hold
            row = fingerprint_of((self._form.first_row(piece),), _DETAIL)
            self._digest = chained(self._digest, (self._read, *row))

    def _permute(self) -> None:
        """Permute the rows' numbers as the shuffle will now permute its buffer, and drop needless starts."""
        count = self._capacity + self._read - self._full_at
        fresh = numpy.full(count - len(self._read_after), self._starts[-1].number)
        rows = numpy.concatenate([self._read_after, fresh])
        oldest = int(rows.min())
        while self._starts[0].number < oldest:
            self._starts.popleft()
        self.has_blanks = oldest == _BLANK
        kept = self._capacity // 2
        self._read_after = rows[self.generator.permutation(count)[count - kept :]]
        self._full_at = self._read + self._capacity - kept
        self._rounds += 1

    def _note_start(self) -> None:
        """Note a start between two rounds, unless the last one is too recent."""
        latest = self._starts[-1]
        if self._read - latest.read < _ROWS_BETWEEN_STARTS:
            return
        with suppress_faults():  # an older start leads to the same place
            generator, kept = self.generator.bit_generator.state, len(self._read_after)
            start = Start(self._source_state(), generator, kept, self._read, self.given, self._digest)
            self._starts.append(_NotedStart(latest.number + 1, start.as_text(), self._read, self._seconds))

    def _generators_to_watch(self) -> object:
        """Return the global generators' states if this round is the one to watch them in, or else None.

        That is the second round, since a source may seed in the first. Only the main thread looks, since
        other threads may draw.
        """
        if self._rounds == 1 and threading.current_thread() is threading.main_thread():
            return _global_generators()
        return None


def _global_generators() -> object:
    legacy: Any = numpy.random.get_state()
    return random.getstate(), repr(legacy), torch.get_rng_state().tolist()
