"""The trainer's handle on one worker process, as far as it is the same on every system."""

from __future__ import annotations

import abc
import contextlib
import functools
import time
import weakref
from collections.abc import Sequence, Sized
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from ....forensics.crash_log import CrashLog
from ....forensics.evidence import Stage
from ....forensics.progress import Progress
from ....system import standard_streams
from ....system.platforms import at_fork
from ....transport.slabs import SlabLeases
from ...core.messages import Epoch
from ...core.schedule import Task
from ...protocol import BatchRequest, Request, ReturnedSlabs, encode_request

EXIT_SECONDS = 5.0
"""How long a worker has for the sample in hand and its exit hooks, as in torch.

A kill can leave a lock held or a file torn.
"""
_HURRIED_SECONDS = 1.0

_undiscarded: set[WorkerHandle] = set()
"""The workers that are kept from the garbage collector, which could close their descriptors too soon."""
at_fork(after_in_child=_undiscarded.clear)


class Outbox(Protocol):
    """The trainer's way of sending to a worker, which never waits."""

    @property
    def backlog(self) -> Sized:
        """What is left for `flush` to send."""

    def post(self, message: bytes) -> None: ...

    def flush(self) -> None: ...

    def hang_up(self) -> None:
        """Let the worker know that nothing more will come."""


class WorkerHandle(abc.ABC):
    """One worker process, with its channel, crash log, progress page and slabs."""

    process: BaseProcess
    pid: int
    channel: Outbox
    crash_log: CrashLog
    progress: Progress
    leases: SlabLeases
    is_late = False
    """Whether the worker has the dataset as the trainer had it in the middle of an epoch."""

    def __init__(self, worker_id: int) -> None:
        self.worker_id = worker_id
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(standard_streams.reserved)

    def _adopt(self, process: Any) -> None:
        """Take charge of a process that has been started."""
        self.process, self.pid = process, process.pid
        process.terminate = functools.partial(_terminate_on_purpose, weakref.ref(process))
        _undiscarded.add(self)

    def _free(self) -> None:
        self._resources.close()
        _undiscarded.discard(self)

    @property
    def terminated_on_purpose(self) -> bool:
        return getattr(self.process, "steadyloader_dismissed", False)

    def post(self, request: Request) -> None:
        self.channel.post(encode_request(request))

    def request(self, task: Task, epoch: Epoch) -> None:
        """Send a task, and with it the slabs that the trainer no longer needs."""
        returned = self.leases.returns()
        request = BatchRequest(
            task.serial, *epoch, task.index, returned,
            task.overrides, task.seed, task.recheck, task.notes_inputs, task.is_early,
        )  # fmt: skip
        self.post(request)

    def return_large_slabs(self) -> None:
        """Give large slabs back now, so that a worker which is being waited for needs no further one."""
        if self.leases.are_large and (returned := self.leases.returns()):
            self.post(ReturnedSlabs(returned))

    @abc.abstractmethod
    def has_exited(self) -> bool:
        """Say whether the process has exited. If so, reap it."""

    @abc.abstractmethod
    def seems_dead(self) -> bool:
        """Say whether the process has ended or crashed, without reaping it. Any thread may ask."""

    @abc.abstractmethod
    def kill(self, gently: bool = False) -> None:
        """End the process, if it lives: with SIGKILL, or `gently` with SIGTERM."""

    def wait(self, seconds: float) -> bool:
        """Wait for up to so long for the process to exit, and say whether it has."""
        deadline = time.monotonic() + seconds
        pause = 0.0001
        while not self.has_exited():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            # The sentinel fires a moment before the exit, or never if a grandchild holds it.
            if connection.wait([self.process.sentinel], min(left, 0.02)):
                time.sleep(pause)
                pause = min(2 * pause, 0.02)
        return True

    def dismiss(self) -> None:
        """Ask the worker to leave after the sample in hand."""
        self.progress.ask_to_stop()
        self.channel.hang_up()

    def leave_by(self, deadline: float) -> None:
        """Wait for a dismissed worker, unless it has crashed and parked."""
        while not self.wait(min(0.05, deadline - time.monotonic())) and time.monotonic() < deadline:
            self.crash_log.read()
            if self.crash_log.shows_a_crash:
                return

    def discard(self) -> None:
        """Kill the process if need be, and free all that belongs to it. It may be called again."""
        try:
            self.kill()
            # A process in uninterruptible I/O dies when that ends; multiprocessing reaps it later.
            if self.wait(EXIT_SECONDS):
                self.process.join(0)
                self.process._popen.close()  # type: ignore[attr-defined]
        finally:
            self._free()


def shut_down(workers: Sequence[WorkerHandle], hurry: bool) -> None:
    """Dismiss the workers, wait a while for them to leave, and kill and free what is left."""
    # A loop that Ctrl-C unwinds drops its iterator without a sign of why; the workers heard it too.
    hurry = hurry or any(worker.progress.was_interrupted_within(EXIT_SECONDS) for worker in workers)
    deadline = time.monotonic() + (_HURRIED_SECONDS if hurry else EXIT_SECONDS)
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.discard)
            worker.dismiss()
        for worker in workers:
            worker.leases.close()
        for worker in workers:
            worker.leave_by(deadline)
        if not hurry:
            _wait_for_slow_exits(workers)


def _wait_for_slow_exits(workers: Sequence[WorkerHandle]) -> None:
    """Wait for each worker in turn and then send SIGTERM, as torch does. They may be saving files."""
    for worker in workers[1:]:
        if worker.progress.position.stage is Stage.EXITING:
            worker.leave_by(time.monotonic() + EXIT_SECONDS)
    for worker in workers:
        worker.kill(gently=True)
    deadline = time.monotonic() + _HURRIED_SECONDS
    for worker in workers:
        worker.leave_by(deadline)


def _terminate_on_purpose(reference: weakref.ref[Any]) -> None:
    """Terminate a member of `iterator._workers` as a shutdown, and not as a death to recover from."""
    if (process := reference()) is not None:
        process.steadyloader_dismissed = True
        type(process).terminate(process)
