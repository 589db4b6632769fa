"""The life of a template: a copy of the trainer as it was at `iter()`, which sleeps until a worker is needed.

It runs none of the user's code and handles no signal, so each worker that it forks starts just as the first
ones did, whatever the training loop has changed since.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import io
import multiprocessing.process
import os
import posix
import select
import socket
from typing import Any, NamedTuple, NoReturn

from ...forksafety import connections
from ...forksafety.worker_start import Inheritance
from ...system import libc, lifeline, proc, quick_exit
from ...system.close_on_fork import close_on_fork
from ..protocol import WorkerConfig
from . import entry, sleeping

_MILLISECONDS_BETWEEN_LOOKS = 100
"""How often to look for dead workers. A worker's sentinel misses its death when a grandchild holds it."""
_MILLISECONDS_TO_HOLD = 500


class Child(NamedTuple):
    """A worker that this template has forked, and has yet to reap."""

    process: Any
    status: io.FileIO


def main(
    requests: int,
    life: int,
    inheritance: Inheritance,
    context: Any,
    config: WorkerConfig,
    workers: list[int],
    channels: dict[int, str],
) -> NoReturn:
    """Serve as a template in the new fork, and exit. Its stack is the trainer's, and must never unwind."""
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        libc.make_immortal(close_on_fork(io.FileIO(life)))
        lifeline.hold(life)
        proc.set_command_name("pt_data_spare")
        connection = close_on_fork(socket.socket(fileno=requests))
        _Template(inheritance, context, config, workers, channels).serve(connection)
        if quick_exit.close_files(last=requests):
            quick_exit.lower_priority()
    finally:
        posix._exit(0)


class _Template:
    """The workers that one template starts and waits for."""

    def __init__(
        self,
        inheritance: Inheritance,
        context: Any,
        config: WorkerConfig,
        workers: list[int],
        channels: dict[int, str],
    ) -> None:
        """Start with the first workers' pids, `workers`, and the pipes and sockets they got, `channels`."""
        self._workers = workers
        self._inherited = channels
        self._inheritance = inheritance
        self._context = context
        self._config = config
        self._children: list[Child] = []

    def serve(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        while True:
            waiting = select.poll()
            for fd in (connection, *(child.process.sentinel for child in self._children)):
                waiting.register(fd, select.POLLIN)
            timeout = _MILLISECONDS_BETWEEN_LOOKS if self._children else _MILLISECONDS_TO_HOLD
            ready = dict(waiting.poll(timeout))
            self._children = [child for child in self._children if not _reap(child)]
            if connection.fileno() in ready:
                if (request := sleeping.next_request(connection)) is None:
                    return
                self._start(request)
            elif ready:  # a sentinel fires a moment before the exit
                select.poll().poll(1)
            else:
                self._let_go()

    def _let_go(self) -> None:
        """End each pipe and socket that the trainer and its workers have closed: a reader may wait."""
        holders = [self._inheritance.parent, *self._workers, *(child.process.pid for child in self._children)]
        for fd, name in list(self._inherited.items()):
            if not any(proc.may_have_open(pid, fd, name) for pid in holders):
                if proc.may_have_open(os.getpid(), fd, name):  # this package closes its own in a fork
                    connections.end(fd)
                del self._inherited[fd]

    def _start(self, request: sleeping.Request) -> None:
        """Fork a worker, and tell the trainer its pid, or the negated errno if that fails."""
        status = close_on_fork(io.FileIO(request.status, "w"))
        descriptors = entry.Descriptors(*request.descriptors)
        config = self._config
        arguments = (descriptors, self._inheritance, config.prefetch, config.users_objects)
        process = self._context.Process(target=entry.main, args=arguments, daemon=True)
        # `start` would reap them all, and the trainer's children are not this process's.
        children = vars(multiprocessing.process)["_children"]
        libc.make_immortal(list(children))
        children.clear()
        try:
            process.start()
        except OSError as error:
            sleeping.tell(request.status, -(error.errno or errno.EAGAIN))
            status.close()
        else:
            children.clear()
            sleeping.tell(request.status, process.pid)
            self._children.append(Child(process, status))
        finally:
            for fd in descriptors:
                os.close(fd)


def _reap(child: Child) -> bool:
    """Reap `child` and tell the trainer its exit status, if it has exited. Returns whether it has."""
    try:
        pid, status, usage = os.wait4(child.process.pid, os.WNOHANG)
    except ChildProcessError:  # SIGCHLD is ignored
        pass
    else:
        if not pid:
            return False
        sleeping.tell(child.status.fileno(), os.waitstatus_to_exitcode(status), usage.ru_maxrss)
    child.status.close()
    child.process._popen.close()
    return True
