"""The recipes of a trainer's last batches, in memory that its launcher can read after any kind of death.

It is the end of the status file. A slot's header is cleared before its entry is written, and filled in
after that, so a death at any moment leaves only whole entries.
"""

from __future__ import annotations

import itertools
import struct

SLOTS, _SLOT_SIZE = 64, 256 << 10
SIZE = SLOTS * _SLOT_SIZE
_HEADER = struct.Struct("qqq")
"""The entry's serial number, from 1; the number of its owner; and its length."""
LARGEST_ENTRY = _SLOT_SIZE - _HEADER.size
_EMPTY = bytes(_HEADER.size)


class RecipeRing:
    """The last entries of all the loaders of one process."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._serials, self._owners = itertools.count(1), itertools.count(1)
        self._owner_of: dict[int, int] = {}
        """By the offset of each slot that is in use."""

    def new_owner(self) -> int:
        return next(self._owners)

    def put(self, owner: int, entry: bytes) -> None:
        serial, memory = next(self._serials), self._memory
        slot = serial % SLOTS * _SLOT_SIZE
        start = slot + _HEADER.size
        memory[slot:start] = _EMPTY
        memory[start : start + len(entry)] = entry
        self._owner_of[slot] = owner
        _HEADER.pack_into(memory, slot, serial, owner, len(entry))

    def clear(self, owner: int) -> None:
        """Take an owner's entries out."""
        for slot, found in list(self._owner_of.items()):
            if found == owner:
                self._memory[slot : slot + _HEADER.size] = _EMPTY

    def entries(self) -> list[tuple[int, bytes]]:
        """Return each entry with its owner, oldest first."""
        found = []
        for slot in range(0, len(self._memory), _SLOT_SIZE):
            header = serial, owner, length = _HEADER.unpack_from(self._memory, slot)
            entry = self._memory[slot + _HEADER.size :][:length].tobytes()
            if serial and header == _HEADER.unpack_from(self._memory, slot):  # the writer may be alive
                found.append((serial, owner, entry))
        return [(owner, entry) for _, owner, entry in sorted(found)]
