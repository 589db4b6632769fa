"""How far Lightning's fit loop has got, as it is stored with a checkpoint and put back into the loop."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

_COUNTS = ("ready", "started", "processed", "completed")


class Stage(enum.Enum):
    """What has just happened, at a moment from which training can go on exactly."""

    EPOCH_ENDED = "epoch-ended"
    BATCH_TRAINED = "batch-trained"
    VALIDATION_BEGINS = "validation-begins"
    VALIDATED = "validated"
    STEP_ENDED = "step-ended"


class Progress(NamedTuple):
    """The counters of a fit loop at one `Stage`."""

    stage: Stage
    epoch: int
    """The one that is open, or else the next."""
    batches: int
    total_batches: int
    is_last_batch: bool
    logged_steps: int
    reloaded_in: float | None
    """The epoch in which `train_dataloader()` was last called."""

    @classmethod
    def of(cls, loop: Any, stage: Stage) -> Progress:
        epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
        return cls(
            stage,
            epochs.processed if stage is Stage.EPOCH_ENDED else epochs.ready - 1,
            batches.current.ready,
            batches.total.ready,
            bool(batches.is_last_batch),
            loop.epoch_loop._batches_that_stepped,
            loop._last_train_dl_reload_epoch,
        )

    @classmethod
    def in_lightnings_own_checkpoint(cls, loop: Any) -> Progress:
        """Work it out from the counters that Lightning has loaded, for a checkpoint that has no record."""
        epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress.current
        if epochs.processed == epochs.started:
            stage = Stage.EPOCH_ENDED
        elif batches.completed < batches.ready:
            stage = Stage.BATCH_TRAINED
        else:
            stage = Stage.VALIDATED
        return cls.of(loop, stage)._replace(reloaded_in=None)

    @property
    def is_the_very_start(self) -> bool:
        return self.stage is Stage.EPOCH_ENDED and self.epoch == 0

    @property
    def may_validate_next(self) -> bool:
        return self.stage in (Stage.BATCH_TRAINED, Stage.VALIDATION_BEGINS)

    def has_all_batches(self, loop: Any) -> bool:
        """Lightning stops at a loader's length, so the loader itself cannot tell that its epoch is over."""
        return self.stage is Stage.EPOCH_ENDED or self.is_last_batch or self.batches >= loop.max_batches

    def put_into(self, loop: Any) -> None:
        """Set the counters as they are between two steps, or between two epochs."""
        epoch_loop = loop.epoch_loop
        opened = self.epoch if self.stage is Stage.EPOCH_ENDED else self.epoch + 1
        for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
            epochs.ready = epochs.started = opened
            epochs.processed = epochs.completed = self.epoch
        for count in _COUNTS:
            setattr(epoch_loop.batch_progress.current, count, self.batches)
            setattr(epoch_loop.batch_progress.total, count, self.total_batches)
        epoch_loop.batch_progress.is_last_batch = self.is_last_batch
        epoch_loop._batches_that_stepped = self.logged_steps

    def write(self) -> dict[str, Any]:
        return self._asdict() | {"stage": self.stage.value}

    @classmethod
    def read(cls, plain: Mapping[str, Any]) -> Progress:
        return cls(*(plain[name] for name in cls._fields))._replace(stage=Stage(plain["stage"]))
