"""How the processes of one job divide a scan."""

from __future__ import annotations

from typing import Any

from ....dataset import samplers
from ...inject.loaders import IS_BARE, rank_and_world
from ...inject.peers import Share, local_share


def share_of(loader: Any) -> Share:
    """Return the share of a loader's samples that this process scans.

    Only a sampler that divides the work shows that every rank has the same dataset.
    """
    if IS_BARE in vars(loader):
        return local_share() or Share()
    for layer in samplers.layers(loader._index_sampler):
        known = getattr(layer, "__dict__", {})
        part = known.get("rank", known.get("process_index"))
        parts = known.get("num_replicas", known.get("num_processes"))
        if isinstance(part, int) and isinstance(parts, int) and parts > 1:
            # A script that sets its sampler's rank by hand may be running alone.
            return local_share() or (Share(part, parts) if rank_and_world()[1] > 1 else Share())
    return Share()
