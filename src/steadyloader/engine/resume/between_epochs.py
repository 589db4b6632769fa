"""Give the trainer's own dataset what an epoch that is over had left in it.

`load_state_dict` on a stream means "go on from here", which is not what a new epoch does. Many a stream still
tells the end of its last epoch, and would give nothing. So the last batches are read again from an earlier
state, which leaves the object as the first run did.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any

from ...system.signal_handlers import suppress_faults
from ..state.fingerprint import fingerprint_of
from ..worker import dataset_state
from ..worker.stream_fetcher import EndOfStream, StreamFetcher
from . import dataset_epochs, hugging_face
from .in_process import batches_in
from .sampler_tracker import SamplerTracker
from .state_format import LoaderState


def restore_dataset(dataset: Any, state: LoaderState, tracker: SamplerTracker) -> bool:
    """Bring the dataset to where it was. Return False if its state could only be loaded as it is."""
    assert state.dataset_state
    scripts_epoch, is_read_again = dataset_epochs.epoch_of(dataset), False
    # Hugging Face's streams are told where to begin, and reading one again would rebuild its buffer.
    if state.identity.is_stream and not hugging_face.streams_in(dataset):
        with tracker.undone(), suppress_faults():
            is_read_again = _read_the_end_again(dataset, state, tracker)
    if not is_read_again:
        dataset_state.load_into_dataset(dataset, state.dataset_state)
    if scripts_epoch and scripts_epoch > (dataset_epochs.epoch_of(dataset) or 0):  # set for the new epoch
        dataset_epochs.set_epoch(dataset, scripts_epoch)
    return is_read_again


def _read_the_end_again(dataset: Any, state: LoaderState, tracker: SamplerTracker) -> bool:
    """Read the state's last batches again, and say whether the dataset then tells the same state."""
    batches = batches_in(state)
    origin = batches[0].dataset_state_before if batches else None
    if not (origin and state.dataset_state and dataset_state.is_stateful(dataset)):
        return False
    dataset_state.load_into_dataset(dataset, origin)
    items = iter(dataset)
    dataset_state.load_into_iterator(items, origin)
    for batch in batches:
        tracker.restore_generators(batch.states_before, with_globals=True)
        size = 1 if state.identity.batch_size is None else len(batch.index)
        deque(itertools.islice(items, size), maxlen=0)
    return _are_alike(dataset_state.take(dataset, items), state.dataset_state)


def _are_alike(one: bytes, other: bytes) -> bool:
    """Compare two states by their content, since equal ones can pickle differently."""
    return fingerprint_of(dataset_state.split(one)[0]) == fingerprint_of(dataset_state.split(other)[0])


class ReopeningFetcher(StreamFetcher):
    """The fetcher of an epoch that begins at a loaded state, which may be that of the last epoch's end."""

    _has_fetched = False

    def fetch(self, index: Any) -> Any:
        """Open the stream once more if it has no first batch."""
        is_first, self._has_fetched = not self._has_fetched, True
        try:
            return super().fetch(index)
        except EndOfStream:
            if not is_first:
                raise
        self.items, self.is_exhausted = iter(self._spec.dataset), False
        return super().fetch(index)
