"""The record of a traceback from inside the loader. `parsing.py` fills it in, and the rules read it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ...forensics.clues import Clue
from .transcript import A_MESSAGE, Hit, Transcript

_LAST_ERRORS_READ = 3


class Stage(enum.Enum):
    """What the loader was doing when the error came."""

    PIN = "pin", "pinning a batch"
    SEND = "send", "sending a batch"
    RECEIVE = "receive", "receiving a batch"
    WORKER_INIT = "worker-init", "setting the worker up"
    COLLATE = "collate", "collating a batch"
    SAMPLE = "sample", "loading a sample"
    BATCH = "batch", "making a batch"
    SHUTDOWN = "shutdown", "stopping the workers"
    WAIT = "wait", "waiting for a batch"
    SAMPLER = "sampler", "asking the sampler for indices"
    START = "start", "starting an epoch"
    BUILD = "build", "building the loader"
    ITERATE = "iterate", "iterating over the loader"

    def __init__(self, label: str, doing: str) -> None:
        self.label = label
        """Its name in the output of `--json`."""
        self.doing = doing
        """The stage in words that can follow "while"."""


class Traceback(NamedTuple):
    """The part of a traceback that lies inside the loader, between `start` and `end` in the log."""

    log: Transcript
    start: int
    end: int
    stage: Stage
    errors: Sequence[Hit]
    """The chain of exceptions, root first. It is empty if the paste stops before the first."""
    evidence: Sequence[Hit]
    """The lines that a finding quotes: as a rule, a frame that shows the stage, and the last error."""
    in_worker: bool = False
    worker: int | None = None
    """The worker's id, if torch has named it."""
    dataset_frame: Hit | None = None
    """The innermost `__getitem__` of a traceback from the dataset."""

    def find(self, clue: Clue) -> list[Hit]:
        """Return the clue's hits anywhere in this traceback, frames included."""
        return self.log.find(clue, self.start, self.end)

    def says(self, clue: Clue) -> list[Hit]:
        """Return the clue's hits in the errors' messages. The frames' paths and code could hold any word."""
        if not self.errors:
            return self.find(clue)
        hits = []
        for error in self.errors[-_LAST_ERRORS_READ:]:
            hits += self.log.find(clue, error.start, min(error.end + A_MESSAGE, self.end))
        return hits


class Tracebacks(NamedTuple):
    """All that a log's tracebacks show of the loader."""

    in_users_code: list[Traceback]
    """The first and the last from the dataset, the collate function or `worker_init_fn`."""
    fragment: Traceback | None
    """The log's last error, if it looks like the end of such a traceback and no whole one is there."""
    through_loader: Traceback | None
    """A worker's traceback, or else the first that passes through torch's loader, at whatever stage."""
