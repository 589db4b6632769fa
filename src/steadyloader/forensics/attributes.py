"""An object's stored attributes, read without running any of its code."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def cached_by_class(function: Callable[[Any], _Result]) -> Callable[[Any], _Result]:
    """Cache a function of a class by the class's identity. A metaclass may make hashing fail, or run code."""
    results: dict[int, tuple[Any, _Result]] = {}

    def cached(kind: Any) -> _Result:
        if (entry := results.get(id(kind))) is None:
            if len(results) > 4096:
                results.clear()
            entry = results[id(kind)] = kind, function(kind)
        return entry[1]

    return cached


def attribute_readers(value: Any) -> Iterator[tuple[str, Callable[[Any], Any], Any]]:
    """Yield each stored attribute's name, with a function and its argument that read it.

    They run none of the object's code.
    """
    for name, member in storage_of(type(value)):
        if name != "__dict__":
            yield name, member.__get__, value
        elif type(stored := member.__get__(value)) is dict:
            yield from ((key, stored.__getitem__, key) for key in list(stored) if type(key) is str)


@cached_by_class
def storage_of(kind: Any) -> list[tuple[str, Any]]:
    descriptors = (types.GetSetDescriptorType, types.MemberDescriptorType)
    members = [(base, name, member) for base in kind.__mro__ for name, member in vars(base).items()]
    found = {
        name: member
        for base, name, member in members
        if type(member) in descriptors
        and name != "__weakref__"
        and (name == "__dict__" or "__slots__" in vars(base))
    }
    return list(found.items())
