"""A page of shared memory in which a worker says what it is doing. It outlives a crash."""

from __future__ import annotations

import array
import json
import mmap
import os
import time
from collections.abc import Sequence
from typing import Any

from ..system import file_size, libc
from .evidence import Stage, WorkerPosition

NAME = "steadyloader-progress"
STAGE, SERIAL, SLOT, FAST_FORWARDING, ATTEMPTS, STOP, SAMPLES, RECURSION_LIMIT, INTERRUPTED_AT = range(9)
OVERFLOWS, OWN_HANDLERS = 9, 10
"""How often it has been found at its recursion limit; whether the user's code has set signal handlers."""
REPLIED = 11
"""The cell for the serial of the last request that the worker has answered."""
SINCE = 12
"""The cell for when the worker began this stage or sample, in nanoseconds of the monotonic clock."""
_KEY_COUNT, _INDICES_AT, _JSON_LENGTH = 13, 14, 15
IS_READY, MADE, WALL_NS, CPU_NS, LONGEST_NS = range(16, 21)
"""The cells for autoscale: whether the worker is set up, and its batches' count, time and longest time."""
BATCH_BYTES = 21
"""The cell for the size of the latest batch."""
WARM_UPS = 22
"""The cell for autoscale that counts the loads which the worker has finished only to throw them away."""
HAS_CLEANED_UP = 23
"""The cell that is set once the worker has closed all its files, and is exiting with status 0."""
PICKLED_BYTES = 24
"""The cell for the size of the latest pickle of a batch, which has none of its tensors' memory."""
_CELLS = 25
_TEXT_AT, _KEYS_AT = 256, 4096
SMALLEST_SIZE = _KEYS_AT
"""The size of a page that has no room for keys, which only `status` reads."""
_FIRST_KEY, _MOST_KEYS = _KEYS_AT // 8, 8192
SIZE = _KEYS_AT + 16 * _MOST_KEYS
"""The page's size in bytes. Only what is written takes memory."""


def new_file() -> int:
    """Make the memory file for a worker's page. Under a small `ulimit -f` it has room for fewer keys."""
    whole_cells = max(file_size.limit() // 8, 1)
    return libc.memory_file(min(SIZE, 8 * whole_cells), NAME)


def memory_of(fd: int) -> memoryview:
    """Map a worker's page, and return the part that can be touched: up to the end of the file's last page."""
    pages = -(-os.fstat(fd).st_size // mmap.PAGESIZE)
    return memoryview(libc.map_shared(fd, SIZE, populate=False))[: pages * mmap.PAGESIZE]


class Stopped(BaseException):
    """The trainer wants no more batches."""


class Progress:
    """The numbers in a worker's progress page, as the worker writes them and the trainer reads them."""

    fd = -1
    """The page's descriptor. A worker keeps it open, which is how `status` finds the page."""

    def __init__(self, memory: mmap.mmap | memoryview | bytearray | None = None) -> None:
        self.cells = memoryview(bytearray(8 * _CELLS) if memory is None else memory).cast("q")

    def enter(self, stage: Stage, slot: int = 0) -> None:
        cells = self.cells
        cells[SLOT] = slot
        cells[STAGE] = stage
        cells[SINCE] = time.monotonic_ns()
        cells[ATTEMPTS] += 1

    def show_numbers(self, keys: Sequence[int], indices: Sequence[int]) -> None:
        """Write the batch's keys, and what they are past any Subset.

        Raises TypeError if they are no numbers.
        """
        cells, numbers = self.cells, array.array("q", keys)
        count = offset = len(numbers)
        if indices is keys:
            offset = 0
        else:
            numbers.extend(indices)
        if _FIRST_KEY + len(numbers) <= len(cells):
            cells[_FIRST_KEY : _FIRST_KEY + len(numbers)] = numbers
        else:
            count = 0
        cells[_KEY_COUNT], cells[_INDICES_AT], cells[_JSON_LENGTH] = count, offset, 0

    def show_others(self, keys: list[Any], indices: list[Any]) -> None:
        """Write keys and indices as `show_numbers` does, but for any values that JSON can hold."""
        text, room = json.dumps([keys, indices]).encode(), self.cells.cast("B")[_KEYS_AT:]
        self.cells[_KEY_COUNT] = 0
        if len(text) <= len(room):
            room[: len(text)] = text
            self.cells[_JSON_LENGTH], self.cells[_KEY_COUNT] = len(text), len(keys)

    def sample_at(self, slot: int) -> dict[str, Any] | None:
        """Return the sample in a slot of the batch, as a report names it.

        The result is None for a substitute, and if the batch changed while it was read.
        """
        cells = self.cells
        if not 0 <= slot < cells[_KEY_COUNT]:
            return None
        try:
            if length := cells[_JSON_LENGTH]:
                keys, indices = json.loads(cells.cast("B")[_KEYS_AT:][:length].tobytes())
            else:
                keys, indices = cells[_FIRST_KEY:], cells[_FIRST_KEY + cells[_INDICES_AT] :]
            return {"index": indices[slot], "sampler_index": keys[slot]}
        except (ValueError, TypeError, LookupError):
            return None

    def check_stop(self) -> None:
        if self.cells[STOP]:
            raise Stopped

    def ask_to_stop(self) -> None:
        self.cells[STOP] = 1

    def note_interrupt(self) -> None:
        self.cells[INTERRUPTED_AT] = time.monotonic_ns()

    def was_interrupted_within(self, seconds: float) -> bool:
        return 0 < self.cells[INTERRUPTED_AT] > time.monotonic_ns() - seconds * 1e9

    @property
    def position(self) -> WorkerPosition:
        cells = self.cells
        return WorkerPosition(Stage(cells[STAGE]), cells[SERIAL], cells[SLOT], bool(cells[FAST_FORWARDING]))

    @property
    def is_between_batches(self) -> bool:
        return self.cells[STAGE] in (Stage.IDLE, Stage.EXITING)

    @property
    def mark(self) -> bytes:
        """A value that changes whenever the worker moves on."""
        return self.cells[:STOP].tobytes()

    @property
    def text(self) -> bytes:
        """The text that follows the numbers in the page."""
        return self.cells.cast("B")[_TEXT_AT:_KEYS_AT].tobytes().partition(b"\0\0")[0]

    @text.setter
    def text(self, text: bytes) -> None:
        room = self.cells.cast("B")[_TEXT_AT:_KEYS_AT]
        if len(text) + 2 <= len(room):
            room[: len(text) + 2] = text + b"\0\0"

    def close(self) -> None:
        """Unmap the page, keeping its last contents."""
        self.cells = memoryview(bytearray(self.cells[:_CELLS].tobytes())).cast("q")
