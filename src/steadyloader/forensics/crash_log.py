"""The reading end of the pipe to which another process's faulthandler writes."""

from __future__ import annotations

import io
import os
import signal

from . import stacks
from .evidence import Frame

_BANNER = b"Fatal Python error: "
_MAX_SIZE = 1 << 20
_SIGNALS = {b"Segm": signal.SIGSEGV, b"Bus ": signal.SIGBUS, b"Floa": signal.SIGFPE, b"Ille": signal.SIGILL}


class CrashLog:
    """What one process has written about its crashes so far. It owns the descriptor."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._pipe = io.FileIO(fd, "r")
        self.text = bytearray()

    def fileno(self) -> int:
        return self._pipe.fileno()

    def read(self) -> bool:
        """Take in what has come. Returns whether more may."""
        if self._pipe.closed:
            return False
        while chunk := self._pipe.read(1 << 16):
            self.text += chunk[: _MAX_SIZE - len(self.text)]
        return chunk is None

    def close(self) -> None:
        self._pipe.close()

    @property
    def shows_a_crash(self) -> bool:
        return _BANNER in self.text

    def _dumps(self) -> list[bytearray]:
        """Return one dump for each crash. Other threads, and children in a fork handler, write here too."""
        return self.text.split(_BANNER)[1:] or [self.text]

    def announced_signal(self, dump: int = 0) -> int:
        """Return the signal that a dump names, or else SIGABRT.

        Python's own fatal errors switch faulthandler off, and then abort.
        """
        return _SIGNALS.get(bytes(self._dumps()[dump][:4]), signal.SIGABRT)

    def stack(self) -> list[Frame]:
        """Return the user's frames in the thread that crashed first."""
        return stacks.parse_fault_dump(self.text.decode(errors="replace"))

    def undisputed_stack(self) -> list[Frame]:
        """Return the user's frames in the crashed thread.

        There are none if several dumps differ, since no dump says whose it is.
        """
        first, *others = (stacks.parse_fault_dump(dump.decode(errors="replace")) for dump in self._dumps())
        return first if all(other == first for other in others) else []

    def main_threads_stack(self) -> list[Frame]:
        """Return where the main thread was at the last crash."""
        return stacks.main_thread_in_dump(self._dumps()[-1].decode(errors="replace"))

    def is_in_loader(self) -> bool:
        """Whether the last crash was inside a DataLoader."""
        return stacks.dump_is_in_loader(self._dumps()[-1].decode(errors="replace"))
