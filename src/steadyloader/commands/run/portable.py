"""Run a job on a system other than Linux, where a crash of the job's own process cannot be examined."""

from __future__ import annotations

import contextlib
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping

from ...report.incident import Incident
from ...system.ntstatus import CONTROL_C_EXIT
from ...system.platforms import IS_WINDOWS, signals

_SECONDS_BETWEEN_TICKS = 0.2


class Launcher:
    """The parent process of a job, which ends as it ends. It offers subclasses what Linux's launcher does."""

    def __init__(self, report_folder: str | None) -> None:
        """Take the folder for reports on crashes, of which this launcher makes none."""

    def run(self, command: list[str], environment: Mapping[str, str]) -> int:
        """Run the job, and return its exit code or minus its signal.

        Raises OSError if the command cannot start.
        """
        # Windows would look beside the running interpreter first, and that is not a virtual environment's.
        program = shutil.which(command[0], path=environment.get("PATH")) or command[0]
        with subprocess.Popen([program, *command[1:]], env=environment) as job, _standing_in_for(job):
            while job.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(_SECONDS_BETWEEN_TICKS)
                self.tick()
        return -signal.SIGINT if job.returncode == CONTROL_C_EXIT else job.returncode

    def tick(self) -> None:
        """Do a subclass's own work, at least once a second while the job runs."""

    def publish(self, incident: Incident) -> None:
        """Do nothing, since this launcher sees no incident."""


@contextlib.contextmanager
def _standing_in_for(job: subprocess.Popen[bytes]) -> Iterator[None]:
    """Have what would end this process end the job. The terminal gives Ctrl-C to the job itself."""
    with contextlib.ExitStack() as stack:
        for number in signals("SIGINT", "SIGBREAK", "SIGQUIT"):
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        if IS_WINDOWS:
            from ...system.windows import JobObject  # which needs ctypes, as `explain` must not

            with contextlib.suppress(OSError):
                stack.callback(JobObject(job._handle).close)  # type: ignore[attr-defined]
        for number in () if IS_WINDOWS else signals("SIGTERM", "SIGHUP"):
            earlier = signal.signal(number, lambda received, _: job.send_signal(received))
            stack.callback(signal.signal, number, earlier)
        yield
