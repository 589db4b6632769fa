"""What a loader is for, as far as the calls that lead to it show. Imports no torch."""

from __future__ import annotations

import sys
from types import FrameType

_LIGHTNING_LOOPS = {
    "fit_loop": "training",
    "training_epoch_loop": "training",
    "evaluation_loop": "validation",
    "prediction_loop": "prediction",
}


def role_under_lightning() -> str | None:
    """Return what the innermost of Lightning's loops on this stack does, or None if there is none."""
    frame: FrameType | None = sys._getframe(1)
    is_in_a_hook = False
    while frame:
        name = str(frame.f_globals.get("__name__"))
        is_in_a_hook |= name.endswith(".trainer.call")
        package, _, module = name.rpartition(".loops.")
        if package in ("lightning.pytorch", "pytorch_lightning") and (role := _LIGHTNING_LOOPS.get(module)):
            if is_in_a_hook and frame.f_code.co_name != "setup_data":  # a loader of the script's own
                return None
            is_a_test = getattr(frame.f_locals.get("self"), "_stage", None) == "test"
            return "test" if is_a_test else role
        frame = frame.f_back
    return None
