"""torchdata's StatefulDataLoader on this engine. Its checkpoints keep their layout, and gain one key.

A checkpoint is a *snapshot*, at which every worker's dataset has told its state, and a count of steps since.
Loading one follows torchdata's own rules. The extra key has the workers' generators, which torchdata lacks.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from ... import torch_private
from ...diagnosis import resumes
from ...options import Options
from ...transport.unpacking import pack_index
from ..observer import BatchContext
from ..resume import hugging_face, saved
from ..resume.identity import check_identity, identity_of
from ..resume.sampler_place import SamplerMark, Snapshot
from ..resume.saved import Saved
from ..shuffles import library as shuffles
from ..state.generators import Generators
from ..state.snapshots import StreamPosition, WorkerState
from ..trainer.iterator import MultiProcessIterator
from ..trainer.scheduler import Place
from ..trainer.supervisor import Beginning
from ..worker import dataset_state
from ..worker.dataset_state import is_stateful
from . import extra_key
from .torchdata_in_process import InProcess

MODULE = "torchdata.stateful_dataloader.stateful_dataloader"


def can_serve(loader: Any) -> bool:
    return hasattr(loader, "next_iter_state") and hasattr(loader, "in_order")  # since 0.11


def iterator_for(loader: Any, options: Options, context: Any) -> Any:
    state, loader.next_iter_state = loader.next_iter_state, None
    if context is not None:
        return TorchdataIterator(loader, options, context, state)
    found = (trainers := Generators()).capture()
    theirs = sys.modules[MODULE]._StatefulSingleProcessDataLoaderIter(loader, state)
    if state and extra_key.NAME in state and not is_stateful(loader.dataset):  # whose state may set them
        trainers.restore(found)
    return InProcess(loader, options, theirs, state)


def _for_the_extra_key(state: WorkerState) -> WorkerState:
    """Keep what torchdata's state of a worker lacks: its generators, and its shuffle buffer's places."""
    with_places = None
    if state.dataset_state and shuffles.has_places(state.dataset_state):
        with_places = dataset_state.split(state.dataset_state)[1]
    return WorkerState(state.states, state.last, state.first_uses, dataset_state=with_places)


class _Snapshot(NamedTuple):
    """A step at which the whole loader's state is known."""

    step: int
    last_worker: int
    main: dict[str, Any]
    workers: list[WorkerState]


class _Counted:
    """The sampler's iterator, with torchdata's count of its indices."""

    def __init__(self, indices: Iterator[Any], yielded: int) -> None:
        self.indices, self.yielded = indices, yielded

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        index = next(self.indices)
        self.yielded += 1
        return index


class _Recorded:
    """The indices that go to the workers, with the sampler's state after each that may end a snapshot."""

    def __init__(self, kept: Iterator[Any], counted: _Counted, sampler: Any, every: int) -> None:
        self._kept, self._counted, self._every, self._number = kept, counted, every, 0
        self._owners = {"_sampler_iter_state": counted.indices, "_index_sampler_state": sampler}
        self._stateful = {name for name, owner in self._owners.items() if is_stateful(owner)}
        self.marks: deque[tuple[int, dict[str, Any]]] = deque()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        index = next(self._kept)
        self._number += 1
        if self._every and not self._number % self._every:
            self.marks.append((self._number - 1, self.now()))
        return index

    def now(self) -> dict[str, Any]:
        states = {
            name: owner.state_dict() if name in self._stateful else None
            for name, owner in self._owners.items()
        }
        return states | {"_sampler_iter_yielded": self._counted.yielded}

    def after(self, number: int) -> dict[str, Any] | None:
        while self.marks and self.marks[0][0] < number:
            self.marks.popleft()
        return self.marks[0][1] if self.marks and self.marks[0][0] == number else None


