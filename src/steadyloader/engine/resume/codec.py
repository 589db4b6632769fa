"""Codecs between a state's records and plain data, from which `state_format.py` puts the format together.

Each writes and reads, so that the two directions cannot drift apart. That of a record is given every field by
name. A field that is added, renamed or removed is then an error on import, and one that is moved changes
nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple


class Shared:
    """What the parts of one state have in common while it is written or read."""

    def __init__(self, generators: Iterable[bytes] = ()) -> None:
        self.generators = list(generators)
        """For reading: the states of the random generators, by number."""
        self.numbers: dict[str, int] = {}
        """For writing: the number of each such state, by its text. Equal states can pickle differently."""
        self.unpickled = functools.cache(pickle.loads)
        """For writing: gives one object for equal pickles, so that `torch.save` stores it once."""


class Codec(NamedTuple):
    """How one value is turned into plain data, and back."""

    write: Callable[[Any, Shared], Any]
    read: Callable[[Any, Shared], Any]


def converted(write: Callable[[Any], Any], read: Callable[[Any], Any]) -> Codec:
    """Return the codec of a value that needs nothing from the rest of the state."""
    return Codec(lambda value, _: write(value), lambda plain, _: read(plain))


AS_IS = Codec(lambda value, _: value, lambda plain, _: plain)


def optional(codec: Codec) -> Codec:
    """Return a codec that also lets None through."""
    return Codec(
        lambda value, shared: None if value is None else codec.write(value, shared),
        lambda plain, shared: None if plain is None else codec.read(plain, shared),
    )


def many(codec: Codec, kind: Callable[[Iterable[Any]], Any]) -> Codec:
    """Return the codec of a sequence, which is stored as a list and read as a `kind`."""
    return Codec(
        lambda values, shared: [codec.write(value, shared) for value in values],
        lambda plain, shared: kind(codec.read(item, shared) for item in plain),
    )


def trimmed(trim: Callable[[Any], Any], codec: Codec) -> Codec:
    """Return a codec that stores only what `trim` leaves of a value."""
    return Codec(lambda value, shared: codec.write(trim(value), shared), codec.read)


def plain_tuple(**items: Codec) -> Codec:
    """Return the codec of a tuple that is no record. The names only say what its items are."""

    def write(values: Iterable[Any], shared: Shared) -> list[Any]:
        return [codec.write(value, shared) for codec, value in zip(items.values(), values, strict=True)]

    def read(plain: Iterable[Any], shared: Shared) -> tuple[Any, ...]:
        return tuple(codec.read(item, shared) for codec, item in zip(items.values(), plain, strict=True))

    return Codec(write, read)


# Records


class Added(NamedTuple):
    """A field that a stored state may lack, since the format's first states did."""

    codec: Codec
    missing: Any
    """The stored value that its absence stands for."""
    is_left_out: bool = True
    """Whether that value is written by leaving the field out."""


class Merged(NamedTuple):
    """A field that is written as several keys of the record that holds it, and read from that record."""

    codec: Codec


def as_dict(
    kind: Any,
    fields: Mapping[str, Codec | Added | Merged],
    not_stored: Collection[str] = (),
    refuses_other_keys: bool = False,
) -> Codec:
    """Return the codec of a record that is stored under its fields' names."""
    _check_fields(kind, [*fields, *not_stored])

    def write(record: Any, shared: Shared) -> dict[str, Any]:
        plain = {}
        for name, field in fields.items():
            value = getattr(record, name)
            if isinstance(field, Codec):
                plain[name] = field.write(value, shared)
            elif isinstance(field, Merged):
                plain.update(field.codec.write(value, shared))
            else:
                stored = field.codec.write(value, shared)
                if not (field.is_left_out and stored == field.missing):
                    plain[name] = stored
        return plain

    def read(plain: Mapping[str, Any], shared: Shared) -> Any:
        if refuses_other_keys and (others := plain.keys() - fields.keys()):
            raise ValueError(f"its {kind.__name__} has the unknown keys {sorted(others)}")
        values = {}
        for name, field in fields.items():
            if isinstance(field, Codec):
                values[name] = field.read(plain[name], shared)
            elif isinstance(field, Merged):
                values[name] = field.codec.read(plain, shared)
            else:
                values[name] = field.codec.read(plain.get(name, field.missing), shared)
        return kind(**values)

    return Codec(write, read)


def as_list(kind: Any, fields: Mapping[str, Codec], last_if_set: str | None = None) -> Codec:
    """Return the codec of a record that is stored as a list, in the order of `fields`.

    The field `last_if_set` follows the others as it is, unless it is None.
    """
    _check_fields(kind, [*fields, last_if_set] if last_if_set else fields)

    def write(record: Any, shared: Shared) -> list[Any]:
        # Format 1 numbers the generators of a list's later fields first.
        plain = [codec.write(getattr(record, name), shared) for name, codec in reversed(list(fields.items()))]
        plain.reverse()
        if last_if_set and (last := getattr(record, last_if_set)) is not None:
            plain.append(last)
        return plain

    def read(plain: list[Any], shared: Shared) -> Any:
        values = {}
        if last_if_set and len(plain) > len(fields):
            values[last_if_set] = plain[len(fields)]
            plain = plain[: len(fields)]
        for (name, codec), stored in zip(fields.items(), plain, strict=True):
            values[name] = codec.read(stored, shared)
        return kind(**values)

    return Codec(write, read)


def _check_fields(kind: Any, named: Iterable[str]) -> None:
    """Raise TypeError unless the names are exactly those of the record's fields."""
    if dataclasses.is_dataclass(kind):
        own = {field.name for field in dataclasses.fields(kind)}
    else:
        own = set(kind._fields)
    if odd := own.symmetric_difference(named):
        raise TypeError(f"{kind} and its stored form disagree about the fields {sorted(odd)}")
