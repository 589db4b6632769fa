"""Read why a C++ thread aborted from its stack. What it printed went to the job's stderr, unseen by us."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence

from ...system.proc import Mapping, Memory, Unreadable, mapping_at

_MAX_STACK_BYTES = 64 << 10
_MAX_TEXT = 1024
# The Itanium C++ ABI: an exception's object follows its unwinding header, which begins with one of these.
_THROWN, _RETHROWN = 0x474E5543432B2B00, 0x474E5543432B2B01
_HEADER_SIZE = 32
_ORIGINAL_AT = -80
"""Where libstdc++ keeps the object's address, counted from the header that `rethrow_exception` makes."""
_MESSAGE_AT = 8
"""In `c10::Error` and in `std::runtime_error` alike, the text's address follows that of the vtable."""


class LastWords:
    """The texts that the frames of one stopped thread refer to."""

    def __init__(self, memory: Memory, mappings: Sequence[Mapping], stack_pointer: int) -> None:
        """Collect the addresses on a thread's stack that point to plain memory. Raises Unreadable."""
        self._memory, self._mappings = memory, mappings
        stack = mapping_at(mappings, stack_pointer)
        if stack is None:
            raise Unreadable("the stack pointer is in no mapping")
        start = stack_pointer - stack_pointer % 8
        frames = memory.read(start, min(stack.end - start, _MAX_STACK_BYTES))
        words = dict.fromkeys(word for (word,) in struct.iter_unpack("Q", frames))
        self._addresses = [word for word in words if self._is_plain_memory(word)]

    def uncaught_exception(self) -> str | None:
        """Return the first line of the message of the exception that is ending the thread."""
        for address in self._addresses:
            with contextlib.suppress(Unreadable):
                kind = self._memory.word(address)
                if kind == _THROWN:
                    exception = address + _HEADER_SIZE
                elif kind == _RETHROWN:
                    exception = self._memory.word(address + _ORIGINAL_AT)
                else:
                    continue
                if message := self._line_at(self._memory.word(exception + _MESSAGE_AT)):
                    return message
        return None

    def lines(self) -> Iterator[str]:
        """Yield the first line of each text, innermost frame first. A fatal log message is among them."""
        for address in self._addresses:
            with contextlib.suppress(Unreadable):
                if line := self._line_at(address):
                    yield line

    def _is_plain_memory(self, address: int) -> bool:
        """Say whether the address is in the heap or a stack. Reading a device or a file could block."""
        mapping = mapping_at(self._mappings, address)
        return mapping is not None and not mapping.inode and mapping.permissions.startswith("rw")

    def _line_at(self, address: int) -> str | None:
        mapping = mapping_at(self._mappings, address)
        if mapping is None or not self._is_plain_memory(address):
            return None
        data = self._memory.read(address, min(mapping.end - address, _MAX_TEXT))
        line = data.partition(b"\0")[0].partition(b"\n")[0].decode(errors="replace")
        return line if line.isascii() and line.isprintable() else None
