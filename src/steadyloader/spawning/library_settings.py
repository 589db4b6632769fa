"""Find what the script has registered or switched in a library, which a clean interpreter lacks.

Only the public globals of the modules that an error came through are compared: the names in their
dictionaries, such as Pillow's plugins, and their switches.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable

from ..forensics.stacks import is_library

Settings = dict[str, frozenset[str]]
"""The settings of each module, such as `OPEN['AVIF']` and `LOAD_TRUNCATED_IMAGES = True`."""

_MOST_ENTRIES = 1000


def of_libraries_in(files: Iterable[str]) -> Settings:
    wanted = set(filter(is_library, files))
    modules = (
        (name, module) for name, module in list(sys.modules.items()) if type(module) is types.ModuleType
    )
    return {name: _settings(module) for name, module in modules if vars(module).get("__file__") in wanted}


def _settings(module: types.ModuleType) -> frozenset[str]:
    found = set()
    for name, value in list(vars(module).items()):
        if name.startswith("_"):
            continue
        if type(value) is bool:
            found.add(f"{name} = {value}")
        elif type(value) is dict and len(value) <= _MOST_ENTRIES:
            found.update(f"{name}[{key!r}]" for key in list(value) if type(key) is str)
    return frozenset(found)


def lacking_in(workers: Settings, files: Iterable[str]) -> list[str]:
    """Return the settings that the trainer, in which this runs, has and the worker does not."""
    ours = of_libraries_in(files)
    return sorted(
        f"{name}.{each}" for name in ours.keys() & workers.keys() for each in ours[name] - workers[name]
    )
