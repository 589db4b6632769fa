"""Find where an object is kept, and tell from reference counts whether it is kept anywhere else."""

from __future__ import annotations

import collections
import gc
import sys
import types
from collections.abc import Iterable
from typing import Any


def are_held_only_by(holders: Iterable[Any], values: list[Any]) -> bool:
    """Say whether nothing refers to the values but their list and the holders: not even a caller's variable.

    A wrapper does not reach a reference that was taken before it, and this shows that there is none.
    """
    distinct = {id(holder): holder for holder in (values, *holders)}
    known = collections.Counter(map(id, gc.get_referents(*distinct.values())))
    control = [object()]
    of_the_call = sys.getrefcount(control[0]) - 1
    return all(
        sys.getrefcount(values[at]) - of_the_call == known[id(values[at])] for at in range(len(values))
    )


def namespaces_with(name: str, value: Any) -> list[dict[str, Any]]:
    """Return the globals of the modules that define or have imported a value under this name."""
    modules = (module for module in list(sys.modules.values()) if type(module) is types.ModuleType)
    return [vars(module) for module in modules if vars(module).get(name) is value]


def namespace_of(cls: type) -> dict[str, Any]:
    """Return the dict that holds a class's attributes, of which `vars` gives only a view."""
    namespace: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return namespace
