"""The exit codes of processes that crash on Windows."""

from __future__ import annotations

_STATUS_NAMES = {
    0x80000003: "STATUS_BREAKPOINT",
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC0000006: "STATUS_IN_PAGE_ERROR",
    0xC0000008: "STATUS_INVALID_HANDLE",
    0xC0000017: "STATUS_NO_MEMORY",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC000008E: "STATUS_FLOAT_DIVIDE_BY_ZERO",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC0000095: "STATUS_INTEGER_OVERFLOW",
    0xC0000096: "STATUS_PRIVILEGED_INSTRUCTION",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC000012D: "STATUS_COMMITMENT_LIMIT",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC000013A: "STATUS_CONTROL_C_EXIT",
    0xC0000142: "STATUS_DLL_INIT_FAILED",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN",  # also what `abort` gives
    0xE06D7363: "an uncaught C++ exception",
}
CONTROL_C_EXIT, FAIL_FAST = 0xC000013A, 0xC0000409
EXIT_AFTER_A_SIGNAL = 3
"""The exit code of a process in which the C library has raised a signal that has no handler."""


def is_an_exception(exit_code: int) -> bool:
    """Say whether an exit code is the NTSTATUS of an exception.

    `exit(-1)` and its kin give the last few codes, which are no NTSTATUS.
    """
    return exit_code in _STATUS_NAMES or 0xC0000000 <= exit_code < 0xFFFF0000


def exception_name(exit_code: int) -> str:
    """Return the name of an NTSTATUS, or else its number."""
    return _STATUS_NAMES.get(exit_code, f"exception 0x{exit_code:08X}")
