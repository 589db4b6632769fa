"""The key that this package adds to torchdata's checkpoints."""

from __future__ import annotations

import copy
from typing import Any

from ...resume import distributed_checkpoint, state_format
from ...resume.state_format import LoaderState

NAME = "steadyloader"


def added_to(theirs: dict[str, Any], extra: LoaderState | None, has_begun: bool) -> dict[str, Any]:
    """Return torchdata's state with that key, unless `torch.distributed.checkpoint` would fail on it.

    That loads into the present state, and needs all its keys. A state from before the first batch is usually
    such a template, so it goes without.
    """
    state = copy.deepcopy(theirs)
    if (stored := distributed_checkpoint.keys_being_loaded()) is not None:
        has_begun = any(key.endswith(f".{NAME}.format") for key in stored)
    if extra and has_begun:
        state[NAME] = distributed_checkpoint.as_template(state_format.write(extra))
    return state
