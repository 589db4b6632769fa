"""The place of an epoch that the trainer loads itself, with `num_workers=0`."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ...diagnosis import resumes
from ...transport.unpacking import pack_index, unpack_index
from ..state.fingerprint import FULL_DETAIL, LEAST_DETAIL, Fingerprint, fingerprint_of
from ..state.generator_kinds import are_equal
from ..state.snapshots import States
from ..trainer.sampler_reader import SamplerReader
from ..worker import dataset_state
from ..worker.fetcher import Fetcher
from ..worker.stream_fetcher import EndOfStream, StreamFetcher
from .bookmark import Bookmark, memory_of
from .saved import InProcessBatch, Saved

_BATCHES_WATCHED = 4
_LISTS = ("ahead", "opening", "recent")


def _state_of(dataset: Any, items: Any) -> bytes | None:
    if dataset_state.is_stateful(dataset) or dataset_state.is_stateful(items):
        with contextlib.suppress(Exception):  # it counts as having none
            return dataset_state.take(dataset, items)
    return None


class InProcessEpoch:
    """The epoch of an iterator without workers, as a state sees it.

    It keeps what it takes to make the last batch again, so that a resume can compare.
    """

    _detail = 8 * LEAST_DETAIL

    def __init__(self, bookmark: Bookmark, dataset: Any, kept: Iterator[Any], reader: SamplerReader) -> None:
        self._sampler, self._findings = bookmark.sampler, bookmark.findings
        self._dataset, self._kept, self._reader = dataset, kept, reader
        self._stream_starts = bookmark.stream_starts
        self.is_over = False
        self.handed_over = self._watched = 0
        self._drawn_from: set[str] = set()
        self._latest: deque[InProcessBatch] = deque(maxlen=2)
        self._in_hand: InProcessBatch | None = None
        """A signal handler may take a state while it loads, or an interrupt may have ended that."""
        self._states_for_next: States = {}

    def _dataset_state(self) -> bytes | None:
        return _state_of(self._dataset, None)

    def watching(self, fetch: Callable[[], Any], index: Any, fetcher: Fetcher) -> Any:
        """Load one batch."""
        if states := self._states_for_next:
            self._states_for_next = {}
            with self._sampler.sparing_the_trainer():
                self._sampler.restore_generators(states, with_globals=True)
                return self.watching(fetch, index, fetcher)
        generators = self._sampler.generators
        before = generators.capture()
        self.handed_over += self._in_hand is not None  # an interrupt has lost it, and the loop goes on
        self._in_hand = record = InProcessBatch(self._dataset_state(), before, (), index)
        try:
            batch = fetch()
        except Exception:
            self._count(record)
            raise
        self._count(
            record._replace(fingerprint=() if fetcher.failures else fingerprint_of(batch, self._detail))
        )
        return batch

    def _count(self, record: InProcessBatch) -> None:
        self._latest.append(record)
        self._in_hand, self.handed_over, self._watched = None, self.handed_over + 1, self._watched + 1
        if self._watched <= _BATCHES_WATCHED:
            generators = self._sampler.generators
            self._drawn_from |= generators.drawn_since(record.states_before).keys() - generators.owned.keys()
            generators.search()

    def add_to(self, state: Saved, batches_back: int) -> None:
        state.handed_over, state.drawn_from = self.handed_over, sorted(self._drawn_from)
        state.dataset_state, latest = self._dataset_state(), list(self._latest)
        if self._in_hand:
            latest, batches_back = [*latest, self._in_hand], 1
            state.handed_over += 1
        if goes_back := bool(batches_back and latest and not state.is_over):
            state.dataset_state, state.states_for_next, _, _ = latest.pop()
            state.handed_over -= 1
        state.last = latest[-1] if latest else None
        if not (state.is_over or state.identity.is_stream):
            memory = self._reader.memory(with_substitutes=True)
            if goes_back:
                memory["ahead"].insert(0, memory["recent"].pop())
                memory["pulled"] -= 1
            state.reader = memory | {name: list(map(pack_index, memory[name])) for name in _LISTS}
            state.excluding = memory_of(self._kept)

    def resume(self, state: Saved, is_own: bool) -> None:
        """`is_own` unless it is another rank's, or from a loader with workers."""
        if not state.is_over:
            self.handed_over = state.handed_over
        if state.reader:
            memory = state.reader | {name: list(map(unpack_index, state.reader[name])) for name in _LISTS}
            undelivered = [unpack_index(packed) for _, _, packed in state.tasks]
            if undelivered:  # workers had them
                memory |= {"pulled": state.handed_over, "recent": [], "ahead": undelivered + memory["ahead"]}
            self._reader.remember(memory)
        if is_own:
            self._drawn_from, self._states_for_next = set(state.drawn_from), state.states_for_next
            now, saved = self._sampler.generators.capture(), state.sampler.now.states
            if not state.is_over and (
                moved := [name for name in state.drawn_from if not are_equal(now[name], saved[name])]
            ):
                self._findings.append(resumes.trainers_generators(moved))


