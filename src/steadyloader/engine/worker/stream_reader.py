"""In a worker: one epoch of an `IterableDataset`, and the ways of getting to a place in it.

A *fast-forward* makes batches and throws them away, from the epoch's start, a saved state or a standby. It
counts only if their fingerprints are those of the batches that were delivered.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import time
from collections.abc import Callable
from typing import IO, Any

from torch.utils.data import IterDataPipe

from ... import torch_private
from ...forensics.evidence import Failure, FailureKind, Stage
from ...forensics.exceptions import capture, is_storage_trouble
from ...forensics.progress import Progress
from ...forksafety import throwaway
from ...system.platforms import IS_LINUX
from ...system.signal_handlers import suppress_faults
from ..core.messages import Epoch
from ..fetch_spec import FetchSpec
from ..shuffles import library as shuffles
from ..state import held_items, kept_numbers
from ..state.fingerprint import Fingerprint, differing_parts, fingerprint_of
from ..state.generators import Generators
from ..state.snapshots import Held, ResumeFrom, Resumption, StreamPosition, StreamState
from . import dataset_state
from .stream_fetcher import EndOfStream, StreamFetcher

_SECONDS_TO_OPEN_TWICE = 60


class NotReached(Exception):
    """A new worker could not get to its predecessor's place in the stream."""

    def __init__(self, count: int, error: Exception | None = None, parts: list[str] | None = None) -> None:
        kind = FailureKind.INTERRUPTED if error and is_storage_trouble(error) else FailureKind.DIVERGED
        caught = capture(error) if error else None
        self.failure = Failure(kind, Stage.SAMPLE, None, caught, count, None, tuple(parts or ()))


class SpentOnATrial(Exception):
    """This worker cannot be forked, so it has moved its own dataset to find something out."""

    def __init__(self, keeps_what_it_loads: bool) -> None:
        self.keeps_what_it_loads = keeps_what_it_loads


def fingerprint_of_error(error: BaseException) -> Fingerprint:
    """Return the fingerprint of a batch that raised. An iterator that is no generator may go on after it."""
    return fingerprint_of(type(error).__name__)


def _in_a_copy(work: Callable[[IO[bytes]], object]) -> bytes:
    """Run `work` in a throwaway fork, and return what it writes, or nothing if it fails.

    This is for a trial that would move the dataset's cursor or count an epoch.
    """
    try:
        return throwaway.run(work, _SECONDS_TO_OPEN_TWICE)
    except (throwaway.Failed, OSError):
        return b""


