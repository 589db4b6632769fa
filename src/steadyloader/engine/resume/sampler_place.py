"""A sampler's place in its epoch, and the ways of bringing another process's sampler to it.

One whose `state_dict()` follows its progress is given that. Any other is run again from how it was when its
epoch began: the random generators, and the attributes that change from epoch to epoch. A digest of the
indices tells whether that worked. No sample is loaded.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import marshal
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash

from ...dataset import samplers
from ..state.fingerprint import fingerprint_of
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
"""Begins an epoch as torch does."""


class Snapshot(NamedTuple):
    """What a sampler's next epoch depends on."""

    states: States
    attributes: Attributes
    own_state: Any = None


class SamplerMark(NamedTuple):
    """All that is saved of a sampler."""

    now: Snapshot
    start: Snapshot | None = None
    """None between epochs."""
    pulled: int = 0
    digest: int = 0
    is_exhausted: bool = False
    has_place_in_state: bool = False
    ahead: tuple[Any, ...] = ()
    before_first: States | None = None
    """The generators before its first index. Without workers that comes later than `iter()`."""


class Tape:
    """A sampler's iterator, with a count and a digest of what it has given."""

    def __init__(
        self,
        indices: Iterator[Any],
        capture: Callable[[], States] = dict,
        after_first: Callable[[States], object] = lambda states: None,
    ) -> None:
        self.indices, self._capture, self._after_first = indices, capture, after_first
        self.before_first: States | None = None
        self.pulled = self.digest = 0
        self.is_exhausted = False
        self.ahead: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self.ahead.popleft() if self.ahead else self.pull()

    def pull(self) -> Any:
        if self.is_exhausted:
            raise StopIteration
        if not self.pulled:
            self.before_first = self._capture()
        try:
            index = next(self.indices)
        except StopIteration:
            self.is_exhausted = True
            raise
        try:
            data = marshal.dumps(index, 2)
        except ValueError:
            data = marshal.dumps(fingerprint_of(index), 2)
        self.pulled, self.digest = self.pulled + 1, xxhash.xxh3_64_intdigest(data, self.digest)
        if self.pulled == 1:
            self._after_first(self.before_first or {})
        return index


