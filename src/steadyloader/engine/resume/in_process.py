"""The place of an epoch that the trainer loads itself, with `num_workers=0`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from ...diagnosis import resumes
from ...system.signal_handlers import raise_if_from_a_handler, suppress_faults
from ...transport.unpacking import pack_index, unpack_index
from ..shuffles import library as shuffles
from ..state.fingerprint import FULL_DETAIL, LEAST_DETAIL, Fingerprint, fingerprint_of
from ..state.generator_kinds import are_equal
from ..state.snapshots import States
from ..trainer.sampler_reader import SamplerReader
from ..worker import dataset_state
from ..worker.fetcher import Fetcher
from ..worker.stream_fetcher import EndOfStream, StreamFetcher
from .bookmark import Bookmark, memory_of
from .saved import READER_LISTS, InProcessBatch, Saved

_BATCHES_WATCHED = 4


def _state_of(dataset: Any, items: Any) -> bytes | None:
    if dataset_state.is_stateful(dataset) or dataset_state.is_stateful(items):
        with suppress_faults():  # it counts as having none
            return dataset_state.take(dataset, items)
    return None


def _batches_in(state: Saved) -> list[InProcessBatch]:
    return [*state.earlier, state.last] if state.last else []


class InProcessEpoch:
    """The epoch of an iterator without workers, as a state sees it.

    It keeps what it takes to make the batches since the dataset's latest state again. A resume does that,
    and compares the last of them.
    """

    _detail = 8 * LEAST_DETAIL

    def __init__(
        self,
        bookmark: Bookmark,
        dataset: Any,
        kept: Iterator[Any],
        reader: SamplerReader,
        batches_per_state: int,
        takes_substitutes: bool = False,
    ) -> None:
        self._sampler, self._findings = bookmark.sampler, bookmark.findings
        self._dataset, self._kept, self._reader = dataset, kept, reader
        self._stream_starts, self._batches_per_state = bookmark.stream_starts, batches_per_state
        self._takes_substitutes, self._may_read_again = takes_substitutes, bookmark.may_read_again
        self.is_over = False
        self.handed_over = self._watched = 0
        self._drawn_from: set[str] = set()
        self._batches: list[InProcessBatch] = []
        """Since the dataset's latest state, which the first of them has. With no state, only the last."""
        self._state_before_next: bytes | None = None
        self._states_for_next: States = {}
        self._packed: dict[int, tuple[Any, bytes]] = {}
        """The indices that the reader remembers, by their ids, so that each is packed once."""

    def _dataset_state(self) -> bytes | None:
        return _state_of(self._dataset, None)

    @property
    def _has_a_state(self) -> bool:
        return bool(self._batches and self._batches[0].dataset_state_before)

    def watching(self, fetch: Callable[[], Any], index: Any, fetcher: Fetcher) -> Any:
        """Load one batch. One that an exception ends is lost to the loop, as in torch, so it counts too."""
        if states := self._states_for_next:
            self._states_for_next = {}
            with self._sampler.sparing_the_trainer():
                self._sampler.restore_generators(states, with_globals=True)
                return self.watching(fetch, index, fetcher)
        before, self._state_before_next = self._state_before_next, None
        record = InProcessBatch(before, self._sampler.generators.capture(), (), index)
        try:
            batch = fetch()
            if not fetcher.failures:
                record = record._replace(fingerprint=fingerprint_of(batch, self._detail))
            return batch
        finally:
            self._count(record)

    def _count(self, record: InProcessBatch) -> None:
        generators = self._sampler.generators
        if self._batches_per_state > 1:  # so many are kept that each has only the generators that it used
            record = record._replace(states_before=generators.drawn_since(record.states_before))
        if record.dataset_state_before or not self._has_a_state:
            self._batches = []
        self._batches.append(record)
        self.handed_over, self._watched = self.handed_over + 1, self._watched + 1
        if self._watched <= _BATCHES_WATCHED:
            self._drawn_from |= generators.drawn_since(record.states_before).keys() - generators.owned.keys()
            generators.search()

    def add_to(self, state: Saved, is_wanted: bool) -> None:
        state.handed_over, state.drawn_from = self.handed_over, sorted(self._drawn_from)
        is_due = not self._has_a_state or len(self._batches) >= self._batches_per_state
        if is_wanted or is_due:
            state.dataset_state = self._dataset_state()
        if not is_wanted:
            self._state_before_next = state.dataset_state
            if is_due and state.dataset_state is None:  # it has none, or will tell no more
                self._batches = [batch._replace(dataset_state_before=None) for batch in self._batches[-1:]]
        if self._batches:
            state.earlier, state.last = tuple(self._batches[:-1]), self._batches[-1]
        if not (state.is_over or state.identity.is_stream):
            state.reader, state.excluding = self._packed_memory(), memory_of(self._kept)

    def _packed_memory(self) -> dict[str, Any]:
        memory = self._reader.memory(with_substitutes=self._takes_substitutes)
        known, self._packed = self._packed, {}
        for name in READER_LISTS:
            for index in memory[name]:
                self._packed[id(index)] = known.get(id(index)) or (index, pack_index(index))
            memory[name] = [self._packed[id(index)][1] for index in memory[name]]
        return memory

    def resume(self, state: Saved, is_own: bool) -> None:
        """Go on from a state, which `is_own` unless it is another rank's, or from a loader with workers."""
        if not state.is_over:
            self.handed_over = state.handed_over
        if state.reader:
            lists = {name: list(map(unpack_index, state.reader[name])) for name in READER_LISTS}
            memory = state.reader | lists
            undelivered = [unpack_index(packed) for _, _, packed in state.tasks]
            if undelivered:  # workers had them
                memory |= {"pulled": state.handed_over, "recent": [], "ahead": undelivered + memory["ahead"]}
            self._reader.remember(memory)
        if is_own:
            self._drawn_from, self._states_for_next = set(state.drawn_from), state.states_for_next
            now, saved = self._sampler.generators.capture(), state.sampler.now.states
            moved = [name for name in state.drawn_from if not are_equal(now[name], saved[name])]
            if moved and not state.is_over:
                self._findings.append(resumes.trainers_generators(moved))


