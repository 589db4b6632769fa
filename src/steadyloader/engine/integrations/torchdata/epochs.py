"""Begin an epoch from a checkpoint of torchdata's, by its own rules, and keep its latest snapshot."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import pickle
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from .... import torch_private
from ....diagnosis import resumes
from ....transport.unpacking import pack_index
from ...core.policies import EpochStart, Opening
from ...core.schedule import EpochPosition, Task
from ...iterators.policies import Epochs, NewEpoch
from ...protocol import FetchOverrides, WorkerConfig
from ...reporting.observer import BatchContext
from ...resume import hugging_face, state_format
from ...resume.identity import check_identity, identity_of
from ...resume.state_format import LoaderState
from ...sampling.index_stream import IndexWatcher
from ...state.generators import Generators
from ...state.snapshots import States, StreamPosition, WorkerState
from ...worker.dataset_state import is_stateful
from . import extra_key

MODULE = "torchdata.stateful_dataloader.stateful_dataloader"


class Snapshot(NamedTuple):
    """torchdata's word for a step at which the whole loader's state is known."""

    step: int
    last_worker: int
    main: dict[str, Any]
    """The sampler's part."""
    workers: list[WorkerState]


class _SamplerStates(IndexWatcher):
    """The sampler's part of a snapshot, taken after each index that may end one."""

    def __init__(self, sampler: Any, indices: Iterator[Any], skipped: int, every: int) -> None:
        """Follow a sampler that gave `skipped` indices before a checkpoint.

        A state is taken after each `every` indices, or never if that is 0.
        """
        self._owners = {"_sampler_iter_state": indices, "_index_sampler_state": sampler}
        self._stateful = {name for name, owner in self._owners.items() if is_stateful(owner)}
        self._skipped, self._every = skipped, every
        self._drawn = self._kept = 0
        self._taken: deque[tuple[int, dict[str, Any]]] = deque()

    def after_drawing(self, drawn: int) -> None:
        self._drawn = drawn

    def after_excluding(self) -> None:
        self._kept += 1
        if self._every and not self._kept % self._every:
            self._taken.append((self._kept - 1, self.now()))

    def now(self) -> dict[str, Any]:
        states = dict.fromkeys(self._owners)
        for name in self._stateful:
            states[name] = self._owners[name].state_dict()
        return states | {"_sampler_iter_yielded": self._skipped + self._drawn}

    def after(self, number: int) -> dict[str, Any] | None:
        """Return the state that was taken after the index `number`, if any, and forget earlier ones."""
        while self._taken and self._taken[0][0] < number:
            self._taken.popleft()
        if self._taken and self._taken[0][0] == number:
            return self._taken[0][1]
        return None


class _LastTask:
    """The supervisor's listener, which remembers whose batch was handed over last."""

    worker = number = 0

    def on_hand_over(self, task: Task) -> None:
        self.worker, self.number = task.worker, task.number

    def on_epoch_end(self) -> None:
        pass


