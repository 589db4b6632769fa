"""Which kind of system this is, and the few calls that differ by it. Every system can import this."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

_LINUX_NAMES = {
    "os": ("fork", "register_at_fork", "sched_getaffinity", "pipe2"),
    "fcntl": ("F_SETOWN",),
    "resource": ("getrusage",),
    "select": ("poll", "epoll"),
    "mmap": ("MAP_POPULATE",),
    "socket": ("SOCK_SEQPACKET", "MSG_NOSIGNAL", "MSG_CMSG_CLOEXEC"),
}


def _has_all_of_linux() -> bool:
    """Say whether this is Linux, with a Python that has the calls on which its backend is built."""
    try:
        return sys.platform == "linux" and all(
            hasattr(importlib.import_module(module), name)
            for module, names in _LINUX_NAMES.items()
            for name in names
        )
    except ImportError:
        return False


IS_LINUX = _has_all_of_linux()
IS_WINDOWS = os.name == "nt"

_real_exit = getattr(sys.modules.get(os.name), "_exit", os._exit)


def exit_at_once(status: int) -> NoReturn:
    """Call the real `os._exit`, which profilers and coverage.py replace."""
    _real_exit(status)
    raise AssertionError("_exit returned")


def at_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, on a system that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def signals(*names: str) -> tuple[int, ...]:
    """Return those of the named signals that this system has."""
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


def usable_processors() -> int:
    if IS_LINUX:
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def machine_memory() -> int:
    """Return the bytes of memory that the machine has."""
    if IS_LINUX:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return int(psutil.virtual_memory().total)
