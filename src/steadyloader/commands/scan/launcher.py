"""In the command: run the job, show the scan's progress, and gather its result."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from ..mailbox import Mailbox
from ..output import never_reached
from ..run.this_system import Launcher
from .result import merged

_SECONDS_BETWEEN_LINES = 30
"""The time between lines of progress in a log, where the bar cannot be redrawn."""


class ScanLauncher(Launcher):
    """A launcher that shows the scan's progress, and gathers its result."""

    def __init__(self, report_folder: str | None, mailbox: Mailbox) -> None:
        super().__init__(report_folder)
        self._mailbox = mailbox
        self._bar: Any = None
        tqdm.monitor_interval = 0  # the launcher forks, and must have no other thread
        tqdm.set_lock(threading.RLock())

    def tick(self) -> None:
        if not (news := self._mailbox.read("progress")):
            return
        if self._bar is None:
            pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES
            self._bar = tqdm(
                desc="scan",
                total=news[0]["total"],
                unit=" samples",
                mininterval=pause,
                miniters=0,
                smoothing=0,
            )
        totals = [one["total"] for one in news]
        self._bar.total = None if None in totals else sum(totals)
        self._bar.set_postfix(bad=sum(one["bad"] for one in news), refresh=False)
        self._bar.update(sum(one["read"] for one in news) - self._bar.n)

    def result(self, command: list[str], environment: Mapping[str, str]) -> tuple[dict[str, Any], bool]:
        """Run the job, and return the scan's result and whether the user interrupted it."""
        status = self.run(command, environment)
        self.tick()
        if self._bar is not None:
            self._bar.close()
        processes = self._mailbox.read("scan")
        stages = {process["stage"] for process in processes}
        interrupted = "interrupted" in stages or status in (-signal.SIGINT, 128 + signal.SIGINT)
        unfinished = None
        if interrupted:
            unfinished = "it was interrupted"
        elif not processes:
            unfinished = never_reached(self._mailbox, status)
        elif "waiting" in stages:
            unfinished = "the job ended after its sanity check, before its training loader was iterated"
        elif "alone" in stages:
            unfinished = "a process of the job reached no loader in time"
        elif stages != {"done"}:
            unfinished = "a process of the job failed during the scan"
        return merged(processes, unfinished), interrupted
