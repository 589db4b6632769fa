"""One worker's replies, with their batches unpacked."""

from __future__ import annotations

from ....forensics.exceptions import capture
from ....system.signal_handlers import raise_if_from_a_handler
from ....transport.flat import Flat, unpack_flat
from ....transport.packing import Packed
from ....transport.unpacking import unpack
from ...core.schedule import Batch
from ...protocol import Arrival, Reply
from .process import WorkerProcess


def unpacked(reply: Reply, worker: WorkerProcess) -> Arrival:
    content, batch = reply.content, None
    try:
        if type(content) is Flat:
            batch = Batch(unpack_flat(content, worker.leases))
        elif type(content) is Packed:
            batch = Batch(unpack(content, worker.leases))
    except Exception as error:
        raise_if_from_a_handler(error)
        return Arrival(reply, worker.pid, worker.is_late, None, capture(error))
    return Arrival(reply, worker.pid, worker.is_late, batch)


class Replies:
    """A worker's replies, read and unpacked by the thread that asks for them."""

    def __init__(self, worker: WorkerProcess) -> None:
        self.worker = worker
        self.have_ended = False

    def fileno(self) -> int:
        """Return a descriptor that is readable while `next` has something to give, or the end."""
        return self.worker.channel.fileno()

    def next(self) -> Arrival | None:
        """Return the next reply if it has come, without waiting."""
        reply = None if self.have_ended else self.worker.next_reply()
        self.have_ended |= self.worker.hung_up
        return None if reply is None else unpacked(reply, self.worker)

    def drop_the_rest(self) -> None:
        """Give no more replies, since they were made from a state that is being given up."""
        self.have_ended = self.worker.hung_up = True

    def close(self) -> None:
        """Stop reading. This must come before anything of the worker's is closed."""
