"""The key that this package adds to torchdata's checkpoints."""

from __future__ import annotations

import contextlib
import sys
import traceback

from ...forensics.frame_locals import locals_of

NAME = "steadyloader"
_LOADER = "torch.distributed.checkpoint.state_dict_loader"


def is_wanted(has_begun: bool) -> bool:
    """`torch.distributed.checkpoint` loads into the present state, and fails on a key that it has not stored.

    A state from before the first batch is usually such a template, so it goes without.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()) if _LOADER in sys.modules else ():
        if frame.f_code.co_name == "load" and frame.f_globals.get("__name__") == _LOADER:
            with contextlib.suppress(Exception):  # the load itself will meet the same
                stored = locals_of(frame)["storage_reader"].read_metadata().state_dict_metadata
                return any(key.endswith(f".{NAME}.format") for key in stored)
    return has_begun
