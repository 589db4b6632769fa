"""`steadyloader profile`: find out whether loading is the bottleneck, and where."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
from typing import Any

from .. import options
from ..report import job_command
from ..report.console import say
from ..report.redaction import printable
from . import common
from .common import add_command

_SECONDS = 60
_EXAMPLES = """\
examples:
  steadyloader profile train.py --your-args
  steadyloader profile --seconds 300 --html profile.html train.py
  steadyloader profile --json -- torchrun --nproc-per-node 4 train.py > profile.json

The job really trains, until it ends or the time is up. Ctrl-C prints what has been found.
The exit status is the job's if that fails, 1 if it used no loader, 130 after Ctrl-C, and otherwise 0.
"""


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "profile",
        _execute,
        help="find out whether loading is the bottleneck, and where",
        description="Run a script for a while, and say how long it waits for data, why, and what would help.",
        usage="steadyloader profile [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a page with a timeline, memory and lines")
    parser.add_argument(
        "--seconds",
        type=_duration,
        default=_SECONDS,
        help=f"end the job this long after it first iterates a loader (default: {_SECONDS})",
    )
    common.add_options(parser, [name for name, option in options.OPTIONS.items() if option.in_shell])
    common.add_target(parser)


def _duration(text: str) -> float:
    try:
        return float(options.OPTIONS["max_recovery_time"].check(text, "it"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(printable(str(error))) from None


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    common.require_linux(parser)
    common.require_engine(parser)
    from ..commands.mailbox import new_mailbox
    from ..commands.output import never_reached, own_output
    from ..commands.profile import page, text
    from ..commands.profile.launcher import ProfileLauncher

    command, environment = common.command(parser, arguments), common.environment(parser, arguments)
    environment |= job_command.as_variable(common.as_typed(command))
    environment[options.PROFILER_VARIABLE] = str(os.getpid())
    with contextlib.ExitStack() as stack:
        try:  # now, not after a minute; an earlier page stays until there is a new one
            html = arguments.html and stack.enter_context(open(arguments.html, "a", encoding="utf-8"))
        except OSError as error:
            parser.error(printable(f"cannot write {arguments.html}: {error.strerror}"))
        output = stack.enter_context(own_output(shared=not arguments.json))
        mailbox = stack.enter_context(new_mailbox(environment, command="profile"))
        launcher = ProfileLauncher(common.report_folder(environment), mailbox, arguments.seconds)
        try:
            status = launcher.run(command, environment)
        except OSError as error:
            return common.cannot_run(parser, command, error)
        launcher.summarise()
        profile = launcher.profile()
        if not profile["loaders"]:
            say(printable(never_reached(mailbox, status)))
        if arguments.json or profile["loaders"]:
            print(json.dumps(profile) if arguments.json else text.render(profile), file=output)
        if html and profile["loaders"]:
            html.truncate(0)
            html.write(page.render(profile, launcher.recording))
            say(printable(f"wrote {arguments.html}"))
    if launcher.was_interrupted:
        return 128 + signal.SIGINT
    status = 0 if launcher.has_ended_the_job else status
    return (status if status >= 0 else 128 - status) or int(not profile["loaders"])
