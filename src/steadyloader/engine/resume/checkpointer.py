"""`state_dict()` and `load_state_dict()` of a loader, and what its iterators need for them.

A place is valid only between the calls of `iter()` and `next()`. So each call first notes the place,
which is cheap while nobody writes it out. A signal handler that takes a state within the call gets the note.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from ... import torch_private
from ...diagnosis import resumes
from ...diagnosis.finding import Finding
from ...report.console import carry_on
from ...system.signal_handlers import suppress_faults
from ..reporting.loader_record import LOADED_STATE, keeps_its_place, record_of
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from ..sampling.index_stream import IndexMark, IndexStream
from . import distributed_checkpoint, other_ranks, started_workers, state_format
from .epoch_starts import EpochStarts, digests_of, undo_half_made_draws
from .hugging_face import StreamStarts
from .identity import Identity, check_identity, identity_of
from .sampler_tracker import Reopen, SamplerPosition, SamplerTracker, StreamOf
from .state_format import LoaderState, Share


class PlaceNotReached(Exception):
    """The workers of a stream that `may_read_again` cannot show that they are at the state's place."""


class Epoch(Protocol):
    """An iterator's epoch, as far as a state is concerned. It outlives the iterator, which `break` drops."""

    @property
    def is_over(self) -> bool: ...

    def add_to(self, state: LoaderState, is_wanted: bool) -> None:
        """Fill in the epoch's part of a state. Unless that `is_wanted`, it is only a note."""


class _Latest:
    """The checkpointer whose place is the loader's: that of its latest iterator."""

    def __init__(self) -> None:
        self.checkpointer = Checkpointer()


def checkpointer_of(loader: Any) -> Checkpointer:
    return record_of(loader).memory(_Latest).checkpointer


def checkpointer_for_a_new_iterator(loader: Any) -> Checkpointer | None:
    """Return the loader's checkpointer from now on, if it keeps its place. Earlier iterators keep theirs."""
    if not keeps_its_place(loader) and record_of(loader).memory_if_any(_Latest) is None:
        return None
    latest = record_of(loader).memory(_Latest)
    successor = copy.copy(latest.checkpointer)
    successor.sampler = copy.copy(successor.sampler)
    latest.checkpointer = successor
    return successor


