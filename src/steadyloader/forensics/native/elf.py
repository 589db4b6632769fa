"""The little of 64-bit ELF that unwinding needs. All input may be damaged: that raises Unreadable."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...system.proc import Unreadable

Read = Callable[[int, int], bytes]

_MAGIC = b"\x7fELF\x02\x01"
_PT_LOAD, _PT_TLS, _PT_GNU_EH_FRAME = 1, 7, 0x6474E550
_SHT_SYMTAB, _SHT_DYNSYM = 2, 11
_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_SORTED_TABLE = b"\x01\x1b\x03\x3b"  # version 1; every linker writes these three encodings
_SYMBOL = struct.Struct("<IB3xQQ")
_SYMBOLS_PER_READ = 1 << 15


class Image(NamedTuple):
    """A library as it is loaded. It is read from the process, since its file may have been replaced."""

    bias: int
    """What was added to the file's addresses."""
    frame_index: int | None


def _program_headers(read: Read, base: int) -> bytes:
    header = read(base, 64)
    if not header.startswith(_MAGIC):
        raise Unreadable("not a 64-bit ELF image")
    (offset,), (count,) = struct.unpack_from("<Q", header, 32), struct.unpack_from("<H", header, 56)
    return read(base + offset, 56 * count)


def zeroed_thread_storage(read: Read, base: int) -> int:
    """Return the size of the library's thread-local storage, all of which a new thread finds to be zero."""
    for kind, initialised, size in struct.iter_unpack("<I28xQQ8x", _program_headers(read, base)):
        if kind == _PT_TLS and not initialised:
            return int(size)
    raise Unreadable("no such thread-local storage")


def image_at(read: Read, base: int) -> Image:
    segments = list(struct.iter_unpack("<I4xQQ32x", _program_headers(read, base)))
    first = next((address - start for kind, start, address in segments if kind == _PT_LOAD), None)
    if first is None:
        raise Unreadable("no loadable segment")
    bias = base - first
    return Image(
        bias, next((bias + address for kind, _, address in segments if kind == _PT_GNU_EH_FRAME), None)
    )


def frame_entry(read: Read, image: Image, pc: int) -> int:
    """Return the address of the last unwind entry that starts at or before `pc`."""
    index = image.frame_index
    if index is None or read(index, 4) != _SORTED_TABLE:
        raise Unreadable("no unwind table")

    def row(number: int) -> tuple[int, ...]:
        return struct.unpack("<ii", read(index + 12 + 8 * number, 8))

    (count,) = struct.unpack("<I", read(index + 8, 4))
    after = bisect.bisect_right(range(count), pc - index, key=lambda number: row(number)[0])
    if not after:
        raise Unreadable("no unwind entry")
    return index + row(after - 1)[1]


def function_names(read: Read, addresses: Iterable[int]) -> dict[int, str]:
    """Return the name of the function at each address, from a library's file.

    Only a symbol that covers the address counts: the nearest one would mislead.
    """
    header = read(0, 64)
    (offset,), (count,) = struct.unpack_from("<Q", header, 40), struct.unpack_from("<H", header, 60)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", read(offset, 64 * count)))
    table = next((s for kind in (_SHT_SYMTAB, _SHT_DYNSYM) for s in sections if s[0] == kind), None)
    wanted = sorted(set(addresses))
    if table is None or table[3] >= len(sections) or not wanted:
        return {}
    _, start, size, link = table
    _, strings, strings_size, _ = sections[link]
    name_offsets = {}
    total = size // _SYMBOL.size
    for first in range(0, total, _SYMBOLS_PER_READ):
        chunk = read(start + first * _SYMBOL.size, min(_SYMBOLS_PER_READ, total - first) * _SYMBOL.size)
        for name, info, value, length in _SYMBOL.iter_unpack(chunk):
            position = bisect.bisect_left(wanted, value)
            while position < len(wanted) and wanted[position] < value + length:
                if info & 15 in _FUNCTION_TYPES and name < strings_size:
                    name_offsets[wanted[position]] = name
                position += 1
    return {
        address: read(strings + name, min(4096, strings_size - name))
        .partition(b"\0")[0]
        .decode(errors="replace")
        for address, name in name_offsets.items()
    }
