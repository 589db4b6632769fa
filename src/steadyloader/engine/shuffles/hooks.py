"""The methods that take the place of those of the library's shuffle, and keep a `Place` in its state.

The library's own code still reads, permutes and gives every row. A shuffle shares its state's dict with its
source, and the stages after it copy and load that dict as they need. So one more key there is all that it
takes for a whole pipeline to resume.
"""

from __future__ import annotations

import copy
import itertools
import json
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ...system.signal_handlers import raise_if_from_a_handler
from . import places
from .follower import Follower, Pieces, Place, Start
from .rows import Dicts, Form, Tables

_OWN_KEY = "_steadyloader_key"

running: weakref.WeakValueDictionary[int, Follower] = weakref.WeakValueDictionary()
"""The followers of the shuffles that this process is reading, by id. Any thread may add one."""
mismatches: list[Place] = []
"""The places at which a rebuilt buffer had other rows than before."""


class _Source:
    """The stand-in for a shuffle's source, which gives the follower's pieces."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def __iter__(self) -> Pieces:
        return self._pieces

    def iter_arrow(self) -> Pieces:
        return self._pieces


def methods_for(original: Any) -> dict[str, Callable[..., Any]]:
    """Wrap the methods of the library's shuffle class. Returns the new ones by name."""
    init_state, load_state = original._init_state_dict, original.load_state_dict
    iter_dicts, iter_tables = original.__iter__, original._iter_arrow
    load_quietly = original.__base__.load_state_dict

    def _init_state_dict(self: Any) -> Any:
        state = init_state(self)
        if type(state) is dict:
            setattr(self, _OWN_KEY, places.add_key(state))
        return state

    def load_state_dict(self: Any, state_dict: Any) -> Any:
        if type(state_dict) is dict and places.keys_in(state_dict):
            return load_quietly(self, state_dict)  # the shuffle's own warns that the buffer is lost
        return load_state(self, state_dict)

    def __iter__(self: Any) -> Pieces:
        return _shuffled(self, iter_dicts, Dicts(), lambda: iter(self.ex_iterable))

    def _iter_arrow(self: Any) -> Pieces:
        return _shuffled(self, iter_tables, Tables(), lambda: self.ex_iterable.iter_arrow())

    return {method.__name__: method for method in (_init_state_dict, load_state_dict, __iter__, _iter_arrow)}


def _shuffled(shuffle: Any, run: Callable[[Any], Pieces], form: Form, read: Callable[[], Pieces]) -> Pieces:
    """Give what `run(shuffle)` gives, from the place that was loaded if there is one."""
    state = shuffle._state_dict
    key = getattr(shuffle, _OWN_KEY, None)
    source = shuffle.ex_iterable
    has_a_buffer = type(shuffle.buffer_size) is int and shuffle.buffer_size > 0
    if not (has_a_buffer and type(state) is dict and key in state):
        yield from run(shuffle)
        return

    def source_state() -> dict[str, Any]:
        return dict(itertools.takewhile(lambda entry: entry[0] != key, source.state_dict().items()))

    place = places.loaded(state[key])
    if place:
        start = Start(*json.loads(place.start))
        source.load_state_dict(start.source)
    else:
        start = Start(source_state())
    try:
        follower = Follower(shuffle, form, start, source_state)
    except Exception as error:  # a state that JSON cannot hold
        raise_if_from_a_handler(error)
        yield from run(shuffle)
        return
    running[id(follower)] = follower
    twin = copy.copy(shuffle)
    twin.ex_iterable = _Source(follower.feed(read()))
    twin.generator = copy.deepcopy(follower.generator)
    pieces = run(twin)
    if place:
        pieces = _from(place, pieces, follower)
    for pair in pieces:
        follower.given += 1
        if source._state_dict is not state:  # loading has given the source a new dict
            state.update(source._state_dict)
        state[key] = follower.place()
        yield pair


def _from(place: Place, pieces: Pieces, follower: Follower) -> Iterator[Any]:
    """Throw away what was given up to `place`, and all that may be a blank if the source has changed."""
    for _ in itertools.islice(pieces, place.given - follower.given):
        follower.given += 1
    reached = Place(*follower.place())
    if (reached.given, reached.digest) != (place.given, place.digest):
        mismatches.append(place)
    for pair in pieces:
        if follower.has_blanks:
            follower.given += 1
            mismatches[:] = [place]
        else:
            yield pair
