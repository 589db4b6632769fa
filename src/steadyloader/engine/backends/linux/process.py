"""The trainer's handle on one worker process."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import select
import signal
import time
import weakref
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from ....forensics import launcher_link
from ....forensics import progress as progress_page
from ....forensics.crash_log import CrashLog
from ....forensics.evidence import Stage
from ....forensics.progress import Progress
from ....forksafety import worker_start
from ....forksafety.offsets import OpenFile
from ....spawning.worker_pickling import Pickle
from ....system import lifeline, quick_exit, standard_streams
from ....system.close_on_fork import close_on_fork, no_forks
from ....system.memory import OomCounter
from ....transport.channel import Channel, ChannelClosed
from ....transport.slabs import SlabLeases
from ...core.messages import Epoch
from ...core.schedule import Task
from ...protocol import (
    BatchRequest,
    Reply,
    Request,
    ReturnedSlabs,
    WorkerArgs,
    decode_reply,
    encode_args,
    encode_request,
)
from ...state import generators
from ...worker import entry
from .sleeper import Sleeper

EXIT_SECONDS = 5.0
"""How long a worker has for the sample in hand and its exit hooks, as in torch.

A kill can leave a lock held or a file torn.
"""
_HURRIED_SECONDS = 1.0
WOKEN = "woken"
"""The start method that is recorded for a worker that a template or a standby has forked."""

_undiscarded: set[WorkerProcess] = set()
"""The workers that are kept from the garbage collector, which could close their descriptors too soon."""
os.register_at_fork(after_in_child=_undiscarded.clear)


class FromTrainer(NamedTuple):
    """How the trainer itself starts a worker."""

    context: Any
    pickle: Pickle | None = None
    """The user's objects, for a worker that is not forked."""
    files: list[OpenFile] | None = None
    """The files that a fork is to reopen, if they are known already."""


