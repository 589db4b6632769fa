"""Read the samples that results, reports and people list. Imports no torch: `run` checks them first."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import typed_lists
from .decoding import as_text
from .reading import BATCHES_FORMAT, SCAN_FORMAT, BadReport, parse
from .redaction import HIDDEN, printable
from .sample_files import files_of
from .typed_lists import TypedList

_THE_SAMPLES_FAULT = (
    "bad-sample",
    "native-crash-on-sample",
    "hang-on-sample",
    "collate-mismatch",
    "unpicklable-batch",
)


class Owner(NamedTuple):
    """A dataset, as a file knows it."""

    name: str
    """The name of its class, past any Subsets."""
    size: int | None
    is_inner_size: bool
    """Whether `size` is that of the innermost dataset.

    An early file has only the length of the loader's dataset, which may be a Subset.
    """
    split: int | None
    built_at: str | None
    number: int
    """The number of its loader. This and `built_at` may differ in another run."""


class ListedFile(NamedTuple):
    """The file that a listed sample meant."""

    source: str
    """The list that says so."""
    sample: dict[str, Any]
    files: list[str]
    """The sample's file is one of these."""


@dataclass
class Listing:
    """What the files say of one dataset."""

    file: str
    indices: set[Hashable] = field(default_factory=set)
    """The indices of the bad samples in the innermost dataset, past any Subsets."""
    parts: dict[Hashable, tuple[str, Hashable]] = field(default_factory=dict)
    """The member's class and the index there, for each index of a ConcatDataset."""
    with_files: list[ListedFile] = field(default_factory=list)
    has_subset: bool = False
    stream_items: int = 0


def hashable(index: Any) -> Hashable:
    """Return a stored index as a key for a set. A list becomes a tuple, and a dict its `repr`."""
    if type(index) is list:
        return tuple(map(hashable, index))
    if isinstance(index, Hashable):
        return index
    return repr(index)


class Lists(NamedTuple):
    """What some files list."""

    by_dataset: dict[Owner, Listing]
    typed: list[TypedList]


def read(paths: Iterable[str]) -> Lists:
    """Return what these files and folders list. Raises ValueError if one cannot be used."""
    lists = Lists({}, [])
    for path in paths:
        for name in _files_at(path):
            try:
                _read_into(lists, name, with_unusual=name == path)
            except OSError as error:
                raise ValueError(printable(f"exclude: cannot read {name}: {error.strerror}")) from None
            except BadReport as error:
                raise ValueError(printable(f"exclude: {error}")) from None
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(printable(f"exclude: {name} is damaged ({error!r})")) from None
    return lists


def _read_into(lists: Lists, name: str, with_unusual: bool) -> None:
    """Read one file. A sample that only stands out is excluded by its result, not by that one's folder."""
    with as_text(open(name, "rb")) as file:
        text = file.read()
    if not (text.strip() or name.endswith(".jsonl")):
        raise BadReport(f"{name} is empty")
    if name.endswith(".jsonl") or re.search(r"^\s*\{", text, re.MULTILINE):
        for loader, entries in _contents(text, name):
            kept = entries if with_unusual else [entry for entry in entries if "cause" in entry]
            _add(lists.by_dataset, name, loader, kept)
    else:
        lists.typed.extend(typed_lists.parse(text.split("\n"), name))


def _files_at(path: str) -> list[str]:
    """Return the reports and the results of scans in a folder, or the path itself if it is no folder."""
    if not os.path.isdir(path):
        return [path]
    names = []
    for pattern in ("*.jsonl", "scan*.json"):
        names += glob.glob(os.path.join(glob.escape(path), pattern))
    return sorted(names)


def _contents(text: str, name: str) -> Iterator[tuple[Mapping[str, Any], list[Mapping[str, Any]]]]:
    """Yield each loader that a result or a report names, with the entries of the samples to exclude."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        whole = None
    if isinstance(whole, dict) and whole.get("kind") in ("scan", "batches"):
        yield from _of_a_result(whole, name)
        return
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        # Another rank may be writing its last line just now.
        is_unfinished = number == len(lines) and name.endswith(".jsonl") and line.startswith('{"format"')
        if incident := parse(line, name):
            is_sound = "loads_when_redrawn" in incident.evidence or incident.action == "retried"
            if incident.loader:
                yield incident.loader, [] if is_sound else _blaming([incident.to_dict()])
        elif line.strip() and not is_unfinished:
            raise BadReport(f"{name} is damaged, or is no scan result or report: see line {number}")


def _of_a_result(result: Mapping[str, Any], name: str) -> Iterator[tuple[Any, list[Mapping[str, Any]]]]:
    if result["format"] > (SCAN_FORMAT if result["kind"] == "scan" else BATCHES_FORMAT):
        raise BadReport(f"{name} has format {result['format']}, which needs a newer steadyloader")
    if result["kind"] == "scan":
        for loader in result["loaders"]:
            yield loader, [*_blaming(loader["bad_samples"]), *loader.get("unusual", ())]
        return
    for batch in result["batches"]:
        unusual = [sample for sample in batch["samples"] if sample["unusual"]]
        yield batch["loader"], [{"sample": sample, "files": sample["files"]} for sample in unusual]


def _blaming(entries: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [
        entry
        for entry in entries
        if entry["sample"] and entry["cause"] in _THE_SAMPLES_FAULT and entry["confidence"] != "possible"
    ]


def _add(
    listings: dict[Owner, Listing], file: str, loader: Mapping[str, Any], entries: list[Mapping[str, Any]]
) -> None:
    is_inner = "inner_size" in loader
    owner = Owner(
        loader["dataset"],
        loader.get("inner_size" if is_inner else "size"),
        is_inner,
        loader.get("split"),
        loader.get("built_at"),
        loader.get("number", 0),
    )
    listing = listings.setdefault(owner, Listing(file))
    for entry in entries:
        sample = entry["sample"]
        if "position" in sample:
            listing.stream_items += 1
            continue
        index = hashable(sample["index"])
        listing.indices.add(index)
        listing.has_subset |= sample["index"] != sample.get("sampler_index", sample["index"])
        if part := sample.get("part"):
            listing.parts[index] = part["dataset"], hashable(part["index"])
        for files in _files_in(entry):
            if files := [name for name in files if isinstance(name, str) and HIDDEN not in name]:
                listing.with_files.append(ListedFile(file, sample, files))


def _files_in(entry: Mapping[str, Any]) -> list[list[str]]:
    """Return the files that the dataset's tables gave for the index; or else those that the failure named."""
    facts = entry.get("evidence", entry)  # of an incident, or of a scan's entry
    if indexed := facts.get("indexed_files"):
        return [[name] for name in indexed]
    if "evidence" in entry:
        return [files_of(facts)]
    return [entry.get("files") or []]
