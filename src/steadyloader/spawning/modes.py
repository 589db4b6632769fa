"""torch settings that a fork inherits from the forking thread, and that a clean start carries over."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import torch_private


class Modes(NamedTuple):
    """The torch settings of one thread that change what a dataset computes."""

    inference: bool
    grad: bool
    default_dtype: torch.dtype
    autocast: torch.dtype | None
    device: torch.device

    @classmethod
    def current(cls) -> Modes:
        if hasattr(torch, "get_autocast_dtype"):
            autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        else:
            autocast = torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
        return cls(
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            autocast,
            torch_private.default_device(),
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if self == self.current():
            yield
            return
        torch.set_default_dtype(self.default_dtype)
        with (
            torch.inference_mode(self.inference),
            self.device if self.device != torch_private.default_device() else contextlib.nullcontext(),
            torch.set_grad_enabled(self.grad),
            torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
        ):
            yield
