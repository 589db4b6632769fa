"""Keep forked workers off the trainer's idle HTTP connections, where they would read each other's replies.

A pool of HTTP connections keeps no session in any of them, and replaces one that has ended. So a worker sees
those end. Any other connection may carry a login, a database or a transaction that a new one would lack, and
stays shared, as in torch.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..system import sockets
from ..system.signal_handlers import suppress_faults


def _idle_in_urllib3(pool: Any) -> Iterable[Any]:
    return (connection.sock for connection in list(pool.pool.queue) if connection)


def _idle_in_httpcore(pool: Any) -> Iterable[Any]:
    idle = (connection._connection for connection in pool.connections if connection.is_idle())
    return (connection._network_stream.get_extra_info("socket") for connection in idle)


def _idle_in_aiohttp(connector: Any) -> Iterable[Any]:
    protocols = (protocol for waiting in list(connector._conns.values()) for protocol, _ in waiting)
    return (protocol.transport.get_extra_info("socket") for protocol in protocols if protocol.transport)


_POOLS: dict[tuple[str, str], Callable[[Any], Iterable[Any]]] = {
    ("urllib3.connectionpool", "HTTPConnectionPool"): _idle_in_urllib3,
    ("httpcore", "ConnectionPool"): _idle_in_httpcore,
    ("httpcore", "AsyncConnectionPool"): _idle_in_httpcore,
    ("aiohttp.connector", "BaseConnector"): _idle_in_aiohttp,
}
"""The function that lists a pool's unused sockets, by the module and name of the pool's class."""

_pools: list[tuple[weakref.ref[Any], Callable[[Any], Iterable[Any]]]] = []
_accounted_for: set[str] = set()
"""The sockets that were open at the last search for pools, by the kernel's name."""


def find_pools(descriptors: Mapping[int, str]) -> None:
    """Find the trainer's connection pools before a fork.

    The heap is searched only if there is a new connection.
    """
    names = {fd: name for fd, name in descriptors.items() if name.startswith("socket:")}
    new = (fd for fd, name in names.items() if name not in _accounted_for)
    kinds = _imported_pool_classes()
    if kinds and any(map(sockets.peer_of, new)):
        # A library often keeps its pool in a global, out of the dataset's reach.
        found = [each for each in gc.get_referrers(*kinds) if issubclass(type(each), tuple(kinds))]
        _pools[:] = [(weakref.ref(pool), kinds[type(pool)]) for pool in found]
    _accounted_for.clear()
    _accounted_for.update(names.values())


def _imported_pool_classes() -> dict[type, Callable[[Any], Iterable[Any]]]:
    kinds = {}
    for (module, name), list_idle in _POOLS.items():
        family = [vars(sys.modules[module]).get(name)] if module in sys.modules else []
        for kind in family:
            if isinstance(kind, type):
                kinds[kind] = list_idle
                family += kind.__subclasses__()
    return kinds


def is_a_pool(value: Any) -> bool:
    return issubclass(type(value), tuple(_imported_pool_classes()))


def _idle_in_pools() -> Iterator[int]:
    """Yield the descriptors of the connections that wait in those pools."""
    for reference, list_idle in _pools:
        with suppress_faults():  # it is closed or gone, or another version of its library
            yield from [fd for each in list_idle(reference()) if each and (fd := each.fileno()) >= 0]


def end_those_in_pools() -> None:
    """End a worker's copies of the connections that wait in the trainer's pools."""
    for fd in _idle_in_pools():
        end(fd)


def end(fd: int) -> None:
    """Make this process alone see that the server has closed the connection."""
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(os.get_blocking(fd))
        os.dup2(near.fileno(), fd, os.get_inheritable(fd))
