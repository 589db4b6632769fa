"""Read strings and paths out of a worker, which py-spy cuts short or shows only as addresses.

A worker runs the same Python as this process, so the layouts are measured on objects made here.
"""

from __future__ import annotations

import functools
import pathlib
import posixpath
import struct
import sys

from ..system import libc
from ..system.proc import Memory, Unreadable

_MAX_CHARACTERS = 2000
_TYPE_AT = object.__basicsize__ - 8
_LENGTH_AT = object.__basicsize__
_TYPE_NAME_AT = object.__basicsize__ + 8
_STATE_AT = object.__basicsize__ + 16  # after a string's length and hash
_ASCII_HEADER = sys.getsizeof("") - 1
_SIZED = (b"str", b"bytes", b"bytearray", b"list", b"tuple", b"dict")
_PATH_SLOTS = ("_str", "_parts", "_raw_paths")  # the text if it has been asked for, else the pieces


def _bytes_of(value: object, size: int) -> bytes:
    return libc.view_memory(id(value), size).tobytes()


@functools.cache
def _string_layouts() -> dict[int, tuple[int, int, str]]:
    """Return each kind of string's header size, character size and codec, by the state bits that mark it."""
    layouts = {}
    for character, width, codec in (
        ("a", 1, "ascii"),
        ("é", 1, "latin-1"),
        ("日", 2, "utf-16-le"),
        ("😀", 4, "utf-32-le"),
    ):
        sample = character * 9
        raw = _bytes_of(sample, _ASCII_HEADER + 32 * (character != "a") + 9 * width)
        layouts[_state(raw)] = (raw.index(sample.encode(codec), _STATE_AT), width, codec)
    return layouts


def _state(header: bytes) -> int:
    return header[_STATE_AT] & 0b0111_1100  # kind, compact and ascii; not whether it is interned


@functools.cache
def _path_slots() -> list[int]:
    sample = pathlib.PurePosixPath("a", "b")
    str(sample)
    raw = _bytes_of(sample, type(sample).__basicsize__)
    return [
        raw.index(struct.pack("P", id(getattr(sample, name))))
        for name in _PATH_SLOTS
        if hasattr(sample, name)
    ]


def text_at(memory: Memory, address: int) -> str | None:
    """Return the value of the str or pathlib path at an address, or None for anything else."""
    try:
        return _text(memory, address, depth=0)
    except (Unreadable, ValueError, KeyError):
        return None


def length_at(memory: Memory, address: int) -> int | None:
    """Return the length of a built-in string or container; None for anything else."""
    try:
        return memory.word(address + _LENGTH_AT) if _type_name(memory, address) in _SIZED else None
    except Unreadable:
        return None


def _type_name(memory: Memory, address: int) -> bytes:
    return memory.read(memory.word(memory.word(address + _TYPE_AT) + _TYPE_NAME_AT), 16).partition(b"\0")[0]


def _text(memory: Memory, address: int, depth: int) -> str | None:
    kind = _type_name(memory, address)
    if kind == b"str":
        header, width, codec = _string_layouts()[_state(memory.read(address, _ASCII_HEADER))]
        length = min(memory.word(address + _LENGTH_AT), _MAX_CHARACTERS)
        return memory.read(address + header, length * width).decode(codec, "surrogatepass")
    if kind in (b"PosixPath", b"PurePosixPath") and depth < 3:
        value = next(filter(None, (memory.word(address + slot) for slot in _path_slots())), 0)
        return _text(memory, value, depth + 1)
    if kind == b"list" and 0 < depth < 3:
        count, items = memory.word(address + _LENGTH_AT), memory.word(address + _LENGTH_AT + 8)
        parts = [_text(memory, memory.word(items + 8 * item), depth + 1) for item in range(min(count, 100))]
        return posixpath.join("", *filter(None, parts)) if None not in parts else None
    return None
