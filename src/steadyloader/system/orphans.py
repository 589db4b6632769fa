"""End a child when this process dies, on a system without Linux's lifeline.

It must work when the child is stuck in C with the GIL held, so no thread of the child's can do it. Windows
has job objects. Elsewhere a small guard process waits for whichever of the two ends first.
"""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing import spawn

from .close_on_fork import close_on_fork, no_forks
from .platforms import IS_WINDOWS
from .windows import JobObject

_GUARD = """
import os, select, signal, sys
if 1 not in select.select([0, 1], [], [])[0]:
    os.kill(int(sys.argv[1]), signal.SIGKILL)
"""
"""Descriptor 0 ends with the parent, and 1 with the child, whose pid may then be another's."""


@contextlib.contextmanager
def prevented(pid: int, sentinel: int) -> Iterator[None]:
    """Within this block, have the child die with this process. `sentinel` is multiprocessing's for it.

    Where that cannot be arranged, the child still leaves when it next reads its closed pipe.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if IS_WINDOWS:
                stack.callback(JobObject(sentinel).close)
            elif not getattr(sys, "frozen", False):  # whose executable is the program itself
                _start_a_guard(pid, sentinel, stack)
        yield


def _start_a_guard(pid: int, sentinel: int, stack: contextlib.ExitStack) -> None:
    with no_forks:
        read_end, write_end = os.pipe()
        stack.enter_context(close_on_fork(io.FileIO(write_end, "w")))
    with io.FileIO(read_end) as life:
        command = [os.fsdecode(spawn.get_executable()), "-I", "-S", "-c", _GUARD, str(pid)]
        guard = subprocess.Popen(
            command, stdin=life, stdout=sentinel, stderr=subprocess.DEVNULL, start_new_session=True
        )
    stack.callback(guard.wait)
    stack.callback(guard.kill)
