"""In the job: count the batches that the training loop has not let go of."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...engine.core.schedule import Batch, Task
from ...engine.state.fields import fields_of

_SECONDS_BETWEEN_COUNTS = 0.25
_MOST_FOLLOWED = 10_000


class HeldBatches:
    """The supervisor's listener, which follows the largest tensor of each batch without keeping it."""

    def __init__(self, tell: Callable[[int, int], object]) -> None:
        """`tell` is given how many batches are still held, and how many have been followed."""
        self._tell = tell
        self._tensors: list[weakref.ref[Any]] = []
        self._followed = 0
        self._next_count = 0.0

    def on_hand_over(self, task: Task) -> None:
        result = task.answer.result if task.answer else None
        if type(result) is not Batch or self._followed >= _MOST_FOLLOWED:
            return
        if time.monotonic() >= self._next_count:
            self.on_epoch_end()
        tensors = [field for field in fields_of(result.data).values() if type(field) is torch.Tensor]
        if tensors:
            self._tensors.append(weakref.ref(max(tensors, key=torch.numel)))
            self._followed += 1

    def on_epoch_end(self) -> None:
        self._tensors = [tensor for tensor in self._tensors if tensor() is not None]
        self._tell(len(self._tensors), self._followed)
        self._next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