class InProcessMapEpoch(InProcessEpoch):
    """The in-process epoch of a map-style dataset."""

    def make_last_batches_again(self, state: Saved, fetch: Callable[[Any], Any]) -> None:
        """Bring the dataset to its place. As in a new worker, a first attempt gets lazy seeding over with."""
        sampler, batches, saved = self._sampler, _batches_in(state), state.sampler.now.states
        if not batches:
            return
        unmade = saved.keys() - sampler.generators.capture().keys()
        can_be_checked = bool(batches[-1].fingerprint) and not state.is_over
        is_behind = batches[0].dataset_state_before and not state.dataset_state
        if not (unmade or can_be_checked or is_behind):
            return
        self._batches = batches
        with sampler.undone():
            is_same = self._gives_again(batches, fetch) or self._gives_again(batches, fetch)
        if can_be_checked and not is_same:
            self._findings.append(resumes.dataset_differs())
        if state.dataset_state:
            dataset_state.load_into_dataset(self._dataset, state.dataset_state)
        sampler.restore_generators({name: saved[name] for name in unmade})

    def _gives_again(self, batches: list[InProcessBatch], fetch: Callable[[Any], Any]) -> bool:
        fingerprint: Fingerprint | None = None
        for batch in batches:
            try:
                if batch.dataset_state_before:
                    dataset_state.load_into_dataset(self._dataset, batch.dataset_state_before)
                self._sampler.restore_generators(batch.states_before, with_globals=True)
                fingerprint = fingerprint_of(fetch(batch.index), self._detail)
            except Exception as error:  # perhaps as it did before the checkpoint
                raise_if_from_a_handler(error)
                fingerprint = None
        return fingerprint == batches[-1].fingerprint


class InProcessStreamEpoch(InProcessEpoch):
    """The in-process epoch of an `IterableDataset`."""

    fetcher: StreamFetcher
    _detail = FULL_DETAIL

    def _dataset_state(self) -> bytes | None:
        return _state_of(self._dataset, self.fetcher.items)

    def find_place(
        self, state: Saved, is_own: bool, reopen: Callable[[bytes | None], StreamFetcher], index: Any
    ) -> bool:
        """Bring the stream to its place. Return False if it has no state, and does not repeat itself."""
        sampler, batches = self._sampler, _batches_in(state) if is_own else []
        origin = batches[0].dataset_state_before if batches else None
        if is_own and not batches:
            origin = state.dataset_state
        if state.is_over or not (state.handed_over or origin):
            return True
        untouched = self._dataset_state() if origin and self._may_read_again else None
        with sampler.sparing_the_trainer():
            is_same = self._go_to(state, is_own, functools.partial(reopen, origin) if origin else None, index)
            if not is_same and untouched:
                self.fetcher = reopen(untouched)
                self._stream_starts.put_back()
                is_same = self._go_to(state, is_own, None, index)
            if not is_same and self._may_read_again:
                self._findings.append(resumes.stream_read_again(state.handed_over))
            elif not is_same and (origin or state.dataset_state):
                self.fetcher = reopen(state.dataset_state) if state.dataset_state else self.fetcher
                self._findings.append(resumes.stream_differs())
            elif not is_same:
                return False
            if is_own:
                sampler.restore_generators(state.sampler.now.states)
        self._batches = batches
        return True

    def _go_to(
        self, state: Saved, is_own: bool, reopen: Callable[[], StreamFetcher] | None, index: Any
    ) -> bool:
        """Go from the dataset's state, or with no `reopen` from its start. Return whether it is the same."""
        batches = _batches_in(state) if is_own else []
        if is_own and state.sampler.start:
            self._sampler.restore_generators(state.sampler.start.states, with_globals=True)
            self._sampler.restore_generators(state.sampler.before_first or {}, with_globals=True)
        if reopen:
            self.fetcher = reopen()
        if state.handed_over <= len(batches):
            self._stream_starts.put_back()
        for _ in range(0 if reopen else state.handed_over - len(batches)):
            self._discard_batch(index)
        return self._gives_again(batches, index) and not (reopen and shuffles.rebuilt_other_rows())

    def _gives_again(self, batches: list[InProcessBatch], index: Any) -> bool:
        is_same = True
        for batch in batches:
            self._sampler.restore_generators(batch.states_before, with_globals=True)
            is_same = self._discard_batch(index) == batch.fingerprint or not batch.fingerprint
        return is_same

    def _discard_batch(self, index: Any) -> Fingerprint:
        try:
            return fingerprint_of(self.fetcher.fetch(index))
        except EndOfStream:
            return (-1,)
        except Exception as error:  # as it did before the checkpoint
            raise_if_from_a_handler(error)
            return ()
