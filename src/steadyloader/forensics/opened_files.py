"""The files that Python code opened last. One that was read through a file object leaves no other trace.

An audit hook cannot be removed, so the trainer never has one.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from typing import Any

from ..system.signal_handlers import suppress_faults
from .progress import Progress
from .stacks import is_library

_CODE = (".py", ".pyc", ".so", ".pyd")
_NOT_DATA = ("proc", "sys", "dev")

_latest: deque[str] = deque(maxlen=3)
_pages: list[Progress] = []


def watch(progress: Progress) -> None:
    """Note the files that are opened from now on, also in that progress page, which outlives a crash."""
    if not _pages:
        sys.addaudithook(_note)
    _pages[:] = [progress]


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        with suppress_faults():  # such as a descriptor; an error here would be the caller's
            path = os.fsdecode(arguments[0])
            is_the_kernels = path.startswith("/") and path.split("/")[1] in _NOT_DATA and "/shm/" not in path
            if not (path.endswith(_CODE) or is_library(path) or is_the_kernels or path in _latest):
                _latest.appendleft(path)
                _pages[0].text = b"\0".join(map(os.fsencode, _latest))


def forget() -> None:
    if _latest:
        _latest.clear()
        _pages[0].text = b""


def latest() -> list[str]:
    """Return the files that were opened since `forget`, the last first."""
    return list(_latest)


def of_worker(progress: Progress) -> list[str]:
    return [os.fsdecode(path) for path in progress.text.split(b"\0") if path]
