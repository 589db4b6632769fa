"""Names for native frames, and the library to blame."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any

from ...system import libc
from ...system.proc import Mapping, Memory, Unreadable
from . import elf
from .unwind import Location

_RUNTIME = re.compile(r"(libc|libpthread|libstdc\+\+|libgcc_s|ld-linux.*|ld-musl.*)(-[\d.]+)?\.so|\[vdso\]")
_RUST_TOKEN = re.compile(r"[sB][0-9a-zA-Z]*?_|([1-9][0-9]*)_?")  # a hash or back-reference, or a length
_MAX_REMEMBERED = 20_000

_names: dict[tuple[str, int, int], str | None] = {}
"""The names that have been looked up. Reading libtorch's symbols takes a good part of a second."""


def describe(frames: Sequence[Location]) -> list[dict[str, Any]]:
    if len(_names) > _MAX_REMEMBERED:
        _names.clear()
    unknown: dict[Mapping, list[int]] = {}
    for mapping, address in frames:
        if mapping and (mapping.path, mapping.inode, address) not in _names:
            unknown.setdefault(mapping, []).append(address)
    for mapping, addresses in unknown.items():
        found = _look_up(mapping, addresses)
        for address in addresses:
            _names[mapping.path, mapping.inode, address] = found.get(address)
    return [
        {
            "library": mapping.path or None if mapping else None,
            "function": _names.get((mapping.path, mapping.inode, address)) if mapping else None,
            "address": hex(address),
        }
        for mapping, address in frames
    ]


def _look_up(mapping: Mapping, addresses: list[int]) -> dict[int, str]:
    # A file that has been replaced ends in " (deleted)" here, and so does not open.
    with contextlib.suppress(OSError, Unreadable), contextlib.closing(Memory(mapping.path)) as file:
        names = elf.function_names(file.read, addresses)
        return {address: _readable(name) for address, name in names.items()}
    return {}


def _readable(symbol: str) -> str:
    return _rust_path(symbol) if symbol.startswith("_R") else _without_arguments(libc.demangle(symbol))


def _rust_path(symbol: str) -> str:
    """Return the identifiers of a name in Rust's own mangling, which the C++ demangler does not know."""
    words: list[str] = []
    position = 2
    while len(words) < 5 and (match := _RUST_TOKEN.search(symbol, position)):
        position = match.end() + int(match[1] or 0)
        if word := symbol[match.end() : position]:
            words.append(word)
    return "::".join(words) or symbol


def _without_arguments(name: str) -> str:
    """Return a function's name without its types, which can run to thousands of characters in C++."""
    name = name.replace("(anonymous namespace)::", "").replace("operator()", "operator\0")
    for innermost in (r"<[^<>]*>", r"\([^()]*\)"):
        count = 1
        while count:
            name, count = re.subn(innermost, "", name)
    name = re.sub(r"::h[0-9a-f]{16}\b| const\b| \[clone .*", "", name).replace("\0", "()")
    return name.strip().rpartition(" ")[2][:300] if "operator " not in name else name[:300]


def library_to_blame(frames: Sequence[dict[str, Any]]) -> str | None:
    """Return the innermost library past the C runtime, in which bad arguments crash and every abort ends."""
    names = (os.path.basename(frame["library"]) for frame in frames if frame["library"])
    return next((name for name in names if not _RUNTIME.match(name)), None)
