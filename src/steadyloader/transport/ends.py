"""What a worker needs of its connection to the trainer, whichever kind that is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from .slabs import Handle, SlabPool


class ChannelClosed(Exception):
    """The other end has gone, and all that it sent has been read."""


class WorkersEnd(Protocol):
    """A worker's end of the connection. Its calls raise ChannelClosed."""

    max_inline: int
    """The most bytes that a message should have."""

    def new_slab_pool(self, prefetch: int) -> SlabPool:
        """Return a pool of slabs whose handles this connection can carry."""

    def send(self, message: bytes, handles: Sequence[Handle] = (), /) -> None:
        """Send a message. Once this returns, it arrives with its handles whatever becomes of the worker."""

    def receive(self, wait: bool) -> tuple[bytes, Sequence[Handle]] | None: ...

    def close(self) -> None: ...
