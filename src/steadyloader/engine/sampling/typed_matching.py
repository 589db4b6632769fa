"""Decide whether a list that a person has typed is for a loader. It names no dataset, so it never guesses."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset

from ...dataset import indices
from ...report.console import warn
from ...report.exclusion_lists import Listing
from ...report.loader_choice import selector_for
from ...report.redaction import printable
from ...report.text import loader_line
from ...report.typed_lists import TypedList
from ..reporting.loader_names import answers_to, name_of

_takers: dict[TypedList, tuple[int, dict[str, Any]]] = {}
"""The id of the first dataset to which each list was applied, and its loader's name."""


def listing_for(loader: Any, typed: TypedList, peers: list[Any], is_its_own: bool) -> Listing | None:
    """Return the list if it applies to the loader. Raises ValueError if that is in doubt.

    `peers` are the loaders with the same lists. `is_its_own` says that they were this loader's argument.
    """
    known = [loader, *(peer for peer in peers if peer is not loader and hasattr(peer, "dataset"))]
    if is_its_own and typed.loader is None:
        known = [loader]
    named = [each for each in known if typed.loader is None or answers_to(each, typed.loader)]
    fitting = list({id(_inner(each)): each for each in reversed(named) if _has_room(each, typed)}.values())
    if any(_inner(each) is _inner(loader) for each in fitting):
        names = [name_of(each) for each in fitting]
        if not is_its_own and len(names) == 1:
            names += _earlier_taker(loader, typed)
        if len(names) > 1:
            raise ValueError(printable(f"exclude: {_ambiguity(typed, names)}"))
        return Listing(typed.file, set(typed.indices))
    if fitting:
        return None

    if named:
        problem = f"{typed.file} has the index {max(typed.indices)}, but {_size_text(named[0])}"
    else:
        problem = (
            f"{typed.file} is for the loader {typed.loader!r}, which {loader_line(name_of(loader))} is not"
        )
    if named and (is_its_own or typed.loader):
        raise ValueError(printable(f"exclude: {problem}"))
    warn(printable(f"exclude: {problem}, so it is not used here"))
    return None


def _earlier_taker(loader: Any, typed: TypedList) -> list[dict[str, Any]]:
    """Note that a loader takes a list, and return the name of one with another dataset that did, and is gone.

    A dataset that is built anew for each epoch is the same one.
    """
    name = name_of(loader)
    dataset_id, first = _takers.setdefault(typed, (id(_inner(loader)), name))
    is_alike = all(first[key] == name[key] for key in ("dataset", "inner_size"))
    return (
        []
        if is_alike and (dataset_id == id(_inner(loader)) or first["built_at"] == name["built_at"])
        else [first]
    )


def _inner(loader: Any) -> Any:
    return indices.past_subsets(loader.dataset)


def _has_room(loader: Any, typed: TypedList) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return False
    size = indices.size_of(_inner(loader))
    return size is None or max(typed.indices) < size


def _size_text(loader: Any) -> str:
    name = name_of(loader)
    if isinstance(loader.dataset, IterableDataset):
        return f"{name['dataset']} is a stream, which has none"
    return f"{name['dataset']} has only {name['inner_size']} samples"


def _ambiguity(typed: TypedList, names: list[dict[str, Any]]) -> str:
    names = sorted(names, key=lambda name: name["number"])
    choices = [
        f"`loader: {selector_for(name, [other for other in names if other is not name])}` for loader "
        f"{loader_line(name)}, with {name['size']} samples"
        for name in names
    ]
    return f"{typed.file} could be for several loaders. Put a line above its indices: {'; or '.join(choices)}"
