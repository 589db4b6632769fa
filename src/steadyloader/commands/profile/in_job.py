"""In the job: tell the profiler what only the trainer can see of a dataset: its tables and its transforms."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from ...dataset.lengths import length_if_only_read
from ...engine.reporting.loader_record import record_of
from ...engine.state import copied_tables, object_walk
from ..mailbox import Mailbox
from .held_batches import HeldBatches

_MOST_LOADERS = 64


class Survey:
    """What has been found in this process's loaders, each before its first epoch."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._loaders: dict[int, dict[str, Any]] = {}
        self._held: dict[int, dict[str, int]] = {}

    def on_loader(self, loader: Any) -> bool:
        """Tell the profiler of a loader's tables and transforms, and return False so that the job goes on."""
        number = record_of(loader).number
        if number not in self._loaders and len(self._loaders) < _MOST_LOADERS:
            self._loaders[number] = found = dict[str, Any](tables=[], transforms={})
            roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
            with contextlib.suppress(Exception):  # the user's objects may raise anything when examined
                found["transforms"] = _transforms(roots)
                found["tables"] = copied_tables.find(roots) if loader.num_workers else []
            found["epoch_batches"] = length_if_only_read(loader._index_sampler)
            record_of(loader).listeners.append(HeldBatches(functools.partial(self._tell_of_held, number)))
            with contextlib.suppress(OSError):
                self._mailbox.write("survey", loaders=self._loaders)
        return False

    def _tell_of_held(self, number: int, held: int, followed: int) -> None:
        self._held[number] = {"batches": held, "of": followed}
        with contextlib.suppress(OSError):
            self._mailbox.write("held", loaders=self._held)


def _transforms(roots: dict[str, Any]) -> dict[str, list[tuple[str, int, int]]]:
    """Return where the code of each member of a Compose lies, by class.

    A place is the file, and the first and last line.
    """
    found = {}
    for place in object_walk.walk(roots):
        for member in _members(place.value):
            if not _members(member):
                is_a_function = type(member) is types.FunctionType
                name = member.__name__ if is_a_function else type(member).__name__
                found[name] = list(map(_extent, [member] if is_a_function else _methods(type(member))))
    return found


def _members(value: Any) -> list[Any]:
    """Return the transforms that a container holds.

    torchvision, albumentations, MONAI and timm all name the list `transforms`.
    """
    if isinstance(value, torch.nn.Sequential | torch.nn.ModuleList):
        return list(value)
    members = vars(value).get("transforms") if type(value).__dictoffset__ else None
    return list(members) if type(members) in (list, tuple) else []  # type: ignore[arg-type]


def _methods(kind: type) -> Iterator[types.FunctionType]:
    for base in kind.__mro__:
        for member in vars(base).values() if base is not torch.nn.Module else ():
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            while type(function) is types.FunctionType and "__wrapped__" in vars(function):
                function = vars(function)["__wrapped__"]
            if type(function) is types.FunctionType:
                yield function


def _extent(function: types.FunctionType) -> tuple[str, int, int]:
    code = function.__code__
    return code.co_filename, code.co_firstlineno, max(line or 0 for *_, line in code.co_lines())
