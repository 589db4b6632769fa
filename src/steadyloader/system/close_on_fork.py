"""Descriptors and mappings that no forked child may keep, whoever forks it.

A stray copy of a lifeline would keep a worker alive after the trainer's death.
"""

from __future__ import annotations

import threading
import weakref
from typing import Protocol, TypeVar

from .platforms import at_fork


class Closable(Protocol):
    """Anything that has a `close` method."""

    def close(self) -> object: ...


_Resource = TypeVar("_Resource", bound=Closable)
_resources: weakref.WeakSet[Closable] = weakref.WeakSet()

no_forks = threading.RLock()
"""A lock that holds forks back.

Hold it from creating a resource until that has been passed to `close_on_fork`.
"""


def close_on_fork(resource: _Resource) -> _Resource:
    with no_forks:
        _resources.add(resource)
    return resource


def _close_in_child() -> None:
    no_forks._at_fork_reinit()  # type: ignore[attr-defined]
    for resource in list(_resources):
        resource.close()
    _resources.clear()


at_fork(before=no_forks.acquire, after_in_parent=no_forks.release, after_in_child=_close_in_child)
