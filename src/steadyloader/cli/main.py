"""The `steadyloader` program."""

from __future__ import annotations

import argparse
import sys

from .._version import __version__
from ..system import standard_streams
from . import doctor, explain, profile, replay, run, scan, status


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="steadyloader",
        description="A drop-in PyTorch DataLoader that survives its workers and says why they failed.",
    )
    parser.add_argument("--version", action="version", version=f"steadyloader {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, status, profile, scan, replay, explain, doctor):
        command.add_to(commands)
    return parser


def main() -> None:
    standard_streams.fill()  # for good; a job that is started finds them closed, as they were
    arguments = make_parser().parse_args()
    sys.exit(arguments.execute(arguments))
