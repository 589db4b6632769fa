"""Python stacks, as far as they concern the user."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable

from .. import engine
from .evidence import Frame
from .installed import is_installed

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_INSTALLED = re.compile(r"(?:-packages|\.dist-info)[/\\]")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_ENGINE = os.path.join(os.path.dirname(engine.__file__), "")


def user_frames(innermost_first: Iterable[Frame]) -> list[Frame]:
    """Return the frames inside the engine's call, without this package's own.

    Beneath the engine, a forked worker's stack is the trainer's.
    """
    frames = []
    for frame in innermost_first:
        if frame.file.startswith(_ENGINE):
            break
        if not frame.file.startswith(PACKAGE):
            frames.append(frame)
    return frames


def serves_loader(frames: Iterable[Frame]) -> bool:
    return any(frame.file.startswith(_ENGINE) for frame in frames)


def is_library(file: str) -> bool:
    """Say whether the file is Python's, torch's or an installed distribution's, and so not the user's."""
    if _INSTALLED.search(file) or file.startswith((_STANDARD_LIBRARY, "<frozen ")):
        return True
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    if isinstance(torch_file, str) and file.startswith(torch_file.removesuffix("__init__.py")):
        return True
    return is_installed(file)


def own_frame(stack: list[Frame]) -> Frame:
    """Return the innermost frame in the user's own code, or else the innermost of all."""
    return next((frame for frame in stack if not is_library(frame.file)), stack[0])


def parse_fault_dump(dump: str) -> list[Frame]:
    """Return the crashed thread's frames in faulthandler's output."""
    return user_frames(_crashed_frames(dump))


def dump_is_in_loader(dump: str) -> bool:
    return serves_loader(_crashed_frames(dump))


def main_thread_in_dump(dump: str) -> list[Frame]:
    """Return the frames of the main thread, which faulthandler writes last, without this package's."""
    threads = _dumped_threads(dump)
    return [frame for frame in threads[-1][1] if not frame.file.startswith(PACKAGE)] if threads else []


def loading_thread_in_dump(dump: str) -> list[Frame]:
    """Return the user's frames in the thread that serves the loader."""
    return user_frames(next((frames for _, frames in _dumped_threads(dump) if serves_loader(frames)), []))


def _dumped_threads(dump: str) -> list[tuple[bool, list[Frame]]]:
    """Return for each thread whether it is the one that crashed, and its frames."""
    threads: list[tuple[bool, list[Frame]]] = []
    for line in dump.splitlines():
        if line.startswith(("Current thread", "Thread 0x", "Stack (")):
            threads.append((not line.startswith("Thread"), []))
        elif threads and (match := _DUMPED_FRAME.fullmatch(line)):
            number = int(match[2]) if match[2].isdigit() else 0
            threads[-1][1].append(Frame(_unescape(match[1]), number, _unescape(match[3])))
    return threads


def _crashed_frames(dump: str) -> list[Frame]:
    """Return the crashed thread's frames.

    A native thread has none, and then those of the thread that serves the loader stand in.
    """
    threads = _dumped_threads(dump)
    crashed = [frames for is_current, frames in threads if is_current and frames]
    serving = [frames for _, frames in threads if serves_loader(frames)]
    return next(iter(crashed + serving), [])


def _unescape(text: str) -> str:
    if os.path.exists(text):  # faulthandler leaves a backslash as it is, as in C:\\data\\x64
        return text
    return _ESCAPE.sub(lambda match: chr(min(int(match[match.lastindex or 1], 16), 0x10FFFF)), text)
