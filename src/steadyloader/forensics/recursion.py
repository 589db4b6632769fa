"""Recognise `except: return self[other]`, and find the error that it swallows."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from .evidence import Frame
from .stacks import PACKAGE, is_library

_ENTRY_POINTS = ("__getitem__", "__getitems__", "__next__", "__iter__")
MIN_REPEATS = 15
"""A function that is in a stack this often repeats. faulthandler shows only 100 frames."""
_LEVELS_TRACED = 20


def repeating_functions(stack: Sequence[Frame]) -> list[Frame]:
    """Return one frame of each function that fills the stack. Nested torch datasets are not a retry."""
    counts = Counter(
        (frame.file, frame.function) for frame in stack if "/torch/utils/data/" not in frame.file
    )
    return list({key: f for f in stack if counts[key := (f.file, f.function)] >= MIN_REPEATS}.values())


def dataset_calls_itself(stack: Sequence[Frame]) -> bool:
    """Say whether the dataset's own method repeats, and not a parser's in one deep sample."""
    return any(frame.function in _ENTRY_POINTS for frame in repeating_functions(stack))


def trace_until_retry(cycle: Sequence[Frame], finish: Callable[[BaseException | None], object]) -> None:
    """Call `finish`, which must end the process, with the error that precedes the first retry.

    Raising would not do: the dataset would swallow that too.
    """
    functions = {(frame.file, frame.function) for frame in cycle}
    last: dict[bool, BaseException] = {}  # by whether it reached the user's own code
    before_retries: list[BaseException] = []
    depth: Counter[tuple[str, str]] = Counter()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        key = (code.co_filename, code.co_name)
        if code.co_filename.startswith(PACKAGE):  # a new sample: the last one's troubles came to an end
            last.clear()
            before_retries.clear()
            return None
        frame.f_trace_lines = False
        if event == "exception" and not isinstance(argument[1], StopIteration | GeneratorExit):
            last[key in functions or not is_library(code.co_filename)] = argument[1].with_traceback(
                argument[2]
            )
        elif key in functions and event == "return":
            depth[key] -= 1
        elif key in functions and event == "call":
            depth[key] += 1
            if depth[key] > 1 and True in last:
                before_retries.append(last[True])
            if depth[key] > _LEVELS_TRACED:
                sys.settrace(None)
                finish(before_retries[0] if before_retries else last.get(False))
        return trace

    sys.settrace(trace)
