"""Recognise the files that an installer has put in a folder of `sys.path`, as `pip install --target` does."""

from __future__ import annotations

import csv
import functools
import os
import sys


def is_installed(file: str) -> bool:
    """Say whether a distribution in some folder of `sys.path` owns this file."""
    entries = tuple(entry for entry in sys.path if isinstance(entry, str))
    try:
        return _is_installed(file, entries)
    except OSError:  # the working directory has been removed
        return False


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str, entries: tuple[str, ...]) -> bool:
    file = os.path.abspath(file)
    for folder in _folders(entries):
        if file.startswith(folder):
            inside, owned = file.removeprefix(folder), _owned_in(folder)
            if inside in owned or inside.partition(os.sep)[0] in owned:
                return True
    return False


@functools.lru_cache(maxsize=4)
def _folders(entries: tuple[str, ...]) -> list[str]:
    return [os.path.join(os.path.abspath(entry), "") for entry in entries]


@functools.cache
def _owned_in(folder: str) -> frozenset[str]:
    """Return the relative paths of the files and packages that the folder's distributions own."""
    try:
        distributions = [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    except (OSError, ValueError):
        return frozenset()
    return frozenset(path for name in distributions for path in _owned_by(folder, name))


def _owned_by(folder: str, distribution: str) -> list[str]:
    try:
        with open(os.path.join(folder, distribution, "RECORD"), encoding="utf-8", errors="replace") as record:
            return [os.path.normpath(row[0]) for row in csv.reader(record) if row]
    except (OSError, csv.Error):  # some packagers leave the record out
        name = distribution.partition("-")[0]
        return [name, f"{name}.py"]
