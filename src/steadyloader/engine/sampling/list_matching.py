"""Decide which lists of bad samples are for a loader's dataset, and refuse those that are stale.

A list goes by the dataset's class and size. The order in which loaders are built never picks one: after a
resume in mid-epoch, Lightning builds them in another.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...dataset import indices, listed_files
from ...dataset.exclusion import belongs_to
from ...report.console import warn
from ...report.exclusion_lists import Listing, Owner
from ...report.redaction import printable
from ..reporting.loader_record import record_of


class _Claim(NamedTuple):
    """How well a list fits a loader whose dataset has the listed class and size. The greater fits better."""

    is_fresh: bool
    has_the_very_paths: bool
    is_built_at_that_line: bool


def lists_for(
    loader: Any, listings: dict[Owner, Listing], peers: list[Any], matched: set[Owner], is_its_own: bool
) -> dict[Owner, Listing]:
    """Return the listings that apply to the loader. Raises ValueError for a stale one.

    `peers` are the loaders with the same lists. `matched` collects the owners that any of them has had.
    `is_its_own` says that the lists were given to this loader as an argument.
    """
    inner = indices.past_subsets(loader.dataset)
    alike = [loader, *(peer for peer in peers if indices.past_subsets(peer.dataset) is inner)]
    others = [peer for peer in peers if indices.past_subsets(peer.dataset) is not inner]
    candidates = _with_class_and_size_of(alike, listings)
    matched.update(candidates, _with_class_and_size_of(others, listings))

    own, problems = {}, {}
    for owner, listing in candidates.items():
        comparison = listed_files.compare(inner, listing)
        if _fits_another_better(_claim(loader, owner, comparison), others, owner, listing):
            continue
        if comparison.problem:
            problems[owner] = comparison.problem
        else:
            own[owner] = listing
    if not candidates:
        problems = _of_another_size(inner, listings, matched)

    for owner, problem in problems.items():
        if _is_the_listed_loader(loader, owner) or (is_its_own and not own):
            raise ValueError(printable(f"exclude: {problem}. The list is stale: remove it, and scan again."))
        warn(printable(f"exclude: {problem}, so it is stale or for another dataset, and is not used here"))
    _refuse_another_split(inner, own)
    return own


def _with_class_and_size_of(loaders: list[Any], listings: dict[Owner, Listing]) -> dict[Owner, Listing]:
    return {
        owner: listing
        for owner, listing in listings.items()
        if any(belongs_to(owner, listing, loader.dataset) for loader in loaders)
    }


def _claim(loader: Any, owner: Owner, comparison: listed_files.Comparison) -> _Claim:
    is_built_there = record_of(loader).built_at == owner.built_at
    return _Claim(comparison.problem is None, comparison.has_the_very_paths, is_built_there)


def _fits_another_better(claim: _Claim, others: list[Any], owner: Owner, listing: Listing) -> bool:
    """Say whether the list is fresh for one of the `others`, and fits that one better than `claim`."""
    for other in others:
        if belongs_to(owner, listing, other.dataset):
            theirs = _claim(other, owner, listed_files.compare(other.dataset, listing))
            if theirs.is_fresh and theirs > claim:
                return True
    return False


def _of_another_size(dataset: Any, listings: dict[Owner, Listing], matched: set[Owner]) -> dict[Owner, str]:
    """Return the problem with each list for this class that no loader has turned out to have."""
    name, size = type(dataset).__name__, indices.size_of(dataset)
    return {
        owner: f"{listing.file} is for {name} with {owner.size} samples, but this one has {size}"
        for owner, listing in listings.items()
        if owner.name == name and listing.indices and owner not in matched
    }


def _is_the_listed_loader(loader: Any, owner: Owner) -> bool:
    """Say whether `loader` was built at the same line, and in the same turn, as the loader in the list."""
    loader_record = record_of(loader)
    return loader_record.built_at == owner.built_at and loader_record.number == owner.number


def _refuse_another_split(dataset: Any, listings: dict[Owner, Listing]) -> None:
    for owner, listing in listings.items():
        if listing.indices and owner.split not in (None, indices.hidden_split(dataset)):
            problem = f"{listing.file} is for another split of the Subset inside {type(dataset).__name__}"
            raise ValueError(printable(f"exclude: {problem}. Seed the split, and scan it again."))