class SamplerPlace:
    """The place of one loader's sampler."""

    def __init__(self, note_draws: Callable[[States], object]) -> None:
        """`note_draws` is given the states from which the sampler has drawn for each epoch's first index."""
        self._note_draws = note_draws
        self._first: Attributes | None = None
        """As the script left them, which a resumed script will do again."""
        self._start: Snapshot | None = None
        self._tape: Tape | None = None
        self._early_state: list[object] = []
        """The fingerprint of its own state after the first index."""
        self._final_mark: SamplerMark | None = None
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

    def begin(self, reopen: Reopen) -> Tape:
        self._start = Snapshot(self.generators.capture(), self._changed_attributes())
        return self._follow(reopen())

    def _follow(self, indices: Iterator[Any]) -> Tape:
        early, stateful = list[object](), (self._stateful, indices)

        generators, note_draws = self.generators, self._note_draws

        def after_first(states_before: States) -> None:
            note_draws(generators.drawn_since(states_before))
            early.append(fingerprint_of(_without_generators(list(map(own_state, stateful)))))

        self._tape = Tape(indices, generators.capture, after_first)
        self._early_state, self._final_mark = early, None
        return self._tape

    def mark(self, is_over: bool) -> SamplerMark:
        tape, states = self._tape, self.generators.capture()
        own = self._own_state(tape and tape.indices)
        if tape is None or is_over:
            return SamplerMark(Snapshot(states, self._changed_attributes(), own))
        now = Snapshot(states, self._changed_attributes() if tape.is_exhausted else {}, own)
        early = self._early_state
        has_place = own is not None and bool(early) and early[0] != fingerprint_of(_without_generators(own))
        return self._mark_of(tape, now)._replace(has_place_in_state=has_place)

    def _mark_of(self, tape: Tape, now: Snapshot) -> SamplerMark:
        counts = tape.pulled, tape.digest, tape.is_exhausted
        return SamplerMark(now, self._start, *counts, ahead=tuple(tape.ahead), before_first=tape.before_first)

    def quick_mark(self, asks_the_sampler: bool) -> SamplerMark:
        """Mark the place cheaply enough for every batch. Without its own state, the sampler is run again."""
        tape, began = self._tape, time.monotonic()
        assert tape is not None
        if tape.is_exhausted:
            mark = self._final_mark = self._final_mark or self.mark(is_over=False)
            now = mark.now._replace(states=self.generators.capture())
            return mark._replace(now=now, ahead=tuple(tape.ahead))
        if asks_the_sampler and began >= self._time_to_ask:
            mark, seconds = self.mark(is_over=False), time.monotonic() - began
            if seconds > _CHEAP_SECONDS and mark.now.own_state:
                self._time_to_ask = began + seconds / _SHARE_OF_TIME
            return mark
        return self._mark_of(tape, Snapshot(self.generators.capture(), {}))

    def mark_of_a_beginning(self) -> SamplerMark:
        """Mark an epoch that is about to begin, as if it were resumed before its first index."""
        start = Snapshot(self.generators.capture(), self._changed_attributes())
        return SamplerMark(start, start)

    def restore(self, snapshot: Snapshot, with_globals: bool = False) -> None:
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
        """Without the epoch numbers that the script or its framework has set already."""
        return {
            path: value
            for path, value in attributes.items()
            if not (path.endswith(".epoch") and self._scalars().get(path, 0) != 0)
        }

    def resume(self, mark: SamplerMark, reopen: Reopen) -> tuple[Tape, bool]:
        """And whether its indices are known or taken to be the same."""
        assert mark.start is not None
        self._start, own, is_same = mark.start, mark.now.own_state, True
        with self.sparing_the_trainer():
            self.restore(mark.start, with_globals=True)
            # After one index or none there was nothing to compare, so the state may hold a place after all.
            is_of_use = not mark.is_exhausted and mark.pulled > 1
            if not mark.has_place_in_state and self.generators.owned:  # those must be as at the start
                is_of_use &= fingerprint_of(own) == fingerprint_of(_without_generators(own))
            if is_of_use and self._stateful is not None and own and own[0] is not None:
                self._stateful.load_state_dict(copy.deepcopy(own[0]))
            tape = self._follow(reopen())
            if mark.before_first:
                self.generators.restore(
                    only_global(mark.before_first) if is_of_use and own else mark.before_first
                )
            if mark.has_place_in_state and not mark.is_exhausted:
                if is_stateful(tape.indices) and own[1] is not None:
                    tape.indices.load_state_dict(copy.deepcopy(own[1]))  # type: ignore[attr-defined]
                self._early_state.append(None)
            elif not mark.is_exhausted:
                deque(itertools.islice(tape, mark.pulled), maxlen=0)
                is_same = tape.digest == mark.digest
            tape.pulled, tape.digest, tape.before_first = mark.pulled, mark.digest, mark.before_first
            tape.is_exhausted |= mark.is_exhausted
            tape.ahead.extend(mark.ahead)
            if mark.has_place_in_state and not mark.is_exhausted:
                with contextlib.suppress(StopIteration):  # it may shuffle at its first index, as it did then
                    tape.ahead.append(copy.copy(tape.pull()))
                loadings = {name: state for name, state in mark.now.states.items() if _is_for_loading(name)}
                self.restore_generators(loadings)
            elif mark.is_exhausted:
                self.restore(mark.now)
            else:
                self.restore_generators(mark.now.states)
        return tape, is_same

    def resume_from_other_rank(self, mark: SamplerMark, reopen: Reopen, handed_over: int) -> Tape:
        """Ranks that divide one random order need the same generators, and others their own."""
        assert mark.start is not None
        own = self.generators.capture()
        with self.sparing_the_trainer():
            for states in (mark.start.states, own):
                self.set_epochs(mark.start.attributes)
                self.restore_generators(states, with_globals=True)
                trial = Tape(reopen())
                deque(itertools.islice(trial, mark.pulled), maxlen=0)
                if trial.digest != mark.digest:
                    break
            self.set_epochs(mark.start.attributes)
            self.restore_generators(states, with_globals=True)
            tape = self.begin(reopen)
            deque(itertools.islice(tape, handed_over), maxlen=0)
        return tape


def _is_for_loading(generator: str) -> bool:
    return generator.startswith(("dataset", "collate_fn"))


def _without_generators(state: Any) -> Any:
    """Of a sampler's own state. That a generator has moved does not tell how far the epoch has got."""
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
    """A copy that `torch.load` takes. A tuple that holds a list, as no plain one does, marks an array."""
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
