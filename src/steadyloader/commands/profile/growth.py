"""Find whether the trainer or the workers grow with every batch, and what that comes to in an epoch."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from ...forensics.status_reader import Epoch
from ...report.text import size_text
from ...system import libc, memory, proc

_SECONDS_BETWEEN_READINGS = 0.2
_LEAST_GROWTH = 64 << 20
_PARTS = 4
"""A run is cut into so many. The first is for warming up, and each of the others must show growth."""


class Reading(NamedTuple):
    """A size in bytes, after so many batches."""

    batches: int
    size: int


class Sizes:
    """The memory that one loader's trainer and workers have allocated, over time."""

    def __init__(self) -> None:
        self._trainer: list[Reading] = []
        self._workers: dict[frozenset[int], list[Reading]] = {}
        """By the workers' pids, since new workers begin small."""
        self._next_reading = 0.0
        self._batches: dict[int, int] = {}
        """The batches of each epoch, by its serial."""

    def look(self, trainer: int, epoch: Epoch, now: float) -> None:
        self._batches[epoch.serial] = epoch.batches
        if now < self._next_reading or not epoch.batches:
            return
        self._next_reading = now + _SECONDS_BETWEEN_READINGS
        batches = sum(self._batches.values())
        if size := memory.resident(trainer, "RssAnon"):
            self._trainer.append(Reading(batches, size + _bytes_in_slabs(trainer)))
        sizes = [memory.resident(pid, "RssAnon") for pid in epoch.workers.values()]
        if sizes and all(sizes):
            readings = self._workers.setdefault(frozenset(epoch.workers.values()), [])
            readings.append(Reading(batches, sum(sizes)))

    @property
    def readings(self) -> int:
        return len(self._trainer)

    def growth(self, epoch_batches: int | None, with_the_trainer: bool) -> list[dict[str, Any]]:
        """Return an entry for the trainer if it grows steadily, and one for the workers if they do."""
        longest = max(self._workers.values(), key=len, default=[])
        entries = []
        for who, readings in (("trainer", self._trainer if with_the_trainer else []), ("workers", longest)):
            if rate := _bytes_for_each_batch(readings):
                entries.append(
                    {
                        "who": who,
                        "bytes": readings[-1].size - readings[0].size,
                        "bytes_per_batch": rate,
                        "bytes_per_epoch": epoch_batches and rate * epoch_batches,
                    }
                )
        return entries


def _bytes_in_slabs(pid: int) -> int:
    """Return the size of the batches that a trainer maps. Other shared memory seems to grow as it is read."""
    name = f"/memfd:{libc.MEMORY_FILE_NAME} "
    return sum(each.end - each.start for each in proc.shared_mappings(pid) if each.path.startswith(name))


def _bytes_for_each_batch(readings: list[Reading]) -> int:
    """Return how much each batch adds, or 0 if the size does not rise all through the run."""
    if len(readings) <= _PARTS:
        return 0
    marks = [readings[(len(readings) - 1) * part // _PARTS] for part in range(1, _PARTS + 1)]
    growth, batches = marks[-1].size - marks[0].size, marks[-1].batches - marks[0].batches
    rises = [later.size - earlier.size for earlier, later in itertools.pairwise(marks)]
    is_steady = batches and growth >= _LEAST_GROWTH and min(rises) > growth / 8
    return growth // batches if is_steady else 0


def growth_text(entry: dict[str, Any]) -> str:
    each = entry["bytes_per_batch"]
    rate = f"{each / (1 << 20):,.1f} MiB" if each >= 1 << 20 else f"{each / 1024:,.0f} KiB"
    text = f"the {entry['who']} grew by {size_text(entry['bytes'])}, {rate} a batch"
    if entry["bytes_per_epoch"]:
        text += f"; at this rate an epoch needs {size_text(entry['bytes_per_epoch'])}"
    return text


def advice_on(entry: dict[str, Any], held: dict[str, int] | None, has_workers: bool) -> str:
    if entry["who"] == "workers":
        return "Look for a cache or a leak in the dataset. Meanwhile --max-worker-memory replaces a worker."
    if held:
        return (
            f"{held['batches']:,} of {held['of']:,} batches are still held. itertools.cycle(loader) does "
            "this, and so does a list of batches or of results. To repeat a loader, loop over it again."
        )
    dataset = "" if has_workers else ", and for a cache in the dataset"
    return f"Look for what the training loop keeps, such as losses that are not detached{dataset}."
