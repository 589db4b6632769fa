"""One worker's replies, with their batches unpacked and pinned."""

from __future__ import annotations

import threading
import traceback
from typing import Protocol

import torch

from .... import torch_private
from ....forensics.exceptions import capture
from ....system.signal_handlers import raise_if_from_a_handler
from ....transport.flat import Flat, unpack_flat
from ....transport.packing import Packed
from ....transport.unpacking import unpack
from ...core.schedule import Batch
from ...protocol import Arrival, PinError, Reply
from .worker import WorkerHandle


def unpacked(reply: Reply, worker: WorkerHandle) -> Arrival:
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


class Replies(Protocol):
    """A worker's replies, in their order."""

    have_ended: bool
    """Whether the last has been given."""

    def next(self) -> Arrival | None:
        """Return the next reply if it has come, without waiting."""

    def drop_the_rest(self) -> None:
        """Give no more replies, since they were made from a state that is being given up."""

    def close(self) -> None:
        """Stop reading. This must come before anything of the worker's is closed."""


class Pinner:
    """The pinning of batches, by other threads, for the device of the thread that makes this object."""

    def __init__(self, device_type: str | None) -> None:
        self._adopt_device, self._pin = torch_private.pinning_on_current_device(device_type)
        self._this_thread = threading.local()

    def prepare_this_thread(self) -> PinError | None:
        """Move the calling thread to the device, once. Returns the error that has kept it from there."""
        if not hasattr(self._this_thread, "failure"):
            self._this_thread.failure = None
            torch.set_num_threads(1)  # for this thread only
            torch_private.name_this_thread("pt_data_pin")
            try:
                self._adopt_device()
            except Exception as error:
                self._this_thread.failure = PinError(type(error), traceback.format_exc())
        failure: PinError | None = self._this_thread.failure
        return failure

    def pinned(self, arrival: Arrival) -> Arrival:
        """Pin a reply's batch, on a thread that is there for that."""
        if isinstance(arrival.batch, Batch) and (failure := self.prepare_this_thread()):
            return arrival._replace(batch=failure)
        return self.pinned_here(arrival, BaseException)

    def pinned_here(self, arrival: Arrival, catches: type[BaseException] = Exception) -> Arrival:
        """Pin a reply's batch, and leave the calling thread's settings as they are."""
        if not isinstance(arrival.batch, Batch):
            return arrival
        try:
            return arrival._replace(batch=Batch(self._pin(arrival.batch.data)))
        except catches as error:
            return arrival._replace(batch=PinError(type(error), traceback.format_exc()))
