"""Read the local variables of a frame that may still be running, without keeping them alive."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any

_REFERENCES_OF_OUR_OWN = 3
"""The frame's, our variable's, and that of `getrefcount`'s argument."""


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of the frame's local variables.

    Before Python 3.13, reading `f_locals` stores a snapshot in a function's frame. A value that the function
    deletes afterwards, such as a checkpoint, would live until it returns. So the snapshot is emptied again,
    unless a debugger or a caller of `locals()` is using it.
    """
    snapshot = frame.f_locals
    copy = dict(snapshot)
    code = frame.f_code
    is_a_snapshot = type(snapshot) is dict and bool(code.co_flags & inspect.CO_OPTIMIZED)
    if is_a_snapshot and sys.getrefcount(snapshot) <= _REFERENCES_OF_OUR_OWN:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return copy
