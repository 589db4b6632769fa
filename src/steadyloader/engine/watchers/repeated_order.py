"""Warn when a training loader's `DistributedSampler` shuffles alike in every epoch."""

from __future__ import annotations

import re
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from ... import torch_private
from ...dataset import samplers
from ...dataset.lengths import length_if_only_read
from ...diagnosis import advisories
from ...report.loader_choice import fits
from ..reporting.loader_record import loaders
from ..reporting.reporter import Reporter
from ..state import object_walk

_FOR_EVALUATION = ("val", "valid", "validation", "validate", "eval", "evaluate", "evaluation", "test")
_IN_A_FUNCTIONS_NAME = re.compile(r"(?:^|_)(?:val|valid\w*|eval\w*|predict\w*|infer\w*)(?:_|$)|^_?test$")


@dataclass
class _LastEpoch:
    """The loader's count of batches when its last epoch for training began, and how it began."""

    batches: int | None = None
    beginning: object = None
    """The sampler's seed and the calling lines. Another line may be a pass before the loop over epochs."""


def look(loader: Any, reporter: Reporter) -> None:
    """Compare an epoch that has just begun with the last one."""
    sampler, loader_record = _shuffling_sampler_of(loader), reporter.loader_record
    if sampler is None or sampler.epoch or loader_record.role:  # Lightning sets the epoch itself
        return
    last = loader_record.memory(_LastEpoch)
    before, beginning = last.batches, last.beginning
    lines = [(frame.f_code, line) for frame, line in traceback.walk_stack(None) if _is_the_scripts(frame)]
    last.batches, last.beginning = None, (sampler.seed, lines)
    if _is_evaluating():
        return
    last.batches = loader_record.counters.batches
    length = length_if_only_read(loader._index_sampler)
    follows_a_whole_epoch = before is not None and length and last.batches - before >= length
    if not (follows_a_whole_epoch and beginning == last.beginning) or torch_private.world_size_and_rank()[1]:
        return
    name = reporter.loader | {"built_in": loader_record.built_in}
    is_named_so = any(fits(name, word) for word in _FOR_EVALUATION)
    another_is_set = any(getattr(_shuffling_sampler_of(each), "epoch", 0) for each in list(loaders.values()))
    if not (is_named_so or another_is_set):
        reporter.warn_once(advisories.repeated_order())


def _shuffling_sampler_of(loader: Any) -> Any:
    batch_sampler = vars(loader).get("batch_sampler")
    for layer in samplers.layers(vars(loader).get("sampler") if batch_sampler is None else batch_sampler):
        is_distributed = getattr(type(layer), "__iter__", None) is DistributedSampler.__iter__
        if is_distributed and vars(layer).get("shuffle"):
            return layer
    return None


def _is_the_scripts(frame: FrameType) -> bool:
    return object_walk.is_the_users(frame.f_code.co_filename)


def _is_evaluating() -> bool:
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return not torch.is_grad_enabled() or any(map(_IN_A_FUNCTIONS_NAME.search, names))