class InProcessMapEpoch(InProcessEpoch):
    """That of a map-style dataset."""

    def make_last_batch_again(self, state: Saved, fetch: Callable[[Any], Any]) -> None:
        """As in a replacement worker, a first attempt gets seeding on first use over with."""
        sampler, last, saved = self._sampler, state.last, state.sampler.now.states
        unmade = saved.keys() - sampler.generators.capture().keys()
        if last is None or not (unmade or (last.fingerprint and not state.is_over)):
            return
        self._latest.append(last)

        def differs() -> bool:
            try:
                if last.dataset_state_before:
                    dataset_state.load_into_dataset(self._dataset, last.dataset_state_before)
                sampler.restore_generators(last.states_before, with_globals=True)
                return fingerprint_of(fetch(last.index), self._detail) != last.fingerprint
            except Exception:
                return True

        with sampler.undone():
            if differs() and differs() and last.fingerprint and not state.is_over:
                self._findings.append(resumes.dataset_differs())
        if state.dataset_state:
            dataset_state.load_into_dataset(self._dataset, state.dataset_state)
        sampler.restore_generators({name: saved[name] for name in unmade})


class InProcessStreamEpoch(InProcessEpoch):
    """That of an `IterableDataset`."""

    fetcher: StreamFetcher
    _detail = FULL_DETAIL

    def _dataset_state(self) -> bytes | None:
        return _state_of(self._dataset, self.fetcher.items)

    def find_place(
        self, state: Saved, is_own: bool, reopen: Callable[[bytes | None], StreamFetcher], index: Any
    ) -> None:
        sampler, last = self._sampler, state.last if is_own else None
        has_state = is_own and state.dataset_state is not None
        if state.is_over or not (state.handed_over or has_state):
            return
        with sampler.sparing_the_trainer():
            if is_own and state.sampler.start:
                sampler.restore_generators(state.sampler.start.states, with_globals=True)
            before_last = last.dataset_state_before if last else state.dataset_state
            self.fetcher = reopen(before_last if has_state else None)
            if state.handed_over <= bool(last):
                self._stream_starts.put_back()
            for _ in range(0 if has_state else state.handed_over - bool(last)):
                self._discard_batch(index)
            if last:
                sampler.restore_generators(last.states_before, with_globals=True)
                self._latest.append(last)
            is_same = last is not None and self._discard_batch(index) == last.fingerprint
            if has_state and last and not is_same:
                self.fetcher = reopen(state.dataset_state)
            if last and not is_same:
                self._findings.append(resumes.stream_differs(has_state))
            if is_own:
                sampler.restore_generators(state.sampler.now.states)

    def _discard_batch(self, index: Any) -> Fingerprint:
        try:
            return fingerprint_of(self.fetcher.fetch(index))
        except EndOfStream:
            return (-1,)
        except Exception:  # as it did before the checkpoint
            return ()
