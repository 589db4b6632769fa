"""The trainer's handle on one worker process, on any system."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing import connection
from typing import Any

from ....forensics.crash_log import CrashFile
from ....forensics.progress import SMALLEST_SIZE, Progress
from ....spawning.worker_pickling import Pickle
from ....system import orphans
from ....system.close_on_fork import close_on_fork, no_forks
from ....system.platforms import IS_WINDOWS
from ....system.shared_file import SharedFile
from ....transport.pipes import ReplyPipe, RequestPipe
from ....transport.portable_slabs import PortableSlabLeases
from ...protocol import WorkerArgs, encode_args
from ...worker import portable_entry
from ..processes.worker import WorkerHandle
from .replies import Mail, ThreadedReplies

_SECONDS_FOR_A_THREAD = 1.0


class PortableWorker(WorkerHandle):
    """A worker with two pipes, two temporary files and a thread for each pipe."""

    channel: RequestPipe
    crash_log: CrashFile

    def __init__(self, context: Any, args: WorkerArgs, pickle: Pickle, mail: Mail) -> None:
        """Start a worker with a `pickle` of the user's objects."""
        super().__init__(args.worker_id)
        self._is_status_lost = False
        self._threads: list[threading.Thread] = []
        try:
            with contextlib.ExitStack() as childs_ends:
                pipes = self._connect(childs_ends, mail, args.config.prefetch)
                self._start(context, args, pickle, pipes)
        except BaseException:
            if hasattr(self, "process"):
                self.process.kill()
            self._free()
            raise

    def _connect(self, childs_ends: contextlib.ExitStack, mail: Mail, prefetch: int) -> tuple[Any, Any]:
        """Make the pipes, the progress page and the crash log. Returns the worker's ends of the pipes."""
        with no_forks:
            their_requests, requests = multiprocessing.Pipe(duplex=False)
            childs_ends.callback(their_requests.close)
            replies, their_replies = multiprocessing.Pipe(duplex=False)
            childs_ends.callback(their_replies.close)
            self.channel = RequestPipe(close_on_fork(requests))
            self.replies = ThreadedReplies(ReplyPipe(close_on_fork(replies), self.channel), mail)
        page, log = (self._resources.enter_context(contextlib.closing(SharedFile())) for _ in range(2))
        page.file.write(bytes(SMALLEST_SIZE))
        self.progress = Progress(mmap.mmap(page.fileno(), 0))
        self._resources.callback(self.progress.close)
        self.crash_log, self.leases = CrashFile(log), PortableSlabLeases(prefetch)
        self._resources.callback(self.leases.close)
        self._abort_request = multiprocessing.Semaphore(0) if IS_WINDOWS else None
        self._equipment = portable_entry.Equipment(page, log, self._abort_request)
        return their_requests, their_replies

    def _start(self, context: Any, args: WorkerArgs, pickle: Pickle, pipes: tuple[Any, Any]) -> None:
        arguments = (pipes, self._equipment, context.get_start_method(), args.config.is_experiment)
        process = context.Process(target=portable_entry.main, args=(*arguments, pickle), daemon=True)
        pickle.start(process, context.get_start_method())
        self._adopt(process)
        self._resources.enter_context(orphans.prevented(self.pid, process.sentinel))
        self.may_share_a_lock = pickle.shares_a_lock
        self.channel.post(pickle.data)
        self.channel.post(encode_args(args))
        self._resources.callback(self._end_threads)
        for thread in (self.channel.thread, self.replies.thread_for(self)):
            thread.start()
            self._threads.append(thread)

    def _end_threads(self) -> None:
        """Wait for the threads, which close the pipes. One may be held up by a program that has a pipe."""
        self.channel.hang_up()
        self.replies.close()
        for thread in self._threads:
            if thread is not threading.current_thread() and not sys.is_finalizing():
                thread.join(_SECONDS_FOR_A_THREAD)

    @property
    def exit_status(self) -> int | None:
        """Return `Process.exitcode`, or None if someone else has reaped the process."""
        return None if self._is_status_lost else self.process.exitcode

    def has_exited(self) -> bool:
        if self.process.exitcode is None and not IS_WINDOWS:
            try:
                os.kill(self.pid, 0)
            except ProcessLookupError:
                self._note_that_it_is_gone()
        return self.process.exitcode is not None

    def _note_that_it_is_gone(self) -> None:
        """Give a status to a process that someone else has reaped, as when SIGCHLD is ignored."""
        time.sleep(0.05)  # another thread, or a fork server, may be about to tell the real one
        if self.process.exitcode is None:
            self._is_status_lost = True
            self.process._popen.returncode = 255  # type: ignore[attr-defined]

    def seems_dead(self) -> bool:
        with contextlib.suppress(OSError, ValueError):  # it has been discarded
            return bool(connection.wait([self.process.sentinel], 0))
        return True

    def kill(self, gently: bool = False) -> None:
        if gently:
            type(self.process).terminate(self.process)
        else:
            self.process.kill()

    def abort(self) -> None:
        """Make the worker crash, so that faulthandler writes where it was."""
        if self._abort_request:
            self._abort_request.release()
        elif not self.has_exited():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGABRT)
