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
"""A file is read in turn only if it moves this often: a buffered reader that seeks may take two to settle."""


def files_read_in_turn(load: Callable[[], object], generators: Generators) -> FilesReadInTurn:
    """Repeat `load` with the same random numbers, and find the files in which it only ever moves forward."""
    start = generators.capture()
    deadline = time.monotonic() + _SECONDS
    moves: Counter[str] = Counter()
    went_back: set[str] = set()
    places: dict[str, float] = {}
    last_fingerprint = last_moved = None
    with suppress_faults():  # such as the end of the file
        while max(moves.values(), default=0) < _ENOUGH_MOVES:
            generators.restore(start)
            fingerprint = fingerprint_of(load())
            moved = offsets.moved()
            for path, offset in moved.items():
                place = offset if offset >= 0 else float("inf")
                if place < places.get(path, 0):
                    went_back.add(path)
                if place != places.get(path):
                    moves[path] += 1
                places[path] = place
            stood_still = moved == last_moved
            if stood_still and fingerprint == last_fingerprint:
                break
            if time.monotonic() > deadline and (stood_still or went_back):
                break
            last_fingerprint, last_moved = fingerprint, moved
    in_turn = [path for path, count in moves.items() if count >= _LEAST_MOVES and path not in went_back]
    return FilesReadInTurn(in_turn, [path for path in moves if path not in in_turn])
