"""Call torch's code so that its warnings are attributed, and filtered, as they are without this package.

torch warns with `stacklevel=2`, which names the module and line of its caller. Where we stand in for that
caller, or between the two, a filter such as `module="torch"` would no longer match. Catching the warnings to
issue them again is not safe among threads, and resets every module's record of what it has shown. So the call
goes through one more frame, which has the real caller's globals, file and line.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

_RELAY = (lambda function, arguments: function(*arguments)).__code__


class Caller:
    """A line of someone else's code, in whose name calls can be made."""

    def __init__(self, namespace: dict[str, Any], file: str, line: int, function: str) -> None:
        code = _RELAY.replace(co_filename=file, co_firstlineno=line, co_name=function)
        self._relay = FunctionType(code, namespace)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._relay(function, arguments)


def caller_at(frame: FrameType) -> Caller:
    """Return the line that this frame is running."""
    code = frame.f_code
    return Caller(frame.f_globals, code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name)


@functools.cache
def caller_in(function: Callable[..., Any], method: str) -> Caller:
    """Return the line at which `function` calls the method of that name, or else its first line."""
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):  # someone has patched it with another kind of callable
        return caller_in(caller_in, method)
    code = function.__code__
    offset = next((step.offset for step in dis.get_instructions(code) if step.argval == method), -1)
    lines = (line for start, end, line in code.co_lines() if line and start <= offset < end)
    return Caller(function.__globals__, code.co_filename, next(lines, code.co_firstlineno), code.co_name)
