"""One end of the private connection between the trainer and a worker, on Linux."""

from __future__ import annotations

import array
import contextlib
import errno
import os
import socket
import time
from collections import deque
from collections.abc import Sequence

from ..system import file_size, libc, standard_streams
from .ends import ChannelClosed
from .slabs import SlabPool

MAX_INLINE = 64 << 10
"""Longer messages travel in a memory file, so that one message never fills the socket."""
_WANTED_BUFFER = 1 << 20
"""The socket buffer that is asked for. Most machines cap it at 208 KB."""

# A packet ends with two bytes: where its data is, and whether its message goes on in the next packet.
_INLINE, _IN_FILE = b"i", b"f"
_LAST, _MORE = b".", b"+"
_FDS_IN_A_PIECE = 252
"""The most descriptors in one piece.

A packet can carry one more, which may be the file that holds its data.
"""
_CONTROL_SPACE = socket.CMSG_SPACE((_FDS_IN_A_PIECE + 1) * 4)
# Plain ints: combining the enum members costs microseconds.
_WAIT = int(socket.MSG_CMSG_CLOEXEC)
_NO_WAIT = int(socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)
_SEND = int(socket.MSG_NOSIGNAL)
_SEND_NO_WAIT = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_TRUNCATED = int(socket.MSG_CTRUNC)

_Piece = tuple[bytes | memoryview, Sequence[int], bytes]
"""The data and the descriptors of one packet, and _LAST or _MORE."""


class Channel:
    """One end of a socket whose messages arrive whole or not at all, whenever their sender dies."""

    def __init__(self, fd: int, depth: int = 1) -> None:
        """Wrap a socket so that `depth` messages fit in it while the other end reads none."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fd)
        self._socket.setblocking(True)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _WANTED_BUFFER)
        # The kernel may charge a message twice its length.
        capacity = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        self.max_inline = min(MAX_INLINE, capacity // (2 * depth + 1))
        self.backlog: deque[_Piece] = deque()
        self._data_so_far: list[bytes] = []
        self._fds_so_far: list[int] = []
        """The descriptors of a message whose last piece has yet to come."""

    @staticmethod
    def pair() -> tuple[int, int]:
        with standard_streams.reserved:
            one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return one.detach(), other.detach()

    def new_slab_pool(self, prefetch: int) -> SlabPool:
        return SlabPool(prefetch)

    def fileno(self) -> int:
        return self._socket.fileno()

    def post(self, message: bytes) -> None:
        """Send without ever waiting; what does not fit stays in `backlog` until `flush`."""
        self.backlog.extend(self._pieces(message, ()))
        self.flush()

    def flush(self) -> None:
        try:
            while self.backlog and self._transmit(self.backlog[0], _SEND_NO_WAIT):
                self.backlog.popleft()
        except ChannelClosed:
            self.backlog.clear()  # the reading side learns of it

    def send(self, message: bytes, fds: Sequence[int] = ()) -> None:
        """Send, waiting for room if need be. The other end must use `post`, or both could wait."""
        for piece in self._pieces(message, fds):
            while not self._transmit(piece, _SEND):
                time.sleep(0.005)

    def _pieces(self, message: bytes, fds: Sequence[int]) -> list[_Piece]:
        """Cut up a message that has too many descriptors for one packet, or is too long for one file."""
        if len(message) <= self.max_inline and len(fds) <= _FDS_IN_A_PIECE:
            return [(message, fds, _LAST)]
        pieces: list[_Piece] = []
        while len(fds) > _FDS_IN_A_PIECE:
            pieces.append((b"", fds[:_FDS_IN_A_PIECE], _MORE))
            fds = fds[_FDS_IN_A_PIECE:]
        rest, longest = memoryview(message), max(self.max_inline, file_size.limit())
        while len(rest) > longest:
            pieces.append((rest[:longest], (), _MORE))
            rest = rest[longest:]
        pieces.append((rest, fds, _LAST))
        return pieces

    def _transmit(self, piece: _Piece, flags: int) -> bool:
        data, fds, ending = piece
        if len(data) <= self.max_inline:
            return self._send_packet([data, _INLINE + ending], fds, flags)
        with open(libc.memory_file(len(data)), "wb") as file:
            file.write(data)
            file.flush()
            return self._send_packet([_IN_FILE + ending], [*fds, file.fileno()], flags)

    def _send_packet(self, parts: list[bytes | memoryview], fds: Sequence[int], flags: int) -> bool:
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        try:
            self._socket.sendmsg(parts, control, flags)
        except ConnectionError:
            raise ChannelClosed from None
        except OSError as error:
            # Descriptors in flight count against the descriptor limit until they are received.
            if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS, errno.ENOBUFS):
                return False
            raise
        return True

    def receive(self, wait: bool) -> tuple[bytes, Sequence[int]] | None:
        """Return the next message with its descriptors, which the caller must close."""
        while piece := self._receive_piece(wait):
            data, fds, ending = piece
            if ending == _LAST and not self._data_so_far:
                return data, fds
            self._data_so_far.append(data)
            self._fds_so_far += fds
            if ending == _LAST:
                message, fds = b"".join(self._data_so_far), self._fds_so_far
                self._data_so_far, self._fds_so_far = [], []
                return message, fds
        return None

    def _receive_piece(self, wait: bool) -> tuple[bytes, Sequence[int], bytes] | None:
        # A reset is reported once by Linux, ahead of unread messages; by gVisor after them, and for ever.
        for _ in range(2):
            try:
                with standard_streams.reserved:  # the job may have closed a stream since the last message
                    packet, control, flags, _ = self._socket.recvmsg(
                        MAX_INLINE + 2, _CONTROL_SPACE, _WAIT if wait else _NO_WAIT
                    )
                break
            except BlockingIOError:
                return None
            except ConnectionResetError:
                packet = b""
        if not packet:
            raise ChannelClosed
        fds: Sequence[int] = array.array("i", control[0][2]) if control else ()
        if flags & _TRUNCATED:
            for fd in fds:
                os.close(fd)
            raise OSError(errno.EMFILE, "Too many open files to receive a batch; raise `ulimit -n`")
        place, ending = packet[-2:-1], packet[-1:]
        if place == _INLINE:
            return packet[:-2], fds, ending
        with open(fds[-1], "rb") as file:
            file.seek(0)
            return file.read(), fds[:-1], ending

    def hang_up(self) -> None:
        """End the conversation, even if another process has inherited this end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def stop_receiving(self) -> None:
        """Refuse further messages.

        What has been sent can still be read; then comes the end, whoever holds the other side.
        """
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._socket.close()
        while self._fds_so_far:
            os.close(self._fds_so_far.pop())
