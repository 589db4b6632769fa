"""The reading end of the pipe or file to which another process's faulthandler writes."""

from __future__ import annotations

import abc
import io
import mmap
import os
import signal

from ..system.shared_file import SharedFile
from . import stacks
from .evidence import Frame

_BANNER = b"Fatal Python error: "
_MAX_SIZE = 1 << 20
_WINDOWS_BANNER = b"Windows fatal exception: "
_SIGNALS = {b"Segm": "SIGSEGV", b"Bus ": "SIGBUS", b"Floa": "SIGFPE", b"Ille": "SIGILL"}


class CrashLog(abc.ABC):
    """What one process has written about its crashes so far."""

    def __init__(self) -> None:
        self.text = bytearray()

    @abc.abstractmethod
    def read(self) -> bool:
        """Take in what has come. Returns whether more may."""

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
        return signal.Signals[_SIGNALS.get(bytes(self._dumps()[dump][:4]), "SIGABRT")]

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


class CrashPipe(CrashLog):
    """A crash log that can be polled. It owns the descriptor."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        os.set_blocking(fd, False)
        self._pipe = io.FileIO(fd, "r")

    def fileno(self) -> int:
        return self._pipe.fileno()

    def read(self) -> bool:
        if self._pipe.closed:
            return False
        while chunk := self._pipe.read(1 << 16):
            self.text += chunk[: _MAX_SIZE - len(self.text)]
        return chunk is None

    def close(self) -> None:
        self._pipe.close()


class CrashFile(CrashLog):
    """A crash log for any system. On Windows it also gets the exceptions that a library has handled."""

    def __init__(self, file: SharedFile) -> None:
        super().__init__()
        self._file = file.file

    def read(self) -> bool:
        """Take in the end of the file, from the last of Windows's exceptions on."""
        if self._file.closed:
            return False
        if size := os.fstat(self._file.fileno()).st_size:
            # A mapping leaves the offset alone, which the writer may share.
            with mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ) as content:
                start = max(content.rfind(_WINDOWS_BANNER), size - _MAX_SIZE, 0)
                self.text = bytearray(content[start:])
        return True

    def stack(self) -> list[Frame]:
        """Return the user's frames at the fatal signal, or else at the last exception."""
        return stacks.parse_fault_dump(self._dumps()[0].decode(errors="replace"))

    def loading_stack(self) -> list[Frame]:
        """Return the user's frames in the thread that serves the loader, whichever thread has crashed."""
        return stacks.loading_thread_in_dump(self._dumps()[-1].decode(errors="replace"))
