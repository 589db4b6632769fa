"""In a worker: collate a batch as training would, and send back only what is remarkable about it."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import sys
import time
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from ....dataset.refused_fields import find_refused
from ....dataset.shapes import Outline, find_mismatch, outline
from ....diagnosis.errors import refusal_text
from ....engine.worker.map_fetcher import SampleWatcher
from ....forensics.evidence import Caught
from ....forensics.exceptions import capture
from ....forensics.pickling import find_unpicklable
from ...unusual.comparison import Column
from ...unusual.measures import measure
from .repeats import Marks, marks_of

Forms = dict[str, dict[str, list[int]]]
"""The positions of the samples that have each form at each path."""


class Fault(NamedTuple):
    """A sample, or a whole batch, that loads but cannot be collated or sent."""

    position: int | None
    cause: str
    summary: str
    error: Caught


class Summary(NamedTuple):
    """What a worker sends in place of a batch.

    Positions count the samples that loaded.
    """

    size: int
    forms: Forms
    slowest: tuple[float, int] | None
    columns: list[Column]
    misfit: str | None
    """The path at which the samples did not stack."""
    faults: list[Fault]
    marks: list[Marks]
    """What tells each item of a stream from the others, if the workers' items are compared."""


class _Timed(NamedTuple):
    """A sample with the time that it took to load."""

    seconds: float
    sample: Any


class Inspector(SampleWatcher):
    """A collate function that calls the user's, and returns a `Summary` of the batch."""

    marks_items = False

    def __init__(self, collate_fn: Callable[[Any], Any], batched: bool, is_bare: bool, is_sent: bool) -> None:
        """Wrap the user's collate function.

        `is_sent` says that in training the batch would have to leave a worker.
        """
        self.collate_fn = collate_fn
        self._batched, self._is_bare, self._is_sent = batched, is_bare, is_sent

    def watching(self, load_one: Callable[[Any], Any]) -> Callable[[Any], Any]:
        clock, new = time.perf_counter, tuple.__new__

        def timed(key: Any) -> _Timed:
            began = clock()
            sample = load_one(key)
            return new(_Timed, (clock() - began, sample))

        return timed

    def __call__(self, loaded: Any) -> tuple[Any, ...]:
        """Collate the loaded samples, and return their Summary as a plain tuple."""
        samples, slowest = loaded if self._batched else [loaded], None
        if type(samples) is not list:  # __getitems__ has made a batch of its own kind
            return self._summary([samples], lambda some: self.collate_fn(some[0]), None)
        if samples and type(samples[0]) is _Timed:
            seconds, samples = map(list, zip(*samples, strict=True))
            slowest = (longest := max(seconds)), seconds.index(longest)
        collate = self.collate_fn if self._batched else lambda some: self.collate_fn(some[0])
        return self._summary(samples, collate, slowest)

    def _summary(
        self, samples: list[Any], collate: Callable[[Any], Any], slowest: tuple[float, int] | None
    ) -> tuple[Any, ...]:
        # Another collate function may change the samples, or put up with differences.
        is_torchs = self.collate_fn is default_collate
        forms = None if is_torchs else _forms(samples)
        columns = measure(samples)
        marks = list(map(marks_of, samples)) if self.marks_items else []
        misfit, faults = None, list[Fault]()
        try:
            batch = collate(samples if is_torchs else _copies(samples))
        except Exception as error:
            batch = samples
            if not self._is_bare:
                misfit, faults = self._why_not(samples, collate, capture(error))
        else:
            if forms is None and _have_the_same_keys(samples):
                every = list(range(len(samples)))
                forms = {path: {form: every} for path, form in _outline(samples[0]).items()}
        if self._is_sent and batch is not samples:
            try:
                _try_to_pickle(batch)
            except Exception as error:
                faults += _unpicklable(samples, batch, error)
        return len(samples), forms or _forms(samples), slowest, columns, misfit, faults, marks

    def _why_not(
        self, samples: list[Any], collate: Callable[[Any], Any], error: Caught
    ) -> tuple[str | None, list[Fault]]:
        mismatch = None
        with contextlib.suppress(Exception):  # the user's objects may raise anything when examined
            mismatch = find_mismatch(samples, error, None)
        alone = {0: error} if len(samples) == 1 else _failing_alone(samples, collate)
        if len(alone) == len(samples) > 1 or not any(_alike(error, other) for other in alone.values()):
            alone = {}  # it wants more than one sample, or the first call has changed them
        faults = [
            Fault(position, "bad-sample", f"makes the collate function raise {other.type_name}", other)
            for position, other in alone.items()
        ]
        if not (faults or mismatch) and (refused := find_refused(samples, error)):
            error = dataclasses.replace(error, facts=error.facts | {"uncollatable": refused})
            faults = [Fault(None, "collate-failure", refusal_text(refused), error)]
        if not (faults or mismatch):
            faults = [Fault(None, "collate-failure", f"The collate function raises {error.type_name}", error)]
        return mismatch.facts["path"] if mismatch else None, faults


