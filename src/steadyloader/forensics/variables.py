"""Gather the local variables worth reporting, such as the path being decoded.

Each is kept as a `Variable`, of which `diagnosis/disclosure.py` decides how much a report shows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import os
import pathlib
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..report.file_names import is_a_file_name
from ..report.redaction import HIDDEN, is_secret_name, redact, redact_text
from .attributes import attribute_readers
from .evidence import Frame, Variable
from .stacks import is_library

_MAX_CHARACTERS = 2000
_MAX_MEMBERS = 100
_ITEM_FIELDS = {"__url__": "shard", "__key__": "key"}
_ITEM_LOCALS = {"shard": "shard", "key": "key"}
_NUMBERS = (int, float, bool, type(None))
_SIZED = (str, bytes, bytearray, list, tuple, dict, set, frozenset)


def frames_to_show(stack: Sequence[Frame]) -> list[int]:
    """Return the positions of the user's innermost frames, and of the outermost, which is the dataset's."""
    own = [position for position, frame in enumerate(stack) if not is_library(frame.file)]
    return sorted({*(own or range(len(stack)))[:3], len(stack) - 1}) if stack else []


def describe(value: object, looks_on_disk: bool = False) -> Variable:
    """Describe a value of this process, without running any of the user's code."""
    kind = type(value)
    if issubclass(kind, pathlib.PurePath):
        return of_text(str(value), is_a_name=True)
    if type(value) is str or (issubclass(kind, str) and kind.__module__ == "numpy"):
        text = str(value)
        return of_text(text, is_a_name=looks_on_disk and _is_on_disk(text))
    if any(kind is number for number in _NUMBERS) or _is_numpys_number(kind):
        return Variable(outline(kind.__name__), _number_text(value), is_harmless=True)
    if type(value) is dict and len(value) <= _MAX_MEMBERS:
        return _of_dict(value, looks_on_disk)
    return Variable(outline(kind.__name__, _size_of(value)))


def outline(kind: str, size: object = None) -> str:
    """Return what stands for a value that is not shown, such as `<str of 24>`."""
    return f"<{kind}>" if size is None else f"<{kind} of {size}>"


def of_text(text: str, is_a_name: bool = False, length: int | None = None) -> Variable:
    """Describe a string, or the start of one of that `length`. `is_a_name`: of a file or a record."""
    kept, length = text[:_MAX_CHARACTERS], length or len(text)
    is_a_name |= length == len(kept) and is_a_file_name(kept)
    return Variable(outline("str", length), repr(kept), kept, is_a_name)


def _is_on_disk(text: str) -> bool:
    return len(text) <= _MAX_CHARACTERS and not is_a_file_name(text) and os.path.isfile(text)


def _is_numpys_number(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and kind.__module__ == "numpy" and issubclass(kind, numpy.number)


def _number_text(number: object) -> str | None:
    try:
        return reprlib.repr(number)
    except ValueError:  # it has more digits than Python will print
        return None


def _of_dict(value: dict[Any, Any], looks_on_disk: bool) -> Variable:
    named = {key: item for key, item in value.items() if type(key) is str}
    simple = [(key, item) for key, item in named.items() if any(type(item) is t for t in (str, *_NUMBERS))]
    texts = {key: item for key, item in named.items() if issubclass(type(item), str | pathlib.PurePath)}
    return Variable(
        outline("dict", len(value)),
        repr(redact(dict(simple[:8]))) if simple else None,
        members={key: describe(item, looks_on_disk) for key, item in texts.items()},
    )


def _size_of(value: Any) -> object:
    if any(type(value) is kind for kind in _SIZED):
        return len(value)
    for module, name in (("numpy", "ndarray"), ("torch", "Tensor")):
        if type(value) is getattr(sys.modules.get(module), name, None):
            with contextlib.suppress(RuntimeError):  # a nested tensor has no shape
                return "x".join(map(str, value.shape)) or None
    return None


def secrets_in(frame_locals: Mapping[str, Any]) -> Iterator[str]:
    """Yield the values of secret-looking names among the locals, and among their items and attributes."""
    for name, value in list(frame_locals.items()):
        if type(value) is dict:
            members = list(itertools.islice(value.items(), 100))
        else:
            members = _stored_attributes(value)
        for key, item in [(name, value), *members]:
            if type(key) is str and type(item) in (str, bytes) and is_secret_name(key):
                text = item if type(item) is str else item.decode(errors="replace")
                yield from {text, repr(text)[1:-1]}


def files_in(frame_locals: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of file objects, open or closed, and of images and archives that keep theirs."""
    for value in list(frame_locals.values()):
        if type(value) in (io.BufferedReader, io.FileIO, io.TextIOWrapper):
            with contextlib.suppress(ValueError, AttributeError):  # detached, or not on a file
                if isinstance(value.name, str | pathlib.PurePath):
                    yield str(value.name)
        elif type(name := dict(_stored_attributes(value)).get("filename")) is str and name:
            yield name


def stream_item_in(frames: Iterable[Mapping[str, Any]], secrets: Iterable[str] = ()) -> dict[str, Variable]:
    """Return the `shard` and `key` of the item in hand, from locals by webdataset's or obvious names.

    The innermost frame that has either decides: an outer one may hold the item before.
    """
    for frame_locals in frames:
        for holder in [*(value for value in frame_locals.values() if type(value) is dict), frame_locals]:
            names = _ITEM_LOCALS if holder is frame_locals else _ITEM_FIELDS
            found = {
                what: _part_of_an_item(name, holder[name], secrets)
                for name, what in names.items()
                if isinstance(holder.get(name), str | int | pathlib.PurePath)
            }
            if "shard" in found or (found and holder is not frame_locals):
                return found
    return {}


def _part_of_an_item(name: str, value: object, secrets: Iterable[str]) -> Variable:
    """Return a stream item's shard or key as a variable.

    Only `__key__` is sure to name a record: a `key` may be a secret, and a `__url__` a command.
    """
    variable = of_text(str(value), is_a_name=name == "__key__" or not isinstance(value, str))
    return dataclasses.replace(variable, shown=redact_text(str(value), secrets))


def _stored_attributes(value: Any) -> list[tuple[str, Any]]:
    found = []
    for name, get, argument in itertools.islice(attribute_readers(value), 100):
        with contextlib.suppress(AttributeError):  # a slot that is not set
            found.append((name, get(argument)))
    return found


def as_evidence(
    stack: Sequence[Frame], variables: Mapping[int, Mapping[str, Variable]], secrets: Iterable[str] = ()
) -> list[dict[str, Any]]:
    """Return the stack with `variables`, by frame position. A secret is hidden in the others too."""
    secrets = list(secrets)
    for found in variables.values():
        secrets += [v.shown.strip("'\"") for name, v in found.items() if v.shown and is_secret_name(name)]
    frames = [frame._asdict() for frame in stack]
    for position, found in variables.items():
        frames[position]["locals"] = _redacted(found, secrets)
    return frames


def _redacted(found: Mapping[str, Variable], secrets: list[str]) -> dict[str, Variable]:
    redacted = {}
    for name, variable in found.items():
        shown = variable.shown
        if shown is not None:
            shown = HIDDEN if is_secret_name(name) else redact_text(shown, secrets)
        members = {} if is_secret_name(name) else _redacted(variable.members, secrets)
        redacted[name] = dataclasses.replace(variable, shown=shown, members=members)
    return redacted
