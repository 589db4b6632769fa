"""The worker of an `IterableDataset`."""

from __future__ import annotations

import dataclasses
import os
import time
from typing import Any

from ...diagnosis import checks
from ...forensics import progress as progress_page
from ...forensics.evidence import Failure, FailureKind, Stage
from ...forensics.exceptions import is_storage_trouble
from ...forensics.progress import FAST_FORWARDING
from ...forksafety import offsets
from ...system import libc
from ...system.close_on_fork import close_on_fork
from ...transport.collation import collate_into
from ...transport.unpacking import unpack_index
from ..core.messages import Epoch
from ..protocol import (
    BatchRequest,
    CannotBeCopied,
    Content,
    DatasetState,
    KeepsItems,
    KeepsWhatItLoads,
    MemoryLimitExceeded,
    Opened,
    StreamEnded,
    decode_args,
)
from ..shuffles import library as shuffles
from ..state import held_items, shared_sources
from ..state.fingerprint import FULL_DETAIL, Fingerprint, fingerprint_of, fingerprint_of_packed
from ..state.snapshots import ResumeFrom, Resumption, Shuffles, States, StreamPosition, StreamStep
from .checks import WorkerChecks
from .dataset_state import StateSaver
from .loop import Worker
from .standby import Standbys, Woken
from .stream_fetcher import EndOfStream
from .stream_reader import NotReached, SpentOnATrial, StreamReader, fingerprint_of_error

_BATCHES_FOR_A_CHECKED_STATE = 3
_STALE = Failure(FailureKind.STALE, Stage.OPENING, None, None)


