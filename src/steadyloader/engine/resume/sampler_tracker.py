"""A sampler's place in its epoch, and the ways of bringing another process's sampler to it.

One whose `state_dict()` follows its progress is given that. Any other is run again from how it was when its
epoch began: the random generators, and the attributes that change from epoch to epoch. A digest of the
indices tells whether that worked. No sample is loaded.
"""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...dataset import samplers
from ..sampling.index_stream import IndexStream, IndexWatcher, digest_of_first
from ..state.fingerprint import Fingerprint, fingerprint_of
from ..state.generators import Generators, only_global
from ..state.snapshots import States
from ..worker.dataset_state import is_stateful, own_state

_SCALARS = frozenset({int, float, bool, str, type(None)})
_DATASETS = ("dataset", "data_source")
_MAX_DEPTH, _MOST_PARTS = 3, 16
_TWISTER_WORDS = 625
_CHEAP_SECONDS, _SHARE_OF_TIME = 0.001, 0.02
"""A sampler whose `state_dict()` takes longer is asked at each batch only within that share of the time."""

Attributes = dict[str, Any]
"""By the layer's position and the attribute's name, as in "1.epoch"."""
Reopen = Callable[[], Iterator[Any]]
"""Begins an epoch as torch does, and returns the sampler's iterator."""
StreamOf = Callable[[Iterator[Any]], IndexStream]


class SamplerState(NamedTuple):
    """What a sampler's next epoch depends on."""

    states: States
    attributes: Attributes
    own_state: Any = None


class SamplerPosition(NamedTuple):
    """All that is saved of a sampler."""

    now: SamplerState
    start: SamplerState | None = None
    """None between epochs."""
    pulled: int = 0
    digest: int = 0
    is_exhausted: bool = False
    has_place_in_state: bool = False
    ahead: tuple[Any, ...] = ()
    before_first: States | None = None
    """The generators before its first index. Without workers that comes later than `iter()`."""


class _FirstIndex(IndexWatcher):
    """Notes how things stand around a sampler's first index, at which many shuffle."""

    def __init__(self, generators: Generators, stateful: Any, note_draws: Callable[[States], object]) -> None:
        """`stateful` is the sampler and its iterator, whichever may have a state of its own."""
        self._generators, self._stateful, self._note_draws = generators, stateful, note_draws
        self.states_before: States | None = None
        self.own_state_after: Fingerprint | None = None
        self.is_past = False

    def before_drawing(self, drawn: int) -> None:
        if not drawn:
            self.states_before = self._generators.capture()

    def after_drawing(self, drawn: int) -> None:
        if drawn == 1 and not self.is_past:
            self.is_past = True
            self._note_draws(self._generators.drawn_since(self.states_before or {}))
            self.own_state_after = fingerprint_of(_without_generators(list(map(own_state, self._stateful))))


