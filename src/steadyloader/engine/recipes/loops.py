"""What the script's loop is doing with a loader, as far as the stack shows. No local variable is kept.

Python does not tell an iterator whether it is dropped by `break` or by an exception. But the frame that
drops it is still at the instruction that did so.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator
from types import FrameType

from ...forensics.stacks import PACKAGE

_LETTING_GO = (
    "POP_TOP",
    "POP_ITER",
    "END_FOR",
    "RETURN_",
    "DELETE_FAST",
    "DELETE_NAME",
    "STORE_FAST",
    "STORE_NAME",
)
_MOST_STACKS = 16
_TRAINERS_FETCH = "get_batch_samples"
"""The method in which the transformers Trainer fetches all the batches of one accumulated step."""

Stack = list[tuple[int, int]]
"""The id of each frame's code, and its instruction."""


class Loop:
    """The loop over one epoch of a loader."""

    def __init__(self) -> None:
        self.has_come_round = False
        """Whether it has asked for a batch from where it had asked before, so that a step lies between."""
        self.batches_per_step = 1
        self._stacks: list[Stack] = []

    def note_fetch(self) -> None:
        """Note who is asking for a batch. A framework that reads ahead asks for the first from elsewhere."""
        stack = []
        for frame in _callers():
            stack.append((id(frame.f_code), frame.f_lasti))
            if frame.f_code.co_name == _TRAINERS_FETCH and not self._stacks:
                count = frame.f_locals.get("num_batches")
                self.batches_per_step = count if type(count) is int else 1
        fetches = len(self._stacks)
        if self.batches_per_step > 1:  # with the one that Accelerate reads ahead
            self.has_come_round = fetches > self.batches_per_step
        else:
            self.has_come_round = stack in self._stacks or fetches >= _MOST_STACKS
        self._stacks.append(stack)

    def is_ended_by_an_error(self) -> bool:
        """Say whether the iterator that is now being dropped goes because the job is failing."""
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, GeneratorExit | StopIteration):
            return not isinstance(error, KeyboardInterrupt)
        frame = next((each for each in _callers() if not _is_a_generators(each)), None)
        if frame is None:  # Python is ending
            return True
        when_fetching = {place for stack in self._stacks for code, place in stack if code == id(frame.f_code)}
        if not when_fetching or frame.f_lasti in when_fetching:
            return False
        return not _instruction_of(frame).startswith(_LETTING_GO)


def is_reading_ahead() -> bool:
    """Say whether `next()` is called by a generator that may have a batch left, as Accelerate's does."""
    frame = next(_callers(), None)
    return frame is not None and _is_a_generators(frame) and "CALL" in _instruction_of(frame)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(PACKAGE):
            yield frame
        frame = frame.f_back


def _is_a_generators(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _instruction_of(frame: FrameType) -> str:
    code, place = frame.f_code.co_code, max(frame.f_lasti, 0)
    while place and dis.opname[code[place]] == "CACHE":
        place -= 2
    return dis.opname[code[place]]
