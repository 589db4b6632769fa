"""Sockets that belong to other code, known only by their descriptors."""

from __future__ import annotations

import os
import socket

from .platforms import IS_LINUX


def peer_of(fd: int) -> str | None:
    """Return the server's address, if this is a connected stream socket and the other end has a name."""
    if not IS_LINUX and socket.getdefaulttimeout() is not None:  # to look would change its mode
        return "a server"
    try:
        # With that flag Python leaves the descriptor's mode alone, whatever the default timeout.
        borrowed = socket.socket(-1, socket.SOCK_STREAM | (socket.SOCK_NONBLOCK if IS_LINUX else 0), 0, fd)
        try:
            if borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
                return None
            peer = borrowed.getpeername()
        finally:
            borrowed.detach()
    except OSError:
        return None
    return f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else os.fsdecode(peer).replace("\0", "@") or None
