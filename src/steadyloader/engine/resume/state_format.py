"""A loader's state as plain data. Reading one unpickles nothing: the user's own states stay objects."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...transport.unpacking import Shrunk, pack_index, unpack_index
from ..sampling.index_stream import IndexMark
from ..state import state_text
from ..state.fingerprint import DIGEST_KIND, Fingerprint
from ..state.snapshots import (
    FirstUses,
    MadeBatch,
    States,
    StreamMark,
    StreamPosition,
    StreamState,
    WorkerState,
)
from .identity import Identity
from .sampler_tracker import SamplerPosition, SamplerState

FORMAT = 1
KIND = "loader-state"
_RANK = "rank_"


class Share(NamedTuple):
    """One rank's part of the order of torch's `DistributedSampler`."""

    ranks: int
    rank: int
    taken_before: int = 0
    """The samples that another number of ranks has had in this epoch. These ranks divide the rest."""


class InProcessBatch(NamedTuple):
    """A batch that the trainer has loaded itself, with all that it takes to make it again and compare."""

    dataset_state_before: bytes | None
    states_before: States
    fingerprint: Fingerprint
    index: Any


@dataclass
class LoaderState:
    """A loader's place."""

    identity: Identity
    sampler: SamplerPosition
    loader_epoch: int = -1
    handed_over: int = 0
    """Of the sampler's indices in this epoch."""
    is_over: bool = False
    base_seed: int | None = None
    """None if there are no workers to bring back."""
    shared_seed: int | None = None
    workers_epoch: int = 0
    is_autoscaled: bool = False
    turn: int = 0
    workers: list[WorkerState] = field(default_factory=list)
    tasks: list[tuple[int, int, bytes]] = field(default_factory=list)
    indices: IndexMark | None = None
    """Its indices are packed."""
    share: Share | None = None
    epoch_starts: tuple[int, ...] = ()
    """Digests of the trainer's generators, as each epoch so far has found them."""
    interrupted_at: tuple[int, ...] = ()
    """Digests of the same when the state was taken, if that was within a call that had drawn from them."""
    dataset_state: bytes | None = None
    """The rest is for a loader without workers."""
    last: InProcessBatch | None = None
    earlier: tuple[InProcessBatch, ...] = ()
    """The batches from the dataset's latest state up to `last`."""
    states_for_next: States = field(default_factory=dict)
    """Those in which a framework had read the next batch ahead. Only an earlier release's states have any."""
    drawn_from: list[str] = field(default_factory=list)


_text_of = functools.lru_cache(maxsize=1024)(state_text.write)
_NUMBERS = ("loader_epoch", "handed_over", "is_over", "base_seed", "shared_seed", "workers_epoch", "turn")
_MARK_LISTS = ("ahead", "opening", "recent")


def write(saved: LoaderState) -> dict[str, Any]:
    """torch.distributed.checkpoint keeps one value for each key among all ranks, and leaves a tuple whole."""
    return {"format": FORMAT, "kind": KIND, f"{_RANK}{saved.identity.rank}": (_Writer().saved(saved),)}


