"""What the commands' parsers have in common: the options, and the user's command with its environment."""

from __future__ import annotations

import argparse
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import commands as command_packages
from .. import options
from ..boot import sitecustomize
from ..report import exclusion_lists
from ..report.console import say
from ..report.redaction import printable
from ..system.platforms import IS_LINUX

_BOOT_FOLDER = os.path.dirname(os.path.abspath(sitecustomize.__file__))
_CALLABLE = re.compile(r".+:[A-Za-z_][\w.]*")


def add_command(
    commands: Any,
    name: str,
    execute: Callable[[argparse.ArgumentParser, argparse.Namespace], int],
    **texts: str,
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **texts
    )
    parser.set_defaults(execute=functools.partial(execute, parser))
    return parser


def add_options(
    parser: argparse.ArgumentParser, names: Iterable[str], helps: Mapping[str, str] | None = None
) -> None:
    for option in map(options.OPTIONS.__getitem__, names):
        text = (helps or {}).get(option.name, option.help)
        if option.is_repeatable:
            parser.add_argument(option.flag, action="append", metavar=option.metavar, help=text)
        elif option.metavar:
            parser.add_argument(option.flag, metavar=option.metavar, help=text)
        else:
            parser.add_argument(option.flag, action="store_const", const="1", help=text)


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def command(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, or_callable: bool = False
) -> list[str]:
    words = [word for word in (*(arguments.module or ()), *arguments.command) if word != "--"]
    if not words:
        parser.error(f"give a script, {'MODULE:CALLABLE, ' * or_callable}-m MODULE, or -- COMMAND")
    start = start_of_the_last(len(words))
    rest = sys.argv[start:]
    if arguments.module is not None:
        return [sys.executable, "-m", *words[:1], *rest[1:]]
    if sys.argv[start - 1] == "--":
        return [sys.executable, *rest] if rest[0].endswith(".py") and not shutil.which(rest[0]) else rest
    if or_callable and is_a_callable(rest[0]):
        from ..commands.inject import target

        return [sys.executable, "-m", target.__name__, *rest]
    if not os.path.exists(rest[0]):
        hint = f"; to run a command, use: {parser.prog} -- {rest[0]} ..." if shutil.which(rest[0]) else ""
        parser.error(printable(f"no such script: {rest[0]}{hint}"))
    return [sys.executable, *rest]


def start_of_the_last(count: int) -> int:
    """Return where argv's last words begin. A `--` does not count: argparse drops it in some Pythons."""
    return [position for position, word in enumerate(sys.argv) if word != "--"][-count]


def is_a_callable(word: str) -> bool:
    return bool(_CALLABLE.fullmatch(word)) and not os.path.exists(word)


def as_typed(words: list[str]) -> list[str]:
    """Return what follows the options of `run`, `scan` or `replay`, for this result of `command`."""
    if words[0] != sys.executable or len(words) < 2 or (words[1].startswith("-") and words[1] != "-m"):
        return ["--", *words]
    is_our_stand_in = words[1] == "-m" and words[2].startswith(command_packages.__name__)
    return words[3:] if is_our_stand_in else words[1:]


def environment(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> dict[str, str]:
    variables = dict(os.environ)
    try:
        for name, option in options.OPTIONS.items():
            if option.in_shell and (text := getattr(arguments, name, None)) is not None:
                value = option.check(text, option.flag)
                variables[option.variable] = os.pathsep.join(value) if option.is_repeatable else text
            elif option.in_shell and (text := variables.get(option.variable, "").strip()):
                option.check(text, option.variable)
        if text := variables.get((exclude := options.OPTIONS["exclude"]).variable, "").strip():
            variables[exclude.variable] = os.pathsep.join(paths := exclude.parse(text))
            exclusion_lists.read(paths)  # so that a bad list fails now, not when the job first iterates
    except ValueError as error:
        parser.error(printable(str(error)))
    for warning in options.misspelt_variables(variables):
        say(warning)
    # Fixed now, so that a job that changes its working directory still reports here.
    if folder := report_folder(variables):
        variables[options.OPTIONS["report_dir"].variable] = os.path.abspath(folder)
    if not options.switched_on(options.DISABLE_VARIABLE):
        others = variables.get("PYTHONPATH")
        variables["PYTHONPATH"] = _BOOT_FOLDER + os.pathsep + others if others else _BOOT_FOLDER
    return variables


def report_folder(variables: Mapping[str, str]) -> str | None:
    option = options.OPTIONS["report_dir"]
    return option.parse(variables.get(option.variable, "").strip() or options.Options.report_dir) or None


def require_linux(parser: argparse.ArgumentParser) -> None:
    if not IS_LINUX:
        parser.exit(2, f"{parser.prog} needs Linux\n")


def require_engine(parser: argparse.ArgumentParser) -> None:
    if options.switched_on(options.DISABLE_VARIABLE):
        parser.error(f"this command needs the engine, which {options.DISABLE_VARIABLE} has switched off")


def cannot_run(parser: argparse.ArgumentParser, words: list[str], error: OSError) -> int:
    """Say that the user's command cannot be run, and return a shell's exit status for that."""
    print(printable(f"{parser.prog}: cannot run {words[0]}: {error.strerror}"), file=sys.stderr)
    return 127 if isinstance(error, FileNotFoundError) else 126


def add_loader_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--loader",
        metavar="WHICH",
        help="a loader's number (from 1, as built), its dataset's class, its FILE:LINE, or the name of its "
        "variable or function; the job runs until it exists",
    )


def step_over_bad_samples(variables: dict[str, str]) -> None:
    """Have the job skip bad samples on its way to the loader that is wanted, unless the user has chosen."""
    variables.setdefault(options.OPTIONS["on_bad_sample"].variable, "skip")
