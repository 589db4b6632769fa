"""Put the hooks into Hugging Face's `datasets`, in a process that has imported it and takes streams' states.

The classes are changed, not the dataset, because the library builds its pipeline anew for each epoch and
worker. Only a state that is taken inside `with_places` has places: the user's own call of `state_dict()`
gives what it always did.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

from ..state import object_walk
from ..state.snapshots import Shuffles

_MODULE = "datasets.iterable_dataset"
_SHUFFLE = "BufferShuffledExamplesIterable"
_INTERLEAVER = "InterleavedShardsExamplesIterable"
_THREADED = re.compile(f"Cycling|{_INTERLEAVER}")

_wants_places = contextvars.ContextVar("wants_places", default=False)
_is_hooked = False


def hook() -> bool:
    """Follow the shuffles that begin from now on. Returns False if this version's cannot be followed."""
    return _MODULE in sys.modules and _hook_once()


@functools.cache
def _hook_once() -> bool:
    global _is_hooked
    from . import hooks, places, rehearsal  # they need numpy, which the library has brought

    library = sys.modules[_MODULE]
    if not rehearsal.passes(library):
        return False
    take_state = library.IterableDataset.state_dict

    @functools.wraps(take_state)
    def state_dict(self: Any) -> Any:
        state = take_state(self)
        if _wants_places.get():
            places.make_loadable(state)
        else:
            places.remove(state)
        return state

    library.IterableDataset.state_dict = state_dict
    shuffle = getattr(library, _SHUFFLE)
    for name, method in hooks.methods_for(shuffle).items():
        setattr(shuffle, name, method)
    _is_hooked = True
    return True


@contextlib.contextmanager
def with_places() -> Iterator[None]:
    """Let the states that are taken inside this block have the shuffles' places."""
    token = _wants_places.set(True)
    try:
        yield
    finally:
        _wants_places.reset(token)


def has_places(pickled: bytes) -> bool:
    return b"steadyloader_shuffle_" in pickled


def prepare_to_load(state: Any) -> None:
    """Change a state that has places into one that the library in this process can load."""
    from . import hooks, places

    hooks.mismatches.clear()
    if hook():
        places.keep_only_places(state)
    else:
        places.remove(state)


def rebuilt_other_rows() -> bool:
    """Say whether a buffer was rebuilt with other rows than it had, since a state was last loaded."""
    if not _is_hooked:
        return False
    from . import hooks

    return bool(hooks.mismatches)


def running() -> Shuffles | None:
    """Describe the followed shuffles that this process is reading, if there are any."""
    if not _is_hooked:
        return None
    from . import hooks

    followers = [follower for held in hooks.running.valuerefs() if (follower := held())]
    if not followers:
        return None
    seconds = max(follower.seconds_to_rebuild for follower in followers)
    return Shuffles(True, any(follower.source_draws for follower in followers), seconds)


def has_unfollowed_shuffle(dataset: Any) -> bool:
    """Say whether the dataset has a shuffle that cannot be followed, whose buffer a state would lose."""
    if _MODULE not in sys.modules or _is_hooked:
        return False
    return any(type(stage).__name__ == _SHUFFLE for stage in _stages_of(dataset))


def remedy_for_threads(dataset: Any) -> str | None:
    """Name the change that allows a standby, if the dataset's streams start threads only to shuffle."""
    if _MODULE not in sys.modules:
        return None
    stages = _stages_of(dataset)
    sources = [getattr(stage, "ex_iterable", None) for stage in stages if type(stage).__name__ == _SHUFFLE]
    threaded = [stage for stage in stages if _THREADED.search(type(stage).__name__)]
    if threaded and all(stage in sources and _interleaves_shards(stage) for stage in threaded):
        return "shuffle(..., max_buffer_input_shards=1) over local files"
    return None


def _interleaves_shards(source: Any) -> bool:
    """Say whether `shuffle` itself made this source. Version 5.0 has no class for that alone."""
    library = sys.modules[_MODULE]
    if hasattr(library, _INTERLEAVER):
        return type(source).__name__ == _INTERLEAVER
    if "max_buffer_input_shards" not in inspect.signature(library.IterableDataset.shuffle).parameters:
        return False
    return getattr(source, "stopping_strategy", "") == "all_exhausted_without_replacement"


def _stages_of(dataset: Any) -> list[Any]:
    """List the stages in the pipelines of all streams that the dataset is or holds."""
    stream_class = getattr(sys.modules[_MODULE], "IterableDataset", ())
    parts = (place.value for place in object_walk.walk({"": dataset}, is_quick=True))
    waiting = [getattr(part, "_ex_iterable", None) for part in parts if issubclass(type(part), stream_class)]
    stages = []
    while waiting:
        if (stage := waiting.pop()) is not None:
            stages.append(stage)
            waiting += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return stages
