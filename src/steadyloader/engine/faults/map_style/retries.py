"""Decide whether a batch that met a storage error is taken from the process that met it.

A failed load can leave half of a table or a label scaled once, which loading again does not show. So at first
a new worker makes the batch. Once that has given the same batch, errors from that place are known to be
harmless, and a retry in place is enough. No I/O.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from ....forensics.evidence import Failure, FailureKind, Stage
from ...protocol import Reply, RetriedInPlace
from ...worker.storage_errors import BACK_OFF

_MOST_WORKERS = 16


@dataclass
class HarmlessErrors:
    """The storage errors of one loader after which a retry in place gave what a new worker gave."""

    signatures: set[Hashable] = field(default_factory=set)


class Attempts:
    """The workers that have been given up for one batch, after storage errors."""

    def __init__(self, harmless: HarmlessErrors) -> None:
        self._harmless = harmless.signatures
        self.failures: list[Failure] = []
        self._made: list[Reply] = []
        """The batches that those workers made all the same."""

    @property
    def repeats(self) -> list[Failure]:
        """Return the failures at the same sample as the last."""
        return [failure for failure in self.failures if failure.slot == self.failures[-1].slot]

    @property
    def is_lasting(self) -> bool:
        return len(self.repeats) > len(BACK_OFF)

    @property
    def are_too_many(self) -> bool:
        return len(self.failures) > _MOST_WORKERS

    @property
    def pause(self) -> float:
        """Return the seconds to wait before the next worker."""
        count = len(self.repeats)
        return BACK_OFF[count - 1] if 1 < count <= len(BACK_OFF) else 0

    def accepts(self, reply: Reply) -> bool:
        """Say whether to take a whole batch. One that is refused counts as one more failure."""
        retried = _retried(reply)
        errors = {each.slot: each.error for each in reply.failures if each.error and retried}
        alike = [made for made in self._made if made.fingerprint == reply.fingerprint]
        # An error that each new process meets at the same sample, and then gets over, cannot be avoided.
        if len(alike) < len(BACK_OFF):
            alike = [made for made in alike if errors.keys().isdisjoint(each.slot for each in made.failures)]
        for made in alike:
            if _retried(made) == RetriedInPlace(has_assigned=False):
                self._harmless.update(each.error.signature for each in made.failures if each.error)
        if alike or all(error.signature in self._harmless for error in errors.values()):
            return True
        slot, error = next(iter(errors.items()))
        reasons = ("no two new workers made its batch alike",)
        if slot >= 0:
            self.failures.append(Failure(FailureKind.INTERRUPTED, Stage.SAMPLE, slot, error, parts=reasons))
        else:
            self.failures.append(Failure(FailureKind.INTERRUPTED, Stage.BATCH, None, error, parts=reasons))
        self._made.append(reply)
        return False


def _retried(reply: Reply) -> RetriedInPlace | None:
    return next((notice for notice in reply.notices if type(notice) is RetriedInPlace), None)
