"""`steadyloader doctor`: this machine's hazards."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from ..report.decoding import as_text
from ..report.redaction import printable
from .common import add_command

_EXAMPLES = """\
examples:
  steadyloader doctor
  steadyloader doctor --json > good.json      on the machine where it works
  steadyloader doctor --compare good.json     on the other
"""


def add_to(commands: Any) -> None:
    parser = add_command(
        commands,
        "doctor",
        _execute,
        help="list this machine's hazards, each with its fix",
        description="List this machine's hazards, and test which evidence of a crash can be read here.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--json", action="store_true", help="print the facts and checks as JSON")
    parser.add_argument(
        "--compare", metavar="OTHER.json", help="list what differs from another machine's --json output"
    )


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from ..commands.doctor import comparison, facts, hazards, text

    other = None
    if arguments.compare is not None:
        try:
            source = sys.stdin.fileno() if arguments.compare == "-" else arguments.compare
            with as_text(open(source, "rb")) as file:
                other = comparison.read_other(file.read())
        except (OSError, ValueError) as error:
            parser.error(
                printable(f"cannot compare with {arguments.compare}: {getattr(error, 'strerror', error)}")
            )
    here = facts.gather()
    checks = hazards.checks(here)
    record = {"format": comparison.FORMAT, "kind": comparison.KIND, **here}
    record["checks"] = [check._asdict() for check in checks]
    if other is None:
        print(json.dumps(record, indent=1) if arguments.json else text.table(checks))
        return 0
    differences = comparison.differences(here, other)
    record["differences"] = [difference._asdict() for difference in differences]
    print(json.dumps(record, indent=1) if arguments.json else text.comparison(differences, arguments.compare))
    return 0