class TorchdataEpochs(Epochs):
    """The epochs of torchdata's loader. The first goes on from `state`, if there is one."""

    snapshot: Snapshot
    start_states: States
    """The generators from which this epoch's sampler began."""

    def __init__(self, loader: Any, state: Mapping[str, Any] | None) -> None:
        self.identity = identity_of(loader)
        self._state, self.is_resuming = state, state is not None
        self.extra = self._checked(state) if state else None
        """What this package had added to the state."""
        self._rounds = math.ceil((loader.snapshot_every_n_steps or 0) / loader.num_workers)
        """The rounds of all the workers from one snapshot to the next. With 1, every step is a snapshot."""
        self._last = _LastTask()
        self.listeners = [self._last]
        self.is_read_again = False
        """Whether the stream has no state, so that the workers begin at the epoch's start."""
        self.has_stale_states = False
        """Whether a worker's state before its first batch is that of the last epoch's end."""

    def _checked(self, state: Mapping[str, Any]) -> LoaderState | None:
        """Refuse what torchdata does, and return the extra key's content if that fits this loader."""
        if "_snapshot" not in state:
            raise AssertionError("State doesn't contain key '_snapshot' expected for multiprocess dataloader")
        theirs = state["_snapshot"]["_main_snapshot"]["_num_workers"]
        ours = self.identity.num_workers
        if theirs != ours:
            raise AssertionError(f"the loader's state is for {theirs} workers, but this loader has {ours}")
        if extra_key.NAME not in state:
            return None
        extra = state_format.read(state[extra_key.NAME], self.identity.rank)
        with contextlib.suppress(ValueError):  # torchdata loads any state, so only the generators are refused
            check_identity(extra.identity, self.identity)
            return extra
        return None

    def construct(self, iterator: Any, loader: Any, is_autoscaled: bool) -> None:
        torch_private.init_base_iterator(iterator, loader, sys.modules[MODULE]._StatefulBaseDataLoaderIter)
        if self._state:
            main = self._state["_snapshot"]["_main_snapshot"]
            iterator._base_seed = main.get("_base_seed", iterator._base_seed)
            iterator._shared_seed = main.get("_shared_seed", iterator._shared_seed)

    def configured(self, config: WorkerConfig, loader: Any) -> WorkerConfig:
        return dataclasses.replace(config, batches_per_state=self._rounds, is_torchdatas=True)

    # The start of an epoch

    def begin(self, epoch: NewEpoch) -> EpochStart:
        sampler, spec = epoch.iterator._index_sampler, epoch.config.spec
        generators = Generators({"generator": epoch.loader.generator, "sampler": sampler})
        self.start_states = generators.capture()
        indices = epoch.reopen()
        position = None
        skipped = 0
        self.is_read_again = False
        if self._state:
            snapshot = self._state["_snapshot"]
            position = self._position_of(snapshot, epoch)
            if not self.is_read_again:
                main = snapshot["_main_snapshot"]
                skipped = main["_sampler_iter_yielded"]
                epoch.iterator._shared_seed = main["_shared_seed"]
                indices = self._restored_sampler(main, sampler, indices, generators)

        every = 0
        if spec.loads_by_index:
            every = 1 if self._rounds == 1 else self._rounds * epoch.config.num_workers
        self._sampler_states = _SamplerStates(sampler, indices, skipped, every)
        self._first_main = self._sampler_states.now()
        stream = epoch.stream_of(indices)
        stream.watchers.append(self._sampler_states)
        return EpochStart(stream, epoch.iterator._shared_seed, position, _opening_for(epoch))

    def _restored_sampler(
        self, main: Mapping[str, Any], sampler: Any, indices: Iterator[Any], generators: Generators
    ) -> Iterator[Any]:
        """Bring the sampler to the checkpoint's place by torchdata's rules, and return its iterator."""
        if self.extra and self.extra.identity.rank == self.identity.rank:
            # torchdata would skip that many indices of another shuffle, unless the sampler is its own.
            self.start_states = self.extra.sampler.now.states
            generators.restore(self.start_states)
        if not (is_stateful(sampler) or is_stateful(indices)):
            skipped = 0 if self.identity.is_stream else main["_sampler_iter_yielded"]
            return itertools.islice(sampler, skipped, None)
        if is_stateful(sampler):
            sampler.load_state_dict(main["_index_sampler_state"])
        again = iter(sampler)
        if is_stateful(again) and main["_sampler_iter_state"] is not None:
            again.load_state_dict(main["_sampler_iter_state"])
        return cast(Iterator[Any], again)

    def _position_of(self, snapshot: Mapping[str, Any], epoch: NewEpoch) -> EpochPosition:
        """Return the workers' states in a snapshot, or the epoch's start for a stream that has no state."""
        extra, workers = self.extra, self.identity.num_workers
        if extra and extra.identity.rank != self.identity.rank:
            finding = resumes.other_rank(extra.identity.rank, self.identity.rank)
            epoch.reporter.record(finding, BatchContext(None), "warned", resumes.GOES_ON)
            extra = None
        number = extra.workers_epoch if extra else 0
        states = []
        for worker in range(workers):
            state = extra.workers[worker] if extra else WorkerState({})
            pickled = _own_states_in(snapshot, worker)
            if not self.identity.is_stream:
                states.append(state._replace(dataset_state=pickled))
            elif pickled:
                origin = pickled + (state.dataset_state or b"")
                position = StreamPosition(number, epoch.iterator._shared_seed, state.states, origin=origin)
                states.append(WorkerState(state.states, stream=position))
            else:
                self.is_read_again = True
                return EpochPosition(0, [WorkerState({})] * workers)
        return EpochPosition(number, states, (snapshot["_last_yielded_worker_id"] + 1) % workers)

    def after_beginning(self, epoch: NewEpoch) -> None:
        state = self._state
        self._state = None
        self.is_resuming = False
        is_a_later_stream = self.identity.is_stream and not epoch.is_first
        self.has_stale_states = is_a_later_stream and bool(hugging_face.streams_in(epoch.config.spec.dataset))
        step, last_worker = 0, self.identity.num_workers - 1
        if state and not self.is_read_again:
            step = state["_snapshot"]["_snapshot_step"]
            last_worker = state["_snapshot"]["_last_yielded_worker_id"]
        epoch.iterator._num_yielded = step
        self._highest = 0
        self._schedule = epoch.supervisor.schedule
        self.snapshot = Snapshot(step, last_worker, self._first_main, self._schedule.position().states)

    # Snapshots

    def take_snapshot(self, step: int) -> None:
        """Make the step that has just been handed over the latest snapshot, if all is known of it."""
        if not self._rounds:
            return
        tasks = self._schedule.tasks
        workers = [queue.handed_over for queue in self._schedule.queues]
        self._highest = max(self._highest, self._last.number)
        if self.identity.is_stream:
            pairs = zip(workers, self.snapshot.workers, strict=True)
            is_known = all(now.dataset_state or not before.dataset_state for now, before in pairs)
            main = self._first_main if is_known else None
        elif tasks and tasks[0].number < self._highest:  # out of order, an earlier batch is still to come
            main = None
        else:
            main = self._sampler_states.after(self._highest)
        if main:
            self.snapshot = Snapshot(step, self._last.worker, main, workers)


def _own_states_in(snapshot: Mapping[str, Any], worker: int) -> bytes | None:
    """Return the states of a worker's dataset and iterator as `dataset_state` pickles them, if it has any."""
    theirs = snapshot.get("_worker_snapshots", {}).get(f"worker_{worker}") or {}
    of_dataset = theirs.get("dataset_state")
    of_iterator = (theirs.get("fetcher_state") or {}).get("dataset_iter_state")
    if of_dataset is None and of_iterator is None:
        return None
    return pickle.dumps([of_dataset, of_iterator])


def _opening_for(epoch: NewEpoch) -> Opening:
    """Return the task that has each worker tell its first state. A stream may fast-forward with it."""
    spec = epoch.config.spec
    index = None
    if spec.auto_collation:
        index = [] if spec.loads_by_index else [None] * (epoch.loader.batch_size or 0)
    return Opening(pack_index(index), FetchOverrides(opening=True))
