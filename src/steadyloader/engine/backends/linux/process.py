"""The trainer's handle on one worker process on Linux."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import time
from typing import Any, NamedTuple

from ....forensics import launcher_link
from ....forensics import progress as progress_page
from ....forensics.crash_log import CrashPipe
from ....forensics.progress import Progress
from ....forksafety import worker_start
from ....forksafety.offsets import OpenFile
from ....spawning.worker_pickling import Pickle
from ....system import lifeline, proc, quick_exit
from ....system.close_on_fork import close_on_fork, no_forks
from ....system.memory import OomCounter
from ....transport.channel import Channel
from ....transport.ends import ChannelClosed
from ....transport.slabs import SlabLeases
from ...protocol import (
    Reply,
    WorkerArgs,
    decode_reply,
    encode_args,
)
from ...state import generators
from ...worker import entry
from ..processes.worker import WorkerHandle
from .sleeper import Sleeper

WOKEN = "woken"
"""The start method that is recorded for a worker that a template or a standby has forked."""


class FromTrainer(NamedTuple):
    """How the trainer itself starts a worker."""

    context: Any
    pickle: Pickle | None = None
    """The user's objects, for a worker that is not forked."""
    files: list[OpenFile] | None = None
    """The files that a fork is to reopen, if they are known already."""


class WorkerProcess(WorkerHandle):
    """A worker with a socket for its channel, and a lifeline."""

    channel: Channel
    crash_log: CrashPipe
    is_from_template = False

    def __init__(self, origin: FromTrainer | Sleeper, args: WorkerArgs) -> None:
        super().__init__(args.worker_id)
        self.hung_up = False
        self.peak_memory: int | None = None
        self.oom_counter = OomCounter()
        self._gone = False
        try:
            with contextlib.ExitStack() as child_side:
                descriptors = self._connect(child_side, args.config.prefetch)
                if isinstance(origin, Sleeper):
                    self._wake(origin, args, descriptors)
                else:
                    self._start(origin, args, descriptors)
        except BaseException:
            self._free()  # which also cuts the lifeline of a child that did start
            raise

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
            self.channel = ours(Channel(near, prefetch))
            far, near = os.pipe()
            life = for_child(far)
            ours(io.FileIO(near, "w"))
            near, far = os.pipe()
            log = for_child(far)
            self.crash_log = ours(CrashPipe(near))
            page = for_child(progress_page.new_file())
            self.progress = ours(Progress(progress_page.memory_of(page)))
            self.leases = ours(SlabLeases(prefetch))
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
                if pickle:
                    pickle.start(process, self.method)
                else:
                    process.start()
            finally:
                launcher_link.tell(forking=False, worker=process.pid)
            self._adopt(process)
            with contextlib.suppress(ProcessLookupError):
                lifeline.tie(descriptors.lifeline, self.pid)  # it may take seconds to get that far itself
        if pickle:
            self.channel.post(pickle.data)
            self.channel.post(encode_args(args))

    def _wake(self, sleeper: Sleeper, args: WorkerArgs, descriptors: entry.Descriptors) -> None:
        self.method = WOKEN
        process: Any = sleeper.new_worker(descriptors)
        process.start()
        self._adopt(process)
        launcher_link.tell(worker=self.pid)
        with contextlib.suppress(ProcessLookupError):
            lifeline.tie(descriptors.lifeline, self.pid)
        self.channel.post(encode_args(args))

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

    def seems_dead(self) -> bool:
        return not proc.is_alive(self.pid) or any(thread.is_parked for thread in proc.threads(self.pid))

    def kill(self, gently: bool = False) -> None:
        if not self.has_exited():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM if gently else signal.SIGKILL)
