"""One worker's replies, as they come from its socket."""

from __future__ import annotations

from ...protocol import Arrival
from ..processes.replies import unpacked
from .process import WorkerProcess


class SocketReplies:
    """A worker's replies, read and unpacked by the thread that asks for them."""

    def __init__(self, worker: WorkerProcess) -> None:
        self.worker = worker
        self.have_ended = False

    def fileno(self) -> int:
        """Return a descriptor that is readable while `next` has something to give, or the end."""
        return self.worker.channel.fileno()

    def next(self) -> Arrival | None:
        reply = None if self.have_ended else self.worker.next_reply()
        self.have_ended |= self.worker.hung_up
        return None if reply is None else unpacked(reply, self.worker)

    def drop_the_rest(self) -> None:
        self.have_ended = self.worker.hung_up = True

    def close(self) -> None:
        """Do nothing, since no thread reads them."""
