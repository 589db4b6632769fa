"""The connection between the trainer and a worker on any system: two of multiprocessing's pipes.

Such a pipe cannot be written to without waiting, and half a message blocks its reader. So on the trainer's
side each pipe has a thread. Shared memory can be opened only while its maker lives, so a worker that
sends some waits for a *receipt*, which is an empty message, before it runs the user's code again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
from collections import deque
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ..system.platforms import IS_WINDOWS
from .ends import ChannelClosed
from .portable_slabs import PortableSlabPool
from .slabs import Handle

_F_SETNOSIGPIPE = 73
_RECEIPT = b""
_HANDLES = b"h"
"""The first byte of a message that has the handles for the next one. No pickle begins so."""


class WorkersPipes:
    """A worker's ends of the pipes."""

    max_inline = 64 << 10

    def __init__(self, requests: Any, replies: Any) -> None:
        self._requests, self._replies = requests, replies
        self._early: deque[bytes] = deque()
        """The messages that came before a receipt."""
        for pipe in () if IS_WINDOWS else (requests, replies):
            os.set_inheritable(pipe.fileno(), False)

    def new_slab_pool(self, prefetch: int) -> PortableSlabPool:
        return PortableSlabPool(prefetch)

    def send(self, message: bytes, handles: Sequence[Handle] = ()) -> None:
        pickled = _HANDLES + ForkingPickler.dumps(handles) if handles else None
        try:
            if pickled:
                self._replies.send_bytes(pickled)
            self._replies.send_bytes(message)
            while pickled and (received := self._requests.recv_bytes()) != _RECEIPT:
                self._early.append(received)
        except (OSError, EOFError):
            raise ChannelClosed from None

    def receive(self, wait: bool) -> tuple[bytes, Sequence[Handle]] | None:
        if self._early:
            return self._early.popleft(), ()
        try:
            return (self._requests.recv_bytes(), ()) if wait or self._requests.poll() else None
        except (OSError, EOFError):
            raise ChannelClosed from None

    def close(self) -> None:
        self._requests.close()
        self._replies.close()


class RequestPipe:
    """The trainer's end of the pipe to a worker. A thread writes to it, and closes it at the end."""

    backlog = ()

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._write, name="steadyloader-requests", daemon=True)

    def post(self, message: bytes) -> None:
        self._messages.put(message)

    def flush(self) -> None:
        """Do nothing: the thread sends all that is posted."""

    def hang_up(self) -> None:
        self._messages.put(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError), self._pipe:  # the reading side learns of a death
            _prevent_sigpipe(self._pipe)
            while (message := self._messages.get()) is not None:
                self._pipe.send_bytes(message)


def _prevent_sigpipe(pipe: Any) -> None:
    """Keep this thread's writes to a dead worker from ending a trainer that does not ignore SIGPIPE."""
    if IS_WINDOWS:
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    if sys.platform == "darwin":  # which sends the signal to any of the process's threads
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.fcntl(pipe.fileno(), _F_SETNOSIGPIPE, 1)


class ReplyPipe:
    """The trainer's end of the pipe from a worker."""

    def __init__(self, pipe: Any, requests: RequestPipe) -> None:
        self._pipe, self._requests = pipe, requests
        self.is_waiting = False

    def receive(self) -> tuple[bytes, Sequence[Handle]]:
        """Wait for the next message, and open its handles. Raises ChannelClosed, or the error of that."""
        message = self._next()
        if not message.startswith(_HANDLES):
            return message, ()
        handles = pickle.loads(memoryview(message)[1:])
        message = self._next()
        self._requests.post(_RECEIPT)
        return message, handles

    def _next(self) -> bytes:
        self.is_waiting = True
        try:
            return bytes(self._pipe.recv_bytes())
        except (OSError, EOFError):
            raise ChannelClosed from None
        finally:
            self.is_waiting = False

    def close(self) -> None:
        self._pipe.close()