class SamplerTracker:
    """The place of one loader's sampler."""

    def __init__(self, note_draws: Callable[[States], object]) -> None:
        """`note_draws` is given the states from which the sampler has drawn for each epoch's first index."""
        self._note_draws = note_draws
        self._first: Attributes | None = None
        """As the script left them, which a resumed script will do again."""
        self._start: SamplerState | None = None
        self._stream: IndexStream | None = None
        self._final_position: SamplerPosition | None = None
        """The first that was taken of this epoch's sampler once it had no more to give."""
        self._time_to_ask = 0.0

    def attach(self, loader: Any, roots: dict[str, Any]) -> None:
        """`roots` are the other objects that draw random numbers in this process."""
        self._sampler = loader._index_sampler
        self._layers = list(samplers.layers(self._sampler))
        self.generators = Generators({"generator": loader.generator, **roots, "sampler": self._sampler})
        # Past a wrapper that has no state, only a BatchSampler is known not to read ahead.
        reachable = self._layers[: 2 if type(self._sampler) is torch.utils.data.BatchSampler else 1]
        self._stateful = next(filter(is_stateful, reachable), None)
        if self._first is None:
            self._first = copy.deepcopy(self._attributes())

    def _attributes(self) -> Attributes:
        return {
            f"{position}.{name}": value
            for position, layer in enumerate(self._layers)
            for name, value in getattr(layer, "__dict__", {}).items()
            if name not in _DATASETS and _is_plain(value)
        }

    def _changed_attributes(self) -> Attributes:
        first = self._first or {}
        return {
            name: _stored(value)
            for name, value in self._attributes().items()
            if name not in first
            or not _are_equal(value, first[name])
            or (type(value) in _SCALARS and ("epoch" in name or self._stateful is not None))
        }

    def _own_state(self, indices: Any) -> Any:
        if self._stateful is None and not is_stateful(indices):
            return None
        return copy.deepcopy([own_state(self._stateful), own_state(indices)])

    def open(self) -> Iterator[Any]:
        indices: Iterator[Any] = iter(self._sampler)
        return indices

    def begin(self, reopen: Reopen, stream_of: StreamOf) -> IndexStream:
        """Open the sampler for an epoch that begins at its start, and follow it."""
        self._start = SamplerState(self.generators.capture(), self._changed_attributes())
        return self._follow(stream_of(reopen()))

    def _follow(self, stream: IndexStream) -> IndexStream:
        self._first_index = _FirstIndex(self.generators, (self._stateful, stream.indices), self._note_draws)
        stream.is_tracked = True
        stream.watchers.append(self._first_index)
        self._stream, self._final_position = stream, None
        return stream

    def position(self, is_over: bool) -> SamplerPosition:
        """Return where the sampler is. With `is_over`, that is before the next epoch."""
        stream, states = self._stream, self.generators.capture()
        own = self._own_state(stream.indices if stream else None)
        if stream is None or is_over:
            return SamplerPosition(SamplerState(states, self._changed_attributes(), own))
        attributes = self._changed_attributes() if stream.is_exhausted else {}
        first = self._first_index
        has_place = False
        if own is not None and first.is_past:  # a state that has not changed since then holds no place
            has_place = first.own_state_after != fingerprint_of(_without_generators(own))
        position = self._position_of(stream, SamplerState(states, attributes, own))
        return position._replace(has_place_in_state=has_place)

    def _position_of(self, stream: IndexStream, now: SamplerState) -> SamplerPosition:
        return SamplerPosition(
            now,
            self._start,
            stream.drawn,
            stream.digest,
            stream.is_exhausted,
            ahead=tuple(stream.held),
            before_first=self._first_index.states_before,
        )

    def quick_position(self, asks_the_sampler: bool) -> SamplerPosition:
        """Return a position cheaply enough for every batch. Without its state, the sampler is run again."""
        stream, began = self._stream, time.monotonic()
        assert stream is not None
        if stream.is_exhausted:
            final = self._final_position = self._final_position or self.position(is_over=False)
            now = final.now._replace(states=self.generators.capture())
            return final._replace(now=now, ahead=tuple(stream.held))
        if asks_the_sampler and began >= self._time_to_ask:
            position, seconds = self.position(is_over=False), time.monotonic() - began
            if seconds > _CHEAP_SECONDS and position.now.own_state:
                self._time_to_ask = began + seconds / _SHARE_OF_TIME
            return position
        return self._position_of(stream, SamplerState(self.generators.capture(), {}))

    def position_of_a_beginning(self) -> SamplerPosition:
        """Return the position of an epoch that is about to begin, as if resumed before its first index."""
        start = SamplerState(self.generators.capture(), self._changed_attributes())
        return SamplerPosition(start, start)

    def restore(self, snapshot: SamplerState, with_globals: bool = False) -> None:
        if snapshot.own_state and self._stateful is not None and snapshot.own_state[0] is not None:
            self._stateful.load_state_dict(copy.deepcopy(snapshot.own_state[0]))
        self._set(snapshot.attributes)  # a loaded state may be waiting to cut the next epoch short
        self.restore_generators(snapshot.states, with_globals)

    def restore_generators(self, states: States, with_globals: bool = False) -> None:
        self.generators.search()
        owned = self.generators.owned
        self.generators.restore(
            {name: state for name, state in states.items() if with_globals or name in owned}
        )

    def _set(self, attributes: Attributes) -> None:
        for path, value in attributes.items():
            position, _, name = path.partition(".")
            if int(position) < len(self._layers):
                layer = self._layers[int(position)]
                vars(layer)[name] = _revived(value)
                if name == "epoch" and hasattr(layer, "set_epoch") and not is_stateful(layer):
                    layer.set_epoch(value)

    def set_epochs(self, attributes: Attributes) -> None:
        """Set only the epochs' numbers, which are the same on every rank."""
        epochs = {
            path: value for path, value in attributes.items() if path.endswith("epoch") and type(value) is int
        }
        self._set(epochs)

    @contextlib.contextmanager
    def sparing_the_trainer(self) -> Iterator[None]:
        found = self.generators.capture()
        try:
            yield
        finally:
            self.generators.restore(
                {name: found[name] for name in found.keys() - self.generators.owned.keys()}
            )

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        states, scalars = self.generators.capture(), self._scalars()
        try:
            yield
        finally:
            self._set({path: value for path, value in scalars.items() if self._scalars().get(path) != value})
            self.generators.restore(states)

    def _scalars(self) -> Attributes:
        pairs = (
            (n, pair)
            for n, layer in enumerate(self._layers)
            for pair in getattr(layer, "__dict__", {}).items()
        )
        return {f"{n}.{name}": value for n, (name, value) in pairs if type(value) in _SCALARS}

    def unset(self, attributes: Attributes) -> Attributes:
        """Return the attributes without the epoch numbers that the script has set already."""
        return {
            path: value
            for path, value in attributes.items()
            if not (path.endswith(".epoch") and self._scalars().get(path, 0) != 0)
        }

    def resume(
        self, position: SamplerPosition, reopen: Reopen, stream_of: StreamOf
    ) -> tuple[IndexStream, bool]:
        """Bring the sampler to `position`. Return its stream, and False if it gave other indices."""
        assert position.start is not None
        self._start, is_same = position.start, True
        goes_by_its_state = position.has_place_in_state and not position.is_exhausted
        with self.sparing_the_trainer():
            stream = self._reopen_at_start(position, reopen, stream_of)
            if goes_by_its_state:
                self._load_iterators_state(stream.indices, position.now.own_state[1])
            elif not position.is_exhausted:
                stream.skip_to(position.pulled)
                is_same = stream.digest == position.digest
            stream.drawn, stream.digest = position.pulled, position.digest
            stream.is_exhausted |= position.is_exhausted
            stream.held.extend(position.ahead)
            self._first_index.states_before = position.before_first

            states = position.now.states
            if goes_by_its_state:
                stream.hold_one()  # it may shuffle at its first index, as it did then
                self.restore_generators({name: states[name] for name in states if _is_for_loading(name)})
            elif position.is_exhausted:
                self.restore(position.now)
            else:
                self.restore_generators(states)
        return stream, is_same

    def _reopen_at_start(self, position: SamplerPosition, reopen: Reopen, stream_of: StreamOf) -> IndexStream:
        """Open the sampler as its epoch did, with its own state if that can be of use."""
        assert position.start is not None
        own = position.now.own_state
        self.restore(position.start, with_globals=True)
        # After one index or none there was nothing to compare, so the state may hold a place after all.
        is_of_use = not position.is_exhausted and position.pulled > 1
        if not position.has_place_in_state and self.generators.owned:  # those must be as at the start
            is_of_use &= fingerprint_of(own) == fingerprint_of(_without_generators(own))
        if is_of_use and self._stateful is not None and own and own[0] is not None:
            self._stateful.load_state_dict(copy.deepcopy(own[0]))
        stream = self._follow(stream_of(reopen()))
        if position.before_first and is_of_use and own:
            self.generators.restore(only_global(position.before_first))
        elif position.before_first:
            self.generators.restore(position.before_first)
        return stream

    def _load_iterators_state(self, indices: Any, state: Any) -> None:
        if is_stateful(indices) and state is not None:
            indices.load_state_dict(copy.deepcopy(state))
        self._first_index.is_past = True

    def resume_from_other_rank(
        self, position: SamplerPosition, reopen: Reopen, stream_of: StreamOf, handed_over: int
    ) -> IndexStream:
        """Open this rank's own indices, and skip as many as another rank had been given.

        Ranks that divide one random order need the same generators. If those give that rank's very indices,
        the order is not divided, and this rank keeps its own.
        """
        assert position.start is not None
        own = self.generators.capture()
        with self.sparing_the_trainer():
            for states in (position.start.states, own):
                self.set_epochs(position.start.attributes)
                self.restore_generators(states, with_globals=True)
                if digest_of_first(position.pulled, reopen()) != position.digest:
                    break
            self.set_epochs(position.start.attributes)
            self.restore_generators(states, with_globals=True)
            stream = self.begin(reopen, stream_of)
            stream.skip_to(handed_over)
        return stream


