"""Make one batch of a map-style dataset."""

from __future__ import annotations

import abc
import dataclasses
import functools
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ...dataset import empty_samples
from ...dataset.indices import one_at_a_time, show_in, size_of
from ...forensics.evidence import Draws, Stage
from ...forensics.exceptions import capture, message_of
from ...forensics.progress import SAMPLES, SINCE, SLOT, STOP, Progress, Stopped
from ..fetch_spec import FetchSpec
from ..protocol import FetchOverrides, RetriedInPlace
from ..state.fields import Hashes, hashes_of
from ..state.generator_kinds import Part
from ..state.generators import Generators, RawStates
from ..state.snapshots import States
from . import tensor_dataset
from .fetcher import Fetcher
from .retry import FirstAttempt, RetryingLoad
from .retry_check import Reference, refuse_late_replies
from .sample_source import SampleSource
from .trainer_link import TrainerLink

_BATCHES_BETWEEN_WITNESSES = 16


class SampleWatcher(abc.ABC):
    """A collate function that also wants to see each sample being loaded."""

    @abc.abstractmethod
    def watching(self, load_one: Callable[[Any], Any]) -> Callable[[Any], Any]: ...


class MapFetcher(Fetcher):
    """The fetcher of a map-style dataset.

    After an exception, `progress` tells the stage and the slot at fault.
    """

    def __init__(
        self,
        spec: FetchSpec,
        progress: Progress,
        generators: Generators,
        catches: type[BaseException],
        known_good_keys: Iterable[Any] = (),
        checks_retries: bool = True,
    ) -> None:
        dataset = spec.dataset
        load_one = one_at_a_time(dataset) if spec.auto_collation else lambda key: dataset[key]
        if load_one and isinstance(spec.collate_fn, SampleWatcher):
            load_one = spec.collate_fn.watching(load_one)
        good_keys = deque(known_good_keys, maxlen=1)
        self._source = SampleSource(spec, load_one, progress, generators, catches, good_keys, checks_retries)
        self._table = tensor_dataset.Table(spec.dataset) if tensor_dataset.is_a_table(spec) else None
        self.slots: list[int] | None = None
        """The slots of the last batch's samples, if it met trouble."""
        self._began: States | RawStates = {}
        self._batches = 0
        self._reference: Reference | None = None
        """A recent batch's first sample, to load again after a storage error at the very start of another."""
        self.retried: RetriedInPlace | None = None
        self.witnesses_wanted = 0
        self.witnessed: list[Hashes] = []
        """The fields of the last batch's first samples, if they were taken."""
        self._last_saved: RawStates | None = None
        self._drawn_from: set[str] = set()

    @property
    def _start(self) -> States:
        """Return the generators' states at the start of this batch."""
        self._began = _states_of(self._source.generators, self._began)
        return self._began

    def slot_at(self, position: int) -> int:
        return position if self.slots is None else self.slots[position]

    def draws_before(self, slot: int) -> Draws:
        states = self._source.generators.drawn_since(self._start)
        return Draws(states, tuple(range(slot)) if states else ())

    def fetch(
        self, index: Any, start: States | None, overrides: FetchOverrides | None, trainer: TrainerLink
    ) -> Any:
        """Load and collate the batch of `index`, retrying what fails. Returns None when probing.

        `start` is the generators' present state, if that is at hand.
        """
        source = self._source
        spec = source.spec
        self.slots = None
        self.failures = ()
        self.witnessed = []
        self.retried = None
        source.progress.enter(Stage.IDLE)
        keys = spec.keys_in(index) if source.load_one else index
        source.progress.cells[SAMPLES] = size_of(keys) or 1
        if self._table and overrides is None:
            source.progress.enter(Stage.BATCH)
            if (batch := self._table.gather(keys)) is not None:
                return batch

        self._began = source.generators.save() if start is None else start
        first_attempt = retrying = None
        show_in(source.progress, spec.dataset, keys if isinstance(keys, list) else [])
        if overrides is None:
            first_attempt = self._load_all(keys)
        try:
            if overrides is not None or first_attempt is not None:
                overrides = overrides or FetchOverrides()
                retrying = RetryingLoad(source, list(keys), overrides, trainer, self._reference)
                self.samples = retrying.run(self._start, first_attempt)
                if overrides.probing:
                    return None
            elif type(keys) is list and keys:
                source.known_good_keys.append(keys[-1])
            source.progress.enter(Stage.COLLATE)
            if source.checks_retries and (retrying is None or retrying.is_whole):
                self._take_witnesses(keys)
            try:
                return self.collate(spec, self.samples)
            except Exception as error:
                if type(self.samples) is not list or not spec.auto_collation or spec.policy == "raise":
                    raise
                if retrying is None:
                    retrying = RetryingLoad(source, list(keys), FetchOverrides(), trainer)
                    retrying.take(self.samples)
                return self._collate_again(retrying, error, getattr(index, "excluded", 0))
        finally:
            first_attempt = None  # its traceback holds this frame
            if retrying:
                self.slots = retrying.slots
                self.failures = tuple(retrying.failures)
                self.retried = retrying.notice
                retrying.close()

    def _take_witnesses(self, keys: Any) -> None:
        """Hash the fields of this batch's first samples, if any are due or wanted.

        One is always due in the second batch, since the first may have seeded the generators.
        """
        self._batches += 1
        is_due = self._batches == 2 or self._batches % _BATCHES_BETWEEN_WITNESSES == 1
        count = self.witnesses_wanted
        if is_due and not count:
            count = 1
        if not count or type(self.samples) is not list:
            return
        if len(self.samples) != size_of(keys) or not self.samples:
            return
        self.witnessed = [hashes_of(sample) for sample in self.samples[:count]]
        self.witnesses_wanted = max(self.witnesses_wanted - len(self.witnessed), 0)
        load = functools.partial(_first_sample, self._source, list(keys))
        states = functools.partial(_states_of, self._source.generators, self._began)
        self._reference = Reference(load, states, hashes_of, self.witnessed[0])

    def first_samples(self, index: Any, count: int, start: States) -> list[Any]:
        """Load the first `count` samples of a batch, and do not collate them.

        `start` is the generators' present state. A dataset that loads whole batches gives all of them.
        """
        source = self._source
        keys = source.spec.keys_in(index)
        source.progress.cells[SAMPLES] = len(keys)
        show_in(source.progress, source.spec.dataset, keys)
        if source.load_one is None:
            source.progress.enter(Stage.BATCH)
            return list(source.spec.dataset.__getitems__(keys))
        strict = source._replace(spec=dataclasses.replace(source.spec, policy="raise"))
        return list(RetryingLoad(strict, keys[:count], FetchOverrides(), TrainerLink()).run(start, None))

    def _collate_again(self, retrying: RetryingLoad, error: Exception, excluded: int) -> Any:
        """Mend a batch on which the collate function has raised `error`, or else raise it.

        First the samples that are None are left out. Then a batch that has shrunk is filled up, since a
        function such as mixup's may not take it.
        """
        spec, progress = self._source.spec, self._source.progress
        if len(self.samples) != len(retrying.slots):
            raise error
        if is_unusable := empty_samples.test_for(self.samples, message_of(error), self.usual_outline):
            caught = capture(error)
            caught = dataclasses.replace(caught, facts=caught.facts | {"returned_none": True})
            samples = retrying.without(is_unusable, caught, self._start)
            progress.enter(Stage.COLLATE)
            if samples is None:
                raise error
            self.samples = samples
            try:
                return self.collate(spec, self.samples)
            except Exception as again:
                error = again
        if not (excluded or any(f.left_out and f.substitute is None for f in retrying.failures)):
            raise error
        self.samples = retrying.refilled(excluded, self._start)
        progress.enter(Stage.COLLATE)
        return self.collate(spec, self.samples)

    def load(self, key: Any) -> Any:
        return self._source.load(key)

    def rehearse(self, index: Any, overrides: FetchOverrides | None) -> None:
        """Make as much of the batch as loads at the first attempt, and throw it away."""
        spec, progress = self._source.spec, self._source.progress
        overrides = overrides or FetchOverrides()
        crashing_slots = overrides.crashing_slots
        keys = {slot: key for slot, key in enumerate(spec.keys_in(index)) if slot not in crashing_slots}
        samples = []
        progress.cells[SAMPLES] = len(keys) or 1
        show_in(progress, spec.dataset, spec.keys_in(index))
        if self._source.load_one is None and not overrides.probing:
            progress.enter(Stage.BATCH)
            for _ in overrides.redrawn:
                self._source.generators.advance()
            samples = spec.dataset.__getitems__(list(keys.values()))
        else:
            for slot, key in keys.items():
                progress.check_stop()
                progress.enter(Stage.SAMPLE, slot)
                for _ in range(overrides.redrawn.count(slot)):
                    self._source.generators.advance()
                try:
                    samples.append(self._source.load(key))
                except Exception as error:
                    if self._source.checks_retries:
                        refuse_late_replies(error, slot, spec.roots)
        if not overrides.probing:
            progress.enter(Stage.COLLATE)
            self.collate(spec, samples)

    def _parts_in_use(self) -> list[Part]:
        """Return the generators' parts to save before each sample, so that one can be rewound alone.

        Any generator may be used in the first batch. After that, those that have ever moved.
        """
        generators = self._source.generators
        earlier = self._last_saved
        self._last_saved = generators.save()
        if earlier is None:
            return self._last_saved.parts
        self._drawn_from |= generators.moved_between(earlier, self._last_saved)
        return generators.parts_of(self._drawn_from)

    def _load_all(self, keys: Any) -> FirstAttempt | None:
        """Load every sample into `samples` and return None, or else return how far the attempt got."""
        source = self._source
        in_use = [] if source.spec.policy == "raise" else self._parts_in_use()
        load = source.load_one
        cells = source.progress.cells
        now = time.monotonic_ns
        samples: list[Any] = []
        saved = RawStates([], [])
        try:
            if load is None:
                source.progress.enter(Stage.BATCH)
                samples = source.spec.dataset.__getitems__(keys)
            else:
                source.progress.enter(Stage.SAMPLE)
                for cells[SLOT], key in enumerate(keys):
                    if cells[STOP]:
                        raise Stopped
                    cells[SINCE] = now()
                    if in_use:
                        saved = RawStates.of(in_use)
                    samples.append(load(key))
        except Stopped:
            raise
        except source.catches as error:
            return FirstAttempt(error, samples, saved)
        self.samples = samples
        return None


def _states_of(generators: Generators, began: States | RawStates) -> States:
    return generators.states_at(began) if isinstance(began, RawStates) else began


def _first_sample(source: SampleSource, keys: list[Any]) -> Any:
    if source.load_one:
        return source.load_one(keys[0])
    return source.spec.dataset.__getitems__(keys)[0]
