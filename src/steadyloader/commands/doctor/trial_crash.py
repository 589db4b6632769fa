"""Crash a child on purpose, and see which layers of evidence can be read from it."""

from __future__ import annotations

import contextlib
import os
import resource
import subprocess
import sys
import time

from ...forensics import autopsy, crashes
from ...forensics.crash_log import CrashPipe
from ...forensics.parking import crashed_thread
from ...system import lifeline, memory, proc

_SECONDS = 10
_CLUE = "a path in a local variable"
_SCRIPT = f"""
import ctypes
from {__name__} import arm

def load(path):
    ctypes.string_at(8)

arm()
load({_CLUE!r})
"""


def arm() -> None:
    """Prepare the child to crash. Its input is its lifeline, and its output is its crash log."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    lifeline.hold(0)
    crashes.arm(1, reader_pid=os.getppid(), is_worker=False)


def layers() -> dict[str, str | None]:
    """Crash a child, and return why each layer of evidence is missing; or None for one that works."""
    read_end, write_end = os.pipe()
    with contextlib.closing(CrashPipe(read_end)) as log, open(write_end, "wb") as output:
        command = [sys.executable, "-c", _SCRIPT]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output) as child:
            try:
                thread = _wait_until_parked(child, log)
                log.read()
                found = autopsy.without_process(log.stack())
                if child.poll() is None:
                    found = autopsy.examine(child.pid, thread, log.stack(), log.announced_signal())
            finally:
                child.kill()

    def why_not(layer: str, works: object) -> str | None:
        reasons = [text.partition(": ")[2] for text in found.facts.get("missing", []) if layer in text]
        return None if works else next(iter(reasons), "it was not found in the crashed child")

    shown = [
        variable.text
        for frame in found.facts.get("python_stack", [])
        for variable in frame.get("locals", {}).values()
    ]
    return {
        "Python stack": why_not("Python stack", any(frame.function == "load" for frame in found.stack)),
        "native stack": why_not("native stack", found.facts.get("native_stack")),
        "fault address": why_not("native stack", "fault_address" in found.facts),
        "local variables": why_not("local variables", _CLUE in shown),
        "deadlocks": None if thread and thread.syscall else "/proc does not show what a thread waits for",
        "out-of-memory kills": "their count cannot be read" if memory.oom_kills() is None else None,
    }


def _wait_until_parked(child: subprocess.Popen[bytes], log: CrashPipe) -> proc.Thread | None:
    deadline = time.monotonic() + _SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
        log.read()
        if log.shows_a_crash:
            time.sleep(0.05)  # for the rest of the dump
            if thread := crashed_thread(child.pid, proc.threads(child.pid), announced=True):
                return thread
    return None
