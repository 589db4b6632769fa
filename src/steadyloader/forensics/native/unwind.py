"""Walk the native stack of a thread that is not running, on x86-64."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...system.proc import Mapping, Unreadable, mapping_at
from ..crashes import FATAL_SIGNALS
from . import cfi, elf
from .cfi import PROGRAM_COUNTER, STACK_POINTER, Registers

MAX_FRAMES = 96

_SIGRETURN = b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05"  # mov rax, 15; syscall
# The kernel's signal frame: a ucontext whose registers come in this order, then the siginfo.
_SAVED_REGISTERS = (8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, STACK_POINTER, PROGRAM_COUNTER)
_REGISTERS_AT, _SIGINFO_AT = 40, 304
_SI_KERNEL = 0x80


class Location(NamedTuple):
    """An address of code, with the mapping that it lies in."""

    mapping: Mapping | None
    address: int
    """The address as the library's file counts it, if there is a mapping."""


class Signal(NamedTuple):
    """What the kernel recorded about a signal, on the stack of its handler."""

    number: int
    fault_address: int | None
    sender: int | None
    stack_pointer: int


@dataclass
class Stack:
    """A thread's native frames, innermost first."""

    frames: list[Location] = field(default_factory=list)
    """The frames, innermost first. They start at the fault, if there is a fatal signal."""
    signal: Signal | None = None
    cut_short: str | None = None


def unwind(read: elf.Read, mappings: Sequence[Mapping], stack_pointer: int, program_counter: int) -> Stack:
    stack = Stack()
    registers: Registers | None = {STACK_POINTER: stack_pointer, PROGRAM_COUNTER: program_counter}
    interrupted = True  # else the counter is a return address, one past the call
    try:
        for _ in range(2 * MAX_FRAMES):
            if registers is None or len(stack.frames) >= MAX_FRAMES:
                break
            pc, sp = registers[PROGRAM_COUNTER], registers.get(STACK_POINTER, 0)
            mapping = mapping_at(mappings, pc)
            if mapping is None or "x" not in mapping.permissions:
                if not interrupted:
                    raise Unreadable("the stack is damaged")
                # A call through a bad pointer: the return address is still on top.
                stack.frames.append(Location(None, pc))
                registers |= {PROGRAM_COUNTER: int.from_bytes(read(sp, 8), "little"), STACK_POINTER: sp + 8}
                interrupted = False
            elif pc + len(_SIGRETURN) <= mapping.end and read(pc, len(_SIGRETURN)) == _SIGRETURN:
                registers, interrupted = _leave_handler(read, sp, stack), True
            else:
                registers, interrupted = (
                    _leave_function(read, mappings, mapping, pc - (not interrupted), registers, stack),
                    False,
                )
    except Unreadable as error:
        stack.cut_short = str(error)
    return stack


def _leave_handler(read: elf.Read, context: int, stack: Stack) -> Registers:
    saved = struct.unpack("<17Q", read(context + _REGISTERS_AT, 17 * 8))
    registers = dict(zip(_SAVED_REGISTERS, saved, strict=True))
    number, code, detail = struct.unpack("<i4xi4xQ", read(context + _SIGINFO_AT, 24))
    if (
        number in FATAL_SIGNALS
    ):  # handlers pass a signal on by raising it again, so the outermost is the original
        address = detail if 0 < code < _SI_KERNEL else None
        sender = detail & 0xFFFFFFFF if code <= 0 else None
        stack.signal = Signal(number, address, sender, registers[STACK_POINTER])
        stack.frames.clear()
    return registers


def _leave_function(
    read: elf.Read, mappings: Sequence[Mapping], mapping: Mapping, pc: int, registers: Registers, stack: Stack
) -> Registers | None:
    starts = [m.start for m in mappings if m.path == mapping.path and not m.offset and m.start <= pc]
    try:
        image = elf.image_at(read, starts[-1] if starts and mapping.path else mapping.start)
    except Unreadable:  # generated code, or a damaged library: it still gets its frame
        stack.frames.append(Location(mapping, pc - mapping.start + mapping.offset))
        raise
    stack.frames.append(Location(mapping, pc - image.bias))
    return cfi.caller_of(read, elf.frame_entry(read, image, pc), pc, registers)
