"""The trainer's handle on a sleeping process that forks workers: a template, or a stream's standby."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
from collections.abc import Sequence
from multiprocessing import popen_forkserver, util
from multiprocessing.process import BaseProcess
from typing import Any

from ....system import proc
from ....system.close_on_fork import close_on_fork
from ....transport.pages import File
from ...worker.sleeping import NUMBER

_SECONDS_TO_ANSWER = 10


class Sleeper:
    """The socket and the lifeline of one sleeping process, which dies when they are closed or dropped."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._requests, self._life = (close_on_fork(File(os.dup(fd), "w")) for fd in fds)

    def new_worker(self, descriptors: Sequence[int]) -> BaseProcess:
        """Return an unstarted process, whose `start` raises ConnectionError if the sleeper is gone."""
        return WokenProcess(args=(self._requests.fileno(), descriptors), daemon=True)

    def dismiss(self) -> None:
        """Ask the sleeping process to leave. This may be called again."""
        if self._requests.closed:  # the collector finalises a cycle's objects in any order
            return
        connection = socket.socket(fileno=self._requests.fileno())
        try:
            with contextlib.suppress(OSError):  # it has gone already
                connection.shutdown(socket.SHUT_WR)
        finally:
            connection.detach()

    def has_left_within(self, seconds: float) -> bool:
        """Say whether the sleeper has closed its end of the socket, which it does after its other files."""
        return not self._requests.closed and _is_readable(self._requests.fileno(), seconds)

    def close(self) -> None:
        self._life.close()
        self._requests.close()


def _is_readable(fd: int, seconds: float | None) -> bool:
    waiting = select.poll()
    waiting.register(fd, select.POLLIN)
    return bool(waiting.poll(None if seconds is None else 1000 * seconds))


class _Popen(popen_forkserver.Popen):
    """A handle on a child that another process forks, as a fork server does. Its status comes by a pipe."""

    peak_memory: int | None = None
    is_status_lost = False

    def _launch(self, process: Any) -> None:
        requests, descriptors = process._args
        self.sentinel, status = os.pipe()
        self.finalizer = util.Finalize(self, os.close, (self.sentinel,))
        try:
            with socket.socket(fileno=os.dup(requests)) as connection:
                rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (*descriptors, status))
                control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]
                connection.sendmsg([b"%d" % os.getpid()], control, socket.MSG_NOSIGNAL)
        finally:
            os.close(status)
        answer = b""
        if _is_readable(self.sentinel, _SECONDS_TO_ANSWER):
            answer = os.read(self.sentinel, NUMBER.size)
        if not answer:
            raise ConnectionError("the sleeping process does not answer")
        (self.pid,) = NUMBER.unpack(answer)
        if self.pid < 0:
            raise OSError(-self.pid, os.strerror(-self.pid))

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None and _is_readable(self.sentinel, 0 if flag == os.WNOHANG else None):
            if told := os.read(self.sentinel, 2 * NUMBER.size):
                (self.returncode,), (kilobytes,) = NUMBER.iter_unpack(told)
                self.peak_memory = kilobytes * 1024
            elif not proc.is_alive(self.pid):  # a worker can outlive its parent
                self.returncode, self.is_status_lost = 255, True
        return self.returncode


class WokenProcess(BaseProcess):
    """A worker that a sleeping process has forked."""

    _Popen = staticmethod(_Popen)
