"""What the script's loop is doing with a loader, as far as the stack shows. No local variable is kept.

Python does not tell an iterator whether it is dropped by `break` or by an exception. But the frame that
drops it is still at the instruction that did so.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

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
_MOST_STACKS = _MOST_CHAINED = 16
_LIGHTNINGS_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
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
        self._asker: tuple[CodeType, int] | None = None
        """The code that asks for batches, past any generators, and its instruction."""
        self._frameworks_loop: CodeType | None = None

    def note_fetch(self) -> None:
        """Note who is asking for a batch. A framework that reads ahead asks for the first from elsewhere."""
        frames = list(_callers())
        stack = [(id(frame.f_code), frame.f_lasti) for frame in frames]
        if not self._stacks:
            self._note_the_framework(frames)
        asker = next((frame for frame in frames if not _is_a_generators(frame)), None)
        if asker and threading.current_thread() is threading.main_thread():
            self._asker = asker.f_code, asker.f_lasti
        fetches = len(self._stacks)
        if self.batches_per_step > 1:  # with the one that Accelerate reads ahead
            self.has_come_round = fetches > self.batches_per_step
        else:
            self.has_come_round = stack in self._stacks or fetches >= _MOST_STACKS
        self._stacks.append(stack)

    def _note_the_framework(self, frames: list[FrameType]) -> None:
        """Find the function that runs all of an epoch's steps, in frameworks whose iterators outlive it."""
        for frame, caller in itertools.pairwise(frames):
            name = frame.f_code.co_name
            if name == _TRAINERS_FETCH:
                count = frame.f_locals.get("num_batches")
                self.batches_per_step = count if type(count) is int else 1
                self._frameworks_loop = caller.f_code
                return
            if name == "run" and str(frame.f_globals.get("__name__")).startswith(_LIGHTNINGS_LOOPS):
                self._frameworks_loop = frame.f_code
                return

    def is_where_it_arose(self, error: BaseException) -> bool | None:
        """Say whether an exception has come through this loop's body. None means that this is not known."""
        places = [(frame.f_code, line) for frame, line in _passed_through(error)]
        if self._frameworks_loop:
            return any(code is self._frameworks_loop for code, _ in places)
        if self._asker and (lines := _lines_of_the_for_loop(*self._asker)):
            return any(code is self._asker[0] and line in lines for code, line in places)
        return None

    def is_ended_by_an_error(self) -> bool:
        """Say whether the iterator that is now being dropped goes because the job is failing."""
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, GeneratorExit | StopIteration):
            return not isinstance(error, KeyboardInterrupt) and self.is_where_it_arose(error) is not False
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


def _passed_through(error: BaseException | None) -> Iterator[tuple[FrameType, int]]:
    """Yield the frames and lines of an exception, and of those that it has taken the place of."""
    for _ in range(_MOST_CHAINED):
        if error is None:
            return
        yield from traceback.walk_tb(error.__traceback__)
        error = error.__cause__ or error.__context__


def _lines_of_the_for_loop(code: CodeType, place: int) -> range | None:
    """Return the lines of the `for` statement that is at an instruction, or None if none is.

    If no later line follows the loop, they go on to the end of the code.
    """
    instruction = [each for each in dis.get_instructions(code) if each.offset <= place][-1]
    if instruction.opname != "FOR_ITER":
        return None
    lines = [(start, end, line) for start, end, line in code.co_lines() if line]
    first = next(line for start, end, line in lines if start <= instruction.offset < end)
    following = (line for _, end, line in lines if end > instruction.argval and line != first)
    last = next(following, first)
    return range(first, last if last > first else sys.maxsize)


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