def _have_the_same_keys(values: list[Any]) -> bool:
    """Say whether samples that torch has collated have the same keys. torch goes by the first one's."""
    first = values[0]
    if isinstance(first, Mapping):
        if len(set(map(len, values))) > 1:
            return False
        places = list(first)
    else:
        places = list(range(min(len(first), 8))) if isinstance(first, list | tuple) else []
    nested = [place for place in places if isinstance(first[place], Mapping | list | tuple)]
    return all(_have_the_same_keys([value[place] for value in values]) for place in nested)


def _copies(samples: list[Any]) -> list[Any]:
    return [sample.copy() if type(sample) in (dict, list) else sample for sample in samples]


def _failing_alone(samples: list[Any], collate: Callable[[Any], Any]) -> dict[int, Caught]:
    failing = {}
    for position, sample in enumerate(samples):
        try:
            collate(_copies([sample]))
        except Exception as error:
            failing[position] = capture(error)
    return failing


def _alike(one: Caught, other: Caught) -> bool:
    return (one.type_name, one.stack[:1]) == (other.type_name, other.stack[:1])


def _outline(sample: Any) -> Outline:
    try:
        return outline(sample, brief=True)
    except Exception:
        return {}


def _forms(samples: list[Any]) -> Forms:
    forms: Forms = {}
    for position, sample in enumerate(samples):
        for path, form in _outline(sample).items():
            forms.setdefault(path, {}).setdefault(form, []).append(position)
    return forms


class _Nowhere(io.RawIOBase):
    """A file that discards what is written to it."""

    def write(self, data: Any) -> int:
        return 0


class _TrialPickler(ForkingPickler):
    """A pickler that passes over tensors and arrays, which can always be sent."""

    def reducer_override(self, value: Any) -> Any:
        array_type = getattr(sys.modules.get("numpy"), "ndarray", ())
        if isinstance(value, torch.Tensor) or (isinstance(value, array_type) and not value.dtype.hasobject):
            return int, ()
        return NotImplemented


def _try_to_pickle(value: Any) -> None:
    _TrialPickler(_Nowhere()).dump(value)


def _unpicklable(samples: list[Any], batch: Any, error: Exception) -> list[Fault]:
    def fault(position: int | None, holder: Any, name: str) -> Fault | None:
        path, culprit = find_unpicklable(holder, name, _try_to_pickle, error)
        if type(culprit) is not kind:
            return None
        summary = f"holds a {kind.__name__}, which cannot be pickled, at {path}"
        return Fault(
            position, "unpicklable-batch", summary if name == "sample" else f"A batch {summary}", caught
        )

    caught, kind = capture(error), type(find_unpicklable(batch, "batch", _try_to_pickle, error)[1])
    faults = [fault(position, sample, "sample") for position, sample in enumerate(samples)]
    return list(filter(None, faults if any(faults) else [fault(None, batch, "batch")]))
