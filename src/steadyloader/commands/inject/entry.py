"""In each Python of the job: start `scan`, `replay` or `profile` when a loader is about to be iterated."""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

from ...engine import selection
from ...engine.foreign_loaders import ForeignLoader
from ...options import MAILBOX_VARIABLE
from ...report.console import say
from ...report.redaction import printable
from ..mailbox import Mailbox
from . import processes

_one_at_a_time = threading.RLock()
_under_way = False
_seen: dict[str, dict[str, Any]] = {}
"""The loaders that have been seen. Those that are built anew for each epoch count as one."""


def watch_for_loaders() -> None:
    """Have `on_loader` called before each iteration.

    This runs while torch is being imported, so it imports nothing that needs torch.
    """
    if on_loader not in selection.before_iterating:
        selection.before_iterating.append(on_loader)
        processes.note_started_processes()


def on_loader(loader: Any) -> None:
    """Hand a loader to the command, and end the job if the command's work is then done."""
    global _under_way
    from torch.utils.data import get_worker_info

    from ...engine.reporting.loader_names import name_of
    from .loaders import existing

    is_importing_the_script = getattr(multiprocessing.current_process(), "_inheriting", False)
    if get_worker_info() is not None or is_importing_the_script:
        return
    with _one_at_a_time:
        if _under_way:  # a dataset with a loader of its own
            return
        mailbox = Mailbox(os.environ[MAILBOX_VARIABLE])
        _under_way = True
        try:
            for other in existing(loader):
                name = name_of(other)
                _seen.setdefault(str(name | {"number": None}), name)
            mailbox.write("seen", loaders=list(_seen.values()))
            is_done = _cannot_be_read(loader, mailbox) or _handler(mailbox.path)(loader)
        except KeyboardInterrupt:
            is_done = True
        except BaseException:  # the script must not catch it and go on to train
            traceback.print_exc()
            is_done = True
        finally:
            _under_way = False
        if is_done:
            processes.end_job(mailbox)


def _cannot_be_read(loader: Any, mailbox: Mailbox) -> bool:
    """Say whether the command would have to build another loader like this one, and cannot."""
    if type(loader) is not ForeignLoader or mailbox.request["command"] == "profile":
        return False
    name = type(loader.dataset).__name__
    say(printable(f"{name} is not torch's DataLoader: give this command its dataset, as MODULE:CALLABLE"))
    return True


@functools.cache
def _handler(path: str) -> Callable[[Any], bool]:
    mailbox = Mailbox(path)
    if mailbox.request["command"] == "scan":
        from ..scan.in_job.entry import Scan

        return Scan(mailbox).on_loader
    if mailbox.request["command"] == "profile":
        from ..profile.in_job import Survey

        return Survey(mailbox).on_loader
    if mailbox.request["command"] == "replay-batches":
        from ..replay.in_job.batches import BatchReplay

        return BatchReplay(mailbox).on_loader
    from ..replay.in_job.entry import Replay

    return Replay(mailbox).on_loader
