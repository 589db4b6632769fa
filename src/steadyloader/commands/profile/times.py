"""Where one loader's time has gone, from its recording."""

from __future__ import annotations

import math

from ...forensics import status_page
from ...forensics.evidence import Stage
from .recording import Load, LoaderRecording
from .scheduling import LOADING

_STEPS_FOR_A_PAUSE, _PAUSE_FACTOR = 32, 10
"""A step that is this rare and this much longer than the others is a pause, as to compile or to validate."""
_SLOW_FACTOR, SLOW_SECONDS = 4, 0.04
"""A straggler takes this many times the mean, and long enough that a busy processor does not explain it."""
_STARVED = 0.6
MARGIN = 1.2
NO_STEP = 200
"""With more workers than this needed, the loop does next to nothing with a batch."""


class Times:
    """The seconds of one loader, over all its epochs."""

    def __init__(self, record: LoaderRecording, now: float, cores: float) -> None:
        self.record, self.cores = record, cores
        stages, epochs = record.stages, list(record.epochs.values())
        times = [epoch.seconds(now if epoch.is_waiting else epoch.since) for epoch in epochs]
        self.seconds, self.waited = sum(each[0] for each in times), sum(each[1] for each in times)
        self.epochs, self.batches = len(epochs), sum(epoch.batches for epoch in epochs)
        scaled_to = record.most_workers if record.loader["autoscale"] else 0
        self.workers: int = scaled_to or record.loader["num_workers"]
        self.loading = sum(stages[stage] for stage in LOADING)
        self.collating, self.packing = stages[Stage.COLLATE], stages[Stage.PACK]
        self.working = self.loading + self.collating + self.packing
        unfinished = [epoch for epoch in epochs if epoch.ending != status_page.EXHAUSTED]
        self.step = self._usual_step(max(self.batches - len(unfinished), 1))
        dropped = sum(epoch.ending == status_page.DROPPED and epoch.batches == 1 for epoch in epochs)
        self.restarts_each_step = dropped > max(self.batches / 2, 2)
        made = max(self.batches + len(unfinished) * self.workers / 2, 1)
        self.own_share = 1 - record.scheduling.queueing_share
        """The share of a worker's working time in which it does not wait for a core."""
        self.batch = self.own_share * self.working / made
        self.sample = self.own_share * self.loading / made / record.batch_size
        """What a worker with a core of its own takes for one, as `batch` is for a batch."""
        self.queueing = self.working / made - self.batch
        """How long it waits for a core besides, in each batch."""
        self.edges = sum(
            epoch.first_wait + epoch.last_wait if epoch.batches else waited
            for epoch, (_, waited) in zip(epochs, times, strict=True)
        )
        """The wait for each epoch's first batch, and for its workers to exit."""
        if len(epochs) == 1 and epochs[0].is_open and self.batches > 1:  # its start would count for too much
            self.seconds, self.waited, self.edges = self.seconds - self.edges, self.waited - self.edges, 0

    def _usual_step(self, steps: int) -> float:
        record, busy, most = self.record, self.seconds - self.waited, steps // _STEPS_FOR_A_PAUSE + 1
        ongoing = {(serial, epoch.batches) for serial, epoch in record.epochs.items() if epoch.is_open}
        long = sorted(seconds for step, seconds in record.long_steps.items() if step not in ongoing)
        others = max(busy - sum(long[-most:]), 0) / max(steps - len(long[-most:]), 1)
        pauses = [seconds for seconds in long if seconds > _PAUSE_FACTOR * others]
        if len(pauses) > min(most, steps / 2):
            pauses = []
        return max(busy - sum(pauses), 0) / (steps - len(pauses))

    @property
    def recurring(self) -> float:
        """The part of `starting` that each epoch has, whatever the workers: the sampler's or the stream's."""
        record = self.record
        firsts = sum(load.seconds for load in record.loads.values() if load.is_first)
        opening = (record.stages[Stage.OPENING] + firsts) / (self.workers or 1)
        return record.drawing + opening * bool(record.loader["is_stream"])

    @property
    def starting(self) -> float:
        """The part of `edges` that workers would not need if they were running already."""
        stages, samples = self.record.stages, self.batches * self.record.batch_size
        if not self.batches:
            return self.edges * (sum(stages.values()) - stages[Stage.IDLE] > 2 * self.working)
        firsts = [load.seconds for load in self.record.loads.values() if load.is_first]
        usual = self.sample / self.own_share
        if samples > len(firsts):
            usual = (self.working - sum(firsts)) / (samples - len(firsts))
        return max(self.edges - self.epochs * max(usual, 0) * self.record.batch_size, 0)

    @property
    def stragglers(self) -> list[Load]:
        least = max(_SLOW_FACTOR * self.sample, SLOW_SECONDS) / self.own_share
        return [load for load in self.record.loads.values() if load.seconds > least and not load.is_first]

    @property
    def computing_share(self) -> float:
        """The share of the time in samples that went on computing, if there were cores enough.

        A worker's other threads and subprocesses may compute while it waits.
        """
        scheduling, stages = self.record.scheduling, self.record.stages
        if not scheduling.runnable:
            return 1
        blocked = scheduling.runnable[False] / scheduling.runnable.total()
        elsewhere = sum(stages.values()) - self.loading - stages[Stage.IDLE]
        cpu_seconds = sum(scheduling.cpu_seconds.values()) - self.own_share * elsewhere
        by_cpu_time = cpu_seconds / (self.own_share * self.loading or 1)
        return min(max(1 - blocked / self.own_share, by_cpu_time, 0), 1)

    @property
    def cores_used(self) -> float:
        """The cores that the workers get when all of them are loading."""
        return max(self.workers, 1) * self.own_share * self.computing_share

    @property
    def is_starved(self) -> bool:
        """Whether the workers mostly wait for a core, though they are not using those that there are."""
        return self.own_share < _STARVED and self.cores_used < _STARVED * self.cores

    @property
    def workers_needed(self) -> int:
        """How many workers would keep up with the training step, each with a core when it needs one."""
        return math.ceil(MARGIN * self.batch / max(self.step, 1e-6)) or 1
