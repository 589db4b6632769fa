"""One worker's replies, which a thread of their own receives, unpacks and pins.

The thread only moves them into a queue. Every decision stays with the thread that calls `next()`.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import deque

from ....transport.ends import ChannelClosed
from ....transport.pipes import ReplyPipe
from ...protocol import Arrival, decode_reply
from ..processes.replies import Pinner, unpacked
from ..processes.worker import WorkerHandle

_SECONDS_TO_DIE = 1.0


class Mail:
    """What the threads of several workers have in common: a bell, and the way to pin batches."""

    def __init__(self) -> None:
        self.pinner: Pinner | None = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def wait(self, seconds: float) -> None:
        """Wait for the bell. It may have rung for a reply that has been taken already."""
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=seconds)


class ThreadedReplies:
    """A worker's replies, as its thread has queued them."""

    def __init__(self, pipe: ReplyPipe, mail: Mail) -> None:
        self._pipe, self._mail = pipe, mail
        self._entries: deque[tuple[Arrival, bool] | BaseException | None] = deque()
        """Each reply with whether it has been pinned, or the thread's error, or None for the end."""
        self._is_open = True
        self.have_ended = False

    def thread_for(self, worker: WorkerHandle) -> threading.Thread:
        self.thread = threading.Thread(
            target=self._read, args=(worker,), name="steadyloader-replies", daemon=True
        )
        return self.thread

    @property
    def has_news(self) -> bool:
        return bool(self._entries)

    @property
    def is_silent(self) -> bool:
        """Whether the thread waits on the pipe, and all that it has queued has been taken."""
        return self._pipe.is_waiting and not self._entries

    def next(self) -> Arrival | None:
        if self.have_ended or not self._entries:
            return None
        entry = self._entries.popleft()
        if isinstance(entry, BaseException):
            raise entry
        if entry is None:
            self.have_ended = True
            return None
        arrival, is_pinned = entry
        if self._mail.pinner and not is_pinned:  # it came before `iter()` had asked for the device
            return self._mail.pinner.pinned_here(arrival)
        return arrival

    def drop_the_rest(self) -> None:
        self.have_ended = True
        self.close()

    def close(self) -> None:
        """Keep no more replies. The thread reads on, or a worker that is leaving could wait for it."""
        self._is_open = False
        self._entries.clear()

    def _read(self, worker: WorkerHandle) -> None:
        try:
            while True:
                self._pass_one_on(worker)
        except ChannelClosed:
            pass
        except BaseException as error:
            # A worker that is killed takes with it the memory that it was about to hand over.
            if not _dies_soon(worker):
                self._put(error)
        finally:
            self._put(None)
            self._pipe.close()

    def _pass_one_on(self, worker: WorkerHandle) -> None:
        message, handles = self._pipe.receive()
        if not self._is_open:
            return
        reply, pinner = decode_reply(message), self._mail.pinner
        worker.leases.update(reply.slab_news, handles)
        arrival = unpacked(reply, worker)
        self._put((pinner.pinned(arrival), True) if pinner else (arrival, False))

    def _put(self, entry: tuple[Arrival, bool] | BaseException | None) -> None:
        if self._is_open:
            self._entries.append(entry)
            self._mail.ring()


def _dies_soon(worker: WorkerHandle) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while not worker.seems_dead() and time.monotonic() < deadline:
        time.sleep(0.01)
    return worker.seems_dead()
