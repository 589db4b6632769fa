"""What the command itself says, apart from the job."""

from __future__ import annotations

import functools
import os
import sys
from typing import TextIO

from ..report.console import say
from ..report.text import loader_line
from .mailbox import Mailbox


def own_output(shared: bool) -> TextIO:
    """Return a copy of standard output, which the launcher lets go of.

    Unless `shared`, the job's own output goes to standard error.
    """
    sys.stdout.flush()
    output = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")  # noqa: SIM115
    if not shared:
        os.dup2(2, 1)
    return output


@functools.cache
def say_job_runs_on() -> None:
    say("the job runs on, and trains, until it has built the loader that is wanted")


def never_reached(mailbox: Mailbox, status: int) -> str:
    """Say why the work did not begin, given how the job ended."""
    ending = f"the job ended (status {status if status >= 0 else 128 - status})"
    loaders = [loader for news in mailbox.read("seen") for loader in news["loaders"]]
    seen = {f"{loader_line(loader)}, in {' and '.join(loader['built_in'])}": None for loader in loaders}
    if not seen:
        return f"{ending} before it iterated any DataLoader"
    return f"{ending} without such a loader; it had {'; '.join(seen)}. Pick one with --loader"
