"""Check that the indices in a list of bad samples still mean the files that it names."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

from ..report.exclusion_lists import Listing
from .file_tables import Cell, cells_of

_WORD = re.compile(r"[^\W_]+")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{0,7}$")


class Comparison(NamedTuple):
    """What a dataset's tables say of the files in a list. Where they do not tell, nothing is wrong."""

    problem: str | None
    """What is wrong, if a listed index now means another file."""
    has_the_very_paths: bool


def compare(dataset: Any, listing: Listing) -> Comparison:
    """Look up each listed index that has a file. The root of the data may have moved since."""
    has_the_very_paths = False
    for listed in listing.with_files:
        cells = cells_of(dataset, listed.sample)
        if any(cell.text in listed.files for cell in cells):
            has_the_very_paths = True
            continue
        pairs = [(cell, file) for file in listed.files for cell in cells if _is_of_its_kind(cell.text, file)]
        if pairs and not any(_means(cell, file) for cell, file in pairs):
            cell, file = pairs[0]
            index = listed.sample["index"]
            return Comparison(f"{listed.source} has {file} at index {index}, which now is {cell.text}", False)
    return Comparison(None, has_the_very_paths)


def _is_of_its_kind(text: str, file: str) -> bool:
    """Say whether a row's string names such a file, and is not a label or a caption."""
    extension = os.path.splitext(file)[1]
    if extension and text.lower().endswith(extension.lower()):
        return True
    beside_it = os.path.join(os.path.dirname(file), os.path.basename(text))
    return os.path.isfile(beside_it) or os.path.isfile(beside_it + extension)


def _means(cell: Cell, file: str) -> bool:
    """Say whether the file has the words that set the row apart, as the row's mask or label file does too."""
    depth, words = _telling_words(cell)
    parts = _words_by_depth(file)
    return depth >= len(parts) or words <= parts[depth]


def _telling_words(cell: Cell) -> tuple[int, set[str]]:
    """Return the last part of the path in which the row differs from its neighbours, and those words."""
    parts = _words_by_depth(cell.text)
    neighbours = [_words_by_depth(text) for text in cell.neighbours]
    for depth, own in enumerate(parts):
        words = {word for other in neighbours if depth < len(other) for word in own - other[depth]}
        if words:
            return depth, words
    return 0, parts[0]


def _words_by_depth(path: str) -> list[set[str]]:
    """Return the words of the file's name without its extension, then those of its folder, and so on."""
    parts = _EXTENSION.sub("", path).split(os.sep)
    return [set(_WORD.findall(part)) for part in reversed(parts)]