class Checkpointer:
    """One iterator's place, with what earlier ones have left. It holds nothing that leads to the loader."""

    def __init__(self) -> None:
        self._epoch_starts = EpochStarts()
        self.sampler = SamplerTracker(self._epoch_starts.note)
        self.stream_starts = StreamStarts()
        self.epoch: Epoch | None = None
        self.findings: list[Finding] = []
        """On the latest resume, for its iterator to report."""
        self.may_read_again = False
        """Whether the script would have read a stream again to skip, which is then the last resort."""
        self.must_read_again = False
        self._had_started_workers = False
        self._share: Share | None = None
        self._loader_epoch = -1
        self._resumed_from: LoaderState | None = None
        """Until the first batch after a resume."""
        self._note: LoaderState | None = None
        """The place before the `iter()` or `next()` that is about to run, is running, or has raised."""
        self._is_note_new = False
        self._raised_at: tuple[int, ...] = ()
        """Digests of the trainer's generators as the last `next()` left them, if it raised."""

    def _attach(self, loader: Any) -> None:
        roots = {} if loader.num_workers else {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self.sampler.attach(loader, roots)
        self.identity, self._counters = identity_of(loader), record_of(loader).counters

    # Saving

    def state_dict(self, loader: Any) -> dict[str, Any]:
        if LOADED_STATE in vars(loader):
            return copy.deepcopy(dict(vars(loader)[LOADED_STATE]))
        place = self.place(loader)
        if self._note and not self._is_note_new:  # a call is running, or has raised
            digests = self._raised_at or digests_of(self.sampler.generators.capture())
            place = dataclasses.replace(place, interrupted_at=digests)
        return distributed_checkpoint.as_template(state_format.write(place))

    def place(self, loader: Any, is_over: bool = False) -> LoaderState:
        """Return the place after the last batch. `is_over` is for a loop that has no wish for another."""
        if LOADED_STATE in vars(loader):
            return state_format.read(vars(loader)[LOADED_STATE], torch_private.world_size_and_rank()[1])
        if self.epoch is None:  # the script may have joined its ranks or swapped the sampler since
            self._attach(loader)
        known = self._note or self._resumed_from
        if known and (known.is_over or not is_over):
            return known
        return self._place(is_over)

    def place_before_next(self, loader: Any) -> LoaderState | None:
        """Return the place for a framework that asks before each batch, and seldom stores the answer."""
        if self.epoch is None or self.epoch.is_over:
            return self.place(loader)
        if not self._is_note_new:
            self._note = self._resumed_from or self._noted(asks_the_sampler=True)
            self._is_note_new = True
        return self._note

    def before_next(self) -> None:
        if not self._is_note_new and self.epoch and not self.epoch.is_over:
            self._note = self._resumed_from or self._noted(asks_the_sampler=False)
        self._resumed_from, self._is_note_new, self._raised_at = None, False, ()

    def after_error(self) -> None:
        self._raised_at = digests_of(self.sampler.generators.capture())

    def after_next(self) -> None:
        """Note that `next()` has given a batch, or ended the epoch."""
        self._note = None

    def _noted(self, asks_the_sampler: bool) -> LoaderState | None:
        try:
            return self._with_epoch(
                self.sampler.quick_position(asks_the_sampler), is_over=False, is_wanted=False
            )
        except Exception as error:
            carry_on("noting a loader's place", error)
            return None

    def _place(self, is_over: bool) -> LoaderState:
        is_over = is_over or self.epoch is None or self.epoch.is_over
        return self._with_epoch(self.sampler.position(is_over), is_over, is_wanted=True)

    def _with_epoch(self, mark: SamplerPosition, is_over: bool, is_wanted: bool) -> LoaderState:
        state = LoaderState(self.identity, mark, self._loader_epoch, is_over=is_over)
        state.next_batch = self._counters.next_batch
        state.share, state.epoch_starts = self._share, self._epoch_starts.digests
        if self.epoch:
            self.epoch.add_to(state, is_wanted)
        return state

    # Loading

    def load_state_dict(self, loader: Any, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and not state:
            return
        own = identity_of(loader)
        place = state_format.read(state, own.rank)
        if own.world_size == 1:  # a script may join its ranks only later
            own = own._replace(world_size=place.identity.world_size)
        _check(place, own, loader)
        vars(loader)[LOADED_STATE] = copy.deepcopy(dict(state))
        self.epoch = self._note = self._resumed_from = None
        loader._iterator = None

    def take(self, loader: Any, is_autoscaled: bool = False) -> LoaderState | None:
        """Return the state that a new iterator is to go on from. It stays loaded until that has begun."""
        self._attach(loader)
        self.findings, self._share = [], other_ranks.share_of(loader)
        if LOADED_STATE not in vars(loader):
            is_persistent = bool(loader.num_workers and loader.persistent_workers)
            self._had_started_workers = is_persistent and started_workers.had_started(self.identity)
            self.before_an_epoch()
            return None
        own = self.identity
        state = state_format.read(vars(loader)[LOADED_STATE], own.rank)
        _check(state, own, loader)
        loader_record = record_of(loader)
        loader_record.epoch = state.loader_epoch
        self._counters.next_batch = state.handed_over if state.next_batch is None else state.next_batch
        if not state.is_over:
            loader_record.epoch -= 1  # `iter()` adds one, so step back to go on in the same epoch
        undo_half_made_draws(state, self.sampler.generators)
        self._epoch_starts.resume(state, self.sampler.generators)
        self._was_in_process, self._is_in_process = not state.identity.num_workers, not own.num_workers
        self._generator, self._rest = loader.generator, None
        if other_ranks.is_divided_anew(state, loader):
            state = self._divided_anew(state, loader)
        else:
            self._keep_workers_that_fit(state, loader, is_autoscaled)
            if state.share and state.share.taken_before and not state.is_over:
                self._share = state.share
        if self._share and self._share.taken_before:
            self._rest = functools.partial(other_ranks.rest_of_the_epoch, loader._index_sampler, self._share)
        if state.is_over:
            if own.rank == state.identity.rank:
                self._restore_between_epochs(state)
            self.before_an_epoch()
        return state

    def _keep_workers_that_fit(self, state: LoaderState, loader: Any, is_autoscaled: bool) -> None:
        """Drop the workers' states unless this loader can go on from them, and say what that costs."""
        own, theirs = self.identity, state.identity
        has_workers = state.base_seed is not None and (loader.persistent_workers or not state.is_over)
        if own.rank != theirs.rank:
            obstacle = resumes.other_rank(theirs.rank, own.rank)
        elif is_autoscaled != state.is_autoscaled:
            obstacle = resumes.other_scaling(state.is_autoscaled)
        elif own.num_workers != theirs.num_workers and not is_autoscaled:
            obstacle = resumes.other_worker_count(theirs.num_workers, own.num_workers)
        else:
            obstacle = None
        if obstacle and (has_workers or not state.is_over):
            self.findings.append(obstacle)
        elif own.num_workers > 1 and not state.is_over and not getattr(loader, "in_order", True):
            self.findings.append(resumes.out_of_order())
        if obstacle or not has_workers:
            state.base_seed, state.workers = None, []
        elif self.must_read_again:  # with the same seeds
            self.findings.append(resumes.stream_read_again(state.handed_over))
            state.workers = []

    def _divided_anew(self, state: LoaderState, loader: Any) -> LoaderState:
        """Return the place at which this rank begins its part of what other ranks have left."""
        assert self._share is not None
        fresh = LoaderState(self.identity, state.sampler, state.loader_epoch, is_over=state.is_over)
        if state.is_over:
            own_attributes = other_ranks.only_the_epoch(state.sampler.now.attributes)
            now = state.sampler.now._replace(states={}, attributes=own_attributes, own_state=None)
            return dataclasses.replace(fresh, sampler=state.sampler._replace(now=now))
        assert state.sampler.start is not None
        self.sampler.set_epochs(state.sampler.start.attributes)
        taken = other_ranks.samples_taken(state, loader._index_sampler)
        self._share = self._share._replace(taken_before=taken)
        self.findings.append(resumes.other_ranks(other_ranks.ranks_of(state), self._share.ranks))
        return dataclasses.replace(fresh, sampler=self.sampler.position_of_a_beginning(), share=self._share)

    def before_an_epoch(self) -> None:
        """Note the place, just before torch draws the seeds of an epoch that is not a resumed one."""
        self._note = self._resumed_from = None
        self._is_note_new, self._raised_at = False, ()
        with suppress_faults():  # `state_dict()` will meet the same, if anybody calls it
            self._note = self._place(is_over=True)
        self._epoch_starts.begin(self.sampler.generators)
        if self._share:
            self._share = self._share._replace(taken_before=0)

    def _restore_between_epochs(self, state: LoaderState) -> None:
        """Restore the sampler, but for an epoch's number that the script has set by now."""
        self.sampler.restore(
            state.sampler.now._replace(attributes=self.sampler.unset(state.sampler.now.attributes))
        )

    def open_indices(self, state: LoaderState | None, reopen: Reopen, stream_of: StreamOf) -> IndexStream:
        """Open the sampler, at the state's place if there is one. The caller seeks to `state.indices`."""
        if state is None or state.is_over:
            return self.sampler.begin(reopen, stream_of)
        if state.identity.rank != self.identity.rank:
            # A stream's items are thrown away by whoever reads them.
            skipped = 0 if state.identity.is_stream else state.handed_over
            state.tasks, state.indices = [], IndexMark(pulled=skipped)
            return self.sampler.resume_from_other_rank(state.sampler, reopen, stream_of, skipped)
        reopen_as_then = functools.partial(self._reopen_as_then, reopen)
        indices, is_same = self.sampler.resume(state.sampler, reopen_as_then, stream_of)
        if not is_same:
            self.findings.insert(0, resumes.sampler_differs(state.sampler.pulled))
        return indices

    def report_findings(self, reporter: Reporter) -> None:
        """Warn of the ways in which the latest resume is not exact."""
        while self.findings:
            reporter.record(self.findings.pop(0), BatchContext(None), "warned", resumes.GOES_ON)

    def _reopen_as_then(self, reopen: Reopen) -> Iterator[Any]:
        """Open the sampler with the draws that the state's loader made before it.

        Only without workers does torch draw the base seed after the epoch's start has been noted.
        """
        if self._rest:
            reopen()
            return self._rest()
        if self._was_in_process == self._is_in_process:
            return reopen()
        if self._is_in_process:
            with self.sampler.undone():
                reopen()
            return self.sampler.open()
        indices = reopen()
        torch.empty((), dtype=torch.int64).random_(generator=self._generator)
        return indices

    def follow(self, loader: Any, epoch: Epoch, state: LoaderState | None) -> None:
        """Take an epoch that has begun, from `state` if any, as the loader's place."""
        loaded = vars(loader).get(LOADED_STATE)
        is_resumed = loaded is not None and state is not None and not state.is_over
        self._resumed_from = state_format.read(loaded, self.identity.rank) if is_resumed else None
        self.epoch, self._loader_epoch = epoch, record_of(loader).epoch
        self._note, self._is_note_new = None, False
        self.may_read_again = self.must_read_again = False
        vars(loader).pop(LOADED_STATE, None)

    @contextlib.contextmanager
    def building(self, state: LoaderState | None) -> Iterator[None]:
        """Undo the draws of torch's constructor, if the uninterrupted run did not make them at this point."""
        had_started, self._had_started_workers = self._had_started_workers, False
        is_new_epoch = state is None or (state.is_over and state.base_seed is None)
        if is_new_epoch and not had_started:
            yield
            return
        with self.sampler.undone():
            yield
        if state and state.is_over:  # it may have shuffled a list in place
            self._restore_between_epochs(state)


def _check(state: LoaderState, own: Identity, loader: Any) -> None:
    if other_ranks.is_divided_anew(state, loader):
        own = own._replace(world_size=state.identity.world_size, batch_size=state.identity.batch_size)
    check_identity(state.identity, own)
