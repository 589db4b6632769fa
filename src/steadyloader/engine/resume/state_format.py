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
from .codec import (
    AS_IS,
    Added,
    Codec,
    Merged,
    Shared,
    as_dict,
    as_list,
    converted,
    many,
    optional,
    plain_tuple,
    trimmed,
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
    """How many of the sampler's indices have been handed over in this epoch."""
    next_batch: int | None = None
    """The number of the next batch in the loader's life. The format's first states lack it."""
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
    """The place of the stream of indices, with each index packed."""
    share: Share | None = None
    epoch_starts: tuple[int, ...] = ()
    """Digests of the trainer's generators, as each epoch so far has found them."""
    interrupted_at: tuple[int, ...] = ()
    """Their digests when the state was taken, if that was within a call that had drawn from them."""
    dataset_state: bytes | None = None
    """The dataset's pickled state. This field and those below are for a loader without workers."""
    last: InProcessBatch | None = None
    earlier: tuple[InProcessBatch, ...] = ()
    """The batches from the dataset's latest state up to `last`."""
    states_for_next: States = field(default_factory=dict)
    """The generators with which a framework had read a batch ahead. Only earlier releases stored any."""
    drawn_from: list[str] = field(default_factory=list)


_text_of = functools.lru_cache(maxsize=1024)(state_text.write)


def write(saved: LoaderState) -> dict[str, Any]:
    """Return the state in format 1.

    The entry is in a tuple, under a key of its rank's own: torch.distributed.checkpoint keeps one value for
    each key among all ranks, and leaves a tuple whole.
    """
    shared = Shared()
    entry = _LOADER_STATE.write(saved, shared)
    entry["fingerprints"] = DIGEST_KIND
    entry["generators"] = list(shared.numbers)
    return {"format": FORMAT, "kind": KIND, f"{_RANK}{saved.identity.rank}": (entry,)}


def is_a_state(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("kind") == KIND


def state_within(value: Any) -> Any:
    """Return the state that a subclass's `state_dict()` has extended or wrapped, or None if it has none."""
    if is_a_state(value):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    if type(value) not in (list, tuple):
        return None
    return next(filter(is_a_state, value), None)


def read(state: Any, rank: int) -> LoaderState:
    """Return that rank's place, or another rank's if the state has none for it.

    Raises ValueError if the state is not ours, is damaged, or has a newer format.
    """
    if not is_a_state(state):
        problem = "this is not the state of a steadyloader loader"
        if isinstance(state, Mapping) and "_iterator_finished" in state:
            problem += (
                ": it is torchdata's, whose own StatefulDataLoader can load it under `steadyloader run`"
            )
        raise ValueError(problem)
    try:
        is_newer = state["format"] > FORMAT
        if not is_newer:
            return _read_format_1(state, rank)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the loader's state is damaged ({error!r})") from None
    raise ValueError(f"the loader's state has format {state['format']}, which needs a newer steadyloader")


def _read_format_1(state: Mapping[str, Any], rank: int) -> LoaderState:
    names = [name for name in state if name.startswith(_RANK)]
    own_name = f"{_RANK}{rank}"
    (entry,) = state[own_name if own_name in names else names[0]]
    shared = Shared(map(state_text.read, entry["generators"]))
    if entry["fingerprints"] != DIGEST_KIND:
        raise ValueError("its fingerprints are of no known kind")
    saved: LoaderState = _LOADER_STATE.read(entry, shared)
    _check_counts(saved)
    # Earlier releases held some indices back while excluding. They come before the sampler's own.
    held, _ = _held_and_spares(entry)
    saved.sampler = saved.sampler._replace(ahead=(*held, *saved.sampler.ahead))
    # Under earlier releases, Accelerate added this key at an epoch's last batch.
    saved.is_over |= bool(state.get("_iterator_finished"))
    return saved


def _check_counts(saved: LoaderState) -> None:
    """Raise ValueError unless the counts are natural numbers that fit the number of workers."""
    counts = (saved.handed_over, saved.turn, saved.workers_epoch, saved.sampler.pulled)
    expected_states = 1 if saved.is_autoscaled else saved.identity.num_workers
    worker_ids = range(max(saved.identity.num_workers, 1))
    named_ids = [saved.turn, *(worker for _, worker, _ in saved.tasks)]
    if (
        not all(type(count) is int and count >= 0 for count in counts)
        or len(saved.workers) not in (0, expected_states)
        or not all(worker in worker_ids for worker in named_ids)
    ):
        raise ValueError("its counts do not agree")


def write_generators(states: States) -> dict[str, str]:
    return {name: _text_of(state) for name, state in states.items()}


def read_generators(texts: Mapping[str, str]) -> States:
    return {name: state_text.read(text) for name, text in texts.items()}


def _plain_index(index: Any) -> Any:
    """Return a copy of a sampler's index without NumPy's types or ours, which `torch.load` would refuse."""
    if type(index) is Shrunk:
        return {"without_excluded": _plain_index(list(index)), "excluded": index.excluded}
    if type(index) is list:
        if {int}.issuperset(map(type, index)):  # the usual batch, which needs no call for each key
            return list(index)
        return list(map(_plain_index, index))
    if type(index).__module__ == "numpy":
        if index.ndim == 0:
            return index.item()
        return {"array": index.tolist()}
    if type(index) is dict:
        return {"key": copy.deepcopy(index)}
    return copy.deepcopy(index)


def _index(plain: Any) -> Any:
    """Return the sampler's index for which `_plain_index` gave this."""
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


def _write_states(states: States, shared: Shared) -> dict[str, int]:
    """Replace each generator's state by its number in "generators", where equal ones are stored once."""
    numbers = shared.numbers
    return {name: numbers.setdefault(_text_of(state), len(numbers)) for name, state in states.items()}


def _read_states(numbers: Mapping[str, int], shared: Shared) -> States:
    return {name: shared.generators[number] for name, number in numbers.items()}


def _write_index_mark(mark: IndexMark | None, shared: Shared) -> dict[str, Any]:
    """Return the keys "reader" and "excluding". The latter is a pair: indices held back, and the spares."""
    if mark is None:
        return {"reader": None, "excluding": None}
    excluding: list[Any] | None = None
    if mark.spares is not None:
        excluding = [[], _plain_index(mark.spares)]
    return {"reader": _INDEX_MARK.write(mark, shared), "excluding": excluding}


def _read_index_mark(entry: Mapping[str, Any], shared: Shared) -> IndexMark | None:
    if not entry["reader"]:
        return None
    _, spares = _held_and_spares(entry)
    mark: IndexMark = _INDEX_MARK.read(entry["reader"], shared)
    return mark._replace(spares=spares)


def _held_and_spares(entry: Mapping[str, Any]) -> Any:
    return _index(entry["excluding"]) or ([], None)


def _first_and_last(states: tuple[StreamState, ...]) -> tuple[StreamState, ...]:
    if len(states) <= 2:
        return states
    return states[0], states[-1]


def _without_a_streams_dataset_state(worker: WorkerState) -> WorkerState:
    """Leave out the dataset's state if it is a stream's, whose position has the states that are needed."""
    if worker.stream:
        return worker._replace(dataset_state=None)
    return worker


# Format 1. The names below are stored keys, and in `as_list` their order is the stored order.

_INTEGER = converted(lambda number: number, int)
_TUPLE = converted(list, tuple)
_INDEX = converted(_plain_index, _index)
_PACKED_INDEX = converted(
    lambda packed: _plain_index(unpack_index(packed)),
    lambda plain: pack_index(_index(plain)),
)
_STATES = Codec(_write_states, _read_states)
_USERS_STATE = Codec(
    lambda pickled, shared: pickled and shared.unpickled(pickled),
    lambda state, _: None if state is None else pickle.dumps(state),
)

_IDENTITY = as_dict(
    Identity,
    {
        "dataset": AS_IS,
        "size": AS_IS,
        "batch_size": AS_IS,
        "world_size": AS_IS,
        "rank": AS_IS,
        "num_workers": AS_IS,
        "is_stream": AS_IS,
    },
)
_SHARE = as_list(Share, {"ranks": _INTEGER, "rank": _INTEGER, "taken_before": _INTEGER})
_SAMPLER_STATE = as_dict(
    SamplerState,
    {
        "states": _STATES,
        "attributes": converted(copy.deepcopy, dict),
        "own_state": converted(copy.deepcopy, lambda state: state),
    },
)
_SAMPLER_POSITION = as_dict(
    SamplerPosition,
    {
        "now": _SAMPLER_STATE,
        "start": optional(_SAMPLER_STATE),
        "pulled": AS_IS,
        "digest": AS_IS,
        "is_exhausted": AS_IS,
        "has_place_in_state": AS_IS,
        "ahead": many(_INDEX, tuple),
        "before_first": Added(trimmed(lambda states: states or {}, _STATES), missing={}, is_left_out=False),
    },
    refuses_other_keys=True,
)
_INDEX_MARK = as_dict(
    IndexMark,
    {
        "pulled": AS_IS,
        "ahead": many(_PACKED_INDEX, list),
        "opening": many(_PACKED_INDEX, list),
        "recent": many(_PACKED_INDEX, list),
    },
    not_stored=["spares"],  # they go under "excluding"
    refuses_other_keys=True,
)
_MADE_BATCH = as_list(
    MadeBatch,
    {
        "epoch": AS_IS,
        "packed_index": _PACKED_INDEX,
        "states_before": _STATES,
        "fingerprint": _TUPLE,
        "dataset_state_before": _USERS_STATE,
    },
    last_if_set="seed",
)
_FIRST_USES = as_list(
    FirstUses,
    {"packed_indices": many(_PACKED_INDEX, tuple), "states_after_first": _STATES},
)
_STREAM_MARK = as_list(StreamMark, {"batches": AS_IS, "items": AS_IS, "digest": AS_IS})
_STREAM_STATE = as_list(
    StreamState,
    {
        "pickled": _USERS_STATE,
        "mark": _STREAM_MARK,
        "seconds": AS_IS,
        "states": _STATES,
        "one_later": optional(plain_tuple(mark=_STREAM_MARK, states=_STATES)),
        "is_exhausted": AS_IS,
    },
)
_STREAM_POSITION = as_dict(
    StreamPosition,
    {
        "epoch": AS_IS,
        "shared_seed": AS_IS,
        "start_states": _STATES,
        "mark": _STREAM_MARK,
        "seconds": AS_IS,
        "earlier_marks": many(_STREAM_MARK, tuple),
        "fingerprint": _TUPLE,
        "saved": trimmed(_first_and_last, many(_STREAM_STATE, tuple)),
        "failed": _TUPLE,
        "ended": AS_IS,
        "origin": _USERS_STATE,
    },
    not_stored=["aged", "held"],
    refuses_other_keys=True,
)
_WORKER_STATE = as_dict(
    WorkerState,
    {
        "states": _STATES,
        "dataset_state": _USERS_STATE,
        "last": optional(_MADE_BATCH),
        "first_uses": optional(_FIRST_USES),
        "stream": optional(_STREAM_POSITION),
        "earlier_stream": optional(_STREAM_POSITION),
    },
    not_stored=["resumption", "witnesses"],
)
_IN_PROCESS_BATCH = as_list(
    InProcessBatch,
    {"dataset_state_before": _USERS_STATE, "states_before": _STATES, "fingerprint": _TUPLE, "index": _INDEX},
)
_LOADER_STATE = as_dict(
    LoaderState,
    {
        "identity": Merged(_IDENTITY),
        "loader_epoch": AS_IS,
        "handed_over": AS_IS,
        "is_over": AS_IS,
        "base_seed": AS_IS,
        "shared_seed": AS_IS,
        "workers_epoch": AS_IS,
        "turn": AS_IS,
        "is_autoscaled": Added(converted(bool, bool), missing=False),
        "sampler": _SAMPLER_POSITION,
        "workers": many(trimmed(_without_a_streams_dataset_state, _WORKER_STATE), list),
        "tasks": many(plain_tuple(number=_INTEGER, worker=_INTEGER, packed_index=_PACKED_INDEX), list),
        "indices": Merged(Codec(_write_index_mark, _read_index_mark)),
        "dataset_state": _USERS_STATE,
        "last": optional(_IN_PROCESS_BATCH),
        "states_for_next": _STATES,
        "drawn_from": converted(list, list),
        "next_batch": Added(optional(_INTEGER), missing=None),
        "share": Added(optional(_SHARE), missing=None),
        "epoch_starts": Added(many(_INTEGER, tuple), missing=[]),
        "interrupted_at": Added(many(_INTEGER, tuple), missing=[]),
        "earlier": Added(many(_IN_PROCESS_BATCH, tuple), missing=[]),
    },
)
