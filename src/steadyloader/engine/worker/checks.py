"""In a worker: notice things that the trainer should hear of, though no batch failed."""

from __future__ import annotations

import random
from typing import Any

import torch
import xxhash

from ..protocol import GeneratorUsed, Notice
from ..state.generators import Generators
from ..state.snapshots import States
from ..state.state_bytes import load_state
from .file_reads import FileReads

_MAX_TWISTS = 2000


class WorkerChecks:
    """The checks that a worker makes after each batch, on its generators and inherited files."""

    def __init__(
        self, generators: Generators, start: States | None, compares_new: bool, info_read: set[str]
    ) -> None:
        """Keep `start`, the generators' first states, or None if they say nothing about other workers'."""
        self._generators = generators
        self._compares_new = compares_new
        self._start = start
        self._file_reads = FileReads(info_read)
        self._first_values = {path: owned.value for path, owned in generators.owned.items()}
        self._told: set[str] = set()

    def after_batch(self, changed: States) -> list[Notice]:
        notices: list[Notice] = []
        if self._start is not None and len(self._told) < len(self._generators.owned):
            notices += filter(None, (self._first_use(path, changed[path]) for path in changed))
        if moved := self._file_reads.after_batch():
            notices.append(moved)
        return notices

    def _first_use(self, path: str, state: bytes) -> GeneratorUsed | None:
        """Return a notice if the dataset's own generator at `path` has just moved for the first time."""
        assert self._start is not None
        owned, start = self._generators.owned.get(path), self._start.get(path)
        if owned is None or path in self._told or state == start:
            return None
        self._told.add(path)
        if start is None and not self._compares_new:
            return None
        went_on = (
            start is not None
            and owned.value is self._first_values[path]
            and _follows(owned.value, start, state)
        )
        return GeneratorUsed(
            path, xxhash.xxh3_64_intdigest(start or b""), xxhash.xxh3_64_intdigest(state), went_on
        )


def _follows(generator: Any, earlier: bytes, later: bytes) -> bool:
    """Say whether drawing leads from one state to the other, as opposed to seeding again."""
    if isinstance(generator, torch.Generator):
        return earlier[:8] == later[:8]  # the seed
    before, after = load_state(earlier), load_state(later)
    if isinstance(before, tuple):  # Python's: a version, the words with a position, and a spare deviate
        return _twists_into(before[1][:-1], after[1][:-1])
    if before["bit_generator"] == "MT19937":
        words = tuple(map(int, before["state"]["key"]))
        target = tuple(map(int, after["state"]["key"]))
        return _twists_into(words, target)
    for name in ("inc", "key"):  # PCG's and Philox's, which come from the seed
        if name in before["state"]:
            return repr(before["state"][name]) == repr(after["state"][name])
    return False


def _twists_into(words: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Say whether a Mersenne Twister with these words soon comes to have the words of `target`."""
    twister = random.Random()
    twister.setstate((3, (*words, 624), None))
    for _ in range(_MAX_TWISTS):
        if twister.getstate()[1][:4] == target[:4]:
            return True
        twister.getrandbits(624 * 32)
    return False
