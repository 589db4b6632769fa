"""In a new worker of a map-style dataset: find out whether it loads the records that the old one would have.

It makes the old one's last batch again, twice. The first time gets any seeding on first use over with. The
second is compared, and shows whether loading moves a counter or a cursor. If the batch differs, it may be
only in its augmentations: then samples that the old worker loaded must still have the same labels or names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ...dataset import indices
from ...diagnosis import checks
from ...forensics.evidence import Check
from ...forensics.exceptions import capture
from ...system.signal_handlers import raise_if_from_a_handler
from ...transport.unpacking import unpack_index
from ..fetch_spec import FetchSpec
from ..state import kept_numbers
from ..state.fields import Identification, Reloaded
from ..state.fingerprint import differing_parts, fingerprint_of
from ..state.snapshots import MadeBatch, States, Witness, WorkerState
from .map_fetcher import MapFetcher
from .trainer_link import TrainerLink

Prepare = Callable[[MadeBatch | Witness], States]
"""A function that puts the generators in the state in which a batch began, and returns that state."""


def make_again(last: MadeBatch, fetcher: MapFetcher, prepare: Prepare) -> Check:
    """Make `last` again, and say whether its fingerprint is the same."""
    try:
        batch = fetcher.fetch(unpack_index(last.packed_index), prepare(last), None, TrainerLink())
    except Exception as error:
        raise_if_from_a_handler(error)
        return checks.last_batch_failed(capture(error).type_name)
    if errors := [failure.error for failure in fetcher.failures if failure.left_out and failure.error]:
        return checks.last_batch_failed(errors[0].type_name)
    if not last.fingerprint:
        return checks.UNREADABLE
    detail = last.fingerprint[0]
    found = fingerprint_of(batch, detail)
    if not found:
        return checks.UNREADABLE
    if found == last.fingerprint:
        return checks.SAME_LAST_BATCH
    return checks.last_batch_differs(differing_parts(batch, found, last.fingerprint))


class ReplacementCheck:
    """The loads that one new worker makes and throws away. The caller restores the generators afterwards."""

    def __init__(self, spec: FetchSpec, fetcher: MapFetcher, state: WorkerState, prepare: Prepare) -> None:
        assert state.last is not None
        self._spec = spec
        self._fetcher = fetcher
        self._prepare = prepare
        self._last, self._witnesses = state.last, state.witnesses

    def run(self, epoch: int, after_first_use: Callable[[], object] = lambda: None) -> Check:
        """Make the last batch twice, calling `after_first_use` in between, and give the verdict."""
        roots = self._spec.roots
        fresh = kept_numbers.look(roots)
        first = make_again(self._last, self._fetcher, self._prepare)
        after_first_use()
        before = kept_numbers.look(roots)
        check = make_again(self._last, self._fetcher, self._prepare)
        after = kept_numbers.look(roots)
        if counters := kept_numbers.counters(fresh, before, after):
            return checks.keeps_a_position(counters)
        if check.outcome == "verified":
            return check
        if cursors := kept_numbers.cursors(before, after):
            return checks.keeps_a_position(cursors)
        if first.outcome == "verified" and self._has_settled():
            return first
        if epoch != self._last.epoch:
            return checks.differs_in_new_epoch(check)
        if fields := identify(self._spec, self._fetcher, self._witnesses, self._prepare).telling_fields():
            return checks.same_records(check, fields)
        return checks.unknown_records(check)

    def _has_settled(self) -> bool:
        """Say whether the last batch now comes out the same twice in a row.

        A batch in which the dataset seeded itself is right only once. After that it must stay the same.
        """
        index = unpack_index(self._last.packed_index)
        try:
            found = {
                fingerprint_of(self._fetcher.fetch(index, self._prepare(self._last), None, TrainerLink()))
                for _ in range(2)
            }
        except Exception:
            return False
        return len(found) == 1


def identify(
    spec: FetchSpec, fetcher: MapFetcher, witnesses: Iterable[Witness], prepare: Prepare
) -> Identification:
    """Load the witnesses' samples again, and compare their fields with what they were."""
    identification = Identification()
    for witness in witnesses:
        index = unpack_index(witness.packed_index)
        try:
            samples = fetcher.first_samples(index, len(witness.samples), prepare(witness))
        except Exception:
            continue
        for key, sample, expected in zip(spec.keys_in(index), samples, witness.samples, strict=False):
            named = indices.describe(spec.dataset, key)
            numbers = [named["index"], named["sampler_index"], named.get("part", named)["index"]]
            identification.add(Reloaded(sample, numbers, expected))
    return identification
