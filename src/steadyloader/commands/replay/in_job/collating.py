"""Look at a batch's samples before the collate function can change them, and save the batch if asked."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ....engine.worker.map_fetcher import SampleWatcher
from ....forensics import opened_files
from ....forensics.progress import Progress
from ....report.text import error_line
from ...unusual.comparison import Column
from ...unusual.measures import measure
from .contents import View, views_of


@dataclass
class Made:
    """What came of making one batch again."""

    check: str = "unchecked"
    differing_parts: list[str] = field(default_factory=list)
    is_a_spot_check: bool = False
    """Whether the fingerprint has only a sample of some large part."""
    error: str | None = None
    slots: list[int] | None = None
    """Those of its samples, if any was left out or stands in for another."""
    item_keys: list[str] | None = None
    count: int = 0
    """The number of samples that were measured. A dataset may give its whole batch as one."""
    columns: list[Column] = field(default_factory=list)
    columns_of_the_batch: list[Column] = field(default_factory=list)
    views: list[list[View]] = field(default_factory=list)
    opened: list[list[str]] = field(default_factory=list)
    """The files that each sample opened, where that is known."""

    @classmethod
    def of_error(cls, error: Exception) -> Made:
        return cls(error=error_line({"type": type(error).__name__, "message": str(error)}))


class Collating(SampleWatcher):
    """A collate function that calls the user's."""

    is_watching = False

    def __init__(self, loader: Any, is_batched: bool, wants_views: bool, saved_prefix: str | None) -> None:
        """With `saved_prefix`, each batch is saved under that path followed by its number."""
        self.collate_fn = loader.collate_fn
        self._is_batched, self._wants_views, self._saved_prefix = is_batched, wants_views, saved_prefix
        holders = (loader.collate_fn, loader.dataset) if wants_views else ()
        tokenizers = [getattr(holder, "__dict__", {}).get("tokenizer") for holder in holders]
        self._tokenizer = next((each for each in tokenizers if each is not None), None)
        self._seen = Made()
        self._opened: list[tuple[Any, list[str]]] = []

    def watching(self, load_one: Callable[[Any], Any]) -> Callable[[Any], Any]:
        opened_files.watch(Progress())
        self._opened = []

        def noting_files(key: Any) -> Any:
            opened_files.forget()
            sample = load_one(key)
            self._opened.append((sample, opened_files.latest()))
            return sample

        return noting_files

    def __call__(self, loaded: Any) -> Any:
        if self.is_watching:
            samples = loaded if self._is_batched and type(loaded) is list else [loaded]
            self._seen = Made(count=len(samples), columns=measure(samples))
            if self._wants_views:
                self._seen.views = [views_of(sample, self._tokenizer) for sample in samples]
            files = {id(sample): names for sample, names in self._opened}
            if len(files) >= len(samples):  # or else equal samples are one object
                self._seen.opened = [files.get(id(sample), []) for sample in samples]
        return self.collate_fn(loaded)

    def complete(self, made: Made, batch: Any, number: int) -> None:
        """Add what was seen of the last batch, and save it."""
        seen = self._seen
        made.count, made.columns, made.views, made.opened = seen.count, seen.columns, seen.views, seen.opened
        made.columns_of_the_batch = measure([batch])
        if self._saved_prefix:
            path = f"{self._saved_prefix}{number}"
            with contextlib.suppress(Exception):  # the command says which batch it lacks
                torch.save(_with_plain_dicts(batch), path + ".draft")
                os.replace(path + ".draft", path)


def _with_plain_dicts(batch: Any) -> Any:
    """Turn other mappings, such as a tokenizer's, into dicts: `torch.load` refuses classes by default."""
    if isinstance(batch, Mapping):
        return {key: _with_plain_dicts(value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map(_with_plain_dicts, batch))
    return batch