class TorchdataIterator(MultiProcessIterator):
    """The iterator of torchdata's loader, when it has workers."""

    _finished = False

    def __init__(self, loader: Any, options: Options, context: Any, state: Mapping[str, Any] | None) -> None:
        self._bookmark = self._resuming = None
        self._state, self._identity = state, identity_of(loader)
        self._extra = state and self._checked(state)
        trainers = Generators()
        found = trainers.capture()
        torch_private.init_base_iterator(self, loader, sys.modules[MODULE]._StatefulBaseDataLoaderIter)
        steps = loader.snapshot_every_n_steps or 0
        self._rounds = math.ceil(steps / self._num_workers)
        """From one snapshot to the next. With 1, every step is one."""
        if state:
            main = state["_snapshot"]["_main_snapshot"]
            self._base_seed = main.get("_base_seed", self._base_seed)
            self._shared_seed = main.get("_shared_seed", self._shared_seed)
        self._start(loader, options, context, None)
        if state:
            self._go_on_from(state)
        if self._extra:
            trainers.restore(found)

    def _checked(self, state: Mapping[str, Any]) -> Saved | None:
        if "_snapshot" not in state:
            raise AssertionError("State doesn't contain key '_snapshot' expected for multiprocess dataloader")
        if (theirs := state["_snapshot"]["_main_snapshot"]["_num_workers"]) != (
            ours := self._identity.num_workers
        ):
            raise AssertionError(f"the loader's state is for {theirs} workers, but this loader has {ours}")
        if extra_key.NAME not in state:
            return None
        extra = saved.read(state[extra_key.NAME], self._identity.rank)
        # torchdata loads any state, so only the generators are refused.
        with contextlib.suppress(ValueError):
            check_identity(extra.identity, self._identity)
            return extra
        return None

    @property
    def _is_resuming(self) -> bool:
        return self._state is not None

    def _state_settings(self, loader: Any) -> dict[str, Any]:
        return {"batches_per_state": self._rounds, "is_torchdatas": True}

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        state = self._state
        super()._reset(loader, first_iter)
        self._state, self._finished = None, False
        is_a_later_stream = not (first_iter or self._spec.loads_by_index)
        self._has_stale_states = is_a_later_stream and bool(hugging_face.streams_in(self._dataset))
        scheduler = self._supervisor.scheduler
        scheduler.remembers_last = True
        step, last = (0, self._num_workers - 1)
        if state and not self._is_read_again:
            step, last = (state["_snapshot"][key] for key in ("_snapshot_step", "_last_yielded_worker_id"))
        self._num_yielded, self._highest = step, 0
        self._snapshot = _Snapshot(step, last, self._first_main, scheduler.place().states)

    def _begin(self, loader: Any, first_iter: bool) -> Beginning:
        self._generators = Generators({"generator": loader.generator, "sampler": self._index_sampler})
        self._start_states = self._generators.capture()
        indices, place, yielded = self._reopen(loader, first_iter), None, 0
        self._is_read_again = False
        if self._state:
            snapshot = self._state["_snapshot"]
            place = self._place_of(snapshot)
            if not self._is_read_again:
                yielded = snapshot["_main_snapshot"]["_sampler_iter_yielded"]
                indices = self._restored_sampler(snapshot["_main_snapshot"], indices)
        counted = _Counted(indices, yielded)
        every = self._rounds and (1 if self._rounds == 1 else self._rounds * self._num_workers)
        self._recorded = _Recorded(
            super()._without_excluded(counted),
            counted,
            self._index_sampler,
            every if self._spec.loads_by_index else 0,
        )
        self._first_main = self._recorded.now()
        size = loader.batch_size if not self._spec.loads_by_index else 0
        opening = pack_index([None] * (size or 0) if self._auto_collation else None)
        return Beginning(self._chain(self._recorded)[1], self._shared_seed, place, opening)

    def _without_excluded(self, indices: Iterator[Any]) -> Iterator[Any]:
        """`_begin` has done that, ahead of the recording."""
        return indices

    def _restored_sampler(self, main: Mapping[str, Any], indices: Iterator[Any]) -> Iterator[Any]:
        sampler = self._index_sampler
        self._shared_seed = main["_shared_seed"]
        if self._extra and self._extra.identity.rank == self._identity.rank:
            # torchdata would skip that many indices of another shuffle, unless the sampler is its own.
            self._start_states = self._extra.sampler.now.states
            self._generators.restore(self._start_states)
        if not (is_stateful(sampler) or is_stateful(indices)):
            skipped = main["_sampler_iter_yielded"] * self._spec.loads_by_index
            return itertools.islice(sampler, skipped, None)
        if is_stateful(sampler):
            sampler.load_state_dict(main["_index_sampler_state"])
        again = iter(sampler)
        if is_stateful(again) and main["_sampler_iter_state"] is not None:
            again.load_state_dict(main["_sampler_iter_state"])
        return cast(Iterator[Any], again)

    def _place_of(self, snapshot: Mapping[str, Any]) -> Place:
        extra, is_stream = self._extra, not self._spec.loads_by_index
        if extra and extra.identity.rank != self._identity.rank:
            finding = resumes.other_rank(extra.identity.rank, self._identity.rank)
            self.reporter.record(finding, BatchContext(None), "warned", resumes.GOES_ON)
            extra = None
        epoch, states = extra.workers_epoch if extra else 0, []
        for worker in range(self._num_workers):
            theirs = snapshot.get("_worker_snapshots", {}).get(f"worker_{worker}") or {}
            own = [theirs.get("dataset_state"), (theirs.get("fetcher_state") or {}).get("dataset_iter_state")]
            pickled = None if own[0] is None and own[1] is None else pickle.dumps(own)
            state = extra.workers[worker] if extra else WorkerState({})
            if is_stream and pickled:
                origin = pickled + (state.dataset_state or b"")
                position = StreamPosition(epoch, self._shared_seed, state.states, origin=origin)
                state = WorkerState(state.states, stream=position)
            elif is_stream:
                self._is_read_again = True
            states.append(state if is_stream else state._replace(dataset_state=pickled))
        if self._is_read_again:
            return Place(0, [WorkerState({})] * self._num_workers)
        return Place(epoch, states, (snapshot["_last_yielded_worker_id"] + 1) % self._num_workers)

    def _go_on_from(self, state: Mapping[str, Any]) -> None:
        snapshot = state["_snapshot"]
        try:
            if self._is_read_again and (steps := snapshot["_snapshot_step"]):
                sys.modules[MODULE].logger.warning(
                    f"The dataset has no state_dict(), so {steps} batches are loaded again to resume."
                )
                deque(itertools.islice(self, steps), maxlen=0)
                if self._snapshot.last_worker != snapshot["_last_yielded_worker_id"]:
                    raise ValueError("last_yielded_worker_id does not match, the dataset may have changed")
            steps = state["_steps_since_snapshot"]
            if sum(1 for _ in itertools.islice(self, steps)) < steps:
                raise ValueError(f"the dataset ended within the {steps} batches since its state was taken")
            if steps and not self._in_order and self._num_workers > 1:
                self.reporter.record(
                    resumes.skipped_out_of_order(steps), BatchContext(None), "warned", resumes.GOES_ON
                )
        except BaseException:
            self._shutdown_workers()
            raise
        self._finished = state["_iterator_finished"]

    def __next__(self) -> Any:
        try:
            batch = super().__next__()
        except StopIteration:
            self._finished = True
            raise
        if self._rounds:
            self._take_snapshot()
        return batch

    def _take_snapshot(self) -> None:
        scheduler = self._supervisor.scheduler
        assert scheduler.last_handed_over is not None
        task, workers = scheduler.last_handed_over[0], [queue.handed_over for queue in scheduler.queues]
        # Out of order, only once all the batches before it have been handed over too.
        highest = self._highest = max(self._highest, task.number)
        has_gaps = bool(scheduler.tasks) and scheduler.tasks[0].number < highest
        main = None if has_gaps else self._recorded.after(highest)
        if not self._spec.loads_by_index:
            pairs = zip(workers, self._snapshot.workers, strict=True)
            is_known = all(now.dataset_state or not before.dataset_state for now, before in pairs)
            main = self._first_main if is_known else None
        if main:
            self._snapshot = _Snapshot(self._num_yielded, task.worker, main, workers)

    def state_dict(self) -> dict[str, Any]:
        return extra_key.added_to(*self.parts_of_state())

    def parts_of_state(self) -> tuple[dict[str, Any], Saved, bool]:
        """Return torchdata's state, the extra key's unwritten content, and whether a batch has been made."""
        step, last_worker, main, workers = self._snapshot
        settings = {
            "_num_workers": self._num_workers,
            "_IterableDataset_len_called": self._IterableDataset_len_called,
            "_shared_seed": self._shared_seed,
            "_base_seed": self._base_seed,
        }
        epoch = self._supervisor.scheduler.epoch
        extra = Saved(
            self._identity,
            SamplerMark(Snapshot(self._start_states, {})),
            workers_epoch=epoch,
            workers=list(map(_for_the_extra_key, workers)),
        )
        has_begun = bool(self._num_yielded or epoch or self._extra)
        theirs = {
            "_snapshot": {
                "_snapshot_step": step,
                "_last_yielded_worker_id": last_worker,
                "_main_snapshot": main | settings,
                "_worker_snapshots": {
                    f"worker_{n}": self._worker_entry(n, state) for n, state in enumerate(workers)
                },
            },
            "_steps_since_snapshot": self._num_yielded - step,
            "_iterator_finished": self._finished,
        }
        return theirs, extra, has_begun

    def _worker_entry(self, worker: int, state: WorkerState) -> dict[str, Any]:
        dataset, items = pickle.loads(state.dataset_state) if state.dataset_state else (None, None)
        stream = state.stream_in(self._supervisor.scheduler.epoch)
        if self._has_stale_states and not (stream and stream.mark.batches):
            dataset = None
        fetcher = {"dataset_iter_state": items, "fetcher_ended": bool(stream and stream.ended)}
        return {
            "worker_id": worker,
            "dataset_state": dataset,
            "fetcher_state": None if self._spec.loads_by_index else fetcher,
        }
