"""Run something that may crash, hang or eat memory in a forked copy of this process."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import signal
import time
from collections.abc import Callable
from typing import IO, NoReturn

from ..forensics import crashes
from ..system import libc, lifeline, standard_streams
from ..system.close_on_fork import close_on_fork, no_forks
from ..system.platforms import IS_LINUX, exit_at_once
from . import worker_start


class Failed(Exception):
    """The forked copy gave no result, for the reason in the message."""


def run(work: Callable[[IO[bytes]], object], seconds: float) -> bytes:
    """Run `work` in a fork, and return what it wrote to the file that it was given. Raises Failed."""
    if not IS_LINUX:
        raise Failed("that needs Linux")
    with standard_streams.reserved, contextlib.ExitStack() as resources:
        output = resources.enter_context(open(libc.memory_file(0), "w+b"))
        with no_forks:
            read_end, write_end = os.pipe()
            resources.callback(os.close, read_end)
            resources.enter_context(close_on_fork(io.FileIO(write_end, "w")))
        with worker_start.starting_a_worker("fork") as inheritance:
            pid = os.fork()
            if not pid:
                _work_and_exit(work, output, read_end, inheritance)
        if not _wait(pid, seconds):
            raise Failed(f"it took over {seconds:g} s")
        output.seek(0)
        written = output.read()
    if not written.endswith(b"+"):
        raise Failed(written[:-1].decode(errors="replace") if written.endswith(b"!") else "the process died")
    return written[:-1]


def _work_and_exit(
    work: Callable[[IO[bytes]], object], output: IO[bytes], life: int, inheritance: worker_start.Inheritance
) -> NoReturn:
    try:
        lifeline.hold(life)
        worker_start.reset_in_child(inheritance)
        crashes.disarm()
        faulthandler.disable()  # its dump would pass for the trainer's
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)  # output past `ulimit -f` is an error like any other
        work(output)
        output.write(b"+")
        output.flush()
        exit_at_once(0)
    except BaseException as error:
        output.seek(0)
        output.truncate()
        output.write(str(error)[:1000].encode(errors="replace") + b"!")
        output.flush()
    finally:
        exit_at_once(1)


def _wait(pid: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    exited = False
    try:
        while not (exited := bool(os.waitpid(pid, os.WNOHANG)[0])) and time.monotonic() < deadline:
            time.sleep(0.005)
    except ChildProcessError:  # SIGCHLD is ignored
        exited = True
    finally:
        if not exited:
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
    return exited
