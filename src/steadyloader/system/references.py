"""Tell from reference counts whether an object is kept anywhere that is not known."""

from __future__ import annotations

import collections
import gc
import sys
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


def namespace_of(cls: type) -> dict[str, Any]:
    """Return the dict that holds a class's attributes, of which `vars` gives only a view."""
    namespace: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return namespace
