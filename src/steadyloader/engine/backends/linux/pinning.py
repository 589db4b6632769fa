"""With `pin_memory`: receive, unpack and pin batches on a thread, while the training step runs.

The thread only moves each worker's replies into a queue, in their order. Every decision stays with the
thread that calls `next()`, so recovery and interruption work as they do without pinning.
"""

from __future__ import annotations

import contextlib
import io
import os
import select
import sys
import threading
from collections import deque

from ....forksafety.thread_pools import poll_idly
from ....system.close_on_fork import close_on_fork, no_forks
from ....transport.pages import File
from ...protocol import Arrival, Reply
from ..processes.replies import Pinner, unpacked
from .process import WorkerProcess
from .replies import SocketReplies


def _pipe() -> tuple[io.FileIO, io.FileIO]:
    with no_forks:
        read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        return close_on_fork(File(read_end, "r")), close_on_fork(File(write_end, "w"))


class PinnedReplies(SocketReplies):
    """A worker's replies, queued by the pin thread. A pipe has a byte for each, to be polled."""

    def __init__(self, worker: WorkerProcess) -> None:
        super().__init__(worker)
        self.channel_fd = worker.channel.fileno()
        self.is_open = True
        self._entries: deque[Arrival | BaseException | None] = deque()
        self._read_end, self._write_end = _pipe()
        self._closing = threading.RLock()  # never held while the user's code runs

    def fileno(self) -> int:
        return self._read_end.fileno()

    def next(self) -> Arrival | None:
        if self.have_ended or not self._read_end.read(1):
            return None
        entry = self._entries.popleft()
        if isinstance(entry, BaseException):
            raise entry
        self.have_ended = entry is None
        return entry

    def read_channel(self) -> Reply | None:
        with self._closing:
            reply = self.worker.next_reply() if self.is_open else None
            if reply is None and self.worker.hung_up:
                self.put(None)
                self.is_open = False
            return reply

    def put(self, entry: Arrival | BaseException | None) -> None:
        with self._closing:
            if self.is_open:
                self._entries.append(entry)
                self._write_end.write(b".")

    def close(self) -> None:
        with self._closing:
            self.is_open = False
            self._entries.clear()
            self._read_end.close()
            self._write_end.close()


class PinThread:
    """The pin thread of one iterator. It holds nothing that leads back to the iterator."""

    def __init__(self, device_type: str | None) -> None:
        self._pinner = Pinner(device_type)
        self.thread: threading.Thread | None = None
        self._sources: list[PinnedReplies] = []
        self._waker: io.FileIO | None = None

    def take_over(self, worker: WorkerProcess) -> PinnedReplies:
        """Have the thread read this worker's replies from now on, and start the thread if need be."""
        replies = PinnedReplies(worker)
        self._sources = [source for source in self._sources if source.is_open] + [replies]
        if self._waker is None:
            wakeups, waker = _pipe()
            self.thread = threading.Thread(
                target=self._serve, args=(wakeups, waker), name="steadyloader-pin", daemon=True
            )
            self._waker = waker
            self.thread.start()
        self._waker.write(b".")
        return replies

    def stop(self) -> None:
        waker, self._waker, self._sources = self._waker, None, []
        if waker is not None:
            with contextlib.suppress(BrokenPipeError):  # the thread has left already
                waker.write(b".")
        thread = self.thread
        if thread is None or thread is threading.current_thread() or sys.is_finalizing():
            return
        if thread.is_alive():
            thread.join(5)

    def _serve(self, wakeups: io.FileIO, waker: io.FileIO) -> None:
        self._pinner.prepare_this_thread()
        while self._waker is waker:
            # A descriptor that is closed and reused meanwhile costs one look at a closed source.
            sources = {source.channel_fd: source for source in self._sources if source.is_open}
            poll = select.poll()
            for fd in (wakeups.fileno(), *sources):
                poll.register(fd, select.POLLIN)
            for fd, _ in poll_idly(poll, None):
                if fd in sources:
                    self._pass_on(sources[fd])
                else:
                    wakeups.read(4096)

    def _pass_on(self, source: PinnedReplies) -> None:
        try:
            if reply := source.read_channel():
                source.put(self._pinner.pinned(unpacked(reply, source.worker)))
        except BaseException as error:
            source.put(error)
            source.is_open = False
