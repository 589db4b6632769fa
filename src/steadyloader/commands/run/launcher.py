"""Run a job as if the launcher were not there, except that its crashes are explained."""

from __future__ import annotations

import contextlib
import math
import os
import resource
import signal
import time
from collections.abc import Mapping

from ...forensics import launcher_link
from ...report import files
from ...report.console import say
from ...report.incident import Incident
from ...report.redaction import printable
from ...report.text import render, replay_lines
from ...system import libc, memory, proc
from ...system.memory import OomCounter
from .monitor import JobProcess, Monitor
from .rank_watch import RankWatch
from .relay import RELAYED, Relay

_SECONDS_TO_CLEAN_UP = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OF_THE_RANKS = ("collective-timeout", "rank-desync")


class Launcher:
    """The parent process of a job, which reports its crashes and ends as it ends."""

    names_batches = False
    """Whether a failure in the middle of an epoch gets a `step-failed` incident."""

    def __init__(self, report_folder: str | None) -> None:
        self._folder = report_folder
        self._monitor = Monitor(self._crashed, self._stuck, self._timed_out)
        self._ranks = RankWatch()
        self._interrupted: dict[int, float] = {}
        self._crashed_pids: set[int] = set()
        self._step_failures: set[int] = set()
        self._last_crash: tuple[int, float] | None = None
        """The signal of the last crash, and when that process was killed."""

    def run(self, command: list[str], environment: Mapping[str, str]) -> int:
        """Run the job, and return its exit code or minus its signal.

        Raises OSError if the command cannot start.
        """
        libc.adopt_orphans()
        oom_counter, earlier_kills = OomCounter(), memory.oom_kills()
        self._environment = environment
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*RELAYED, signal.SIGCHLD))
        environment = {**environment, launcher_link.VARIABLE: self._monitor.address}
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        job = os.posix_spawnp(command[0], command, environment, setsigmask=mask, setsigdef=ignored_by_python)
        self.job = job
        _let_go_of_inherited(0, 1)
        with contextlib.suppress(OSError, ValueError):  # each Python in the job costs four descriptors
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        relay = self._relay = Relay(job)
        self._monitor.on_readable(relay.wakeup, relay.pass_on)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*RELAYED, signal.SIGCHLD))

        while (ending := _reap(job)) is None:
            oom_counter.worker_is_alive()
            self.wait_for_news()
            self.tick()
            self._compare_ranks(status=None)
            with contextlib.suppress(OSError):
                relay.forget_stray_signals()
        self._monitor.ignore(relay.wakeup)
        relay.close()
        status, peak = ending
        # The launcher's own SIGKILL stands for the crash, also when a shell passes it on as 137.
        number, when = self._last_crash or (0, -math.inf)
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL) and (
            job in self._crashed_pids or (status > 0 and time.monotonic() - when < 30)
        ):
            status = -number
        is_out_of_memory = status == -signal.SIGKILL and bool(oom_counter.claim_kill())
        if is_out_of_memory:
            from .post_mortem import out_of_memory

            self.publish(
                out_of_memory(job, next((m for m in self._monitor.processes if m.pid == job), None), peak)
            )
        for _ in range(100_000):  # what the job said last
            if not self._monitor.step(seconds=0):
                break
        self._monitor.look_at_all()
        self._monitor.kill_orphans()
        self._compare_ranks(status)
        if status > 0 and job not in [process.pid for process in self._monitor.loading_processes]:
            is_out_of_memory = memory.oom_kills() != earlier_kills  # of a rank, whose status is not known
        self._name_the_last_batches(status, is_out_of_memory)
        self.after_the_job()
        self._stay_for_stragglers()
        return status

    def _crashed(self, process: JobProcess, pid: int, thread: proc.Thread | None) -> None:
        is_ending = thread is None
        try:
            if thread:
                os.kill(pid, signal.SIGSTOP)  # its other threads are still running
                if pid == process.pid and self._report_nccls_abort(process, thread):
                    from ...forensics.parking import resume_abort

                    is_ending = resume_abort(pid, thread)
                    self._last_crash = signal.SIGABRT, time.monotonic()
                    self._crashed_pids.add(pid)
                    return
            from .post_mortem import examine

            incident, number = examine(process, pid, thread)
            if thread:
                self._last_crash = number, time.monotonic()
                self._crashed_pids.add(pid)
            self._publish_crash(incident, process if pid == process.pid else None)
        except Exception as error:
            say(printable(f"process {pid} crashed, and could not be examined: {error!r}"))
        finally:
            if not is_ending:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def _publish_crash(self, crash: Incident, process: JobProcess | None) -> None:
        """Publish a crash. If it is the trainer's own, outside a loader, add the batches in hand."""
        failure = self._step_failure(process) if process and crash.cause == "trainer-crash" else None
        if failure is None:
            self.publish(crash)
            return
        from .failed_steps import with_batches

        self.publish(with_batches(crash, failure))
        self._store(failure)

    def _report_nccls_abort(self, process: JobProcess, thread: proc.Thread) -> bool:
        """Report the crash if it is an abort by one of NCCL's threads, and return whether it is."""
        from ...forensics.watchdog import abort_in
        from .late_ranks import aborted

        assert process.crash_log is not None
        abort = abort_in(process.pid, thread, process.crash_log.announced_signal(dump=-1))
        if abort:
            self._publish_crash(aborted(process, abort, self._monitor.trainers), process)
        return abort is not None

    def _timed_out(self, process: JobProcess, message: str) -> None:
        trainers = self._monitor.trainers
        # torchrun and torch.multiprocessing.spawn raise their child's error again.
        if process.trainer not in trainers and self._monitor.incidents["collective-timeout", "raised"]:
            return
        with contextlib.suppress(Exception):  # the launcher's death would be the job's
            from .late_ranks import timed_out

            self.publish(timed_out(process, message, trainers))

    def _stuck(self, process: JobProcess) -> None:
        """Interrupt a stuck trainer, which shows the line and runs its clean-up.

        If that gets stuck too, kill it.
        """
        from .post_mortem import stuck_on_a_lock

        if process.pid not in self._interrupted:
            self._interrupted[process.pid] = time.monotonic()
            self.publish(stuck_on_a_lock(process))
            os.kill(process.pid, signal.SIGINT)
        elif time.monotonic() > self._interrupted[process.pid] + _SECONDS_TO_CLEAN_UP:
            os.kill(process.pid, signal.SIGKILL)

    def _compare_ranks(self, status: int | None) -> None:
        """Report ranks that got unequal numbers of batches. `status` is None while the job runs."""
        trainers, ranks = self._monitor.trainers, self._ranks
        failures = {cause for cause, action in self._monitor.incidents if action == "raised"}
        is_explained = ranks.has_warned or bool(failures - {"collective-timeout"})
        with contextlib.suppress(Exception):  # the launcher's death would be the job's
            if status is None:
                if incident := ranks.stalled(trainers):
                    self.publish(incident)
            elif status and not is_explained:
                if not self._relay.heard and (incident := ranks.after_failure(trainers)):
                    self.publish(incident)
                elif self._folder and (incident := ranks.for_other_machines(trainers)):
                    files.append(self._folder, incident)

    def _name_the_last_batches(self, status: int, is_out_of_memory: bool) -> None:
        """Report the batches in hand, if the job has failed by itself and nothing else explains that."""
        is_stopped = self._relay.heard or -status in _STOP_SIGNALS or status - 128 in _STOP_SIGNALS
        is_explained = any(cause in _OF_THE_RANKS for cause, _ in self._monitor.incidents)
        if not (status and self.names_batches) or is_stopped or is_explained:
            return
        with contextlib.suppress(Exception):  # the launcher's death would hide the job's status
            from .failed_steps import first_to_end

            process = first_to_end(self._monitor.loading_processes)
            if process is None or process.pid in self._step_failures:
                return
            has_exited = process.ending is not None or (process.pid == self.job and status > 0)
            error = (process.ending or {}).get("error", {})
            if not (has_exited or is_out_of_memory) or error.get("type") == "KeyboardInterrupt":
                return
            if failure := self._step_failure(process):
                say(printable(f"{failure.summary}  [{failure.cause}]"))
                if file := self._store(failure):
                    (command,) = replay_lines(failure.to_dict(), file)
                    say(printable(f"to see whether a sample stands out: {command}"))

    def _step_failure(self, process: JobProcess) -> Incident | None:
        self._step_failures.add(process.pid)
        with contextlib.suppress(Exception):  # a crash may have damaged that memory
            from .failed_steps import step_failure

            if self.names_batches and process.trainer:
                return step_failure(process, self._monitor.loading_processes, self._environment)
        return None

    def wait_for_news(self) -> None:
        self._monitor.step()

    def after_the_job(self) -> None:
        """Do a subclass's own work once the job has ended."""

    def tick(self) -> None:
        """Do a subclass's own work, at least once a second while the job runs."""

    def publish(self, incident: Incident) -> None:
        file = self._store(incident)
        self._monitor.count(incident.cause, incident.action, file)
        say(render(incident.to_dict(), file))

    def _store(self, incident: Incident) -> str | None:
        try:
            return files.append(self._folder, incident) if self._folder else None
        except OSError as error:
            say(printable(f"cannot write a report in {self._folder}: {error.strerror}"))
            return None

    def summarise(self) -> None:
        if counts := self._monitor.incidents:
            parts = [f"{count} {action} ({cause})" for (cause, action), count in counts.most_common(8)]
            total, folders = counts.total(), sorted(self._monitor.report_folders)
            where = f" Reports are in {', '.join(folders)}" if folders else ""
            say(printable(f"{total} incident{'s' * (total > 1)}: {', '.join(parts)}.{where}"))

    def _stay_for_stragglers(self) -> None:
        """Leave a copy of the launcher behind for any Pythons that the job left in the background.

        They would die with their lifelines.
        """
        if self._monitor.anyone_alive() and os.fork() == 0:
            try:
                os.setsid()
                _let_go_of_inherited(2)
                while self._monitor.anyone_alive():
                    self._monitor.step()
            finally:
                os._exit(0)


def exit_status(status: int) -> int:
    """Return the job's exit status as a shell would give it."""
    if status == -signal.SIGINT:  # a shell stops its script only if its child died of the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status if status >= 0 else 128 - status


def _let_go_of_inherited(*streams: int) -> None:
    """Close the descriptors that the launcher has inherited, and point these streams at /dev/null.

    Otherwise the job's closing a pipe would not be seen at its other end.
    """
    with contextlib.suppress(OSError), open(os.devnull, "r+b") as nowhere:
        for fd in streams:
            os.dup2(nowhere.fileno(), fd)
        for fd in proc.descriptors(os.getpid()):
            with contextlib.suppress(OSError):
                if fd > 2 and os.get_inheritable(fd):  # this process opens none so
                    os.close(fd)


def _reap(job: int) -> tuple[int, int] | None:
    """Return the job's status and peak memory, once it has ended. Adopted orphans are reaped on the way."""
    while True:
        pid, status, usage = os.wait4(-1, os.WNOHANG)
        if pid == job:
            return os.waitstatus_to_exitcode(status), usage.ru_maxrss << 10
        if not pid:
            return None
