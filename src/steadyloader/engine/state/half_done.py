"""Tell whether a load that raised has left the dataset half changed, which loading again does not show.

There are two signs, both in the user's code on the error's stack. It has edited a value in place, and a retry
does so again. Or it was filling something, and the retry takes that for done and skips the line that failed.
"""

from __future__ import annotations

import contextlib
import dis
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .object_walk import is_the_users

_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")
_ADDING = ("append", "extend", "add", "update")
_STACK_MOVES = ("SWAP", "ROT_TWO", "ROT_THREE")


class Stop(NamedTuple):
    """Where one of the user's functions was when the error came."""

    code: CodeType
    offset: int
    line: int

    @property
    def _steps_before(self) -> list[dis.Instruction]:
        """Return the function's instructions up to the error.

        There are none for a function that raises by itself, since that has chosen its moment.
        """
        steps = [each for each in dis.get_instructions(self.code) if each.offset <= self.offset]
        return [] if steps[-1].opname == "RAISE_VARARGS" else steps

    @property
    def has_assigned(self) -> bool:
        return any(each.opname in _STORES for each in self._steps_before)

    @property
    def has_edited_in_place(self) -> bool:
        """Say whether it had stored a value that it computed from the same place.

        `record["box"] *= scale` does so, and so does `self.boxes[i] = scale * self.boxes[i]`.
        """
        statement: list[dis.Instruction] = []
        for step in self._steps_before:
            statement.append(step)
            if step.opname in _STORES and _reads_its_target(statement):
                return True
            if step.opname.startswith(("STORE_", "POP_", "JUMP_IF")):
                statement = []
        return False

    @property
    def was_filling(self) -> bool:
        """Say whether it had set an attribute or a global, or was in a loop that stores."""
        if not self._steps_before:
            return False
        steps = list(dis.get_instructions(self.code))
        jumps = (each for each in steps if each.opcode in (*dis.hasjrel, *dis.hasjabs))
        loops = [
            range(jump.argval, jump.offset) for jump in jumps if jump.argval <= self.offset < jump.offset
        ]
        looped = [each for each in steps if any(each.offset in loop for loop in loops)]
        has_set = any(
            each.opname in ("STORE_ATTR", "STORE_GLOBAL") and each.offset < self.offset for each in steps
        )
        return has_set or any(each.opname in _STORES or each.argval in _ADDING for each in looped)


def _reads_its_target(statement: list[dis.Instruction]) -> bool:
    """Say whether a statement that ends in a store also reads what it stores to."""
    *_, last = (step for step in statement[:-1] if step.opname not in _STACK_MOVES)
    if last.opname.startswith("INPLACE_") or (last.opname == "BINARY_OP" and last.argrepr.endswith("=")):
        return True
    are_names = ("LOAD_ATTR", "STORE_ATTR", "LOAD_CONST")
    names = [step.argval for step in statement if step.opname in are_names and type(step.argval) is str]
    return bool(names) and names[-1] in names[:-1]


def stops_of(error: BaseException) -> list[Stop]:
    """Return where each of the user's functions on the error's stack had got to."""
    stops, entry = [], error.__traceback__
    while entry:
        if is_the_users(entry.tb_frame.f_code.co_filename):
            stops.append(Stop(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    return stops


class UnfinishedLines:
    """The lines that failed while they filled something, and have not run since."""

    def __init__(self) -> None:
        self.left: set[tuple[CodeType, int]] = set()

    def add(self, stops: list[Stop]) -> None:
        self.left.update((stop.code, stop.line) for stop in stops if stop.was_filling)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Trace a load, and strike out the lines that it runs. A debugger's trace is put back afterwards."""
        if not self.left:
            yield
            return
        earlier = sys.gettrace()
        sys.settrace(self._trace)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self.left.discard((frame.f_code, frame.f_lineno))
        return self._trace if any(code is frame.f_code for code, _ in self.left) else None