class StreamReader:
    """The worker's dataset, with the fetcher of its present epoch if that is open."""

    def __init__(self, spec: FetchSpec, progress: Progress, generators: Generators) -> None:
        self._spec = spec
        self._progress = progress
        self._generators = generators
        self.fetcher: StreamFetcher | None = None

    def open(self, epoch: Epoch, saved: bytes | None = None) -> StreamFetcher:
        """Call `iter(dataset)` for `epoch`, from the state `saved` if there is one."""
        dataset = self._spec.dataset
        self.fetcher = None
        if isinstance(dataset, IterDataPipe) and epoch.number > 0:
            assert epoch.shared_seed is not None
            torch_private.seed_datapipe(dataset, epoch.shared_seed)
        self._progress.enter(Stage.OPENING)
        dataset_state.prepare(dataset)
        if saved:
            dataset_state.load_into_dataset(dataset, saved)
        start = self._generators.capture()
        items = iter(dataset)
        if saved:
            dataset_state.load_into_iterator(items, saved)
        self.fetcher = StreamFetcher(self._spec, self._progress, items, start)
        return self.fetcher

    def _first_digest(self, position: StreamPosition, index: Any, saved: bytes | None = None) -> int | None:
        """Open the epoch of `position`, and return the digest of its first batch, or None if that fails."""
        self._generators.search_and_restore(position.start_states)
        with suppress_faults():  # the real attempt will meet the same
            fetcher = self.open(Epoch(position.epoch, position.shared_seed), saved)
            fetcher.count(fingerprint_of(fetcher.fetch(index)))
            return fetcher.mark.digest
        return None

    def repeat_earlier_epochs(
        self, earlier: StreamPosition, index: Any, resumption: Resumption, must_be_exact: bool
    ) -> bool:
        """Give the dataset what a persistent worker's earlier epochs left in it. Say if time was enough.

        Opening it may have seeded it or counted the epoch, so it is opened once for each. If that moves a
        cursor, it is also read as far as it was in the last: from its own state, if it has one.
        `must_be_exact` is for when no batch of the present epoch will show that the cursor is wrong.
        """

        def open_twice(output: IO[bytes]) -> None:
            if self._first_digest(earlier, index) == self._first_digest(earlier, index):
                output.write(b"=")

        deadline = time.monotonic() + resumption.seconds_for_earlier_epochs
        is_from_start = resumption.way is ResumeFrom.START
        has_time_to_read = is_from_start and earlier.seconds < deadline - time.monotonic()
        has_state = is_from_start and bool(earlier.saved)
        loads_state = has_state and not self.keeps_what_it_loads(earlier, index, resumption)
        if loads_state:
            reads_on, has_a_cursor = True, False
        else:
            reads_on = has_time_to_read and (resumption.keeps_items or not _in_a_copy(open_twice))
            # A dataset that begins each epoch at the state that it was given has shown that it has none.
            has_a_cursor = must_be_exact and (
                resumption.keeps_items or self._has_a_cursor(earlier, index, if_unknown=not has_state)
            )
        opened = 1 if loads_state else 0  # loading the state opens it too
        digest = None
        while opened <= earlier.epoch and not (opened and time.monotonic() > deadline):
            digest = self._first_digest(earlier, index)
            opened += 1
        began_alike = any(mark.digest == digest for mark in earlier.earlier_marks[:1])
        has_history = opened > earlier.epoch
        if (has_a_cursor and not reads_on) or (must_be_exact and not has_history):
            raise NotReached(1)
        with suppress_faults():
            if loads_state:
                self._generators.search_and_restore(earlier.saved[0].states)
                self._load(earlier.saved[0], earlier)
            batches = earlier.mark.batches
            if earlier.ended:  # one more request finds the end
                batches += 1
            while reads_on and self.fetcher and self.fetcher.mark.batches < batches:
                self.fetcher.fetch(index)
                self.fetcher.count(())
        self.fetcher = None
        if has_a_cursor and not (began_alike or self._would_begin_as(earlier, index)):
            raise NotReached(1)
        return has_history

    def _would_begin_as(self, earlier: StreamPosition, index: Any) -> bool:
        """Say whether the dataset would now begin as the ended epoch `earlier` did.

        It does if the end of an epoch puts its cursor back.
        """
        found = _in_a_copy(lambda output: output.write(b"%r" % self._first_digest(earlier, index)))
        return earlier.ended and any(b"%r" % mark.digest == found for mark in earlier.earlier_marks[:1])

    def _has_a_cursor(self, earlier: StreamPosition, index: Any, if_unknown: bool) -> bool:
        """Say whether the place at which an epoch begins depends on how far the last one was read."""

        def reopen_after(further_batches: int, output: IO[bytes]) -> None:
            self._first_digest(earlier, index)
            before = kept_numbers.look(self._spec.roots)
            with suppress_faults():
                for _ in range(further_batches):
                    self.fetcher.fetch(index)  # type: ignore[union-attr]
            digest = self._first_digest(earlier, index)
            after = kept_numbers.look(self._spec.roots)
            has_moved = bool(kept_numbers.counters(before, after) or kept_numbers.cursors(before, after))
            output.write(b"%d %r" % (has_moved, digest))

        one, same, further = (_in_a_copy(functools.partial(reopen_after, count)) for count in (0, 0, 1))
        if not (one and same and further):  # there can be no copy
            return if_unknown
        if one == same:
            return one != further
        return further.startswith(b"1")  # its batches vary anyway, so go by whether a number moved

    def from_start(self, position: StreamPosition, index: Any) -> int:
        """Open the epoch again and fast-forward to `position`. Returns how many batches were compared."""
        self._generators.search_and_restore(position.start_states)
        try:
            self.open(Epoch(position.epoch, position.shared_seed), position.origin)
        except Exception as error:
            raise NotReached(1, error) from None
        return self.fast_forward(position, index)

    def from_state(self, position: StreamPosition, index: Any, resumption: Resumption) -> int:
        """Load a saved state and fast-forward to `position`. Returns how many batches were compared.

        The code at the top of `__iter__` runs again, and may seed the generators or shuffle with them. With
        `opens_as_at_first` it gets those of the epoch's start, and the right ones are restored one batch
        later. That cannot work where they choose the items, so the trainer has both tried.
        """
        saved = position.state_aged(resumption.age)
        opens_as_at_first = resumption.opens_as_at_first
        self._generators.search_and_restore(position.start_states if opens_as_at_first else saved.states)
        fetcher = self._load(saved, position)
        if opens_as_at_first and saved.one_later:
            with suppress_faults():
                fetcher.fetch(index)
            mark, states = saved.one_later
            fetcher.move_to(mark, position.start_states)
            self._generators.search_and_restore(states)
        else:
            self._generators.search_and_restore(saved.states)
        compared = self.fast_forward(position, index, position.held if resumption.age else None)
        if shuffles.rebuilt_other_rows():
            raise NotReached(position.mark.batches, None, ["the rows in its shuffle buffer"])
        return compared

    def continue_from_state(self, position: StreamPosition, index: Any, may_try_it: bool) -> None:
        """Load the state that was saved at `position`, with nothing to compare.

        With `may_try_it` a fork first takes a batch, since a generator meets a state that it cannot load only
        at its first item.
        """

        def take_a_batch(output: IO[bytes]) -> None:
            with contextlib.suppress(EndOfStream):
                self._load(position.saved[0], position).fetch(index)
            output.write(b"=")

        if may_try_it and IS_LINUX and not _in_a_copy(take_a_batch):
            raise NotReached(position.mark.batches + 1)
        self._load(position.saved[0], position)

    def _load(self, saved: StreamState, position: StreamPosition) -> StreamFetcher:
        try:
            fetcher = self.open(Epoch(position.epoch, position.shared_seed), saved.pickled)
        except Exception as error:
            raise NotReached(saved.mark.batches, error) from None
        fetcher.move_to(saved.mark, position.start_states)
        fetcher.is_exhausted = saved.is_exhausted
        return fetcher

    def keeps_what_it_loads(self, position: StreamPosition, index: Any, resumption: Resumption) -> bool:
        """Say whether the dataset would begin every later epoch at a state that it has once been given.

        Hugging Face's do. Others go on from where they got to, or start again. Raises `SpentOnATrial`.
        """
        dataset = self._spec.dataset
        if shuffles.has_places(position.saved[0].pickled):  # a trial would rebuild the buffer twice
            return True
        if not dataset_state.is_stateful(dataset):
            return False
        if resumption.keeps_what_it_loads is not None:
            return resumption.keeps_what_it_loads

        def opens_alike() -> bool:
            first, second = (
                (self._first_digest(position, index, state), dataset_state.take(dataset, None))
                for state in (position.saved[0].pickled, None)
            )
            return any(map(operator.eq, first, second))

        if IS_LINUX:
            return _in_a_copy(lambda output: output.write(b"%d" % opens_alike())) == b"1"
        keeps = True
        with suppress_faults():
            keeps = opens_alike()
        raise SpentOnATrial(keeps)

    def fast_forward(self, position: StreamPosition, index: Any, held: Held | None = None) -> int:
        """Make and compare the batches up to `position`, and return their number. Raises `NotReached`.

        With `held`, as many items must be waiting in the stream as did before.
        """
        fetcher = self.fetcher
        assert fetcher is not None
        expected = {mark.batches: mark.digest for mark in (*position.earlier_marks, position.mark)}
        counts = range(fetcher.mark.batches + 1, position.mark.batches + 1)
        for count in counts:
            batch = failed = None
            try:
                batch = fetcher.fetch(index)
                fingerprint = fingerprint_of(batch)
            except EndOfStream:
                raise NotReached(count) from None
            except Exception as error:
                fingerprint = fingerprint_of_error(error)
                failed = NotReached(count, error)
            fetcher.count(fingerprint)
            if failed and failed.failure.kind is FailureKind.INTERRUPTED and count not in position.failed:
                raise failed
            if fetcher.mark.digest != expected.get(count, fetcher.mark.digest):
                is_last = count == position.mark.batches and fingerprint and position.fingerprint
                parts = differing_parts(batch, fingerprint, position.fingerprint) if is_last else None
                raise failed or NotReached(count, None, parts)
            if held and count == held.batches:
                missing = held.missing_from(held_items.count(self._spec.dataset, fetcher.items))
                if missing:
                    raise NotReached(count, None, [f"the items that wait in {name}" for name in missing])
        return len(counts)
