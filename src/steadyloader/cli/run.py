"""`steadyloader run`: switch the engine on in every Python that a command starts."""

from __future__ import annotations

import argparse
import os
import signal
from typing import Any, NoReturn

from .. import options
from ..commands.run import portable
from ..report import job_command
from ..system.ntstatus import CONTROL_C_EXIT
from ..system.platforms import IS_LINUX, IS_WINDOWS, signals
from . import common
from .common import add_command

_EXAMPLES = """\
examples:
  steadyloader run train.py --epochs 3
  steadyloader run --on-bad-sample skip -m package.train
  steadyloader run -- torchrun --nproc-per-node 4 train.py
"""


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "run",
        _execute,
        help="run a training script, unchanged, with steadyloader's engine",
        description="Run a script, a module or any command with steadyloader behind every torch DataLoader.",
        usage="steadyloader run [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]",
        epilog=_EXAMPLES,
    )
    common.add_options(parser, [name for name, option in options.OPTIONS.items() if option.in_shell])
    parser.add_argument("--verbose", action="store_true", help="print a line for each loader taken over")
    common.add_target(parser)


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command, environment = common.command(parser, arguments), common.environment(parser, arguments)
    environment |= job_command.as_variable(common.as_typed(command))
    if arguments.verbose:
        environment[options.VERBOSE_VARIABLE] = "1"
    try:
        if IS_WINDOWS:  # which has no exec
            return _as_windows_ends(portable.Launcher(None).run(command, environment))
        if not IS_LINUX or options.switched_on(options.DISABLE_VARIABLE):
            _become(command, environment)
        from ..commands.run.launcher import Launcher, exit_status

        launcher = Launcher(common.report_folder(environment))
        launcher.names_batches = True
        status = launcher.run(command, environment)
    except OSError as error:
        return common.cannot_run(parser, command, error)
    launcher.summarise()
    return exit_status(status)


def _as_windows_ends(status: int) -> int:
    """Return the job's exit code as `sys.exit` takes it there: a signed number of 32 bits."""
    code = CONTROL_C_EXIT if status == -signal.SIGINT else status
    return code - (1 << 32) if code >= 1 << 31 else code


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in signals("SIGPIPE", "SIGXFSZ"):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
