"""Python stacks and locals of another process, through py-spy. It neither stops nor traces it."""

from __future__ import annotations

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from typing import Any, NamedTuple

from .evidence import Frame

_SECONDS = 3


class Unavailable(Exception):
    """py-spy gave no answer, for the reason in the message."""


class Local(NamedTuple):
    """A local variable in another process."""

    name: str
    address: int
    shown: str


class SpiedFrame(NamedTuple):
    """A frame of another process, with its local variables."""

    frame: Frame
    locals: list[Local]


def program() -> str:
    # A virtual environment need not be activated.
    folders = [
        sysconfig.get_path("scripts"),
        os.path.dirname(sys.executable),
        os.path.join(site.getuserbase(), "bin"),
    ]
    if found := shutil.which("py-spy", path=os.pathsep.join([*folders, os.environ.get("PATH", "")])):
        return found
    raise Unavailable("py-spy is not installed")


def _dump(pid: int, *flags: str, seconds: float = _SECONDS) -> Any:
    command = [program(), "dump", "--json", "--pid", str(pid), *flags]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"py-spy did not run ({type(error).__name__})") from None
    try:
        return json.loads(done.stdout)
    except ValueError:
        reason = (done.stderr.decode(errors="replace").strip().splitlines() or ["no output"])[0]
        raise Unavailable(f"py-spy could not read the process ({reason[:100]})") from None


def stacks(
    pid: int, with_locals: bool, seconds: float = _SECONDS
) -> list[tuple[int | None, list[SpiedFrame]]]:
    """Return each thread's id and frames, innermost first."""
    return [
        (
            thread["os_thread_id"],
            [
                SpiedFrame(
                    Frame(frame["filename"], frame["line"], frame["name"].rpartition(".")[2]),
                    [Local(v["name"], v["addr"], v["repr"] or "") for v in frame.get("locals") or ()],
                )
                for frame in thread["frames"]
            ],
        )
        for thread in _dump(pid, "--nonblocking", *["--locals"] * with_locals, seconds=seconds)
    ]


def native_stack(pid: int, thread_id: int) -> list[dict[str, Any]]:
    """Read a native stack through py-spy, on a processor that the unwinder does not know. It needs ptrace."""
    frames = [f for t in _dump(pid, "--native") if t["os_thread_id"] == thread_id for f in t["frames"]]
    native = [{"library": f["module"], "function": f["name"], "address": None} for f in frames if f["module"]]
    # Beneath faulthandler's `raise` lies the fault.
    handler = [position for position, frame in enumerate(native) if "faulthandler" in frame["function"]]
    return native[handler[-1] + 1 :] if handler else native
