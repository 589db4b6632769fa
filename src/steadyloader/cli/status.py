"""`steadyloader status`: show what a running job's loaders are doing now."""

from __future__ import annotations

import argparse
import json
import shutil
import signal
import sys
import time
from typing import Any

from ..report.redaction import printable
from .common import add_command, require_linux

_SECONDS_BETWEEN_READINGS = 2
_CLEAR = "\x1b[H\x1b[J"
_EXAMPLES = """\
examples:
  steadyloader status
  steadyloader status --watch 4711
  steadyloader status --json

The exit status is 1 if PID is not such a job, and otherwise 0.
"""


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "status",
        _execute,
        help="show what a running job's loaders are doing now",
        description="Show each loader's epoch, rate and waiting, and each worker's sample and line. "
        "The job is not disturbed.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "pid",
        nargs="?",
        type=int,
        metavar="PID",
        help="a launcher or a trainer (default: all your jobs here)",
    )
    parser.add_argument("--watch", action="store_true", help="refresh every 2 seconds, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one line a reading")


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    require_linux(parser)
    from ..commands.status.reading import NotAJob

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    readings = 0
    try:
        while True:
            _show(arguments)
            if not arguments.watch:
                return 0
            readings += 1
            time.sleep(_SECONDS_BETWEEN_READINGS)
    except NotAJob as error:
        print(printable(f"{parser.prog}: {'the job has ended' if readings else error}"), file=sys.stderr)
        return int(not readings)
    except KeyboardInterrupt:
        return 0


def _show(arguments: argparse.Namespace) -> None:
    from ..commands.status import reading, text

    status = reading.read(reading.find_trainers(arguments.pid))
    if arguments.json:
        print(json.dumps(status), flush=True)
        return
    nothing = "No job of yours here is" if arguments.pid is None else "That job is not"
    shown = text.render(status) or f"{nothing} using a loader of steadyloader's just now."
    if arguments.watch and sys.stdout.isatty():
        (width, height), lines = shutil.get_terminal_size(), shown.split("\n")
        hidden = [f"... {len(lines) - height + 2} more lines"] * (len(lines) >= height)
        shown = _CLEAR + "\n".join(line[:width] for line in lines[: height - 1 - len(hidden)] + hidden)
    elif arguments.watch:
        shown += "\n"
    print(shown, flush=True)
