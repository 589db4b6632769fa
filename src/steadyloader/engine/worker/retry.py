"""Load a batch that has met trouble, one sample at a time.

Every sample's augmentation depends on all the random numbers that its worker drew before. So a retry
that drew numbers of its own would change the rest of the epoch, and two runs would differ by the luck of
their storage. Hence the generators are rewound after each failed attempt and each trial load, and a sample
that is known to crash is never started. There is one exception. A sample that is left out for raising keeps
the numbers that it drew, as it would inside `try`: if they were the cause, the next must not get them.

After a storage error the batch's earlier samples are loaded again, which brings the generators to the failed
one, and is a part of the check that the error has done no harm. After any other error they are kept, since a
dataset that takes the next record of a source would lose them.

A sample that raises after it drew random numbers is tried with others, since the fault may be in a record
that it chose at random, as mosaic and mixup do. If it fails with all of them, those draws are undone.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...dataset.shapes import outline
from ...forensics.evidence import Caught, Draws, Stage
from ...forensics.exceptions import capture, cause_other_than_sample, is_storage_trouble
from ...forensics.progress import Stopped
from ...system.signal_handlers import suppress_faults
from ...transport.unpacking import pack_index
from ..protocol import FetchOverrides, RetriedInPlace, SampleFailure
from ..state.generators import RawStates
from ..state.snapshots import States
from .batch_keys import BatchKeys
from .outage_check import storage_works
from .retry_check import Damaged, Reference, RetryCheck
from .sample_source import SampleSource
from .storage_errors import BackOff
from .trainer_link import TrainerLink

_REDRAWS = 4
_MAX_OTHERS_TRIED = 1024
_SECONDS_FOR_OTHERS = 30


class NoSampleLeft(Exception):
    """No sample is left to make a batch of."""


class NothingLoads(Exception):
    """A sample has failed, and so have all the others that were tried."""

    def __init__(self, error: Caught | None, others: int) -> None:
        self.error, self.others = error, others


class NoneSample(Exception):
    """In an experiment: the sample is, or holds, None."""


class FirstAttempt(NamedTuple):
    """How far loading a batch had got when it raised."""

    error: BaseException
    samples: list[Any]
    saved: RawStates
    """The generators as they were before the sample that raised, if it may be left out."""


class _Loaded(NamedTuple):
    """A sample that has loaded, with its slot."""

    slot: int
    sample: Any


class RetryingLoad:
    """The loading of one batch with retries, leaving out or replacing the samples that fail."""

    def __init__(
        self,
        source: SampleSource,
        keys: list[Any],
        overrides: FetchOverrides,
        trainer: TrainerLink,
        earlier: Reference | None = None,
    ) -> None:
        """Prepare to load `keys`. `earlier` is a sample of another batch, to load again as a check."""
        self._source = source
        self._size = len(keys)
        self._keys = BatchKeys(keys, overrides, trainer)
        self._overrides = overrides
        self._trainer = trainer
        self._redraws = 0
        self._samples: list[Any] = []
        self._loaded: dict[int, Any] = {}
        """The samples that have been loaded ahead of their turn here, by slot."""
        self.slots: list[int] = []
        self.failures: list[SampleFailure] = []
        self._is_unusable: Callable[[Any], bool] = lambda sample: False
        is_checked = source.checks_retries and not overrides.probing
        self._check = RetryCheck(source.spec.roots, source.generators, earlier, is_checked)

    @property
    def is_whole(self) -> bool:
        """Say whether the batch is as it would have been without any trouble."""
        is_redrawn = self._redraws or self._overrides.redrawn
        return self.slots == list(range(self._size)) and not is_redrawn

    @property
    def notice(self) -> RetriedInPlace | None:
        return self._check.notice

    def close(self) -> None:
        self._check.close()

    def run(self, start: States, first: FirstAttempt | None) -> Any:
        """Load the batch's samples, going on from the failed attempt `first` if there was one."""
        source = self._source
        if first is not None:
            if not (is_storage_trouble(first.error) or source.can_leave_out(first.error)):
                if source.load_one is None:
                    self._point_at_culprit(start, first.error)
                raise first.error
            slot = source.progress.position.slot if source.load_one else -1
            self.failures.append(SampleFailure(slot, capture(first.error), left_out=False))
            self._go_back(start, first, slot)

        self._fill_all(replace=source.spec.policy == "replace")
        if source.load_one is None and not self._overrides.probing:
            has_changed = any(failure.left_out or failure.was_redrawn for failure in self.failures)
            if first is not None and not has_changed:  # what the failed call had loaded is gone
                self._check.note(first.error, -1)
            self._samples = self._load_whole(start)
        self._check.finish(self._loads_of_others(0))
        return self._samples

    def _go_back(self, start: States, first: FirstAttempt, slot: int) -> None:
        """Rewind after the first attempt: to the batch's start, or only to the sample that raised."""
        source = self._source
        if source.load_one is None:
            if is_storage_trouble(first.error):
                self._check.note(first.error, slot)
            source.generators.restore(start)
        elif is_storage_trouble(first.error):
            self._check.note(first.error, slot)
            self._check.expect(first.samples)
            if slot > 0:
                source.known_good_keys.append(self._keys[slot - 1])
            source.generators.restore(start)
        else:
            self._loaded = dict(enumerate(first.samples))
            first.saved.rewind()

    def take(self, samples: list[Any]) -> None:
        """Adopt the samples of a batch that loaded at the first attempt, in place of a call of `run`."""
        self._samples = samples
        self.slots = list(range(len(samples)))

    def without(self, is_unusable: Callable[[Any], bool], error: Caught, start: States) -> Any:
        """Load the samples again, but for those on which the collate function has raised `error`.

        Returns None if the trainer finds that they are not to blame.
        """
        self._is_unusable = is_unusable
        for slot, sample in zip(self.slots, self._samples, strict=True):
            if is_unusable(sample):
                self._keys.failing.add(slot)
                if slot < self._size and not any(s.slot == slot and s.left_out for s in self.failures):
                    if not self._trainer.may_skip(slot, self._keys[slot], error, start).blames_sample:
                        return None
                    self.failures.append(SampleFailure(slot, error, left_out=True))
        return self._again(start, replace=self._source.spec.policy == "replace")

    def refilled(self, excluded: int, start: States) -> Any:
        """Load the samples again, with a substitute for each that was skipped or excluded."""
        samples = self._again(start, replace=True, extra=excluded)
        self.failures = [failure._replace(was_refilled=failure.left_out) for failure in self.failures]
        return samples

    def _again(self, start: States, replace: bool, extra: int = 0) -> Any:
        """Load the whole batch anew, with `extra` more substitutes.

        The samples at hand will not do, since the collate function may have changed them in place.
        """
        self._source.generators.restore(start)
        self.slots = []
        self._samples = []
        self._keys.substitutes.clear()
        self._fill_all(replace)
        for _ in range(extra):
            self._substitute_for(self._size - 1, None)
        if self._source.load_one is None:
            self._samples = self._load_whole(start)
        return self._samples

    def _fill_all(self, replace: bool) -> None:
        for slot in range(self._size):
            self._fill(slot, replace)
        if self._size and not self.slots:
            if not self._source.spec.refill_empty:
                raise NoSampleLeft
            self._fill_all(replace=True)

    def _load_whole(self, start: States) -> Any:
        """Load the slots that were kept in one call of `__getitems__`, from the batch's first states."""
        source = self._source
        source.generators.restore(start)
        for _ in range(len(self._overrides.redrawn) + self._redraws):
            source.generators.advance()
        keys = [self._keys[slot] for slot in self.slots]
        return self._with_back_off(Stage.BATCH, -1, lambda: source.spec.dataset.__getitems__(keys))

    def _fill(self, slot: int, replace: bool) -> None:
        """Load the sample in `slot`. If it fails, leave it out, or with `replace` take a substitute."""
        source = self._source
        if slot in self._loaded:
            self._keep(slot, self._loaded.pop(slot))
            return
        failure = next((s for s in self.failures if s.slot == slot and s.left_out), None)
        needs_witness = failure is None or not self.slots
        if slot in self._overrides.crashing_slots:
            failure = SampleFailure(slot, None, left_out=True)
        elif failure is None:
            failure = self._try(slot)
            if failure is None:
                return
        self._keys.failing.add(slot)
        self._note(failure)  # whatever happens next
        if replace:
            self._note(failure._replace(substitute=self._substitute_for(slot, failure.error)))
        # A sample is blamed only if another loads right after it.
        elif failure.error and needs_witness and not self._next_loads(slot + 1):
            before = source.generators.capture()
            if not self._known_good_key_loads(slot):
                other = self._load_another(slot, failure.error).slot
                source.known_good_keys.append(self._keys[other])
            source.generators.restore(before)

    def _note(self, failure: SampleFailure) -> None:
        """Record `failure` in place of any earlier one of its slot, or of the whole batch."""
        self.failures = [s for s in self.failures if s.slot not in (failure.slot, -1)]
        self.failures.append(failure)

    def _substitute_for(self, slot: int, error: Caught | None) -> int:
        substitute, sample = self._load_another(slot, error)
        self._keys.substitutes.append(substitute)
        self._keep(substitute, sample)
        return substitute

    def _try(self, slot: int) -> SampleFailure | None:
        """Keep the sample, or say why it is to be left out."""
        source = self._source
        before = source.generators.capture()
        try:
            self._keep(slot, self._with_back_off(Stage.SAMPLE, slot, lambda: self._load(slot)))
        except (Stopped, Damaged):
            raise
        except source.catches as error:
            if not source.can_leave_out(error):
                raise
            caught = capture(error)
            draws = Draws(source.generators.drawn_since(before))
            decision = self._trainer.may_skip(slot, self._keys[slot], caught, before)
            if not decision.blames_sample:
                source.progress.enter(Stage.SAMPLE, slot)
                raise
        else:
            return None
        failure = SampleFailure(slot, caught.with_files(decision.opened_files), left_out=True, draws=draws)
        if not (draws.states and self._loads_when_redrawn(slot)):
            return failure
        self._note(failure._replace(left_out=False, was_redrawn=True))
        return None

    def _loads_when_redrawn(self, slot: int) -> bool:
        """Try the sample with other random numbers, and keep it if it loads. If not, undo those draws."""
        source = self._source
        after = source.generators.capture()
        for _ in range(_REDRAWS):
            source.progress.check_stop()
            source.progress.enter(Stage.SAMPLE, slot)
            source.generators.advance()
            with suppress_faults():
                self._keep(slot, source.load(self._keys[slot]))
                self._redraws += 1
                return True
        source.generators.restore(after)
        return False

    def _next_loads(self, slot: int) -> bool:
        """Say whether the sample in `slot` loads, and if so keep it for its turn."""
        source = self._source
        if slot >= self._size or slot in self._keys.failing:
            return False
        if slot in self._loaded:
            return True
        before = source.generators.capture()
        source.progress.enter(Stage.SAMPLE, slot)
        try:
            self._loaded[slot] = self._load(slot)
        except Exception:
            source.generators.restore(before)
        return slot in self._loaded

    def _known_good_key_loads(self, slot: int) -> bool:
        """Say whether the last sample that loaded still does. It has no slot, so it is timed in `slot`."""
        source = self._source
        for key in source.known_good_keys:
            source.progress.enter(Stage.SAMPLE, slot)
            with suppress_faults():
                return not self._is_unusable(source.load(key))
        return False

    def _storage_works(self, slot: int) -> bool | None:
        """Say whether other samples load, or return None if none has loaded yet."""
        loaded_before = list(self._source.known_good_keys)
        if self.slots:
            loaded_before.append(self._keys[self.slots[-1]])
        return storage_works(self._source, self._keys, loaded_before, slot)

    def _keep(self, slot: int, sample: Any) -> None:
        self.slots.append(slot)
        self._samples.append(sample)

    def _load(self, slot: int) -> Any:
        """Make one attempt at the sample in `slot`, and tell the check of any storage error."""
        for _ in range(self._overrides.redrawn.count(slot)):
            self._source.generators.advance()
        try:
            sample = self._source.load(self._keys[slot])
        except Exception as error:
            if is_storage_trouble(error):
                self._check.note(error, slot)
            raise
        if self._overrides.refuses_none and "None" in outline(sample).values():
            raise NoneSample
        return sample

    def _with_back_off(self, stage: Stage, slot: int, load: Callable[[], Any]) -> Any:
        """Call `load` until storage errors stop, rewinding the generators and pausing between attempts."""
        source = self._source
        before = source.generators.capture()
        back_off = BackOff(
            functools.partial(self._storage_works, max(slot, 0)),
            lambda error: self._trainer.warn_of_outage(capture(error)),
            source.spec.outage_seconds,
        )
        while True:
            source.progress.check_stop()
            source.progress.enter(stage, max(slot, 0))
            try:
                return self._check.load(slot, load, before, self._loads_of_others(max(slot, 0)))
            except Exception as error:
                if not (self._overrides.is_patient and is_storage_trouble(error)):
                    raise
                self._check.note(error, slot)
                if slot not in self._check.expected and not any(s.slot == slot for s in self.failures):
                    self._note(SampleFailure(slot, capture(error), left_out=False))
                after = source.generators.capture()
                if (pause := back_off.pause_after(error)) is None:
                    source.generators.restore(after)
                    source.progress.enter(stage, max(slot, 0))
                    raise
            source.generators.restore(before)
            source.progress.enter(Stage.WAITING)
            time.sleep(pause)

    def _loads_of_others(self, slot: int) -> Iterator[Callable[[], Any]]:
        """Yield functions that each load a sample with another key than that of `slot`, for the check."""
        own = pack_index(self._keys[slot])
        for other in self._keys.candidates(slot):
            if pack_index(self._keys[other]) != own:
                yield functools.partial(self._load_as_evidence, other)

    def _load_as_evidence(self, slot: int) -> Any:
        self._source.progress.enter(Stage.SAMPLE, slot)
        return self._source.load(self._keys[slot])

    def _load_another(self, bad_slot: int, caught: Caught | None) -> _Loaded:
        """Find a sample that loads, other than that in `bad_slot`. Raises `NothingLoads`."""
        source = self._source
        deadline = time.monotonic() + _SECONDS_FOR_OTHERS
        tried = 0
        for slot in self._keys.candidates(bad_slot):
            source.progress.check_stop()
            try:
                # The first gets every chance, so that flaky storage does not change the choice.
                if not tried:
                    sample = self._with_back_off(Stage.SAMPLE, slot, lambda: self._load(slot))  # noqa: B023
                else:
                    source.progress.enter(Stage.SAMPLE, slot)
                    sample = self._load(slot)
                if not self._is_unusable(sample if source.load_one else sample[0]):
                    return _Loaded(slot, sample)
            except (Stopped, Damaged):
                raise
            except source.catches as error:
                if not source.can_leave_out(error):
                    raise
            self._keys.failing.add(slot)
            tried += 1
            if tried >= _MAX_OTHERS_TRIED or time.monotonic() > deadline:
                break
        source.progress.enter(Stage.SAMPLE, bad_slot)
        self.failures = [s for s in self.failures if s.slot != bad_slot]  # nothing shows that it is to blame
        raise NothingLoads(caught, tried)

    def _point_at_culprit(self, start: States, error: BaseException) -> None:
        """Find which sample made `__getitems__` raise, leaving the generators as the error left them."""
        source = self._source
        after = source.generators.capture()
        source.generators.restore(start)
        culprit = None
        suspects = range(self._size) if cause_other_than_sample(error) is None else ()
        for slot in suspects:
            source.progress.check_stop()
            source.progress.enter(Stage.SAMPLE, slot)
            try:
                self._load(slot)
            except source.catches as again:
                if type(again) is type(error):
                    culprit = slot
                    break
        source.generators.restore(after)
        if culprit is None:
            source.progress.enter(Stage.BATCH, 0)
        else:
            source.progress.enter(Stage.SAMPLE, culprit)
