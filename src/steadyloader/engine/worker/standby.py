"""In a stream's worker: keep a sleeping copy of this process, from which the stream can be brought back.

A generator cannot be pickled, but its process can be forked: shuffle buffers, positions in files and C's own
random state all come along. The copy, a *standby*, waits on a socket whose other end goes to the trainer,
with a lifeline. When asked, it forks the new worker and goes on waiting, so it can be used again. That worker
is no child of the trainer's, so a process between the two waits for it and tells its exit status.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from typing import NamedTuple, NoReturn

from ...forensics import crashes, launcher_link
from ...forksafety import offsets, worker_start
from ...report.console import carry_on
from ...system import lifeline, memory, proc
from ...system.platforms import IS_LINUX, exit_at_once
from . import sleeping

if IS_LINUX:
    import resource

_LEAST_INTERVAL = 5.0
_SHARE_OF_TIME = 0.01
_SECONDS_PER_FAULT = 1e-5
"""The price of a page fault in a VM. A standby costs mostly the pages that the worker then copies."""
_SPARE_MEMORY = 0.05
_SECONDS_TO_REAP = 0.2
_WAITER = """
import os, struct, sys
pid, fd = map(int, sys.argv[1:])
_, status, usage = os.wait4(pid, 0)
os.write(fd, struct.pack("qq", os.waitstatus_to_exitcode(status), usage.ru_maxrss))
"""


class Woken(NamedTuple):
    """What a worker that comes from a standby starts with."""

    channel: int
    progress: int


def _descriptors() -> set[tuple[int, str]]:
    """Return this process's descriptors that have a position, or data on its way, with their names."""
    everything = proc.descriptors(os.getpid())
    connections = {fd: name for fd, name in everything.items() if name.startswith(("pipe:", "socket:"))}
    return set((connections | proc.open_files(os.getpid())).items())


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _is_memory_short() -> bool:
    room = memory.room()
    return room is not None and room.free < _SPARE_MEMORY * room.limit


class Standbys:
    """The standbys that one worker makes. The trainer decides which of them live on."""

    def __init__(self, longest_interval: float | None) -> None:
        """Note the descriptors that the worker inherited. Call this before any of the user's code runs."""
        self._longest_interval = longest_interval
        self._inherited = _descriptors()
        self._children: list[int] = []
        self._newest: int | None = None
        self.start_stream()

    def start_stream(self) -> None:
        self._seconds = math.inf
        self._newest = None
        self._faults = 0
        self._fork_seconds = 0.0

    def obstacle(self) -> str | None:
        """Return the reason why this worker can have no standby, or None if it can.

        A copy would lack the threads, and would share connections, offsets and locks.
        """
        if not IS_LINUX:
            return "that needs Linux"
        others = [thread.name for thread in threading.enumerate() if thread.ident != threading.get_ident()]
        if others:
            return f"the worker has other threads ({', '.join(others[:3])})"
        for fd, name in sorted(_descriptors() - self._inherited):
            if not name.startswith("/"):
                return "the worker has opened a pipe or a socket"
            with contextlib.suppress(OSError):
                if offsets.can_be_reopened(fd):
                    continue
            return f"the worker has {name} open, which is a folder, is writable or holds a lock"
        return None

    def is_due(self, seconds: float) -> bool:
        """Count a batch that took `seconds`, and say whether to fork a standby now."""
        if self._longest_interval is None:
            return False
        self._reap()
        self._seconds += seconds
        has_lost_newest = self._newest is not None and self._newest not in self._children
        if self._seconds < self._longest_interval and not has_lost_newest:
            if self._seconds < _LEAST_INTERVAL:
                return False
            cost = self._fork_seconds + (_page_faults() - self._faults) * _SECONDS_PER_FAULT
            if self._newest is not None and cost > _SHARE_OF_TIME * self._seconds:
                return False
        self._seconds, self._newest = 0, None
        return not (self.obstacle() or _is_memory_short())

    def fork(self) -> list[int] | Woken:
        """Fork a standby, and return the descriptors for the trainer, or none if that fails.

        The call also returns, with a `Woken`, in each worker that is later made from the standby.
        """
        began = time.perf_counter()
        fds: list[int] = []
        try:
            fds += [end.detach() for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)]
            fds += os.pipe()
            requests, trainers_end, life, trainers_life = fds
            pid = worker_start.fork()
        except OSError as error:
            for fd in fds:
                os.close(fd)
            carry_on("making a standby", error)
            return []
        if not pid:
            os.close(trainers_end)
            os.close(trainers_life)
            return self._become_standby(requests, life)
        os.close(requests)
        os.close(life)
        self._children.append(pid)
        self._newest = pid
        self._faults = _page_faults()
        self._fork_seconds = time.perf_counter() - began
        return [trainers_end, trainers_life]

    def _become_standby(self, requests: int, life: int) -> Woken:
        """Sleep as a standby. Returns only in a worker that it has forked, which is then set up."""
        try:
            before = _descriptors()
            lifeline.hold(life)
            crashes.disarm()
            proc.set_command_name("pt_data_standby")
            score = memory.set_oom_score(1000)  # it is the cheapest thing for the kernel to kill
            with socket.socket(fileno=requests) as connection:
                connection.setblocking(True)
                request = _wait_until_forked(connection)
            channel, own_life, crash_log, progress = request.descriptors
            lifeline.hold(own_life)
            os.close(life)
            crashes.arm(crash_log, reader_pid=request.trainer, is_worker=True)
            launcher_link.announce_worker()
            proc.set_command_name("pt_data_worker")
            memory.set_oom_score(score)
            os.close(request.status)
        except BaseException:  # it must never unwind into the dataset's clean-up
            exit_at_once(1)
        self._inherited |= _descriptors() - before
        self._children = []
        self.start_stream()
        return Woken(channel, progress)

    def _reap(self) -> None:
        for pid in list(self._children):
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    continue
            self._children.remove(pid)

    def leave(self) -> None:
        """Reap the standbys that the trainer has ended. The first process of a container may never."""
        deadline = time.monotonic() + _SECONDS_TO_REAP
        while self._children and time.monotonic() < deadline:
            time.sleep(0.001)
            self._reap()


def _wait_until_forked(connection: socket.socket) -> sleeping.Request:
    """Fork a worker for each request, and return that request in the worker. The standby never returns."""
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    while True:
        if _is_memory_short():
            exit_at_once(0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        if not waiting.poll(1000):
            continue
        if (request := sleeping.next_request(connection)) is None:
            exit_at_once(0)
        if worker_start.fork(functools.partial(_fork_with_waiter, request.status)) == 0:
            return request
        for fd in (*request.descriptors, request.status):
            os.close(fd)


def _fork_with_waiter(status: int) -> int:
    """Fork a worker beneath a process that waits for it. Returns 0 in the worker, or the waiter's pid."""
    if waiter := os.fork():
        return waiter
    if pid := os.fork():
        _wait_for(pid, status)
    return 0


def _wait_for(pid: int, status: int) -> NoReturn:
    """Tell the trainer the worker's pid, and later its exit status.

    The waiting is done by a new, small program: a fork would keep the standby's memory alive for the worker's
    whole life.
    """
    sleeping.tell(status, pid)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.closerange(3, status)
    os.closerange(status + 1, os.sysconf("SC_OPEN_MAX"))
    os.set_inheritable(status, True)
    os.execv(sys.executable, [sys.executable, "-IS", "-c", _WAITER, str(pid), str(status)])
