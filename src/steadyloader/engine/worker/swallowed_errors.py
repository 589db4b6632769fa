"""Under a clean start: notice that the dataset catches an error which a library has raised.

A clean interpreter lacks what the script has registered in libraries, such as a Pillow plugin. A dataset that
catches the resulting error gives its fallback value in silence. The trainer cannot be forked to compare.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any

from ...forensics.evidence import Frame
from ...forensics.exceptions import is_storage_trouble
from ...forensics.stacks import is_library
from ..protocol import SwallowedInLibrary
from ..state.object_walk import is_the_users

_EVERYDAY = (StopIteration, GeneratorExit, FileNotFoundError, FileExistsError, ImportError, AttributeError)
"""The errors that code catches as a matter of course, to look before it leaps."""


class SwallowedErrors:
    """A trace of the user's functions, from its creation until `stop`. A debugger's is left alone."""

    def __init__(self) -> None:
        self._first: SwallowedInLibrary | None = None
        if sys.gettrace() is None:
            sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not is_the_users(frame.f_code.co_filename):
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and self._first is None:
            _, error, entries = argument
            files = [raiser.f_code.co_filename for raiser, _ in traceback.walk_tb(entries)]
            is_everyday = isinstance(error, _EVERYDAY) or is_storage_trouble(error)
            if files and is_library(files[-1]) and not is_everyday:
                code = frame.f_code
                where = Frame(code.co_filename, frame.f_lineno, code.co_name)
                self._first = SwallowedInLibrary(type(error).__name__, where)
        return self._on_event

    def stop(self) -> SwallowedInLibrary | None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        return self._first
