"""Windows's own calls. Every system can import this, and only Windows can make them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

_NO_ERROR_DIALOGS = 0x0001 | 0x0002  # SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX
_EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation
_KILL_ON_JOB_CLOSE, _SILENT_BREAKAWAY_OK = 0x2000, 0x1000
_INFINITE, _EXECUTE_ONLY_ONCE = 0xFFFFFFFF, 8
_FILE_MAP_READ = 4


@functools.cache
def _kernel32() -> Any:
    kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)  # type: ignore[attr-defined]
    kernel32.CreateJobObjectW.restype = kernel32.OpenFileMappingW.restype = ctypes.c_void_p
    return kernel32


def _check(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())  # type: ignore[attr-defined]
    return result


class _JobLimits(ctypes.Structure):
    """C's `JOBOBJECT_EXTENDED_LIMIT_INFORMATION`, on 64 bits."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("rest", ctypes.c_byte * 124))


class JobObject:
    """A set of processes that Windows ends when this object is closed, or when its owner dies."""

    def __init__(self, process_handle: int) -> None:
        """Put that process in a new job object, but not those that it starts. Raises OSError."""
        kernel32 = _kernel32()
        handle = ctypes.c_void_p(_check(kernel32.CreateJobObjectW(None, None)))
        self._handle: ctypes.c_void_p | None = handle
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
        try:
            size = ctypes.sizeof(limits)
            _check(kernel32.SetInformationJobObject(handle, _EXTENDED_LIMITS, ctypes.byref(limits), size))
            _check(kernel32.AssignProcessToJobObject(handle, ctypes.c_void_p(process_handle)))
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            _kernel32().CloseHandle(handle)


@contextlib.contextmanager
def existing_mapping(name: str) -> Iterator[None]:
    """Keep a named mapping in existence within this block. Raises OSError if there is none."""
    handle = _check(_kernel32().OpenFileMappingW(_FILE_MAP_READ, False, name))
    try:
        yield
    finally:
        _kernel32().CloseHandle(ctypes.c_void_p(handle))


def crash_without_a_dialog() -> None:
    """Let this process end at a crash. Otherwise Windows keeps it until someone has closed a dialog."""
    kernel32 = _kernel32()
    kernel32.SetErrorMode(kernel32.GetErrorMode() | _NO_ERROR_DIALOGS)


def abort_when_signalled(handle: int) -> None:
    """Have a thread of Windows's own call `abort` once that object is signalled. It needs no GIL."""
    with contextlib.suppress(OSError):
        abort = ctypes.cast(ctypes.CDLL("ucrtbase").abort, ctypes.c_void_p)
        wait, forever = ctypes.byref(ctypes.c_void_p()), ctypes.c_ulong(_INFINITE)
        _kernel32().RegisterWaitForSingleObject(
            wait, ctypes.c_void_p(handle), abort, None, forever, _EXECUTE_ONLY_ONCE
        )
