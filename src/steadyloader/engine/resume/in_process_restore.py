"""Bring a dataset to a checkpoint's place in the trainer itself, for `num_workers=0`.

Batches are made again and compared by a worker's own means. What differs is that training steps have drawn
from the same generators between them, so each batch is given the states that it began with.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ... import torch_private
from ...diagnosis import resumes
from ...forensics.progress import Progress
from ...options import Options
from ...system.signal_handlers import raise_if_from_a_handler
from ...transport.unpacking import pack_index, unpack_index
from ..backends.inline import Loading
from ..core.messages import Epoch
from ..fetch_spec import FetchSpec
from ..reporting.loader_record import LOADED_STATE
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from ..sampling.index_stream import IndexStream
from ..shuffles import library as shuffles
from ..state.fingerprint import Fingerprint, fingerprint_of
from ..state.snapshots import MadeBatch, States, Witness
from ..state.state_bytes import are_equal
from ..worker import dataset_state
from ..worker.map_fetcher import MapFetcher
from ..worker.replacement_check import make_again
from ..worker.stream_fetcher import EndOfStream, StreamFetcher
from ..worker.stream_reader import StreamReader
from . import between_epochs
from .checkpointer import Checkpointer, checkpointer_of
from .in_process import InProcessEpoch, batches_in, own_state_of
from .sampler_tracker import Reopen
from .state_format import InProcessBatch, LoaderState

_ENDED: Fingerprint = (-1,)


def restore_at_once(loader: Any) -> None:
    """Give the sampler and the dataset a loaded state from between epochs, for another loader of theirs."""
    Restore(checkpointer_of(loader), loader)
    vars(loader).pop(LOADED_STATE, None)


class Restore:
    """The beginning of one in-process epoch of a loader that keeps its place, from a state if it has one."""

    def __init__(self, checkpointer: Checkpointer, loader: Any) -> None:
        """Give the dataset its state where that must come before torch opens it."""
        self._checkpointer, self._loader = checkpointer, loader
        state = self._state = checkpointer.take(loader)
        rank = torch_private.world_size_and_rank()[1]
        self._is_own = state is not None and state.identity.rank == rank and state.identity.num_workers == 0
        """Whether the state is this rank's, and from a loader without workers."""
        self._may_be_at_an_end = False
        """Whether a stream is given a state from before this epoch's first item."""
        if state and self._is_own and state.dataset_state:
            with checkpointer.stream_starts.loading_into(loader.dataset):
                if state.is_over:
                    is_exact = between_epochs.restore_dataset(loader.dataset, state, checkpointer.sampler)
                    self._may_be_at_an_end = not is_exact
                elif state.identity.is_stream:
                    self._may_be_at_an_end = not state.handed_over
                else:
                    dataset_state.load_into_dataset(loader.dataset, state.dataset_state)
        checkpointer.stream_starts.put_back()

    @property
    def start_states(self) -> States | None:
        """The generators as the epoch had found them, if it is resumed in the middle."""
        state = self._state
        if state and self._is_own and state.sampler.start and not state.is_over:
            return state.sampler.start.states
        return None

    def open_indices(self, reopen: Reopen, stream_of: Callable[[Iterator[Any]], IndexStream]) -> IndexStream:
        return self._checkpointer.open_indices(self._state, reopen, stream_of)

    def finish(
        self,
        spec: FetchSpec,
        loading: Loading,
        indices: IndexStream,
        progress: Progress,
        options: Options,
        reporter: Reporter,
    ) -> InProcessEpoch:
        """Bring the dataset to its place, and return the epoch that the checkpointer now follows."""
        checkpointer, state, batches = self._checkpointer, self._state, list[InProcessBatch]()
        if state and isinstance(loading.fetcher, StreamFetcher):
            index = next(iter(self._loader._index_sampler))
            stream = _StreamRestore(checkpointer, state, self._is_own, spec, progress, loading.fetcher, index)
            batches = stream.run(options, reporter)
            loading.fetcher = stream.fetcher
            if self._may_be_at_an_end:
                loading.fetcher = between_epochs.ReopeningFetcher(spec, progress, stream.fetcher.items)
        elif state and self._is_own:
            batches = _restore_map(checkpointer, state, spec)

        batches_per_state = vars(self._loader).get("snapshot_every_n_steps") or 1
        takes_substitutes = spec.loads_by_index and spec.policy != "raise"
        epoch = InProcessEpoch(
            checkpointer.sampler, spec.dataset, loading.fetcher, indices, batches_per_state, takes_substitutes
        )
        epoch.batches = batches
        if state:
            self._go_on_from(state, epoch, indices)
        checkpointer.report_findings(reporter)
        checkpointer.follow(self._loader, epoch, state)
        return epoch

    def _go_on_from(self, state: LoaderState, epoch: InProcessEpoch, indices: IndexStream) -> None:
        if not state.is_over:
            epoch.handed_over = state.handed_over
        if state.indices:
            mark = state.indices.converted(unpack_index)
            if undelivered := [unpack_index(packed) for _, _, packed in state.tasks]:  # workers had them
                mark = mark._replace(pulled=state.handed_over, recent=[], ahead=[*undelivered, *mark.ahead])
            indices.seek(mark)
        if not self._is_own:
            return
        epoch.drawn_from, epoch.states_for_next = set(state.drawn_from), state.states_for_next
        now, saved = self._checkpointer.sampler.generators.capture(), state.sampler.now.states
        moved = [name for name in state.drawn_from if not are_equal(now[name], saved[name])]
        if moved and not state.is_over:
            self._checkpointer.findings.append(resumes.trainers_generators(moved))