class StreamWorker(Worker):
    """A worker that reads its own stream. A replacement first finds its predecessor's place in it."""

    # A stream that makes its generator in __iter__ often wants the same shuffle in every worker.
    _compares_new_generators = False
    _epoch = -1
    _has_ended = False
    _can_be_resumed = False
    _goes_on_after_errors = False
    _is_for_one_epoch = False
    _has_told_of_memory = False
    _loses_a_buffer = False
    _saver: StateSaver | None = None
    _start_states: States | None = None
    """The generators' states in which the stream was opened, until its first batch has told of them."""

    def set_up(self) -> None:
        self._notes_who_asks = bool(offsets.reopened)
        self._standbys = Standbys(self._config.standby_interval)
        self._resumption: Resumption | None = self._inherited.resumption or Resumption()
        """The trainer's instructions for finding the place, until this worker has acted on them."""
        self._takes_states = self._resumption.takes_states
        super().set_up()
        self._reader = StreamReader(self._spec, self._progress, self._generators)

    def _answer(self, request: BatchRequest) -> None:
        index, epoch = unpack_index(request.packed_index), Epoch(request.epoch, request.shared_seed)
        if epoch.number != self._epoch:
            self._start_epoch(epoch)
        resumption, self._resumption = self._resumption, None
        if resumption:
            self._take_over(resumption, epoch, index)
        if self._has_ended:  # the trainer has dropped this request
            return
        if self._reader.fetcher is None:
            self._start_states = self._states
        if request.overrides and request.overrides.opening:
            self._open(epoch)
            return
        start_states, self._start_states = self._start_states, None
        began = time.perf_counter()
        content, fingerprint = self._next(epoch, index, may_retry=not (resumption and resumption.is_last_try))
        if isinstance(content, Failure) and content.kind is FailureKind.INTERRUPTED:
            self._ask_to_be_replaced(content)
        if isinstance(content, StreamEnded) and self._config.batches_per_state is not None:
            self._reply_with_state(content)
        elif self._has_ended:
            self._reply(content, None, self._leftovers())
        else:
            self._reply_with_step(content, fingerprint, time.perf_counter() - began, start_states)

    def _start_epoch(self, epoch: Epoch) -> None:
        """Drop the last epoch's stream, or ask for a new worker if this one cannot begin another."""
        if self._is_for_one_epoch:
            self._ask_to_be_replaced(_STALE)
        self._epoch = epoch.number
        self._has_ended = False
        self._fetcher = self._reader.fetcher = None
        self._saver = None
        self._start_states = None
        self._standbys.start_stream()
        self._has_told_of_memory = False

    def _open(self, epoch: Epoch) -> None:
        try:
            self._fetcher = self._reader.fetcher or self._reader.open(epoch)
        except BaseException as error:
            self._has_ended = True
            self._reply(self._failure(error, None))
        else:
            self._reply_with_state(Opened())

    def _reply_with_state(self, content: Content) -> None:
        assert self._reader.fetcher is not None
        try:
            saved = StateSaver(
                self._config, self._reader.fetcher.items, self._generators, self._progress
            ).now()
        except Exception as error:
            content, saved = self._failure(error, None), None
        self._reply(content, None, (DatasetState(saved),) if saved else ())

    def _leftovers(self) -> tuple[KeepsItems, ...]:
        """Return a notice if a persistent worker's dataset still holds items at the end of its epoch."""
        counts = held_items.count(self._spec.dataset) if self._config.is_persistent and self._saver else {}
        has_any = any(count and count != self._held_at_first.get(name) for name, count in counts.items())
        return (KeepsItems(),) if has_any else ()

    def _next(self, epoch: Epoch, index: Any, may_retry: bool) -> tuple[Content, Fingerprint]:
        """Make and pack the next batch, or describe why there is none. Returns it with its fingerprint."""
        fetcher = self._reader.fetcher
        batch = None
        reduced: dict[int, Any] = {}
        content: Content
        try:
            fetcher = self._fetcher = fetcher or self._reader.open(epoch)
            batch = fetcher.fetch(index)
            content = self._pack(batch, reduced)
            fingerprint = fingerprint_of_packed(batch, content, FULL_DETAIL, reduced)
        except EndOfStream:
            self._has_ended = True
            return StreamEnded(), ()
        except BaseException as error:
            stage = self._progress.position.stage
            self._has_ended = fetcher is None
            # A fast-forward does not pack.
            fingerprint = fingerprint_of(batch) if stage is Stage.PACK else fingerprint_of_error(error)
            content = self._failure(error, batch)
            can_be_retried = may_retry and stage <= Stage.SAMPLE and is_storage_trouble(error)
            if can_be_retried and self._needs_a_new_worker():
                content = dataclasses.replace(content, kind=FailureKind.INTERRUPTED)
            if content.kind is FailureKind.RAISED and stage is Stage.SAMPLE:
                self._goes_on_after_errors = True
        if fetcher:
            fetcher.count(fingerprint)
        return content, fingerprint

    def _needs_a_new_worker(self) -> bool:
        """Say whether another worker should take the stream over after a storage error.

        An iterator that may go on by itself is left to, if it cannot be resumed.
        """
        fetcher = self._reader.fetcher
        if shared_sources.holds_a_shared_lock(self._spec.roots):
            return False
        # Python's own iterators, such as a generator, do not go on after an error.
        if fetcher is None or type(fetcher.items).__module__ in ("builtins", "itertools"):
            return True
        return self._can_be_resumed and not self._goes_on_after_errors

    def _reply_with_step(
        self, content: Content, fingerprint: Fingerprint, seconds: float, start: States | None
    ) -> None:
        """Reply with a batch and the stream's new place, and with a saved state or a standby if due."""
        fetcher = self._reader.fetcher
        assert fetcher is not None
        self._progress.enter(Stage.WAITING)
        notices: tuple[CannotBeCopied, ...] = ()
        if self._saver is None:
            self._saver = StateSaver(self._config, fetcher.items, self._generators, self._progress)
            self._held_at_first = held_items.count(self._spec.dataset)
            self._loses_a_buffer = self._saver.has_states and shuffles.has_unfollowed_shuffle(
                self._spec.dataset
            )
            if obstacle := self._standbys.obstacle():
                notices = (CannotBeCopied(obstacle, shuffles.remedy_for_threads(self._spec.dataset)),)
        saved = None
        fds: list[int] = []
        if not isinstance(content, Failure):
            try:
                if self._takes_states:
                    saved = self._saver.after_batch(fetcher.mark.batches, seconds)
            except Exception as error:
                content = self._failure(error, None)
            if self._standbys.is_due(seconds):
                states = self._generators.capture()
                if isinstance(forked := self._standbys.fork(), Woken):
                    self._generators.restore(states)  # Python seeds `random` anew in a fork
                    self._wake(forked)
                    return
                fds = forked
        if saved or fds:
            self._can_be_resumed = True
        held = held_items.count(self._spec.dataset, fetcher.items) if self._saver.has_states else None
        step = StreamStep(
            fetcher.mark.items,
            fetcher.mark.digest,
            seconds,
            start,
            saved,
            bool(fds),
            fetcher.is_exhausted,
            held,
            Shuffles(can_be_rebuilt=False) if self._loses_a_buffer else shuffles.running(),
            fetcher.span,
        )
        self._reply(content, fingerprint, notices, step, fds)

    def _wake(self, woken: Woken) -> None:
        """Go on as a new worker, whose next request finds it behind its predecessor."""
        libc.map_over(
            libc.address_of(self._progress.cells), progress_page.SIZE, woken.progress, populate=False
        )
        os.dup2(woken.progress, self._progress.fd, inheritable=False)
        os.close(woken.progress)
        from ...transport.channel import Channel  # which only Linux can import

        self._connect(close_on_fork(Channel(woken.channel, self._config.prefetch)))
        collate_into(self._slabs)
        offsets.reopened.clear()  # how it reads them has been judged
        self._checks = WorkerChecks(self._generators, None, False, set())
        received = self._channel.receive(wait=True)
        assert received is not None
        self._inherited = decode_args(received[0], self._config.users_objects).state
        self._is_replacement = True
        self._check = None
        self._resumption = self._inherited.resumption
        self._can_be_resumed = True

    def _take_over(self, resumption: Resumption, epoch: Epoch, index: Any) -> None:
        """Get to the predecessor's place and note how that was checked, or else ask to be replaced."""
        if resumption.delay:
            self._progress.enter(Stage.WAITING)
            time.sleep(resumption.delay)
        position = self._inherited.stream_in(epoch.number)
        resume_from = resumption.way
        if resume_from is ResumeFrom.STANDBY and self._reader.fetcher is None:
            resume_from = ResumeFrom.START  # an experiment's worker is no copy
        earlier = self._inherited.stream_before(epoch.number) if self._may_load_twice else None
        if not (position or earlier):
            self._check = checks.NOTHING_DELIVERED if self._is_replacement else None
            return
        self._progress.cells[FAST_FORWARDING] = 1
        reader = self._reader
        has_history = True
        is_from_a_state = resume_from in (ResumeFrom.STATE, ResumeFrom.UNCHECKED_STATE)
        try:
            if position and is_from_a_state and self._config.is_persistent and self._may_load_twice:
                self._is_for_one_epoch = reader.keeps_what_it_loads(position, index, resumption)
            if earlier and resume_from is not ResumeFrom.STANDBY:
                must_be_exact = position is None and not resumption.may_differ
                has_history = reader.repeat_earlier_epochs(earlier, index, resumption, must_be_exact)
            self._check = checks.NOTHING_DELIVERED
            if position:
                compared = self._find_place(resumption._replace(way=resume_from), position, index)
                if compared:
                    self._check = checks.same_stream(resume_from.value, compared, has_history)
                elif resume_from is ResumeFrom.STANDBY:
                    self._check = checks.FRESH_STANDBY
                self._goes_on_after_errors = bool(position.failed)
                if position.saved:
                    self._can_be_resumed = True
        except NotReached as miss:
            self._check = None
            self._progress.cells[FAST_FORWARDING] = 0
            self._ask_to_be_replaced(miss.failure)
        except SpentOnATrial as trial:
            self._check = None
            self._progress.cells[FAST_FORWARDING] = 0
            self._ask_to_be_replaced(_STALE, (KeepsWhatItLoads(trial.keeps_what_it_loads),))
        finally:
            self._progress.cells[FAST_FORWARDING] = 0
        self._restore(self._inherited.states)

    def _find_place(self, resumption: Resumption, position: StreamPosition, index: Any) -> int:
        """Bring the stream to `position` as `resumption` says. Returns how many batches were compared."""
        reader, resume_from = self._reader, resumption.way
        if resume_from is ResumeFrom.START:
            return reader.from_start(position, index)
        self._can_be_resumed = True
        if resume_from is ResumeFrom.STANDBY:
            return reader.fast_forward(position, index)
        if resume_from is ResumeFrom.STATE:
            return reader.from_state(position, index, resumption)
        reader.continue_from_state(position, index, self._may_load_twice)
        return 0

    def _memory_limit_exceeded(self) -> MemoryLimitExceeded | None:
        fetcher = self._reader.fetcher
        made = min(self._batches, fetcher.mark.batches if fetcher else 0)
        is_too_early = self._batches > 0 and made < _BATCHES_FOR_A_CHECKED_STATE
        if is_too_early or self._has_ended or self._has_told_of_memory:
            return None
        return super()._memory_limit_exceeded()

    def _after_exceeding_memory_limit(self) -> None:
        """Go on reading. The trainer dismisses this worker only if it finds that another can take over."""
        self._has_told_of_memory = True

    def _leave(self) -> None:
        self._reader.fetcher = self._saver = None
        super()._leave()
        self._channel.close()
        self._standbys.leave()
