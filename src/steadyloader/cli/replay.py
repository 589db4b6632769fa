"""`steadyloader replay`: make past batches again, or load one sample for a debugger."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from typing import Any

from .. import options
from ..report.console import say
from ..report.incident import Incident
from ..report.redaction import printable, printable_lines
from . import common
from .common import add_command

_HANG_SECONDS = 30
_MOST_BATCHES = 256
_EXAMPLES = """\
examples:
  steadyloader replay steadyloader-reports train.py --data /data/images
  steadyloader replay --batch 4200-4203 --html batches.html steadyloader-reports train.py
  steadyloader replay --sample 137 --pdb train.py
  steadyloader replay steadyloader-reports -- gdb --args python train.py

The exit status is 0 if the sample or the batches load, 1 if any fails, and 2 if it could not be tried.
"""


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "replay",
        _execute,
        help="make past batches again and find their unusual samples, or load just one sample",
        description="Run a script up to its loader, and there make the batches of a failed step or of a "
        "record again, or load one sample.",
        usage="steadyloader replay [OPTIONS] [REPORTS] (SCRIPT | MODULE:CALLABLE | -m MODULE | -- COMMAND) "
        "[ARGS ...]",
        epilog=_EXAMPLES,
    )
    _add_options(parser)
    common.add_target(parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch", type=_numbers, metavar="N[-M]", help="which (default: those of the failed step)"
    )
    parser.add_argument("--rank", type=int, metavar="N", help="only that rank's batches")
    parser.add_argument(
        "--save", metavar="FILE", help="write the batch, or a list of several, for torch.load"
    )
    parser.add_argument("--html", metavar="FILE", help="write a page that shows the batches")
    parser.add_argument("--json", action="store_true", help="print the batches' samples and checks as JSON")
    parser.add_argument(
        "--sample", metavar="INDEX", help="which one (default: the last that raised, or the first left out)"
    )
    common.add_loader_choice(parser)
    parser.add_argument("--pdb", action="store_true", help="stop in pdb at the dataset's first line")
    timeout = (
        f"give a sample up after this long (default: none, or for a hang the report's own or {_HANG_SECONDS})"
    )
    common.add_options(parser, ["sample_timeout"], {"sample_timeout": timeout})


def _numbers(text: str) -> range:
    match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text.strip())
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not numbers:
        raise argparse.ArgumentTypeError(f"must be a batch's number, or a range such as 10-12, not {text!r}")
    if len(numbers) > _MOST_BATCHES:
        raise argparse.ArgumentTypeError(f"may span at most {_MOST_BATCHES} batches")
    return numbers


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    common.require_engine(parser)
    from ..commands.replay import choice, incident_choice
    from ..report.reading import BadReport

    given = _take_reports(parser, arguments)
    command = common.command(parser, arguments, or_callable=True)
    report = given or common.report_folder(os.environ) or str(options.Options.report_dir)
    arguments.report_dir, arguments.record = "false", "false"
    environment = common.environment(parser, arguments)
    common.step_over_bad_samples(environment)

    wants_batches = any(
        (arguments.batch, arguments.save, arguments.html, arguments.json, arguments.rank is not None)
    )
    if wants_batches and (arguments.sample or arguments.pdb):
        parser.error("--batch, --rank, --save, --html and --json are for batches, not for --sample or --pdb")
    for path in filter(None, (arguments.save, arguments.html)):
        if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
            parser.error(
                printable(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
            )
    try:
        if arguments.sample and not given:
            return _replay_sample(
                parser, arguments, incident_choice.unreported(arguments.sample), command, environment
            )
        if not wants_batches:
            incident, others = incident_choice.choose_incident(report, arguments.sample)
            if not incident_choice.has_batches(incident):
                return _replay_sample(parser, arguments, incident, command, environment, others)
            if arguments.pdb:
                parser.error("the report is of a failed step; for --pdb, say which sample with --sample")
        parts = choice.choose_batches(
            report, choice.Wanted(arguments.batch, arguments.loader, arguments.rank)
        )
    except BadReport as error:
        parser.error(printable(str(error)))
    except OSError as error:
        parser.error(printable(f"cannot read {error.filename or report}: {error.strerror}"))
    folder = report if os.path.isdir(report) else os.path.dirname(report) or "."
    return _replay_batches(parser, arguments, parts, command, environment, folder)


def _take_reports(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> str | None:
    """Return the reports' path if one stands before the script, and read the options between the two."""
    if arguments.module is not None or not (count := sum(word != "--" for word in arguments.command)):
        return None
    start = common.start_of_the_last(count)
    words = sys.argv[start:]
    if sys.argv[start - 1] == "--":
        return None
    if words[0].endswith(".py") or common.is_a_callable(words[0]):
        return None
    after = argparse.ArgumentParser(prog=parser.prog, usage=parser.usage, allow_abbrev=False)
    _add_options(after)
    common.add_target(after)
    after.parse_args(words[1:], arguments)
    return words[0]


def _replay_sample(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    incident: Incident,
    command: list[str],
    environment: dict[str, str],
    others: int = 0,
) -> int:
    from ..commands.mailbox import new_mailbox
    from ..commands.output import own_output
    from ..commands.replay.launcher import HANGS, ReplayLauncher

    timeout = options.OPTIONS["sample_timeout"].parse(arguments.sample_timeout)
    if arguments.sample_timeout is None and incident.cause in HANGS and not arguments.pdb:
        recorded = incident.loader.get("sample_timeout")
        timeout = recorded if isinstance(recorded, int | float) and 0 < recorded < 1e6 else _HANG_SECONDS
    more = f" (--sample picks one of the {others:,} others)" if others and not arguments.sample else ""
    say(printable(f"replaying: {incident.summary}{more}"))
    request = {
        "incident": incident.to_dict(),
        "loader": arguments.loader,
        "pdb": arguments.pdb,
        "timeout": timeout,
    }
    with own_output(shared=True) as output, new_mailbox(environment, command="replay", **request) as mailbox:
        try:
            verdict = ReplayLauncher(mailbox, incident).verdict(command, environment)
        except OSError as error:
            return common.cannot_run(parser, command, error)
        print(printable_lines(verdict.text), file=output)
    return verdict.status


def _replay_batches(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    parts: list[dict[str, Any]],
    command: list[str],
    environment: dict[str, str],
    folder: str,
) -> int:
    from ..commands.mailbox import new_mailbox
    from ..commands.next_step import how_to_exclude
    from ..commands.output import own_output
    from ..commands.replay import batches, text
    from ..commands.replay.launcher import FAILED, LOADED, NOT_REPLAYED

    request = {"loader": arguments.loader, "save": bool(arguments.save), "html": bool(arguments.html)}
    with (
        own_output(shared=False) as output,
        new_mailbox(environment, command="replay-batches", **request) as mailbox,
    ):
        try:
            made = batches.replay(mailbox, parts, command, environment)
        except OSError as error:
            return common.cannot_run(parser, command, error)
        except batches.NothingReplayed as reason:
            say(printable(f"Nothing was replayed: {reason}."))
            return NOT_REPLAYED
        result = batches.as_result(made)
        print(json.dumps(result) if arguments.json else text.render(made), file=output, flush=True)
        if line := how_to_exclude(batches.to_exclude(made), result, folder, common.as_typed(command)):
            print(line, file=sys.stderr if arguments.json else output, flush=True)
        are_written = batches.write_files(made, mailbox, arguments.save, arguments.html)
    if any(batch["error"] for batch in made):
        return FAILED
    return LOADED if are_written else NOT_REPLAYED
