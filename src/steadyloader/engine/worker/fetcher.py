"""What fetching from a map-style dataset and from a stream have in common."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

from ...dataset.refused_fields import find_refused
from ...dataset.shapes import Outline, find_mismatch, outline
from ...forensics.evidence import Caught, Draws, Failure, FailureKind, Stage, WorkerPosition
from ...forensics.exceptions import capture
from ...forensics.pickling import find_unpicklable
from ...system.signal_handlers import suppress_faults
from ...transport.packing import pack
from ..fetch_spec import FetchSpec
from ..protocol import SampleFailure
from .retry import NothingLoads
from .retry_check import Damaged


class Fetcher(abc.ABC):
    """The maker of one kind of dataset's batches, which can say which sample an error was about."""

    samples: Any = None
    """What the collate function was given, until `forget`."""
    failures: tuple[SampleFailure, ...] = ()
    usual_outline: Outline | None = None
    """The outline of a sample that did stack. In a batch of two, it tells which is the odd one."""

    @abc.abstractmethod
    def slot_at(self, position: int) -> int:
        """Return the slot of `samples[position]`."""

    @abc.abstractmethod
    def draws_before(self, slot: int) -> Draws | None:
        """Return what it takes to give `slot` the same random numbers again, after it has raised."""

    def collate(self, spec: FetchSpec, samples: Any) -> Any:
        """Call the collate function, and keep the samples in case it or packing raises."""
        self.samples = samples
        if not spec.auto_collation:
            return spec.collate_fn(samples[0])
        batch = spec.collate_fn(samples.copy() if type(samples) is list else samples)  # it may sort them
        if self.usual_outline is None:
            self.usual_outline = {}
            with suppress_faults():  # the user's objects may raise anything when examined
                self.usual_outline = outline(samples[0])
        return batch

    def forget(self) -> None:
        self.samples = None


def describe_failure(
    error: BaseException, position: WorkerPosition, fetcher: Fetcher | None = None, batch: Any = None
) -> Failure:
    """Describe an exception from loading, while the samples and the batch are still at hand."""
    if isinstance(error, NothingLoads):
        return Failure(FailureKind.NOTHING_LOADS, position.stage, position.slot, error.error, error.others)
    if isinstance(error, Damaged):
        slot = error.slot if error.slot >= 0 else None
        stage = Stage.BATCH if slot is None else Stage.SAMPLE
        return Failure(FailureKind.INTERRUPTED, stage, slot, capture(error.error), parts=(error.reason,))
    caught = capture(error)
    slot = position.slot if position.stage is Stage.SAMPLE else None
    if fetcher is not None and caught.cause is None and isinstance(error, Exception):
        culprit: int | None = None
        facts: dict[str, Any] = {}
        with suppress_faults():  # the user's objects may raise anything when examined
            if position.stage is Stage.PACK:
                culprit, facts = _unpicklable_sample(error, fetcher.samples, batch)
            elif position.stage is Stage.COLLATE:
                culprit, facts = _uncollatable_sample(caught, fetcher)
        if culprit is not None:
            slot = fetcher.slot_at(culprit)
        caught = dataclasses.replace(caught, facts=caught.facts | facts)
    draws = None
    if fetcher is not None and slot is not None:
        draws = fetcher.draws_before(slot)
    return Failure(FailureKind.RAISED, position.stage, slot, caught, draws=draws)


def _uncollatable_sample(caught: Caught, fetcher: Fetcher) -> tuple[int | None, dict[str, Any]]:
    """Find the position of a sample that is None or unlike the others, with the facts for a report."""
    nones = [position for position, sample in enumerate(fetcher.samples) if sample is None]
    if nones and "NoneType" in caught.message:
        return nones[0], {"returned_none": True}
    if odd := find_mismatch(fetcher.samples, caught, fetcher.usual_outline):
        return odd.position, {"mismatch": odd.facts}
    if refused := find_refused(fetcher.samples, caught):
        return None, {"uncollatable": refused}
    return None, {}


def _unpicklable_sample(error: Exception, samples: Any, batch: Any) -> tuple[int | None, dict[str, Any]]:
    """Find the position of the sample that holds what could not be pickled, with the facts for a report."""
    path, culprit = find_unpicklable(batch, "batch", pack, error)
    facts = {"unpicklable": {"path": path, "type": type(culprit).__name__}}
    # By identity: a sample may hold other such objects that the collate function consumes.
    for position, sample in enumerate(samples if isinstance(samples, list) else ()):
        _, found = find_unpicklable(sample, "sample", pack, error)
        if found is culprit:
            return position, facts
    return None, facts
