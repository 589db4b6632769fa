"""In the launcher: know each Python of the job, and notice when one has crashed and parked."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import socket
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...forensics import launcher_link
from ...forensics.crash_log import CrashPipe
from ...forensics.status_reader import OtherVersion, Trainer
from ...system import proc
from .stuck_trainer import StuckTrainer

_SECONDS_BETWEEN_LOOKS = 1.0
"""How often each process is looked at.

One whose own code has redirected faulthandler parks without a word.
"""
_ALERT_SECONDS = 2.0


@dataclass(eq=False)
class JobProcess:
    """What the launcher knows about one Python of the job."""

    pid: int
    connection: socket.socket
    life: int = -1
    """The launcher's end of its lifeline. Closing it kills the process."""
    trainer: Trainer | None = None
    """The reader of its status pages."""
    crash_log: CrashPipe | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    show_locals: dict[int, bool] = field(default_factory=dict)
    """The option `show_locals` of each loader that it has iterated, by number."""
    workers: set[int] = field(default_factory=set)
    """The children whose crashes it deals with itself."""
    is_forking: bool = False
    """Whether it has a worker whose pid it has yet to tell."""
    is_watched: bool = False
    parks: bool = False
    """Whether a crash leaves it there to be read. If the launcher may not read it, it dies at once."""
    stuck: StuckTrainer = field(default_factory=StuckTrainer)
    alert_until: float = 0
    """The time until which it is looked at often, after it has written to its crash log."""
    ending: dict[str, Any] | None = None
    """What is known of its end, if it has said farewell or has crashed: when it came, and the error."""
    gone_at: float = math.inf

    @property
    def has_crashed(self) -> bool:
        return self.crash_log is not None and self.crash_log.shows_a_crash