def _restore_map(checkpointer: Checkpointer, state: LoaderState, spec: FetchSpec) -> list[InProcessBatch]:
    """Make a map-style dataset's last batches again, if that is of use. Return those that were."""
    tracker, batches, saved = checkpointer.sampler, batches_in(state), state.sampler.now.states
    if not batches:
        return []
    unmade = saved.keys() - tracker.generators.capture().keys()  # the dataset makes them on first use
    can_be_checked = bool(batches[-1].fingerprint) and not state.is_over
    is_behind = batches[0].dataset_state_before and not state.dataset_state
    if not (unmade or can_be_checked or is_behind):
        return []

    def prepare(batch: MadeBatch | Witness) -> States:
        if batch.dataset_state_before:
            dataset_state.load_into_dataset(spec.dataset, batch.dataset_state_before)
        tracker.restore_generators(batch.states_before, with_globals=True)
        return tracker.generators.capture()

    def gives_the_same() -> bool:
        for own_state, states, fingerprint, index in batches:
            check = make_again(
                MadeBatch(0, pack_index(index), states, fingerprint, own_state), fetcher, prepare
            )
        return check.outcome == "verified"

    fetcher = MapFetcher(spec, Progress(), tracker.generators, Exception, checks_retries=False)
    with tracker.undone():
        is_same = gives_the_same() or gives_the_same()  # the first time gets any lazy seeding over with
    if can_be_checked and not is_same:
        checkpointer.findings.append(resumes.dataset_differs())
    if state.dataset_state:
        dataset_state.load_into_dataset(spec.dataset, state.dataset_state)
    tracker.restore_generators({name: saved[name] for name in unmade})
    return batches


class _StreamRestore:
    """The way of a stream to a state's place: from the dataset's own state, or else from its start."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        state: LoaderState,
        is_own: bool,
        spec: FetchSpec,
        progress: Progress,
        fetcher: StreamFetcher,
        index: Any,
    ) -> None:
        """`fetcher` has the stream as torch has opened it."""
        self._checkpointer, self._tracker = checkpointer, checkpointer.sampler
        self._state, self._is_own, self._dataset, self._index = state, is_own, spec.dataset, index
        self._spec, self._progress = spec, progress
        self._reader = StreamReader(spec, progress, self._tracker.generators)
        self.fetcher = fetcher
        self._batches = batches_in(state) if is_own else []

    def run(self, options: Options, reporter: Reporter) -> list[InProcessBatch]:
        """Find the place, or raise if there is no way to it. Return the batches since the dataset's state."""
        state = self._state
        origin = self._origin()
        if state.is_over or not (state.handed_over or origin):
            return []
        with self._tracker.sparing_the_trainer():
            is_found = self._find_place(origin)
            if is_found and self._is_own:
                self._tracker.restore_generators(state.sampler.now.states)
        if is_found:
            return self._batches
        if options.on_stream_loss != "continue":
            lost = resumes.stream_not_reached([resumes.READ_AGAIN_IN_VAIN], was_too_slow=False)
            raise reporter.worker_error(lost, BatchContext(None))
        self._checkpointer.findings.append(resumes.stream_begins_again())
        self._open(None)
        state.handed_over = 0
        return []

    def _origin(self) -> bytes | None:
        """Return the dataset's state from before the batches that are to be made again."""
        if self._batches:
            return self._batches[0].dataset_state_before
        if self._is_own:
            return self._state.dataset_state
        return None

    def _find_place(self, origin: bytes | None) -> bool:
        """Get as near as can be. Return False if the stream has no state, and does not repeat itself."""
        checkpointer, state = self._checkpointer, self._state
        untouched = None
        if origin and checkpointer.may_read_again:
            untouched = own_state_of(self._dataset, self.fetcher)
        if self._go_from(origin):
            return True
        if origin and state.handed_over == len(self._batches):  # so it may tell the last epoch's end
            self._open(None)
            if self._go_from(None):
                return True
        if untouched:
            self._open(untouched)
            checkpointer.stream_starts.put_back()
            if self._go_from(None):
                return True

        if checkpointer.may_read_again:
            checkpointer.findings.append(resumes.stream_read_again(state.handed_over))
        elif origin or state.dataset_state:
            if state.dataset_state:
                self._open(state.dataset_state)
            checkpointer.findings.append(resumes.stream_differs())
        else:
            return False
        return True

    def _open(self, own_state: bytes | None) -> None:
        with self._checkpointer.stream_starts.loading_into(self._dataset):
            items = self._reader.open(Epoch(0, None), own_state).items
        self.fetcher = StreamFetcher(self._spec, self._progress, items)

    def _go_from(self, origin: bytes | None) -> bool:
        """Go on from the dataset's state, or with None from where it is open. Say whether it is the same."""
        state, tracker = self._state, self._tracker
        if self._is_own and state.sampler.start:
            tracker.restore_generators(state.sampler.start.states, with_globals=True)
            tracker.restore_generators(state.sampler.before_first or {}, with_globals=True)
        if origin:
            self._open(origin)
        if state.handed_over <= len(self._batches):
            self._checkpointer.stream_starts.put_back()
        if not origin:
            for _ in range(state.handed_over - len(self._batches)):
                self._discard_batch()

        is_same = True
        for batch in self._batches:
            tracker.restore_generators(batch.states_before, with_globals=True)
            is_same = self._discard_batch() == batch.fingerprint or not batch.fingerprint
        return is_same and not (origin and shuffles.rebuilt_other_rows())

    def _discard_batch(self) -> Fingerprint:
        try:
            return fingerprint_of(self.fetcher.fetch(self._index))
        except EndOfStream:
            return _ENDED
        except Exception as error:  # as it did before the checkpoint
            raise_if_from_a_handler(error)
            return ()
