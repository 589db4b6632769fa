"""In a throwaway worker: find the inherited files that a dataset reads without seeking."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

from ...forksafety import offsets
from ...system.signal_handlers import suppress_faults
from ..protocol import FilesReadInTurn
from ..state.fingerprint import fingerprint_of
from ..state.generators import Generators

_SECONDS = 2
_ENOUGH_MOVES = 8
_LEAST_MOVES = 3
"""A buffered reader that seeks may need two loads to settle."""


def files_read_in_turn(load: Callable[[], object], generators: Generators) -> FilesReadInTurn:
    """Those in which the same load, with the same random numbers, only ever moves forward."""
    start, deadline = generators.capture(), time.monotonic() + _SECONDS
    moves: Counter[str] = Counter()
    went_back: set[str] = set()
    places: dict[str, float] = {}
    last = None
    with suppress_faults():  # such as the end of the file
        while max(moves.values(), default=0) < _ENOUGH_MOVES:
            generators.restore(start)
            outcome = fingerprint_of(load()), offsets.moved()
            for path, offset in outcome[1].items():
                place = offset if offset >= 0 else float("inf")
                went_back |= {path} if place < places.get(path, 0) else set()
                moves[path] += place != places.get(path)
                places[path] = place
            is_late = time.monotonic() > deadline and (outcome[1] == (last and last[1]) or went_back)
            if outcome == last or is_late:
                break
            last = outcome
    in_turn = [path for path, count in moves.items() if count >= _LEAST_MOVES and path not in went_back]
    return FilesReadInTurn(in_turn, [path for path in moves if path not in in_turn])
