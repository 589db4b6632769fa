"""`steadyloader scan`: list every bad sample before training."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from typing import Any

from ..report import job_command
from . import common
from .common import add_command

_MAX_SAMPLES = 1_000_000
_EXAMPLES = """\
examples:
  steadyloader scan train.py --data /data/images
  steadyloader scan --loader val --json train.py > scan.json
  steadyloader scan my_project.data:make_dataset
  steadyloader scan -- torchrun --nproc-per-node 4 train.py

The exit status is 0 if every sample was read and none is bad, 130 after Ctrl-C, and otherwise 1.
"""


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "scan",
        _execute,
        help="list every bad sample before training",
        description="Run a script up to its first iteration, read every sample of its loaders, and exit.",
        usage="steadyloader scan [OPTIONS] (SCRIPT | MODULE:CALLABLE | -m MODULE | -- COMMAND) [ARGS ...]",
        epilog=_EXAMPLES,
    )
    common.add_loader_choice(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--workers", type=_count, metavar="N", help="how many (default: the loader's own, or one a core)"
    )
    parser.add_argument(
        "--max-samples",
        type=_count,
        default=_MAX_SAMPLES,
        metavar="N",
        help=f"where to give up on a stream or sampler with no known end (default: {_MAX_SAMPLES:,})",
    )
    timeout = "count a sample as hung when it takes longer than this (default: 30)"
    names = ("sample_timeout", "max_worker_memory", "clean_start", "report_dir", "show_locals")
    common.add_options(parser, names, {"sample_timeout": timeout})
    common.add_target(parser)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    common.require_engine(parser)
    from ..commands.mailbox import new_mailbox
    from ..commands.next_step import how_to_exclude
    from ..commands.output import own_output
    from ..commands.scan.launcher import ScanLauncher
    from ..commands.scan.result import has_faults
    from ..commands.scan.text import render

    command = common.command(parser, arguments, or_callable=True)
    environment = common.environment(parser, arguments)
    typed = common.as_typed(command)
    environment |= job_command.as_variable(typed)
    common.step_over_bad_samples(environment)
    request = {name: getattr(arguments, name) for name in ("loader", "workers", "max_samples")}
    with own_output(shared=False) as output, new_mailbox(environment, command="scan", **request) as mailbox:
        try:
            result, interrupted = ScanLauncher(common.report_folder(environment), mailbox).result(
                command, environment
            )
        except OSError as error:
            return common.cannot_run(parser, command, error)
        print(json.dumps(result) if arguments.json else render(result), file=output)
        entries = [entry for each in result["loaders"] for entry in (*each["bad_samples"], *each["unusual"])]
        samples = [entry["sample"] for entry in entries]
        if line := how_to_exclude(samples, result, common.report_folder(environment), typed):
            print(line, file=sys.stderr if arguments.json else output)
    if interrupted:
        return 128 + signal.SIGINT
    return int(not result["complete"] or any(map(has_faults, result["loaders"])))
