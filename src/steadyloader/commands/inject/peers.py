"""How the processes of one job wait for each other, when each has a part in a command's work."""

from __future__ import annotations

import multiprocessing
import os
import re
import time
from typing import NamedTuple

from ...report.console import say
from ...system import process_tree
from ..mailbox import Mailbox
from .loaders import rank_and_world
from .processes import targets_of

AT_WORK = "working"
"""The `stage` that a process tells under the topic "progress" until it has done its part."""
_SECONDS_FOR_A_LATE_RANK = 120
_SECONDS_TO_SAVE = 3
_SECONDS_OF_SILENCE = 10
_HELPERS = ("multiprocessing.managers", "multiprocessing.pool", "concurrent.futures.process")


class Share(NamedTuple):
    """The part of the work that this process does."""

    part: int = 0
    parts: int = 1


def local_share() -> Share | None:
    """Return this process's share among torchrun's on this machine, whose results the command can gather."""
    part, parts = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    return Share(int(part), int(parts)) if part.isdecimal() and parts.isdecimal() else None


def wait_for_peers(mailbox: Mailbox, patient: bool) -> bool:
    """Wait for the other processes' work, which ending the job would end.

    Returns whether all were heard from.
    """
    share = local_share()
    expected = share.parts if share else rank_and_world()[1]
    began, has_said = time.monotonic(), False
    while True:
        waited, peers = time.monotonic() - began, mailbox.read("progress")
        unfinished = (one["pid"] for one in peers if one["stage"] in (AT_WORK, "waiting"))
        at_work = any(map(process_tree.is_alive, unfinished))
        are_late = len(peers) < expected or bool(_siblings(mailbox) - {one["pid"] for one in peers})
        if not (at_work or (are_late and waited < _SECONDS_FOR_A_LATE_RANK)):
            return not are_late
        if not patient and waited > _SECONDS_TO_SAVE:
            return False
        if waited > _SECONDS_OF_SILENCE and not (at_work or has_said):
            has_said = True
            say("waiting for the job's other processes to reach a loader")
        time.sleep(0.05)


def _siblings(mailbox: Mailbox) -> set[int]:
    """Return the processes that multiprocessing started like this one, which need not have ranks."""

    def command(pid: int) -> str:
        return re.sub(r"\d+", "", " ".join(process_tree.command_line(pid)))

    if multiprocessing.parent_process() is None:
        return set()
    me, targets = os.getpid(), targets_of(os.getppid(), mailbox)
    alike = {pid for pid in process_tree.children(os.getppid()) if command(pid) == command(me)}
    return alike - {
        pid for pid, module in targets.items() if module in _HELPERS and module != targets.get(me)
    }
