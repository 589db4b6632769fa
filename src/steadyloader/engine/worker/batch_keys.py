"""Choose the samples that stand in for one that failed: from its own batch, and then from the sampler."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...transport.unpacking import unpack_index
from ..protocol import FetchOverrides
from .trainer_link import TrainerLink


class BatchKeys:
    """The keys of one batch by slot, followed by the others that the trainer has sent for substitutes."""

    def __init__(self, keys: list[Any], overrides: FetchOverrides, trainer: TrainerLink) -> None:
        self._keys = keys + [key for page in overrides.substitute_keys for key in unpack_index(page)]
        self._trainer = trainer
        self.batch_size = len(keys)
        self.crashing = overrides.crashing_slots
        """The slots that are known to kill a worker, and must never be started."""
        self.failing = set(overrides.crashing_slots)
        """The slots that crash or have failed, and so are no candidates."""
        self.substitutes: list[int] = []
        """The slots that stand in for others, once for each use."""

    def __getitem__(self, slot: int) -> Any:
        return self._keys[slot]

    def __len__(self) -> int:
        return len(self._keys)

    def ask_for_more(self) -> bool:
        """Add other keys from the sampler. Returns False if it has no more."""
        more = self._trainer.more_substitutes()
        if more is None:
            return False
        self._keys += more
        return True

    def candidates(self, bad_slot: int) -> Iterator[int]:
        """Yield the slots that could stand in for `bad_slot`, asking the trainer for more as they run out.

        The batch's own samples come first: a bucketing sampler's other batches may not stack with it.
        """
        yield from self._least_used_first([*range(bad_slot + 1, self.batch_size), *range(bad_slot)])
        start = self.batch_size
        while True:
            yield from self._least_used_first(list(range(start, len(self._keys))))
            start = len(self._keys)
            if not self.ask_for_more():
                return

    def _least_used_first(self, slots: list[int]) -> Iterator[int]:
        for slot in sorted(slots, key=self.substitutes.count):
            if slot not in self.failing:
                yield slot
