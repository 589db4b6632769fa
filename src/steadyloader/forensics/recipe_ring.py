"""The recipes of a trainer's last batches, in memory that its launcher can read after any kind of death.

It is the end of the status file. A slot holds one marshalled entry between two copies of its serial number.
So it is written at once, and a reader can tell if that has not come to its end.
"""

from __future__ import annotations

import contextlib
import itertools
import marshal
from typing import Any

SLOTS, _SLOT_SIZE = 64, 256 << 10
SIZE = SLOTS * _SLOT_SIZE
MARSHAL_VERSION = 2
"""The launcher may be another Python."""


class RecipeRing:
    """The last entries of all the loaders of one process."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._serials, self._owners = itertools.count(), itertools.count(1)
        self._owner_of = [0] * SLOTS

    def new_owner(self) -> int:
        return next(self._owners)

    def put(self, owner: int, entry: Any) -> bool:
        """Put an entry in the place of the oldest, and return False if it is too large."""
        serial = next(self._serials)
        data = marshal.dumps((serial, owner, entry, serial), MARSHAL_VERSION)
        if len(data) > _SLOT_SIZE:
            return False
        slot = serial % SLOTS
        self._owner_of[slot] = owner
        self._memory[slot * _SLOT_SIZE : slot * _SLOT_SIZE + len(data)] = data
        return True

    def clear(self, owner: int) -> None:
        """Take an owner's entries out."""
        for slot in range(SLOTS) if owner in self._owner_of else ():
            if self._owner_of[slot] == owner:
                self._owner_of[slot] = self._memory[slot * _SLOT_SIZE] = 0

    def entries(self) -> list[tuple[int, Any]]:
        """Return each whole entry with its owner, oldest first."""
        found = {}
        for start in range(0, len(self._memory), _SLOT_SIZE):
            with contextlib.suppress(ValueError, EOFError, TypeError):  # the slot is empty or torn
                serial, owner, entry, last_serial = marshal.loads(self._memory[start : start + _SLOT_SIZE])
                if serial == last_serial:
                    found[serial] = owner, entry
        return [found[serial] for serial in sorted(found)]
