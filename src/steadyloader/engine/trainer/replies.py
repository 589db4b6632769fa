"""One worker's replies, with their batches unpacked."""

from __future__ import annotations

from typing import NamedTuple

from ...forensics.evidence import Caught
from ...forensics.exceptions import capture
from ...system.signal_handlers import raise_if_from_a_handler
from ...transport.flat import Flat, unpack_flat
from ...transport.packing import Packed
from ...transport.unpacking import unpack
from ..protocol import Reply
from .process import WorkerProcess
from .scheduler import Batch, PinError


class Arrival(NamedTuple):
    """A reply, and what came of unpacking its batch if it has one."""

    reply: Reply
    batch: Batch | PinError | None = None
    error: Caught | None = None
    needed_its_worker: bool = False
    """Then it is good only if the worker was still alive when it had been unpacked."""


def unpacked(reply: Reply, worker: WorkerProcess) -> Arrival:
    content = reply.content
    try:
        if type(content) is Flat:
            return Arrival(reply, Batch(unpack_flat(content, worker.leases)))
        if type(content) is Packed:
            return Arrival(reply, Batch(unpack(content, worker.leases)), None, content.uses_device_memory)
    except Exception as error:
        raise_if_from_a_handler(error)
        return Arrival(reply, None, capture(error), True)
    return Arrival(reply)


class Replies:
    """A worker's replies, read and unpacked by the thread that asks for them."""

    def __init__(self, worker: WorkerProcess) -> None:
        self.worker = worker
        self.have_ended = False

    def fileno(self) -> int:
        """Readable while `next` has something to give, or the end."""
        return self.worker.channel.fileno()

    def next(self) -> Arrival | None:
        reply = None if self.have_ended else self.worker.next_reply()
        self.have_ended |= self.worker.hung_up
        return None if reply is None else unpacked(reply, self.worker)

    def drop_the_rest(self) -> None:
        """They were made from a state that is being given up."""
        self.have_ended = self.worker.hung_up = True

    def close(self) -> None:
        """Before anything of the worker's is closed."""
