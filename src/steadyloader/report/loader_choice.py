"""The words by which a person says which loader they mean."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any


def fits(name: Mapping[str, Any], selector: str, *more_words: str) -> bool:
    """Say whether a selector means the loader with this name.

    It may give its number, its dataset's class or size, its file and line, or a name from where it is built.
    """
    if selector.isdecimal():
        return selector == str(name["number"])
    if selector.startswith("size="):
        return selector == f"size={name.get('size')}"
    built_at = name.get("built_at") or "?:0"
    if ":" in selector:
        return f"{os.sep}{built_at}".endswith(os.sep + selector.lstrip(os.sep))
    file, _, line = built_at.rpartition(":")
    source = linecache.getline(file, int(line)) if line.isdecimal() and os.path.isfile(file) else ""
    assigned = re.split(r"[\w.]*\(", source)[0]
    words = [name["dataset"], *more_words, *name.get("built_in", ()), *re.findall(r"\w+", assigned)]
    if role := name.get("role"):
        words += [role, {"training": "train", "validation": "val"}.get(role, role)]
    return any(f"_{selector}_".lower() in f"_{word}_".lower() for word in words)


def selector_for(name: Mapping[str, Any], others: Sequence[Mapping[str, Any]]) -> str:
    """Return a selector that means none of the `others`. A number comes last: a resume can change it."""
    candidates = [name["dataset"], *name.get("built_in", ()), f"size={name.get('size')}"]
    candidates.append(os.path.basename(name.get("built_at") or ""))
    for selector in candidates:
        is_a_word = selector and not selector.startswith("<")
        if is_a_word and not any(fits(other, selector) for other in others):
            return str(selector)
    return str(name["number"])
