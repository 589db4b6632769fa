"""Where a worker process begins on a system other than Linux."""

from __future__ import annotations

import faulthandler
import mmap
import signal
from typing import Any, NamedTuple

from ...forensics.progress import Progress
from ...forksafety import worker_start
from ...system import libc, windows
from ...system.close_on_fork import close_on_fork
from ...system.platforms import IS_WINDOWS
from ...system.shared_file import SharedFile
from ...transport.pipes import WorkersPipes
from ..state.cutting_off import copy_counters_on_arrival
from .self_check import SelfCheck
from .serving import serve


class Equipment(NamedTuple):
    """What the trainer gives a worker, besides its pipes."""

    progress: SharedFile
    crash_log: SharedFile
    abort_request: Any
    """On Windows, which has no signals, the semaphore by which the trainer makes a hung worker crash."""


def main(
    pipes: tuple[Any, Any], equipment: Equipment, method: str, is_experiment: bool, pickle: None
) -> None:
    """Set this process up as a worker, and serve requests until the trainer has no more.

    `pickle` stands for the user's objects, which were pickled with these arguments and come through a pipe.
    """

    def log_crashes() -> None:
        faulthandler.enable(equipment.crash_log.fileno(), all_threads=True)

    libc.make_immortal(equipment)  # a crash can come as late as the interpreter's exit
    log_crashes()
    if IS_WINDOWS:
        windows.crash_without_a_dialog()
        windows.abort_when_signalled(equipment.abort_request._semlock.handle)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    worker_start.leave_signals_to_the_trainer()
    if is_experiment:
        copy_counters_on_arrival()
    progress = Progress(mmap.mmap(equipment.progress.fileno(), 0))
    serve(close_on_fork(WorkersPipes(*pipes)), progress, SelfCheck(progress), None, method, log_crashes)
