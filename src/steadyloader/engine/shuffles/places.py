"""Where a shuffle's `Place` stands in a stream's state, and the forms in which it leaves and comes back.

In a running stream it is a tuple, or None before the first row. In a state that was taken it is a
list. So only a state that was loaded can make a shuffle go back.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .follower import Place, Start

PREFIX = "steadyloader_shuffle_"


def keys_in(node: dict[Any, Any]) -> list[str]:
    """List the keys of the shuffles that share this dict, innermost first."""
    return [key for key in node if type(key) is str and key.startswith(PREFIX)]


def add_key(node: dict[Any, Any]) -> str:
    key = f"{PREFIX}{len(keys_in(node))}"
    node[key] = None
    return key


def loaded(value: Any) -> Place | None:
    """Return the place in `value` if it came from a state that was loaded, and otherwise None."""
    return Place(*value) if type(value) is list else None


def make_loadable(state: Any) -> None:
    """Turn each place into a list, to which a shuffle that is given it will go back."""
    for node, keys in _nodes(state):
        for key in keys:
            if node[key]:
                node[key] = list(node[key])


def remove(state: Any) -> None:
    """Leave the state as the library alone would have made it."""
    for node, keys in _nodes(state):
        for key in keys:
            del node[key]


def keep_only_places(state: Any) -> None:
    """Leave nothing of each shuffle's source but what its place holds.

    A worker loads a state into the whole pipeline before it picks its own shards. The state of a source
    that interleaves those shards does not fit the whole one, and the library would raise `IndexError`.
    """
    for node, keys in _nodes(state):
        outermost = keys[-1]
        place = node.pop(outermost) or [Start(node).as_text(), 0, 0]
        node.clear()
        node[outermost] = place


def _nodes(state: Any) -> Iterator[tuple[dict[Any, Any], list[str]]]:
    """Find the dicts that have places, from the outside in."""
    waiting, seen = [state], set()
    while waiting:
        value = waiting.pop()
        if not isinstance(value, (dict, list, tuple)) or id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, dict):
            waiting += value
            continue
        if keys := keys_in(value):
            yield value, keys
        waiting += value.values()