def is_a_state(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("kind") == KIND


def state_within(value: Any) -> Any:
    """Return the state that a subclass's `state_dict()` has extended or wrapped, or None if it has none."""
    if is_a_state(value):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    return next(filter(is_a_state, value), None) if type(value) in (list, tuple) else None


def read(state: Any, rank: int) -> LoaderState:
    """That rank's, or else another's. Raises ValueError."""
    if not is_a_state(state):
        is_torchdatas = isinstance(state, Mapping) and "_iterator_finished" in state
        hint = ": it is torchdata's, whose own StatefulDataLoader can load it under `steadyloader run`"
        raise ValueError("this is not the state of a steadyloader loader" + hint * is_torchdatas)
    try:
        if state["format"] > FORMAT:
            raise NotImplementedError
        names = [name for name in state if name.startswith(_RANK)]
        (entry,) = state[f"{_RANK}{rank}" if f"{_RANK}{rank}" in names else names[0]]
        saved = _Reader(entry).saved(entry)
    except NotImplementedError:
        raise ValueError(
            f"the loader's state has format {state['format']}, which needs a newer steadyloader"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the loader's state is damaged ({error!r})") from None
    saved.is_over |= bool(
        state.get("_iterator_finished")
    )  # Accelerate used to add this, at an epoch's last batch
    return saved


def write_generators(states: States) -> dict[str, str]:
    return {name: _text_of(state) for name, state in states.items()}


def read_generators(texts: Mapping[str, str]) -> States:
    return {name: state_text.read(text) for name, text in texts.items()}


def _plain_index(index: Any) -> Any:
    if type(index) is list or type(index) is Shrunk:
        keys = list(index) if {int}.issuperset(map(type, index)) else list(map(_plain_index, index))
        return {"without_excluded": keys, "excluded": index.excluded} if type(index) is Shrunk else keys
    if type(index).__module__ == "numpy":
        return index.item() if index.ndim == 0 else {"array": index.tolist()}
    index = copy.deepcopy(index)
    return {"key": index} if type(index) is dict else index


def _index(plain: Any) -> Any:
    if type(plain) is list:
        return list(map(_index, plain))
    if type(plain) is not dict:
        return plain
    if "array" in plain:
        import numpy

        return numpy.array(plain["array"])
    if "key" in plain:
        return plain["key"]
    keys = Shrunk(_index(plain["without_excluded"]))
    keys.excluded = plain["excluded"]
    return keys


class _Writer:
    """The encoder of one state, in which equal generator states are stored once."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        """By text, since equal states can pickle differently."""
        self._object_of = functools.cache(pickle.loads)

    def saved(self, saved: LoaderState) -> dict[str, Any]:
        mark, last = saved.sampler, saved.last
        entry = {
            **saved.identity._asdict(),
            **{name: getattr(saved, name) for name in _NUMBERS},
            "fingerprints": DIGEST_KIND,
            **({"is_autoscaled": True} if saved.is_autoscaled else {}),
            "sampler": mark._asdict()
            | {"now": self._snapshot(mark.now), "start": mark.start and self._snapshot(mark.start)}
            | {
                "ahead": _plain_index(list(mark.ahead)),
                "before_first": self._states(mark.before_first or {}),
            },
            "workers": list(map(self.worker, saved.workers)),
            "tasks": [[number, worker, self._packed(packed)] for number, worker, packed in saved.tasks],
            **self._indices(saved.indices),
            "dataset_state": self._own(saved.dataset_state),
            "last": last and self._batch(last),
            "states_for_next": self._states(saved.states_for_next),
            "drawn_from": list(saved.drawn_from),
        }
        newer = {
            "share": saved.share and list(saved.share),
            "epoch_starts": list(saved.epoch_starts),
            "interrupted_at": list(saved.interrupted_at),
            "earlier": list(map(self._batch, saved.earlier)),
        }
        entry |= {name: value for name, value in newer.items() if value}
        return entry | {"generators": list(self._numbers)}

    def _indices(self, mark: IndexMark | None) -> dict[str, Any]:
        if mark is None:
            return {"reader": None, "excluding": None}
        plain = mark.converted(self._packed)
        reader = {"pulled": mark.pulled} | {name: getattr(plain, name) for name in _MARK_LISTS}
        return {
            "reader": reader,
            "excluding": None if mark.spares is None else [[], _plain_index(mark.spares)],
        }

    def _batch(self, batch: InProcessBatch) -> list[Any]:
        own, states = self._own(batch.dataset_state_before), self._states(batch.states_before)
        return [own, states, list(batch.fingerprint), _plain_index(batch.index)]

    def _states(self, states: States) -> dict[str, int]:
        numbers = self._numbers
        return {name: numbers.setdefault(_text_of(state), len(numbers)) for name, state in states.items()}

    def _packed(self, packed_index: bytes) -> Any:
        return _plain_index(unpack_index(packed_index))

    def _own(self, pickled: bytes | None) -> Any:
        return pickled and self._object_of(pickled)

    def _snapshot(self, snapshot: SamplerState) -> dict[str, Any]:
        own = copy.deepcopy({"attributes": snapshot.attributes, "own_state": snapshot.own_state})
        return {"states": self._states(snapshot.states), **own}

    def worker(self, state: WorkerState) -> dict[str, Any]:
        last, first = state.last, state.first_uses
        return {
            "states": self._states(state.states),
            "dataset_state": self._own(None if state.stream else state.dataset_state),
            "last": last
            and [
                last.epoch,
                self._packed(last.packed_index),
                self._states(last.states_before),
                list(last.fingerprint),
                self._own(last.dataset_state_before),
                *([] if last.seed is None else [last.seed]),
            ],
            "first_uses": first and [list(map(self._packed, first[0])), self._states(first[1])],
            "stream": state.stream and self._position(state.stream),
            "earlier_stream": state.earlier_stream and self._position(state.earlier_stream),
        }

    def _position(self, position: StreamPosition) -> dict[str, Any]:
        ends = position.saved[:1] + position.saved[1:][-1:]
        plain = {name: value for name, value in position._asdict().items() if name not in ("aged", "held")}
        return plain | {
            "start_states": self._states(position.start_states),
            "mark": list(position.mark),
            "earlier_marks": list(map(list, position.earlier_marks)),
            "fingerprint": list(position.fingerprint),
            "saved": list(map(self._saved_state, ends)),
            "failed": list(position.failed),
            "origin": self._own(position.origin),
        }

    def _saved_state(self, saved: StreamState) -> list[Any]:
        later = saved.one_later and [list(saved.one_later[0]), self._states(saved.one_later[1])]
        own, states = self._own(saved.pickled), self._states(saved.states)
        return [own, list(saved.mark), saved.seconds, states, later, saved.is_exhausted]


class _Reader:
    """The decoder of one state."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self._generators = list(map(state_text.read, entry["generators"]))
        if entry["fingerprints"] != DIGEST_KIND:
            raise ValueError("its fingerprints are of no known kind")

    def saved(self, entry: Mapping[str, Any]) -> LoaderState:
        mark, last, reader = entry["sampler"], entry["last"], entry["reader"]
        parts = {"now": self._snapshot(mark["now"]), "start": mark["start"] and self._snapshot(mark["start"])}
        before_first = self._states(mark.get("before_first", {}))
        held, spares = _index(entry["excluding"]) or ([], None)
        indices = IndexMark(**reader, spares=spares).converted(self._packed) if reader else None
        saved = LoaderState(
            Identity(*(entry[name] for name in Identity._fields)),
            SamplerPosition(
                **{**mark, **parts, "ahead": (*held, *_index(mark["ahead"])), "before_first": before_first}
            ),
            **{name: entry[name] for name in _NUMBERS},
            is_autoscaled=bool(entry.get("is_autoscaled")),
            workers=list(map(self._worker, entry["workers"])),
            tasks=[
                (int(number), int(worker), self._packed(index)) for number, worker, index in entry["tasks"]
            ],
            indices=indices,
            dataset_state=self._own(entry["dataset_state"]),
            share=Share(*map(int, entry["share"])) if "share" in entry else None,
            epoch_starts=tuple(map(int, entry.get("epoch_starts", ()))),
            interrupted_at=tuple(map(int, entry.get("interrupted_at", ()))),
            last=last and self._batch(last),
            earlier=tuple(map(self._batch, entry.get("earlier", ()))),
            states_for_next=self._states(entry["states_for_next"]),
            drawn_from=list(entry["drawn_from"]),
        )
        counts = (saved.handed_over, saved.turn, saved.workers_epoch, saved.sampler.pulled)
        workers = range(max(saved.identity.num_workers, 1))
        if (
            not all(type(count) is int and count >= 0 for count in counts)
            or len(saved.workers) not in (0, 1 if saved.is_autoscaled else saved.identity.num_workers)
            or not all(worker in workers for worker in (saved.turn, *(task[1] for task in saved.tasks)))
        ):
            raise ValueError("its counts do not agree")
        return saved

    def _batch(self, plain: list[Any]) -> InProcessBatch:
        own, states, fingerprint, index = plain
        return InProcessBatch(self._own(own), self._states(states), tuple(fingerprint), _index(index))

    def _states(self, numbers: Mapping[str, int]) -> States:
        return {name: self._generators[number] for name, number in numbers.items()}

    def _packed(self, plain: Any) -> bytes:
        return pack_index(_index(plain))

    def _own(self, state: Any) -> Any:
        return None if state is None else pickle.dumps(state)

    def _snapshot(self, plain: Mapping[str, Any]) -> SamplerState:
        return SamplerState(self._states(plain["states"]), dict(plain["attributes"]), plain["own_state"])

    def _worker(self, plain: Mapping[str, Any]) -> WorkerState:
        last, first = plain["last"], plain["first_uses"]
        return WorkerState(
            self._states(plain["states"]),
            last
            and MadeBatch(
                last[0],
                self._packed(last[1]),
                self._states(last[2]),
                tuple(last[3]),
                self._own(last[4]),
                *last[5:6],
            ),
            first and FirstUses(tuple(map(self._packed, first[0])), self._states(first[1])),
            plain["stream"] and self._position(plain["stream"]),
            plain["earlier_stream"] and self._position(plain["earlier_stream"]),
            dataset_state=self._own(plain["dataset_state"]),
        )

    def _position(self, plain: Mapping[str, Any]) -> StreamPosition:
        return StreamPosition(**plain)._replace(
            start_states=self._states(plain["start_states"]),
            mark=StreamMark(*plain["mark"]),
            earlier_marks=tuple(StreamMark(*mark) for mark in plain["earlier_marks"]),
            fingerprint=tuple(plain["fingerprint"]),
            saved=tuple(map(self._saved_state, plain["saved"])),
            failed=tuple(plain["failed"]),
            origin=self._own(plain["origin"]),
        )

    def _saved_state(self, plain: list[Any]) -> StreamState:
        state, mark, seconds, states, later, is_exhausted = plain
        one_later = later and (StreamMark(*later[0]), self._states(later[1]))
        return StreamState(
            self._own(state), StreamMark(*mark), seconds, self._states(states), one_later, is_exhausted
        )
