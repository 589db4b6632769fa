"""The worker of a map-style dataset."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from typing import Any

from ...diagnosis import checks
from ...forensics import opened_files
from ...forensics.evidence import CHECKING, Failure, FailureKind, Stage
from ...forensics.progress import SERIAL, Stopped
from ...system.signal_handlers import suppress_faults
from ...transport.ends import ChannelClosed
from ...transport.unpacking import unpack_index
from ..protocol import (
    AllSkipped,
    BatchRequest,
    Content,
    DatasetState,
    FirstUse,
    Notice,
    Opened,
    SamplesLoaded,
    StoppedShort,
    ThrownAway,
    Witnessed,
)
from ..state import shared_sources
from ..state.fingerprint import FULL_DETAIL, LEAST_DETAIL, Fingerprint, fingerprint_of, fingerprint_of_packed
from ..state.snapshots import MendedBatch
from . import dataset_state
from .input_watch import InputWatch
from .loop import Worker
from .map_fetcher import MapFetcher
from .map_takeover import MapTakeover, UnusedMembers
from .repeated_load import files_read_in_turn
from .replacement_check import identify
from .retry import NoSampleLeft
from .retry_check import Damaged

_SHARE_FOR_FINGERPRINTS = 0.01
_BATCHES_BETWEEN_TIMINGS = 8
_FIRST_SAMPLES_WITNESSED = 32
"""Witness this many samples of each epoch: enough for labels of two classes to tell records apart."""
_MOST_STOPS = 100
"""A dataset that catches `Stopped` more often than this would try again for ever."""


class MapWorker(Worker):
    """A worker that answers each request from its index and the generators' state alone."""

    _has_taken_over = False
    _witnessed_in = -1
    _loaded_state: bytes | None = None
    """The state that the dataset was last given, which need not be given again until a sample is loaded."""
    _detail = 8 * LEAST_DETAIL
    _times_stopped = 0

    def set_up(self) -> None:
        super().set_up()
        self._fetcher = self._new_fetcher()
        self._unused = UnusedMembers(self._spec)
        self._saver = None
        if self._config.batches_per_state is not None and dataset_state.is_stateful(self._spec.dataset):
            self._saver = dataset_state.StateSaver(self._config, None, self._generators, self._progress)

    def _load_dataset_state(self, pickled: bytes | None) -> None:
        if pickled and pickled is not self._loaded_state:
            self._progress.enter(Stage.OPENING)
            dataset_state.load_into_dataset(self._spec.dataset, pickled)
            self._loaded_state = pickled

    def _new_fetcher(self) -> MapFetcher:
        good_keys = [key for packed in self._config.known.witness for key in unpack_index(packed)]
        is_training = self._config.is_training
        return MapFetcher(self._spec, self._progress, self._generators, BaseException, good_keys, is_training)

    def _answer(self, request: BatchRequest) -> None:
        fetcher, overrides = self._fetcher, request.overrides
        assert isinstance(fetcher, MapFetcher)
        inputs = self._watch_inputs(request) if request.notes_inputs and self._batches else None
        batch = fingerprint = None
        notices: tuple[Notice, ...] = ()
        content: Content
        try:
            index = unpack_index(request.packed_index)
            if overrides and overrides.repeating:
                keys = self._spec.keys_in(index)
                content = files_read_in_turn(lambda: list(map(fetcher.load, keys)), self._generators)
            elif overrides and overrides.witness:
                self._prepare_blamelessly(request)
                found = identify(self._spec, fetcher, [overrides.witness], lambda _: self._states)
                content = SamplesLoaded(are_other_records=found.shows_other_records())
            elif overrides and overrides.opening:
                self._load_dataset_state(self._inherited.dataset_state if not self._batches else None)
                content = Opened()
            else:
                if overrides and overrides.probing:
                    opened_files.watch(self._progress)
                self._prepare_blamelessly(request)
                if request.epoch != self._witnessed_in:
                    self._witnessed_in = request.epoch
                    fetcher.witnesses_wanted = _FIRST_SAMPLES_WITNESSED
                began = time.perf_counter()
                reduced: dict[int, Any] = {}
                batch = fetcher.fetch(index, self._states, overrides, self._inbox)
                if overrides and overrides.probing:
                    content = SamplesLoaded(fingerprint_of(fetcher.samples) if overrides.compares else ())
                else:
                    content = self._pack(batch, reduced)
                is_whole = not any(failure.left_out or failure.was_redrawn for failure in fetcher.failures)
                if self._config.is_training and is_whole and not (overrides and overrides.changes_the_batch):
                    fingerprint = self._fingerprint(batch, content, reduced, began)
                    if self._unused.remain and self._unused.has_any_in(request.packed_index):
                        is_known = self._config.autoscale or self._batches
                        notices = (FirstUse({} if is_known else self._states),)
                    if fetcher.retried:
                        notices += (fetcher.retried,)
                    if fetcher.witnessed:
                        notices += (Witnessed(fetcher.witnessed),)
                if self._config.is_training and fetcher.slots is not None:
                    drawn = self._generators.drawn_since(self._states)
                    whole = fingerprint or fingerprint_of_packed(batch, content, FULL_DETAIL, reduced)
                    notices += (MendedBatch(fetcher.slots, drawn, whole),)
        except NoSampleLeft:
            content = SamplesLoaded() if overrides and overrides.probing else AllSkipped()
        except BaseException as error:
            if inputs:
                inputs.pause()  # the worker may be on its way out
            content = self._failure(error, batch)
        if overrides and overrides.thrown_away and fingerprint and self._check == checks.SAME_LAST_BATCH:
            is_the_same = self._has_repeated(overrides.thrown_away, fingerprint)
            self._check = checks.SAME_LAST_BATCH if is_the_same else checks.MADE_DIFFERENTLY
        if inputs:
            account = inputs.end()
            notices += (account,)
            if fingerprint and not account.is_complete:  # a new worker's may be compared with it
                fingerprint = fingerprint_of_packed(batch, content, FULL_DETAIL, reduced)
        del batch
        if self._saver:
            try:
                if saved := self._saver.now():
                    notices += (DatasetState(saved),)
            except Exception as error:
                content, fingerprint = self._failure(error, None), None
        if type(content) is Failure and content.kind is FailureKind.INTERRUPTED:
            if not shared_sources.holds_a_shared_lock(self._spec.roots):
                self._ask_to_be_replaced(content)
            content = checks.retry_given_up(content, content.parts[0], flag_would_help=False)
        self._reply(content, fingerprint, notices)

    def _has_repeated(self, first: ThrownAway, fingerprint: Fingerprint) -> bool:
        """Say whether the batch is the same, and has drawn as much from the generators it began with."""
        now, drawn = self._generators.capture(), first.states.keys() & self._states.keys()
        return fingerprint == first.fingerprint and all(now.get(name) == first.states[name] for name in drawn)

    @functools.cached_property
    def _inputs(self) -> InputWatch | None:
        """None if no watch can be set up. With no account, the worker gets no early task."""
        with suppress_faults():
            return InputWatch(self._spec.roots)
        return None

    def _watch_inputs(self, request: BatchRequest) -> InputWatch | None:
        """Start a batch's account. A worker's first batch has none, since it may set the dataset up."""
        if self._inputs:
            self._inputs.begin(self._stop_short if request.is_early else None)
        return self._inputs

    def _stop_short(self) -> None:
        """Give an early batch up, and once dismissed raise `Stopped`, so that its locks are released."""
        self._times_stopped += 1
        if self._times_stopped > _MOST_STOPS:
            os._exit(0)
        with contextlib.suppress(ChannelClosed):
            if self._times_stopped == 1:
                self._inbox.send(StoppedShort())
                self._await_dismissal()
        raise Stopped

    def _prepare_blamelessly(self, request: BatchRequest) -> None:
        """Prepare for the request, and see that no sample is blamed for an error in doing so.

        A load that was thrown away leaves its stage and its slot behind.
        """
        try:
            self._prepare_for(request)
        except Damaged as damaged:
            damaged.slot = -1  # that is another batch's
            raise
        except Exception:
            if self._progress.position.stage is not Stage.OPENING:  # the dataset's `load_state_dict`
                self._progress.enter(Stage.IDLE)
            raise

    def _prepare_for(self, request: BatchRequest) -> None:
        """Put the generators in the state in which the batch begins."""
        if not self._has_taken_over:
            self._take_over(request)
        if request.overrides and request.overrides.start_states is not None:
            self._restore(self._fresh_states | request.overrides.start_states)

    def _fingerprint(self, batch: Any, packed: Content, reduced: dict[int, Any], began: float) -> Fingerprint:
        """Take the batch's fingerprint, in as much detail as a small share of the batch's time allows."""
        assert self._fetcher is not None
        may_be_compared = self._fetcher.failures or (self._is_replacement and not self._batches)
        if may_be_compared or self._config.takes_full_fingerprints:
            return fingerprint_of_packed(batch, packed, FULL_DETAIL, reduced)
        if self._batches % _BATCHES_BETWEEN_TIMINGS and self._batches > 2:
            return fingerprint_of_packed(batch, packed, self._detail, reduced)
        made = time.perf_counter()
        fingerprint = fingerprint_of_packed(batch, packed, self._detail, reduced)
        cost = time.perf_counter() - made
        allowed = _SHARE_FOR_FINGERPRINTS * (made - began)
        if cost > 2 * allowed:
            self._detail = LEAST_DETAIL
        elif cost > allowed:
            self._detail = max(self._detail // 8, LEAST_DETAIL)
        elif 8 * cost < allowed:
            self._detail = min(self._detail * 8, FULL_DETAIL)
        return fingerprint

    def _take_over(self, request: BatchRequest) -> None:
        """Check this worker against its predecessor before its first batch, and restore that one's state."""
        self._has_taken_over = True
        state = self._inherited
        if state.first_uses:
            for packed_index in state.first_uses.packed_indices:
                self._unused.has_any_in(packed_index)
        if not self._may_load_twice:
            self._check = checks.NOT_LOADED_TWICE
        elif state.last and self._config.is_training:
            self._progress.cells[SERIAL] = CHECKING
            takeover = MapTakeover(
                self._new_fetcher(), self._generators, state, self._fresh_states, self._spec
            )
            self._check = takeover.check(request.epoch, self._has_drawn)
            self._progress.cells[SERIAL] = request.serial
        elif self._has_drawn:
            # A dataset may seed generators on first use: use it, and only then restore them.
            with suppress_faults():  # the real attempt will meet the same
                self._new_fetcher().rehearse(unpack_index(request.packed_index), request.overrides)
        if self._is_replacement and not self._check:
            self._check = checks.NO_BATCH
        if state.last or self._has_drawn:
            self._loaded_state = None
        self._load_dataset_state(state.dataset_state)
        if state.last or self._has_drawn or state.dataset_state:
            self._restore(state.states)
