"""In a worker: take and load a dataset's own `state_dict`, and that of its iterator."""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from ...forensics.evidence import Stage
from ...forensics.progress import Progress
from ..protocol import WorkerConfig
from ..shuffles import library as shuffles
from ..state.generators import Generators

_SHARE_OF_TIME = 0.01
_CHEAP_SECONDS = 0.001
_MAX_BYTES = 64 << 20
"""The largest state that is kept unasked. The trainer holds three for each worker."""


def is_stateful(value: Any) -> bool:
    """Say whether the class of `value` has `state_dict` and `load_state_dict`.

    The object itself is not asked: a wrapper's `__getattr__` would lead to the state of only what it wraps.
    """
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def own_state(value: Any) -> Any:
    return value.state_dict() if is_stateful(value) else None


def prepare(dataset: Any) -> None:
    """Let the states of a stream that has not begun hold its shuffle buffers, if it is Hugging Face's."""
    if isinstance(dataset, IterableDataset) and is_stateful(dataset):
        shuffles.hook()


def take(dataset: Any, items: Any, as_torchdata: bool = False) -> bytes:
    """Pickle the states of a dataset and of its iterator, as a list of two.

    torchdata's checkpoints must open without steadyloader. So its list has nothing of ours, and is followed
    by a second pickle, for recovery, if a shuffle is being followed.
    """
    prepare(dataset)
    torchdatas = _take(dataset, items, as_torchdata) if as_torchdata else b""
    if as_torchdata and not shuffles.running():
        return torchdatas
    with shuffles.with_places():
        return torchdatas + _take(dataset, items, as_torchdata)


def _take(dataset: Any, items: Any, as_torchdata: bool) -> bytes:
    """Pickle one list of the two states.

    A dataset that is its own iterator has only the second for torchdata, which gives it its state only once
    it has been opened.
    """
    of_items = own_state(items)
    if dataset is items:
        return pickle.dumps([None if as_torchdata else of_items, of_items])
    return pickle.dumps([own_state(dataset), of_items])


def split(pickled: bytes) -> tuple[Any, bytes]:
    """Return the first list that `take` wrote, and the second one's pickle, which may be empty."""
    file = io.BytesIO(pickled)
    return pickle.load(file), file.read()


def _states_in(pickled: bytes) -> Any:
    """Unpickle the last list that `take` wrote."""
    states, second = split(pickled)
    if second:
        states = pickle.loads(second)
    if shuffles.has_places(pickled):
        shuffles.prepare_to_load(states)
    return states


def load_into_dataset(dataset: Any, pickled: bytes) -> None:
    if is_stateful(dataset) and (state := _states_in(pickled)[0]) is not None:
        dataset.load_state_dict(state)


def load_into_iterator(items: Any, pickled: bytes) -> None:
    if is_stateful(items) and (state := _states_in(pickled)[1]) is not None:
        items.load_state_dict(state)


class StateSaver:
    """The taking of one epoch's states: as often as the loader asks, or a small share of the time allows."""

    def __init__(
        self, config: WorkerConfig, items: Iterator[Any] | None, generators: Generators, progress: Progress
    ) -> None:
        self._dataset = config.spec.dataset
        self._items = items
        self._every = config.batches_per_state
        self._is_torchdatas = config.is_torchdatas
        self._takes_cheap_states = config.takes_cheap_states
        self._generators, self._progress = generators, progress
        self.has_states = is_stateful(self._dataset) or is_stateful(items)
        self._seconds_to_next = 0.0
        self._last_cost = 0.0

    def after_batch(self, number: int, seconds: float) -> bytes | None:
        """Take the state if one is due after batch `number`, which took `seconds`."""
        self._seconds_to_next -= seconds
        if self._every is None:
            is_due = self._seconds_to_next <= 0
        else:
            is_due = self._every != 0 and number % self._every == 0
        return self.now() if is_due else None

    def now(self) -> bytes | None:
        """Take the state, and set when the next is due. Returns None if there is none, or it is too large."""
        if not self.has_states:
            return None
        began = time.perf_counter()
        states = self._generators.capture()
        self._progress.enter(Stage.SAVING)
        try:
            pickled = take(self._dataset, self._items, self._is_torchdatas)
        except Exception:
            if self._is_torchdatas:
                raise
            pickled = None  # it counts as having none
        self._progress.enter(Stage.WAITING)
        if not self._is_torchdatas:
            self._generators.restore(states)  # torch's loader would not have called it
        self.has_states = pickled is not None and (len(pickled) <= _MAX_BYTES or self._every is not None)
        cost = time.perf_counter() - began
        is_cheap = min(cost, self._last_cost) < _CHEAP_SECONDS  # one slow call may be a cold start
        if is_cheap and self._takes_cheap_states:
            self._seconds_to_next = 0
        else:
            self._seconds_to_next = cost / _SHARE_OF_TIME
        self._last_cost = cost
        return pickled if self.has_states else None
