"""In each Python of the job: the connection to the launcher, which reads this process if it crashes."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import struct
import sys
from typing import Any

from ..system import lifeline, standard_streams
from ..system.platforms import IS_LINUX, at_fork
from ..system.signal_handlers import suppress_faults
from . import crashes
from .recipe_ring import RecipeRing
from .status_page import StatusFile

if IS_LINUX:
    import fcntl

VARIABLE = "STEADYLOADER_LAUNCHER"
"""The launcher's pid and the name of its socket."""
WELCOME, WELCOME_UNREAD = b"+", b"-"
"""The launcher's answers. With the second it may not read this process, which then must not park."""
PROFILER_VARIABLE = "STEADYLOADER_PROFILER"
_MAX_ERROR_TEXT = 100_000

_connection: socket.socket | None = None
_inodes: dict[int, int] = {}
_tried = False
_status_file: StatusFile | None = None
"""The launcher has this one, so it must last."""


def peer_of(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    pid = int(struct.unpack("3i", credentials)[0])
    if pid == os.getpid():  # gVisor gives the asker's own
        with contextlib.suppress(ValueError, IndexError):
            return int(os.fsdecode(connection.getpeername()).split("-")[1])
    return pid


def new_socket_name() -> str:
    return f"steadyloader-{os.getpid()}-{os.urandom(12).hex()}"


def connect() -> None:
    """Connect to the launcher, once in each process. With no launcher to answer, nothing changes."""
    global _tried
    launcher, _, name = os.environ.get(VARIABLE, "").partition(":")
    if name and IS_LINUX and not _tried:
        _tried = True
        with contextlib.suppress(OSError, ValueError), standard_streams.reserved:
            _connect(int(launcher), name)


def _connect(launcher: int, name: str) -> None:
    global _connection, _status_file
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
        connection = ours.enter_context(
            _Unwarned(fileno=_out_of_the_way(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).detach()))
        )
        connection.settimeout(5)
        connection.bind("\0" + new_socket_name())
        connection.connect("\0" + name)
        if peer_of(connection) != launcher:
            return
        (life, life_writer), (log_reader, log) = os.pipe(), os.pipe()
        life, log = _out_of_the_way(life), _out_of_the_way(log)
        for stack, fds in ((ours, (life, log)), (theirs, (life_writer, log_reader))):
            for fd in fds:
                stack.callback(os.close, fd)
        file, handed_over = None, [life_writer, log_reader]
        with contextlib.suppress(OSError):  # it may be larger than `ulimit -f` allows
            file = StatusFile.own()
            file.fd = _out_of_the_way(file.fd)
            handed_over.append(file.fd)
        socket.send_fds(connection, [b"hello"], handed_over)
        if (answer := connection.recv(1)) not in (WELCOME, WELCOME_UNREAD):
            return
        ours.pop_all()
    _connection, _status_file = connection, file
    _inodes.update({fd: os.fstat(fd).st_ino for fd in (connection.fileno(), life, log)})
    lifeline.hold(life)  # so that it never stays parked when the launcher is gone
    crashes.arm(log, reader_pid=launcher, is_worker=False, parks=answer == WELCOME)
    atexit.unregister(_tell_of_a_timeout)  # a fork has its parent's
    atexit.register(_tell_of_a_timeout)


def _tell_of_a_timeout() -> None:
    """Tell the launcher if the exception that is ending this process is a collective's timeout, as gloo's is.

    Python keeps an uncaught exception in `sys.last_value`, so the script's `excepthook` is left alone.
    """
    error = getattr(sys, "last_value", None)
    if error is None or "torch.distributed" not in sys.modules:
        return
    with suppress_faults():
        from .wordings import COLLECTIVE_TIMEOUT

        lines = str(error)[-_MAX_ERROR_TEXT:].splitlines()
        if line := next(filter(COLLECTIVE_TIMEOUT.is_in, lines), None):
            tell(timed_out=line[:1000])


def _out_of_the_way(fd: int) -> int:
    """Move a descriptor to a high number, and return that.

    A script that closes all its descriptors gives the low numbers to files of its own.
    """
    with contextlib.suppress(OSError):
        high = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, min(os.sysconf("SC_OPEN_MAX"), 1024) - 8)
        os.close(fd)
        return high
    return fd


def _is_still_ours(fd: int) -> bool:
    try:
        return os.fstat(fd).st_ino == _inodes.get(fd)
    except OSError:
        return False


class _Unwarned(socket.socket):
    """A socket that stays open until the process ends, without a ResourceWarning."""

    def __del__(self) -> None:
        pass


def tell(**message: Any) -> None:
    if _connection is not None and _is_still_ours(_connection.fileno()):
        with contextlib.suppress(OSError):
            _connection.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)


def is_connected() -> bool:
    return _connection is not None


def ring() -> RecipeRing | None:
    """Return the memory in which the launcher would read this process's last batches, if there is one."""
    return _status_file.ring if _status_file else None


def announce_worker() -> None:
    """Tell the launcher that this process is a worker, which its trainer looks after."""
    global _tried, _status_file
    tell(is_worker=True)
    _tried, _status_file, StatusFile.is_wanted = True, None, False


def profiler() -> int | None:
    """Return the pid of the `profile` command that this job runs under, whose py-spy must be let in."""
    pid = os.environ.get(PROFILER_VARIABLE, "")
    return int(pid) if pid.isdecimal() else None


def _forget_in_child() -> None:
    global _connection, _tried, _status_file
    connection = _connection and _connection.detach()
    for fd in filter(_is_still_ours, _inodes):
        if fd == connection or not crashes.is_armed():  # a new worker uses the log until it has its own
            os.close(fd)
    _inodes.clear()
    _connection, _tried, _status_file = None, False, None


at_fork(after_in_child=_forget_in_child)