def _is_for_loading(generator: str) -> bool:
    return generator.startswith(("dataset", "collate_fn"))


def _without_generators(state: Any) -> Any:
    """Return a sampler's own state without its generators, whose moves do not tell how far it has got."""
    kind = type(state)
    if kind is dict:
        return None if "bit_generator" in state else {k: _without_generators(v) for k, v in state.items()}
    if kind is tuple and state and (str(state[0]) == "MT19937" or len(state) == _TWISTER_WORDS):
        return None
    if kind in (list, tuple) and len(state) <= _MOST_PARTS:
        return kind(map(_without_generators, state))
    return None if kind is torch.Tensor and state.dtype is torch.uint8 else state


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and value.dtype.kind in "biuf"


def _is_plain(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in _SCALARS or kind is torch.Tensor or _is_array(value):
        return True
    if kind is tuple and depth:
        return _SCALARS.issuperset(map(type, value))
    if depth == _MAX_DEPTH or kind not in (list, dict):
        return False
    members = [*value, *value.values()] if kind is dict else value
    return _SCALARS.issuperset(map(type, members)) or all(_is_plain(each, depth + 1) for each in members)


def _are_equal(one: Any, other: Any) -> bool:
    try:
        same = one == other
        return bool(same if type(same) is bool else same.all())
    except (ValueError, RuntimeError):  # arrays inside a list, or of another length
        return False


def _stored(value: Any) -> Any:
    """Return a copy that `torch.load` takes. An array becomes a tuple that holds a list."""
    if _is_array(value):
        return (str(value.dtype), value.tolist())
    if type(value) is list and not _SCALARS.issuperset(map(type, value)):
        return list(map(_stored, value))
    if type(value) is dict:
        return {key: _stored(member) for key, member in value.items()}
    return value.clone() if type(value) is torch.Tensor else copy.copy(value)


def _revived(value: Any) -> Any:
    if type(value) is tuple and list in map(type, value):
        import numpy

        return numpy.array(value[1], value[0])
    if type(value) is list and not _SCALARS.issuperset(map(type, value)):
        return list(map(_revived, value))
    if type(value) is dict:
        return {key: _revived(member) for key, member in value.items()}
    return _stored(value)
