"""Tell a paste that has lost its outer frames from one whose frames show that no loader was running."""

from __future__ import annotations

from . import frames
from .transcript import Transcript


def may_hide_the_loader(log: Transcript) -> bool:
    """Say whether the log has no frames, or only the inner ones of a call that a loader may have made."""
    if not (shown := log.find(frames.ANY)):
        return True
    begins_at_the_top = log.find(frames.OUTERMOST, 0, shown[0].end + 1)
    return not (begins_at_the_top or any(map(log.find, (frames.MODEL, frames.OTHER_STARTER, frames.SAVING))))
