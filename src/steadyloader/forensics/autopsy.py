"""Read a parked process from outside. Each layer may be denied; the rest is kept."""

from __future__ import annotations

import contextlib
import os
import platform
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..system import libc, proc
from ..system.signal_handlers import raise_if_from_a_handler
from . import pyspy, remote_variables, stacks, variables
from .evidence import Frame, bounded
from .native import symbols
from .native.unwind import Signal, unwind

_MAX_NATIVE_FRAMES = 40
_MAX_OPEN_FILES = 10
_NEAR_STACK_POINTER = 64 << 10


@dataclass
class Autopsy:
    """What could be read from a process that has crashed or is stuck."""

    stack: list[Frame]
    facts: dict[str, Any] = field(default_factory=dict)
    signal: Signal | None = None
    cause: str | None = None
    number: int = 0
    """The number of the signal."""
    was_sent: bool = False
    """Whether another process sent the signal."""
    in_loader: bool = False
    """Whether the crashed thread was inside a DataLoader."""

    @contextlib.contextmanager
    def layer(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_if_from_a_handler(error)
            reason = error.strerror if isinstance(error, OSError) else str(error)
            self.facts.setdefault("missing", []).append(f"{name}: {reason or type(error).__name__}")


def examine(
    pid: int, thread: proc.Thread | None, dumped_stack: list[Frame], announced: int, was_hung: bool = False
) -> Autopsy:
    """Read the stacks, the signal and the open files of a parked process.

    `thread` is the one that is parked. `dumped_stack` and `announced` are what faulthandler wrote. A process
    that `was_hung` got its signal from the caller.
    """
    autopsy = Autopsy(dumped_stack, number=announced)
    with autopsy.layer("native stack"):
        _read_native_stack(autopsy, pid, thread)
    with autopsy.layer("local variables"):
        _read_python_stack(autopsy, pid, thread)
    _read_open_files(autopsy, pid)
    if autopsy.signal and not was_hung:
        autopsy.number, sender = autopsy.signal.number, autopsy.signal.sender
        if sender is not None:
            autopsy.was_sent = sender != pid
            autopsy.facts["sender"] = {
                "pid": sender,
                "name": proc.command_name(sender),
                "itself": sender == pid,
            }
    if autopsy.was_sent:
        autopsy.facts.pop("library", None)  # it was merely in the way
    return autopsy


def examine_alive(pid: int) -> Autopsy:
    """Read a living process without stopping or signalling it. A running thread shows no native stack."""
    autopsy = Autopsy([])
    thread = next(iter(proc.threads(pid)), None)
    if thread is None or thread.syscall != ():
        with autopsy.layer("native stack"):
            _read_native_stack(autopsy, pid, thread, parked=False)
    with autopsy.layer("Python stack"):
        _read_python_stack(autopsy, pid, thread)
    _read_open_files(autopsy, pid)
    return autopsy


def without_process(dumped_stack: list[Frame]) -> Autopsy:
    reason = (
        "the process was gone before it could be read"
        if proc.is_available()
        else "/proc does not show enough"
    )
    return Autopsy(dumped_stack, {"missing": [f"native stack and local variables: {reason}"]})


def _read_native_stack(autopsy: Autopsy, pid: int, thread: proc.Thread | None, parked: bool = True) -> None:
    if thread is None or not thread.syscall:
        raise proc.Unreadable("/proc does not show where the worker stopped")
    if platform.machine() == "x86_64":
        mappings = proc.mappings(pid)
        with proc.memory_of(pid) as memory:
            stack = unwind(memory.read, mappings, *thread.syscall[-2:])
        if stack.signal:
            autopsy.signal = stack.signal
            _read_fault(autopsy, stack.signal, mappings)
        elif parked:  # all that was seen is the handler
            raise proc.Unreadable(stack.cut_short or "no signal frame")
        frames = symbols.describe(stack.frames[:_MAX_NATIVE_FRAMES])
        if stack.cut_short and len(frames) < _MAX_NATIVE_FRAMES:
            autopsy.facts["native_stack_cut_short"] = stack.cut_short
    else:
        frames = pyspy.native_stack(pid, thread.id)[:_MAX_NATIVE_FRAMES]
    autopsy.facts["native_stack"] = frames
    if library := symbols.library_to_blame(frames):
        autopsy.facts["library"] = library


def _read_fault(autopsy: Autopsy, fault: Signal, mappings: list[proc.Mapping]) -> None:
    if fault.fault_address is None:
        return
    autopsy.facts["fault_address"] = hex(fault.fault_address)
    mapping = proc.mapping_at(mappings, fault.fault_address)
    if (
        fault.number == signal.SIGSEGV
        and abs(fault.fault_address - fault.stack_pointer) < _NEAR_STACK_POINTER
    ):
        autopsy.facts["stack_overflow"] = True
    if mapping is None or not mapping.path.startswith("/"):
        return
    if fault.number == signal.SIGBUS and mapping.path.startswith(f"/memfd:{libc.MEMORY_FILE_NAME}"):
        autopsy.cause = "host-oom"  # these never shrink, so the kernel has refused to supply a page
        return
    offset = fault.fault_address - mapping.start + mapping.offset
    file: dict[str, Any] = {"path": mapping.path, "offset": offset, "size": None}
    with contextlib.suppress(OSError):
        file["size"] = os.stat(mapping.path).st_size
    autopsy.facts["fault_file"] = file
    if fault.number == signal.SIGBUS:
        truncated = file["size"] is not None and file["size"] <= offset
        no_room = mapping.path.startswith("/dev/shm/") and not truncated
        autopsy.cause = "shm-exhausted" if no_room else "mapped-file-truncated"


def _read_python_stack(autopsy: Autopsy, pid: int, thread: proc.Thread | None) -> None:
    """Add locals to the stack; or if there is none yet, take that thread's or the loading thread's."""
    threads = pyspy.stacks(pid, with_locals=True)
    top = autopsy.stack[0] if autopsy.stack else None
    candidates = [
        *(frames for tid, frames in threads if thread and tid == thread.id and frames),
        *(frames for _, frames in threads if top and any(s.frame == top for s in frames[:3])),
        *(frames for _, frames in threads if stacks.serves_loader(s.frame for s in frames)),
    ]
    spied = next(iter(candidates), [])
    autopsy.in_loader = stacks.serves_loader(s.frame for s in spied)
    if not autopsy.stack:
        autopsy.stack = stacks.user_frames(s.frame for s in spied)
    stack = bounded(autopsy.stack)
    locals_of = {s.frame: s.locals for s in reversed(spied)}
    with contextlib.ExitStack() as resources:
        memory = None
        with contextlib.suppress(OSError):
            memory = resources.enter_context(proc.memory_of(pid))
        shown = {
            position: remote_variables.describe_all(locals_of.get(stack[position], []), memory)
            for position in variables.frames_to_show(stack)
        }
    autopsy.facts["python_stack"] = variables.as_evidence(stack, shown)
    if item := variables.stream_item_in(remote_variables.values_of(frame.locals) for frame in spied[:60]):
        autopsy.facts["item"] = item


def _read_open_files(autopsy: Autopsy, pid: int) -> None:
    """Note the files that the worker opened itself, newest first as far as descriptors tell."""
    inherited = proc.open_files(os.getpid())
    own = [path for fd, path in sorted(proc.open_files(pid).items()) if inherited.get(fd) != path and fd > 2]
    if own:
        autopsy.facts["open_files"] = list(dict.fromkeys(reversed(own)))[:_MAX_OPEN_FILES]
