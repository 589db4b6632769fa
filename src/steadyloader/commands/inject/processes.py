"""The job's other processes: tell them apart, and end them all once the command's work is done.

From outside, a Manager looks like a rank, so each process notes what it starts.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import sys
from multiprocessing.process import BaseProcess
from typing import NoReturn

from ...options import MAILBOX_VARIABLE
from ...system import proc, process_tree
from ...system.platforms import exit_at_once
from ..mailbox import Mailbox


def note_started_processes() -> None:
    start = BaseProcess.start
    started: dict[int, str] = {}

    @functools.wraps(start)
    def start_and_note(process: BaseProcess) -> None:
        target = getattr(process, "_target", None) or type(process)
        start(process)
        assert process.pid is not None
        started[process.pid] = getattr(target, "__module__", None) or ""
        for pid in started.keys() - {child.pid for child in multiprocessing.active_children()}:
            started.pop(pid, None)
        with contextlib.suppress(KeyError, OSError):  # the command may be over
            Mailbox(os.environ[MAILBOX_VARIABLE]).write("children", targets=list(started.items()))

    BaseProcess.start = start_and_note  # type: ignore[method-assign, assignment]


def targets_of(parent: int, mailbox: Mailbox) -> dict[int, str]:
    """Return the module that each of a process's living children was started to run, where that is known."""
    living = process_tree.children(parent)
    notes = [note["targets"] for note in mailbox.read("children") if note["pid"] == parent]
    return {pid: target for targets in notes for pid, target in targets if pid in living}


def end_job(mailbox: Mailbox) -> NoReturn:
    """End this process and the rest of the job at once.

    No `finally` block or exit hook runs: one might save an untrained model over a good one.
    """
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    for child in multiprocessing.active_children():  # such as a Manager, which would live on
        child.kill()
    wrappers = _wrappers(mailbox.request["pid"])
    cousins = {pid for wrapper in wrappers for pid in targets_of(wrapper, mailbox)} - {os.getpid(), *wrappers}
    for pid in (*reversed(wrappers), *cousins):
        process_tree.kill(pid)
    exit_at_once(0)


def _wrappers(launcher: int) -> list[int]:
    """Return the processes between this one and the launcher.

    They would carry on as if training were over.
    """
    pids = [os.getpid()]
    if proc.status(os.getpid()).get("TracerPid", "0") != "0":
        return []  # a debugger is the user's to quit
    while pids[-1] not in (launcher, 0):
        pids.append(process_tree.parent(pids[-1]))
    return pids[1:-1] if pids[-1] == launcher else []
