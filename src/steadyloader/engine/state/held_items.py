"""Count the items that a stream has read and not yet given, such as a bucket that waits to be filled.

A `state_dict` that leaves them out gives the same batches for as long as they wait, so only their number
shows that they are gone. They are looked for in the user's generators, and in a few objects' attributes.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from ...forensics.attributes import attribute_readers
from ...forensics.frame_locals import locals_of
from ...system.signal_handlers import suppress_faults
from .object_walk import is_the_users

Counts = dict[str, int]
"""The numbers of waiting items, by the name of the variable or attribute that holds them."""

_MOST_GENERATORS = 32
_MOST_BUCKETS = 256


def count(*holders: Any) -> Counts:
    """Count the items in the lists of `holders`, which are a dataset and perhaps its iterator."""
    counts: Counts = {}
    with suppress_faults():  # such as a slot that is not set
        for name, value in _variables(list(holders)):
            if (size := _size_of(value)) is not None:
                counts[name] = counts.get(name, 0) + size
    return counts


def _variables(holders: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the attributes or local variables of each holder, and of the generators that they lead to."""
    for holder in holders:
        if type(holder) is not types.GeneratorType:
            variables = {f"self.{name}": get(argument) for name, get, argument in attribute_readers(holder)}
        elif holder.gi_frame and is_the_users(holder.gi_code.co_filename):
            variables = {**locals_of(holder.gi_frame), "yield from": holder.gi_yieldfrom}
        else:
            continue
        yield from variables.items()
        inner = [value for value in variables.values() if type(value) is types.GeneratorType]
        holders += [each for each in inner if each not in holders[2:]][: _MOST_GENERATORS - len(holders)]


def _size_of(value: Any) -> int | None:
    """Count the items in a list, or in buckets of lists. Returns None for anything else."""
    is_a_dict = issubclass(type(value), dict)
    if not (is_a_dict or type(value) in (list, deque)):
        return None
    members = dict.values(value) if is_a_dict else value
    if 0 < len(members) <= _MOST_BUCKETS and all(type(member) in (list, deque) for member in members):
        return sum(map(len, members))
    return None if is_a_dict else len(value)
