"""The place of an epoch that the trainer loads itself, with `num_workers=0`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...system.signal_handlers import suppress_faults
from ...transport.unpacking import pack_index
from ..sampling.index_stream import IndexMark, IndexStream
from ..state.fingerprint import FULL_DETAIL, LEAST_DETAIL, fingerprint_of
from ..state.snapshots import States
from ..worker import dataset_state
from ..worker.fetcher import Fetcher
from ..worker.stream_fetcher import StreamFetcher
from .sampler_tracker import SamplerTracker
from .state_format import InProcessBatch, LoaderState

_BATCHES_WATCHED = 4
"""So many of an epoch's first batches show which of the trainer's generators the dataset draws from."""


def own_state_of(dataset: Any, fetcher: Fetcher | None) -> bytes | None:
    """Return the pickled states of a dataset and of its open stream, or None if they have or tell none."""
    items = fetcher.items if isinstance(fetcher, StreamFetcher) else None
    if dataset_state.is_stateful(dataset) or dataset_state.is_stateful(items):
        with suppress_faults():
            return dataset_state.take(dataset, items)
    return None


def batches_in(state: LoaderState) -> list[InProcessBatch]:
    """List the batches from the dataset's latest state up to the last."""
    return [*state.earlier, state.last] if state.last else []


class InProcessEpoch:
    """The epoch of an iterator without workers, as a state sees it.

    It keeps what it takes to make the batches since the dataset's latest state again. A resume does that,
    and compares the last of them.
    """

    def __init__(
        self,
        tracker: SamplerTracker,
        dataset: Any,
        fetcher: Fetcher,
        indices: IndexStream,
        batches_per_state: int,
        takes_substitutes: bool,
    ) -> None:
        self._tracker, self._dataset, self._fetcher, self._indices = tracker, dataset, fetcher, indices
        self._batches_per_state, self._takes_substitutes = batches_per_state, takes_substitutes
        self._detail = FULL_DETAIL if isinstance(fetcher, StreamFetcher) else 8 * LEAST_DETAIL
        self.is_over = False
        self.handed_over = self._watched = 0
        self.drawn_from: set[str] = set()
        self.batches: list[InProcessBatch] = []
        """Those since the dataset's latest state, which the first has. With no state, only the last."""
        self.states_for_next: States = {}
        """From an earlier release's state: the generators with which a framework had read a batch ahead."""
        self._state_before_next: bytes | None = None
        self._packed: dict[int, tuple[Any, bytes]] = {}
        """The indices of the last mark, by their ids, so that each is packed once."""

    @property
    def _has_a_state(self) -> bool:
        return bool(self.batches and self.batches[0].dataset_state_before)

    def watching(self, fetch: Callable[[], Any], index: Any, fetcher: Fetcher) -> Any:
        """Load one batch. One that an exception ends is lost to the loop, as in torch, so it counts too."""
        if isinstance(fetcher, StreamFetcher) and fetcher.is_exhausted:  # it will read nothing
            return fetch()
        if states := self.states_for_next:
            self.states_for_next = {}
            with self._tracker.sparing_the_trainer():
                self._tracker.restore_generators(states, with_globals=True)
                return self.watching(fetch, index, fetcher)
        before, self._state_before_next = self._state_before_next, None
        record = InProcessBatch(before, self._tracker.generators.capture(), (), index)
        try:
            batch = fetch()
            if not fetcher.failures:
                record = record._replace(fingerprint=fingerprint_of(batch, self._detail))
            return batch
        finally:
            self._count(record)

    def _count(self, record: InProcessBatch) -> None:
        generators = self._tracker.generators
        if self._batches_per_state > 1:  # so many are kept that each has only the generators that it used
            record = record._replace(states_before=generators.drawn_since(record.states_before))
        if record.dataset_state_before or not self._has_a_state:
            self.batches = []
        self.batches.append(record)
        self.handed_over += 1
        self._watched += 1
        if self._watched <= _BATCHES_WATCHED:
            self.drawn_from |= generators.drawn_since(record.states_before).keys() - generators.owned.keys()
            generators.search()

    def add_to(self, state: LoaderState, is_wanted: bool) -> None:
        state.handed_over, state.drawn_from = self.handed_over, sorted(self.drawn_from)
        is_due = not self._has_a_state or len(self.batches) >= self._batches_per_state
        if is_wanted or is_due:
            state.dataset_state = own_state_of(self._dataset, self._fetcher)
        if not is_wanted:
            self._state_before_next = state.dataset_state
            if is_due and state.dataset_state is None:  # it has none, or will tell no more
                self.batches = [batch._replace(dataset_state_before=None) for batch in self.batches[-1:]]
        if self.batches:
            state.earlier, state.last = tuple(self.batches[:-1]), self.batches[-1]
        if not (state.is_over or state.identity.is_stream):
            state.indices = self._packed_mark()

    def _packed_mark(self) -> IndexMark:
        known, self._packed = self._packed, {}

        def packed(index: Any) -> bytes:
            entry = self._packed[id(index)] = known.get(id(index)) or (index, pack_index(index))
            return entry[1]

        return self._indices.mark(self._takes_substitutes).converted(packed)
