"""How the processes of one job divide a scan, and wait for each other."""

from __future__ import annotations

import multiprocessing
import os
import re
import time
from typing import Any, NamedTuple

from ....dataset import samplers
from ....report.console import say
from ....system import process_tree
from ...inject.loaders import IS_BARE, rank_and_world
from ...inject.processes import targets_of
from ...mailbox import Mailbox

_SECONDS_FOR_A_LATE_RANK = 120
_SECONDS_TO_SAVE = 3
_SECONDS_OF_SILENCE = 10
_HELPERS = ("multiprocessing.managers", "multiprocessing.pool", "concurrent.futures.process")


class Share(NamedTuple):
    """The part of a loader's samples that this process reads."""

    part: int = 0
    parts: int = 1


def share_of(loader: Any) -> Share:
    """Return the share of a loader's samples that this process scans.

    Only a sampler that divides the work shows that every rank has the same dataset.
    """
    if IS_BARE in vars(loader):
        return _local_share() or Share()
    for layer in samplers.layers(loader._index_sampler):
        known = getattr(layer, "__dict__", {})
        part = known.get("rank", known.get("process_index"))
        parts = known.get("num_replicas", known.get("num_processes"))
        if isinstance(part, int) and isinstance(parts, int) and parts > 1:
            # A script that sets its sampler's rank by hand may be running alone.
            return _local_share() or (Share(part, parts) if rank_and_world()[1] > 1 else Share())
    return Share()


def _local_share() -> Share | None:
    """Return this process's share among torchrun's on this machine, whose results the command can gather."""
    part, parts = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    return Share(int(part), int(parts)) if part.isdecimal() and parts.isdecimal() else None


def wait_for_peers(mailbox: Mailbox, patient: bool) -> bool:
    """Wait for the other processes' scans, which ending the job would end.

    Returns whether all were heard from.
    """
    share = _local_share()
    expected = share.parts if share else rank_and_world()[1]
    began, has_said = time.monotonic(), False
    while True:
        waited, peers = time.monotonic() - began, mailbox.read("progress")
        unfinished = (one["pid"] for one in peers if one["stage"] in ("scanning", "waiting"))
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