class Monitor:
    """The launcher's event loop, over its connections to the job's Pythons."""

    def __init__(
        self,
        on_crash: Callable[[JobProcess, int, proc.Thread | None], None],
        on_stuck: Callable[[JobProcess], None],
        on_timeout: Callable[[JobProcess, str], None],
    ) -> None:
        """Listen for the job's Pythons.

        `on_crash` gets the process, the pid (its own or a child's) and the parked thread, and must end it.
        Where the kernel does not let a process park, the thread is None and the process is dead. `on_timeout`
        gets a process that is ending with a collective's timeout, and the error's message.
        """
        self._on_crash, self._on_stuck, self._on_timeout = on_crash, on_stuck, on_timeout
        name = launcher_link.new_socket_name()
        self.address = f"{os.getpid()}:{name}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + name)
        self._listener.listen(socket.SOMAXCONN)
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self.on_readable(self._listener.fileno(), self._accept)
        self.processes: list[JobProcess] = []
        self.incidents: Counter[tuple[str, str]] = Counter()
        self.report_folders: set[str] = set()
        self._ended: deque[JobProcess] = deque(maxlen=64)
        self._next_look = 0.0

    def on_readable(self, fd: int, read: Callable[[], object]) -> None:
        self._readers[fd] = read
        self._poll.register(fd, select.POLLIN)

    def ignore(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poll.unregister(fd)

    def step(self, seconds: float = _SECONDS_BETWEEN_LOOKS) -> bool:
        """Wait for news for at most that long, and return whether anything was read."""
        is_alert = any(process.alert_until for process in self.processes)
        events = self._poll.poll(1000 * min(seconds, 0.01 if is_alert else seconds))
        for fd, _ in events:
            if read := self._readers.get(fd):
                with contextlib.suppress(OSError):
                    read()
        self._look_at_those_due()
        return bool(events)

    def look_at_all(self) -> None:
        self._next_look = 0
        self._look_at_those_due()

    def _look_at_those_due(self) -> None:
        now = time.monotonic()
        is_due = now >= self._next_look
        if is_due:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
        for process in list(self.processes):
            if is_due or process.alert_until:
                with contextlib.suppress(OSError, ValueError):  # the launcher's death would be the job's
                    self._look_at(process, now)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        pid = launcher_link.peer_of(connection)
        if not proc.descends_from(pid, os.getpid()):
            connection.close()
            return
        for earlier in self.processes:
            earlier.is_watched &= earlier.pid != pid  # it has since called exec
        process = JobProcess(pid, connection)
        self.processes.append(process)
        self.on_readable(connection.fileno(), lambda: self._hear(process))

    def _hear(self, process: JobProcess) -> None:
        try:
            message, fds, _, _ = socket.recv_fds(process.connection, 1 << 16, 3)
        except ConnectionError:
            message, fds = b"", []
        if len(fds) >= 2 and process.life < 0:
            for fd in fds:
                os.set_inheritable(fd, False)
            process.life, log = fds[:2]
            if len(fds) == 3:
                with contextlib.suppress(OtherVersion), open(fds[2], "rb"):
                    process.trainer = Trainer(fds[2])
            process.crash_log = CrashPipe(log)
            process.is_watched = True
            self.on_readable(log, lambda: self._read_log(process))
            process.parks = proc.may_inspect(process.pid)
            answer = launcher_link.WELCOME if process.parks else launcher_link.WELCOME_UNREAD
            process.connection.send(answer, socket.MSG_NOSIGNAL)
            return
        for fd in fds:
            os.close(fd)
        if not message or fds:
            self.ignore(process.connection.fileno())
            process.connection.close()
            process.gone_at = time.monotonic()
            return
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            self._note(process, json.loads(message))

    def _note(self, process: JobProcess, message: dict[str, Any]) -> None:
        process.is_watched &= not message.get("is_worker")
        process.environment = message.get("environment", process.environment)
        process.ending = message.get("ending", process.ending)
        process.is_forking = message.get("forking", process.is_forking)
        process.stuck.has_lost_a_worker |= bool(message.get("worker_died"))
        if message.get("worker"):
            process.workers.add(message["worker"])
        if "show_locals" in message:
            number, is_on = message["show_locals"]
            process.show_locals[number] = is_on
        if "timed_out" in message:
            self._on_timeout(process, message["timed_out"])
        if "incident" in message:
            cause, action = message["incident"]
            self.count(cause, action, message.get("file"))

    def count(self, cause: str, action: str, file: str | None) -> None:
        self.incidents[cause, action] += 1
        if file:
            self.report_folders.add(os.path.dirname(file))

    def _read_log(self, process: JobProcess) -> None:
        if (log := process.crash_log) is None:
            return
        size = len(log.text)
        if not log.read():
            self.ignore(log.fileno())
        if len(log.text) > size:
            process.alert_until = time.monotonic() + _ALERT_SECONDS

    def _look_at(self, process: JobProcess, now: float) -> None:
        # Not by the kernel's list of children, which can miss one while another exits.
        process.workers = set(filter(proc.exists, process.workers))
        if not proc.is_alive(process.pid):
            self.kill_orphans()
            self._read_log(process)
            if process.is_watched and process.has_crashed and not process.parks:
                process.is_watched = False
                self._on_crash(process, process.pid, None)
            if process.connection.fileno() < 0:
                self._forget(process)
                return
        if process.is_watched and process.stuck.check(process.pid, process.workers):
            self._on_stuck(process)
        if process.is_watched and process.parks:
            children = proc.children(process.pid)
            # A child can crash in a fork handler, before it has let go of its parent's handlers.
            for pid in (process.pid, *(children - process.workers - {other.pid for other in self.processes})):
                if (thread := self._crashed_thread(process, pid)) and not self._may_be_a_worker(process, pid):
                    self._read_log(process)
                    process.is_watched = pid != process.pid
                    self._on_crash(process, pid, thread)
                    process.alert_until = now
                    break
        if 0 < process.alert_until <= now:
            process.alert_until = 0
            if process.crash_log:
                process.crash_log.text.clear()

    def _may_be_a_worker(self, process: JobProcess, pid: int) -> bool:
        """Say whether a pid may be one of this process's workers.

        The process speaks before it forks, but that may not have been read yet.
        """
        unread = select.poll()
        while process.connection.fileno() >= 0:
            unread.register(process.connection, select.POLLIN)
            if not unread.poll(0):
                break
            self._hear(process)
        return pid != process.pid and (process.is_forking or pid in process.workers)

    def _crashed_thread(self, process: JobProcess, pid: int) -> proc.Thread | None:
        if not proc.may_have_parked(pid):
            return None
        from ...forensics.parking import crashed_thread

        # Weaker signs count only at the end of the alert, when faulthandler has surely finished.
        announced = (
            pid == process.pid and process.has_crashed and process.alert_until <= time.monotonic() + 0.1
        )
        return crashed_thread(pid, proc.threads(pid), announced)

    def kill_orphans(self) -> None:
        """Kill the workers whose trainer has gone.

        A worker that is stuck in a fork handler still holds the trainer's end of its own lifeline.
        """
        for process in self.processes:
            for pid in process.workers:
                if proc.parent(pid) == os.getpid() and not proc.is_alive(process.pid):
                    os.kill(pid, signal.SIGKILL)  # adopted and not yet reaped, so the pid is still its own

    def _forget(self, process: JobProcess) -> None:
        self.processes.remove(process)
        if process.crash_log:
            self.ignore(process.crash_log.fileno())
            process.crash_log.close()
        if process.life >= 0:
            os.close(process.life)
        if process.trainer and process.trainer.epochs_begun:
            self._ended.append(process)

    @property
    def loading_processes(self) -> list[JobProcess]:
        """The processes that have iterated a loader, with the latest of those that have ended."""
        return [
            *self._ended,
            *(each for each in self.processes if each.trainer and each.trainer.epochs_begun),
        ]

    @property
    def trainers(self) -> list[Trainer]:
        return [process.trainer for process in self.loading_processes if process.trainer]

    def anyone_alive(self) -> bool:
        return any(proc.is_alive(process.pid) for process in self.processes)
