"""Fit a state to `torch.distributed.checkpoint`, which loads into the present one and needs all its keys."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any

from ...forensics.frame_locals import locals_of
from ...system.signal_handlers import suppress_faults

_LOADER = "torch.distributed.checkpoint.state_dict_loader"
_RANK_KEY = re.compile(r"rank_\d+")


def keys_being_loaded() -> list[str] | None:
    """Return the keys of the checkpoint that a caller is loading, or None if none is."""
    if _LOADER not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "load" and frame.f_globals.get("__name__") == _LOADER:
            with suppress_faults():  # the load itself will meet the same
                return list(locals_of(frame)["storage_reader"].read_metadata().state_dict_metadata)
    return None


def as_template(state: dict[str, Any]) -> dict[str, Any]:
    """Make a rank that the checkpoint does not have ask for the first rank's state."""
    stored = {key.rpartition(".")[2] for key in keys_being_loaded() or ()}
    if "rank_0" not in stored:
        return state
    missing = [key for key in state if _RANK_KEY.fullmatch(key) and key not in stored]
    return {"rank_0" if key in missing else key: value for key, value in state.items()}
