"""DWARF call-frame information: from one frame's registers to its caller's, on x86-64."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from ...system.proc import Unreadable
from .elf import Read

Registers = dict[int, int]
"""The registers' values, by DWARF number. One that is not known is absent."""
STACK_POINTER, PROGRAM_COUNTER = 7, 16

_WORD = (1 << 64) - 1
_MAX_ENTRY = 1 << 20
_POINTER_SIZES = {0x0: 8, 0x2: 2, 0x3: 4, 0x4: 8, 0xA: 2, 0xB: 4, 0xC: 8}
_BINARY: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_,
    0x1C: operator.sub,
    0x1E: operator.mul,
    0x22: operator.add,
    0x24: lambda value, bits: value << (bits & 63),
    0x2A: operator.ge,
}


class _Cursor:
    """A reading position in the bytes of an unwind table."""

    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, 0

    def __bool__(self) -> bool:
        return self.position < len(self._data)

    def take(self, size: int) -> bytes:
        if self.position + size > len(self._data):
            raise Unreadable("an unwind entry is cut short")
        self.position += size
        return self._data[self.position - size : self.position]

    def rest(self) -> bytes:
        return self.take(len(self._data) - self.position)

    def fixed(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def leb(self, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.fixed(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (1 << shift + 7) if signed and byte & 0x40 else value
        raise Unreadable("an endless number")

    def block(self) -> bytes:
        return self.take(self.leb())

    def pointer(self, encoding: int) -> int:
        if encoding & 15 not in _POINTER_SIZES:
            raise Unreadable("an unknown pointer encoding")
        return self.fixed(_POINTER_SIZES[encoding & 15], signed=bool(encoding & 8))


class _Rule(NamedTuple):
    """How to find a register, or the frame's address."""

    kind: str
    register: int = 0
    offset: int = 0
    expression: bytes = b""


_FRAME_ADDRESS = -1


class _Table:
    """The rules for finding a caller's registers, from an entry's instructions up to one address."""

    def __init__(self, location: int, code_factor: int, data_factor: int) -> None:
        self.rules: dict[int, _Rule] = {}
        self.initial: dict[int, _Rule] = {}
        self._saved: list[dict[int, _Rule]] = []
        self._location, self._code_factor, self._data_factor = location, code_factor, data_factor

    def run(self, program: bytes, pc: int) -> None:
        cursor = _Cursor(program)
        while cursor and self._location <= pc:
            opcode = cursor.fixed(1)
            if opcode >> 6 == 1:
                self._location += (opcode & 63) * self._code_factor
            elif opcode >> 6 == 2:
                self.rules[opcode & 63] = _Rule("saved", offset=cursor.leb() * self._data_factor)
            elif opcode >> 6 == 3:
                self._restore(opcode & 63)
            else:
                self._extended(opcode, cursor)

    def _restore(self, register: int) -> None:
        self.rules[register] = self.initial.get(register, _Rule("register", register))

    def _extended(self, opcode: int, cursor: _Cursor) -> None:
        rules = self.rules
        frame = rules.get(_FRAME_ADDRESS, _Rule("undefined"))
        match opcode:
            case 0x00:  # nop
                pass
            case 0x02 | 0x03 | 0x04:  # advance_loc1, 2, 4
                self._location += cursor.fixed(1 << opcode - 2) * self._code_factor
            case 0x05 | 0x11:  # offset_extended, _sf
                register = cursor.leb()
                rules[register] = _Rule("saved", offset=cursor.leb(opcode == 0x11) * self._data_factor)
            case 0x06:
                self._restore(cursor.leb())
            case 0x07:
                rules[cursor.leb()] = _Rule("undefined")
            case 0x08 | 0x09:  # same_value, register
                register = cursor.leb()
                rules[register] = _Rule("register", cursor.leb() if opcode == 0x09 else register)
            case 0x0A if len(self._saved) < 100:  # remember_state
                self._saved.append(dict(rules))
            case 0x0B if self._saved:
                self.rules = self._saved.pop()
            case 0x0C:  # def_cfa
                rules[_FRAME_ADDRESS] = _Rule("register", cursor.leb(), cursor.leb())
            case 0x0D:
                rules[_FRAME_ADDRESS] = _Rule("register", cursor.leb(), frame.offset)
            case 0x0E:
                rules[_FRAME_ADDRESS] = frame._replace(offset=cursor.leb())
            case 0x0F:
                rules[_FRAME_ADDRESS] = _Rule("computed", expression=cursor.block())
            case 0x10 | 0x16:  # expression, val_expression
                register = cursor.leb()
                rules[register] = _Rule(
                    "computed" if opcode == 0x16 else "saved at", expression=cursor.block()
                )
            case 0x2E:  # GNU_args_size
                cursor.leb()
            case _:
                raise Unreadable(f"unwind instruction {opcode:#x}")


def _entry(read: Read, address: int) -> _Cursor:
    length = int.from_bytes(read(address, 4), "little")
    if length > _MAX_ENTRY:
        raise Unreadable("an oversized unwind entry")
    return _Cursor(read(address + 4, length))


def _rules_at(read: Read, address: int, pc: int) -> dict[int, _Rule]:
    entry = _entry(read, address)
    common = _entry(read, address + 4 - entry.fixed(4))
    common.take(5)  # its id and version
    augmentation = bytes(iter(lambda: common.fixed(1), 0))
    code_factor, data_factor, _return_register = common.leb(), common.leb(signed=True), common.leb()
    encoding = 0
    details = _Cursor(common.block() if augmentation.startswith(b"z") else b"")
    for letter in augmentation.decode("latin-1"):
        if letter == "R":
            encoding = details.fixed(1)
        elif letter == "L":
            details.take(1)
        elif letter == "P":
            details.pointer(details.fixed(1))

    relative_to = address + 4 + entry.position if encoding & 0x70 == 0x10 else 0
    start = relative_to + entry.pointer(encoding)
    if not start <= pc < start + entry.pointer(encoding):
        raise Unreadable("no unwind entry")
    if augmentation.startswith(b"z"):
        entry.block()
    table = _Table(start, code_factor, data_factor)
    table.run(common.rest(), pc)
    table.initial = dict(table.rules)
    table.run(entry.rest(), pc)
    return table.rules


def _evaluate(expression: bytes, stack: list[int], registers: Registers, read: Read) -> int:
    """Evaluate a DWARF expression.

    Only the operations that compilers use for aligned stacks and PLT entries are known.
    """
    cursor = _Cursor(expression)
    while cursor:
        opcode = cursor.fixed(1)
        if 0x30 <= opcode <= 0x4F:  # lit
            value = opcode - 0x30
        elif 0x70 <= opcode <= 0x8F:  # breg
            value = registers[opcode - 0x70] + cursor.leb(signed=True)
        elif 0x08 <= opcode <= 0x0F:  # const
            value = cursor.fixed(1 << (opcode - 8) // 2, signed=bool(opcode & 1))
        elif opcode == 0x06:  # deref
            value = int.from_bytes(read(stack.pop(), 8), "little")
        elif opcode == 0x23:  # plus_uconst
            value = stack.pop() + cursor.leb()
        else:
            right = stack.pop()
            value = _BINARY[opcode](stack.pop(), right)
        stack.append(value & _WORD)
    return stack[-1]


def caller_of(read: Read, entry: int, pc: int, registers: Registers) -> Registers | None:
    """Return the registers of the frame that called this one, or None for the outermost frame."""
    rules = _rules_at(read, entry, pc)
    if rules.get(PROGRAM_COUNTER, _Rule("undefined")).kind == "undefined":
        return None

    def apply(rule: _Rule, frame: list[int]) -> int:
        if rule.kind == "register":
            return (registers[rule.register] + rule.offset) & _WORD
        value = (
            frame[0] + rule.offset
            if rule.kind == "saved"
            else _evaluate(rule.expression, frame, registers, read)
        )
        return value if rule.kind == "computed" else int.from_bytes(read(value & _WORD, 8), "little")

    try:
        frame_address = apply(rules.pop(_FRAME_ADDRESS), [])
    except LookupError:
        raise Unreadable("the frame's address needs a register that is not known") from None
    caller = {number: value for number, value in registers.items() if number not in rules}
    caller[STACK_POINTER] = frame_address
    for number, rule in rules.items():
        try:
            if rule.kind != "undefined":
                caller[number] = apply(rule, [frame_address])
        except (LookupError, Unreadable):
            continue
    if PROGRAM_COUNTER not in caller:
        raise Unreadable("the return address is lost")
    return caller
