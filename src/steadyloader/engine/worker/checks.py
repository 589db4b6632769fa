"""In a worker: things that the trainer should hear of, though no batch failed."""

from __future__ import annotations

import random
from typing import Any

import torch
import xxhash

from ..protocol import GeneratorUsed, Notice
from ..state.generator_kinds import load_state
from ..state.generators import Generators
from ..state.snapshots import States
from .file_reads import FileReads

_MAX_TWISTS = 2000


class WorkerChecks:
    """The checks that a worker makes after each batch, on its generators and inherited files."""

    def __init__(
        self, generators: Generators, start: States | None, compares_new: bool, info_read: set[str]
    ) -> None:
        """`start` is None when this worker's generators say nothing about the others'."""
        self._generators, self._compares_new = generators, compares_new
        self._start, self._file_reads = start, FileReads(info_read)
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
    """Whether drawing leads from one state to the other, as opposed to seeding again."""
    if isinstance(generator, torch.Generator):
        return earlier[:8] == later[:8]  # the seed
    before, after = load_state(earlier), load_state(later)
    if isinstance(before, tuple):
        return _twists_into(before[1][:-1], after[1][:-1])
    if before["bit_generator"] == "MT19937":
        return _twists_into(*(tuple(map(int, state["state"]["key"])) for state in (before, after)))
    stream = [
        name for name in ("inc", "key") if name in before["state"]
    ]  # PCG's and Philox's come from the seed
    return bool(stream) and repr(before["state"][stream[0]]) == repr(after["state"][stream[0]])


def _twists_into(words: tuple[int, ...], target: tuple[int, ...]) -> bool:
    twister = random.Random()
    twister.setstate((3, (*words, 624), None))
    for _ in range(_MAX_TWISTS):
        if twister.getstate()[1][:4] == target[:4]:
            return True
        twister.getrandbits(624 * 32)
    return False