class WorkerProcess:
    """One worker process, with its channel, lifeline, crash log, progress page and slabs."""

    is_from_template = False
    is_late = False
    """Whether the worker has the dataset as the trainer had it in the middle of an epoch."""

    def __init__(self, origin: FromTrainer | Sleeper, args: WorkerArgs) -> None:
        self.worker_id = args.worker_id
        self.hung_up = False
        self.peak_memory: int | None = None
        self.oom_counter = OomCounter()
        self._gone = False
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(standard_streams.reserved)
        try:
            with contextlib.ExitStack() as child_side:
                descriptors = self._connect(child_side, args.config.prefetch)
                if isinstance(origin, Sleeper):
                    self._wake(origin, args, descriptors)
                else:
                    self._start(origin, args, descriptors)
        except BaseException:
            self._resources.close()  # which also cuts the lifeline of a child that did start
            raise
        _undiscarded.add(self)

    def _connect(self, child_side: contextlib.ExitStack, prefetch: int) -> entry.Descriptors:
        """Make the channel, lifeline, crash log and progress page, and return the worker's ends of them."""

        def for_child(fd: int) -> int:
            child_side.callback(os.close, fd)
            return fd

        def ours(resource: Any) -> Any:
            self._resources.callback(close_on_fork(resource).close)
            return resource

        with no_forks:
            near, far = Channel.pair()
            channel = for_child(far)
            self.channel: Channel = ours(Channel(near, prefetch))
            far, near = os.pipe()
            life = for_child(far)
            ours(io.FileIO(near, "w"))
            near, far = os.pipe()
            log = for_child(far)
            self.crash_log: CrashLog = ours(CrashLog(near))
            page = for_child(progress_page.new_file())
            self.progress: Progress = ours(Progress(progress_page.memory_of(page)))
            self.leases: SlabLeases = ours(SlabLeases(prefetch))
        return entry.Descriptors(channel, life, log, page)

    def _start(self, origin: FromTrainer, args: WorkerArgs, descriptors: entry.Descriptors) -> None:
        context, pickle, files = origin
        self.method: str = context.get_start_method()
        generators.prepare_for_forks()
        with worker_start.starting_a_worker(self.method, files) as inheritance:
            process = context.Process(
                target=entry.main,
                args=(descriptors, inheritance, args.config.prefetch, pickle or args),
                daemon=True,
            )
            try:
                launcher_link.tell(forking=self.method == "fork")
                process.start()
            finally:
                launcher_link.tell(forking=False, worker=process.pid)
            self.process: BaseProcess = process
            self.pid: int = process.pid
            with contextlib.suppress(ProcessLookupError):
                lifeline.tie(descriptors.lifeline, self.pid)  # it may take seconds to get that far itself
        process.terminate = functools.partial(_terminate_on_purpose, weakref.ref(process))
        if pickle:
            self.channel.post(pickle.data)
            self.channel.post(encode_args(args))

    def _wake(self, sleeper: Sleeper, args: WorkerArgs, descriptors: entry.Descriptors) -> None:
        self.method = WOKEN
        process: Any = sleeper.new_worker(descriptors)
        process.start()
        self.process, self.pid = process, process.pid
        launcher_link.tell(worker=self.pid)
        with contextlib.suppress(ProcessLookupError):
            lifeline.tie(descriptors.lifeline, self.pid)
        process.terminate = functools.partial(_terminate_on_purpose, weakref.ref(process))
        self.channel.post(encode_args(args))

    @property
    def terminated_on_purpose(self) -> bool:
        return getattr(self.process, "steadyloader_dismissed", False)

    def post(self, request: Request) -> None:
        self.channel.post(encode_request(request))

    def request(self, task: Task, epoch: Epoch) -> None:
        """Send a task, and with it the slabs that the trainer no longer needs."""
        returned = self.leases.returns()
        self.post(
            BatchRequest(task.serial, *epoch, task.index, returned, task.overrides, task.seed, task.recheck)
        )

    def return_large_slabs(self) -> None:
        """Give large slabs back now, so that a worker which is being waited for needs no further one."""
        if self.leases.are_large and (returned := self.leases.returns()):
            self.post(ReturnedSlabs(returned))

    def next_reply(self) -> Reply | None:
        """Return the next reply, with its slabs mapped, or None if none has come."""
        try:
            received = self.channel.receive(wait=False)
        except ChannelClosed:
            self.hung_up = True
            return None
        if received is None:
            return None
        message, fds = received
        try:
            reply = decode_reply(message)
            slab_fds = fds
            if reply.stream_step and reply.stream_step.has_standby:
                reply = reply._replace(standby=Sleeper(fds[-2:]))
                slab_fds = fds[:-2]
            self.leases.update(reply.slab_news, slab_fds)
        finally:
            for fd in fds:
                os.close(fd)
        return reply

    @property
    def exit_status(self) -> int | None:
        """Return `Process.exitcode`, or None if someone else has reaped the process."""
        return None if self._gone else self.process.exitcode

    def has_exited(self) -> bool:
        """Say whether the process has exited. If so, reap it and keep its status and peak memory."""
        popen = self.process._popen  # type: ignore[attr-defined]
        if self.method == WOKEN and popen.poll() is not None:
            self._gone, self.peak_memory = popen.is_status_lost, popen.peak_memory
        if popen.returncode is not None or self.method in ("forkserver", WOKEN):
            return popen.poll() is not None
        if self.progress.cells[progress_page.HAS_CLEANED_UP] and quick_exit.reap_later(self.pid):
            popen.returncode = 0
            return True
        try:
            pid, status, usage = os.wait4(self.pid, os.WNOHANG)
        except ChildProcessError:
            time.sleep(0.01)  # another thread's multiprocessing call may be about to store the status
            if popen.returncode is None:
                # SIGCHLD is ignored, or the user reaps. This keeps anyone from signalling a reused pid.
                self._gone, popen.returncode = True, 255
            return True
        if pid:
            popen.returncode = os.waitstatus_to_exitcode(status)
            self.peak_memory = usage.ru_maxrss * 1024
        return bool(pid)

    def wait(self, seconds: float) -> bool:
        """Wait for up to so long for the process to exit, and say whether it has."""
        deadline = time.monotonic() + seconds
        sentinel = select.poll()
        pause = 0.0001
        while not self.has_exited():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            # The sentinel fires a moment before the exit, or never if a grandchild holds it.
            sentinel.register(self.process.sentinel, select.POLLIN)
            if sentinel.poll(min(left, 0.02) * 1000):
                time.sleep(pause)
                pause = min(2 * pause, 0.02)
        return True

    def kill(self, number: int = signal.SIGKILL) -> None:
        if not self.has_exited():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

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
            self._resources.close()
            _undiscarded.discard(self)


def shut_down(workers: Sequence[WorkerProcess], hurry: bool) -> None:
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


def _wait_for_slow_exits(workers: Sequence[WorkerProcess]) -> None:
    """Wait for each worker in turn and then send SIGTERM, as torch does. They may be saving files."""
    for worker in workers[1:]:
        if worker.progress.position.stage is Stage.EXITING:
            worker.leave_by(time.monotonic() + EXIT_SECONDS)
    for worker in workers:
        worker.kill(signal.SIGTERM)
    deadline = time.monotonic() + _HURRIED_SECONDS
    for worker in workers:
        worker.leave_by(deadline)


def _terminate_on_purpose(reference: weakref.ref[Any]) -> None:
    """Terminate a member of `iterator._workers` as a shutdown, and not as a death to recover from."""
    if (process := reference()) is not None:
        process.steadyloader_dismissed = True
        type(process).terminate(process)
