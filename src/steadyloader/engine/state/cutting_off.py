"""Keep an experiment's worker from taking records out of anything that it shares with the job."""

from __future__ import annotations

import os
import socket
from multiprocessing import sharedctypes
from typing import Any, NoReturn

from ... import torch_private
from ...forksafety import connections
from ...system import libc, proc
from ...system.platforms import IS_LINUX
from .shared_sources import LARGEST_COUNTER, Kind, Source, barrier_in, find, memory_of

if IS_LINUX:
    import fcntl

_TAKING = ("get", "get_nowait", "pop", "popleft", "remove", "set", "__delitem__")


class CutOff(Exception):
    """An experiment has tried to take from something that it shares with the job."""


def copy_counters_on_arrival() -> None:
    """Make each small piece of shared memory a private copy as it is unpickled.

    Only Linux can do that afterwards, at the same address.
    """
    torch_private.copy_small_storages_on_arrival(LARGEST_COUNTER)
    rebuild_shared = vars(sharedctypes)["rebuild_ctype"]

    def rebuild(*arguments: Any) -> Any:
        value = rebuild_shared(*arguments)
        return type(value).from_buffer_copy(value) if memory_of(value)[1] <= LARGEST_COUNTER else value

    vars(sharedctypes)["rebuild_ctype"] = rebuild


def cut_off(roots: dict[str, Any]) -> None:
    """Cut this process off from every source under `roots`, or raise CutOff if that cannot be done.

    An experiment's worker calls this before any of the user's code runs.
    """
    if barrier_in(roots):  # where it would be counted as one of the job's workers
        _refuse()
    for source in find(roots):
        if source.kind is Kind.QUEUE:
            source.value.get = _refuse
        elif source.kind is Kind.MANAGED:
            _refuse_taking(source.value)
        elif not IS_LINUX:
            _close_if_received(source)
        elif source.kind is Kind.COUNTER:
            _make_private(source.value)
        elif source.kind is Kind.OFFSET:
            _take_own_offset(source.fd)
        elif source.kind is Kind.CONNECTION:
            connections.end(source.fd)
        else:
            _make_unreadable(source)


def _close_if_received(source: Source) -> None:
    """Close a pipe or a socket. Whatever else a spawned process has, it has opened for itself."""
    if source.kind is Kind.PIPE or isinstance(source.value, socket.socket):
        source.value.close()


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise CutOff("an experiment may take nothing from what the workers share")


def _refuse_taking(proxy: Any) -> None:
    call = proxy._callmethod

    def call_unless_taking(name: str, *rest: Any) -> Any:
        if name in _TAKING:
            _refuse()
        return call(name, *rest)

    vars(proxy)["_callmethod"] = call_unless_taking


def _make_private(value: Any) -> None:
    libc.replace_by_copy(*memory_of(value))


def _take_own_offset(fd: int) -> None:
    own = os.open(proc.descriptor_path(fd), os.O_RDWR | fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND)
    os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, fd, os.get_inheritable(fd))
    os.close(own)


def _make_unreadable(source: Source) -> None:
    with open(os.devnull, "wb", buffering=0) as nothing:
        os.dup2(nothing.fileno(), source.fd, inheritable=False)
