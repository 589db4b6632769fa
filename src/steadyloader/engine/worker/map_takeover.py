"""In a replacement of a map-style worker: get seeding out of the way, and have the new worker checked.

Restoring the random generators is not enough. Many datasets seed them on first use, which in a new process
would start the augmentations again. So the batches in which that may have happened are made again first.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TypeVar

from ...dataset import indices
from ...diagnosis import checks
from ...forensics.evidence import Check
from ...forksafety import throwaway
from ...system.signal_handlers import suppress_faults
from ...transport.unpacking import unpack_index
from ..fetch_spec import FetchSpec
from ..state.generators import Generators
from ..state.snapshots import FirstUses, MadeBatch, States, Witness, WorkerState
from ..state.state_bytes import are_equal
from . import dataset_state
from .map_fetcher import MapFetcher
from .replacement_check import ReplacementCheck

_MAX_FIRST_USES = 32
_BATCHES_WATCHED = 4096
_SECONDS_FOR_A_COPY = 60

_Result = TypeVar("_Result")


class UnusedMembers:
    """The members of a ConcatDataset from which this worker has loaded nothing. Each may seed itself."""

    def __init__(self, spec: FetchSpec) -> None:
        self._spec = spec
        self._unused = indices.member_ids(spec.dataset)
        self._uses = self._batches = 0
        self.remain = True

    def has_any_in(self, packed_index: bytes) -> bool:
        """Say whether this batch is the first, or uses a new member. Its members then count as used."""
        before = len(self._unused)
        self._batches += 1
        with suppress_faults():  # a subclass may take keys of its own kind
            keys = self._spec.keys_in(unpack_index(packed_index))
            self._unused -= {id(indices.member_with(self._spec.dataset, key)) for key in keys}
        is_first_use = len(self._unused) < before or not self._uses
        if is_first_use:
            self._uses += 1
        self.remain = bool(self._unused) and self._uses < _MAX_FIRST_USES and self._batches < _BATCHES_WATCHED
        return is_first_use


class MapTakeover:
    """The loads that a replacement makes and throws away. The caller restores the generators afterwards."""

    def __init__(
        self, fetcher: MapFetcher, generators: Generators, state: WorkerState, fresh: States, spec: FetchSpec
    ) -> None:
        self._dataset = spec.dataset
        self._check = ReplacementCheck(spec, fetcher, state, self._prepare)
        self._fresh_dataset_state = state.dataset_state and dataset_state.take(spec.dataset, None)
        """The dataset's state as this worker got it. None was saved before a worker's first batch."""
        self._first_seen: States = {}
        """The first state seen of each generator, so that repeats start alike if a batch made it itself."""
        self._has_members = bool(indices.member_ids(spec.dataset))
        assert state.last is not None and state.first_uses is not None
        self._fetcher = fetcher
        self._generators = generators
        self._fresh = fresh
        self._last: MadeBatch = state.last
        self._first_uses: FirstUses = state.first_uses

    def check(self, epoch: int, has_drawn: bool) -> Check:
        """Repeat the batches in which the dataset may have seeded itself, and check this worker."""
        if epoch != self._last.epoch and has_drawn and not self._seeds_as_at_first():
            check = _in_a_copy(lambda: self._check.run(epoch))
            if check and check.doubt:
                return check
            return checks.SEEDS_EACH_EPOCH
        used = self._first_uses.packed_indices if has_drawn else ()
        earlier = [packed for packed in used if packed != self._last.packed_index]
        if len(earlier) < len(used):  # only what the last batch itself seeded may be left to do
            self._rehearse(earlier)
            earlier = []
        # Even the only first use may have been of several members, of which the last batch had just one.
        return self._check.run(epoch, lambda: self._rehearse(earlier if self._has_members else []))

    def _rehearse(self, packed_indices: list[bytes]) -> None:
        for packed_index in packed_indices:
            with suppress_faults():
                self._fetcher.rehearse(unpack_index(packed_index), None)

    def _prepare(self, batch: MadeBatch | Witness) -> States:
        """Put the dataset and the generators as they were when `batch` began. Returns the states."""
        if saved := batch.dataset_state_before or self._fresh_dataset_state:
            dataset_state.load_into_dataset(self._dataset, saved)
        self._generators.search()
        self._first_seen = self._generators.capture() | self._first_seen
        self._generators.restore(self._first_seen | batch.states_before)
        return self._generators.capture()

    def _seeds_as_at_first(self) -> bool:
        """Say whether the dataset seeds itself once, rather than by the epoch.

        If by the epoch, that must happen in the epoch's own first batch. So a copy of this process finds out,
        by whether the worker's very first batch still leaves the generators where it did.
        """

        def make_first_batch() -> States:
            self._generators.restore(self._fresh)
            self._fetcher.rehearse(unpack_index(self._first_uses.packed_indices[0]), None)
            self._generators.search()
            return self._generators.capture()

        if (states := _in_a_copy(make_first_batch)) is None:  # so the check itself must be made here
            return True
        expected = self._first_uses.states_after_first
        return all(are_equal(states.get(name, b""), state) for name, state in expected.items())


def _in_a_copy(work: Callable[[], _Result]) -> _Result | None:
    """Run `work` in a throwaway fork, and return its result, or None if the fork fails."""
    try:
        pickled = throwaway.run(lambda output: pickle.dump(work(), output), _SECONDS_FOR_A_COPY)
    except (throwaway.Failed, OSError):
        return None
    result: _Result = pickle.loads(pickled)
    return result
