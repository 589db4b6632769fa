"""Who gets each batch under autoscale, and its seed. No I/O."""

from __future__ import annotations

import struct

import xxhash

from ..core.schedule import Schedule, Task


def least_busy(schedule: Schedule, leaving: Task | None) -> int:
    """Choose the open worker that has the fewest unanswered tasks."""
    return min(schedule.open, key=lambda queue: len(queue.pending)).id


def seed_of(base_seed: int, rank: int, epoch: int, number: int) -> int:
    """Return a batch's seed, which depends on nothing that timing could change."""
    return xxhash.xxh3_64_intdigest(struct.pack("4q", base_seed, rank, epoch, number)) >> 1
