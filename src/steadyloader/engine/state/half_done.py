"""Tell whether a load that raised may have changed the dataset first, as by filling half of a table.

Loading again does not show that. Without workers there is no fresh process to compare with either, so the
user's code on the error's stack is read for an assignment that it may have made.
"""

from __future__ import annotations

import dis
from types import CodeType

from .object_walk import is_the_users

_ASSIGNMENTS = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")


def function_that_assigned(error: BaseException) -> str | None:
    """One that raises by itself has chosen its moment, and does not count."""
    entry = error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        if is_the_users(code.co_filename) and _assigns_before(code, entry.tb_lasti):
            return code.co_name
        entry = entry.tb_next
    return None


def _assigns_before(code: CodeType, offset: int) -> bool:
    """In a loop, what comes after that instruction has run too."""
    instructions = list(dis.get_instructions(code))
    if any(each.offset == offset and each.opname == "RAISE_VARARGS" for each in instructions):
        return False
    jumps = (each for each in instructions if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    end = max((jump.offset for jump in jumps if jump.argval <= offset < jump.offset), default=offset)
    return any(each.opname in _ASSIGNMENTS and each.offset < end for each in instructions)
