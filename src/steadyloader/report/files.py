"""This process's report file: one incident a line."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import threading
import time

from ..system import file_size, standard_streams
from ..system.platforms import at_fork
from .incident import Incident

_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)

_files: dict[str, str] = {}  # by folder
_lock = threading.RLock()


def _start_afresh() -> None:
    global _lock
    _files.clear()
    _lock = threading.RLock()


at_fork(after_in_child=_start_afresh)


def new_name() -> str:
    # Containers on one shared disk can have the same host name and pid.
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())[:64]
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{host}-{os.getpid()}-{os.urandom(3).hex()}.jsonl"


def append(folder: str, incident: Incident) -> str:
    """Add an incident to the report, and return the file's path.

    After an OSError it holds whole lines only.
    """
    line = json.dumps(incident.to_dict()).encode() + b"\n"
    with _lock, standard_streams.reserved:
        if folder not in _files:
            _files[folder] = os.path.join(folder, new_name())
        file_size.check(len(line))  # or an empty file would be left
        fd = open_to_append(_files[folder])
        try:
            write_all_or_nothing(fd, line)
        finally:
            os.close(fd)
        return _files[folder]


def open_to_append(path: str) -> int:
    """Open a file that only its owner can read, and make it and its folder if need be."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, _FLAGS, 0o600)


def write_all_or_nothing(fd: int, data: bytes) -> None:
    size = os.fstat(fd).st_size
    file_size.check(size + len(data))
    try:
        while data:
            data = data[os.write(fd, data) :]
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(fd, size)
        raise
