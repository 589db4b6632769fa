"""Whether an epoch of a map-style dataset may go on in a new worker. No I/O.

By default it goes on only if nothing speaks against the new worker's loading the right records.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ....diagnosis import checks
from ....forensics.evidence import Check


class Takeover(NamedTuple):
    """What is known of a new worker when its first reply has come."""

    check: Check
    was_interrupted: bool = False
    """Whether its predecessor was lost in the middle of this batch."""
    is_late: bool = False
    """Whether it has the dataset as the trainer had it in the middle of an epoch."""
    shared_source: object = None
    """A queue, counter, file or connection from which its predecessor may have taken records."""


def doubt_about(takeover: Takeover, begins_differently: Callable[[], bool]) -> str:
    """Return why the worker may not load the right records, or an empty string.

    `begins_differently` is an experiment: whether yet another worker gives other records for this batch.
    """
    check = takeover.check
    if check.outcome == "verified":
        return ""
    has_compared = check != checks.NO_BATCH
    if takeover.shared_source and (has_compared or takeover.was_interrupted):
        return checks.takes_from(takeover.shared_source)
    if takeover.is_late and has_compared:
        return check.doubt or checks.HAS_THE_TRAINERS_DATASET
    # With nothing to compare, the dataset may take its records from a source that cannot be seen.
    if not has_compared and takeover.was_interrupted and begins_differently():
        return checks.OTHER_FIRST_RECORDS
    return check.doubt
