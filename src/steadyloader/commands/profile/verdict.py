"""From one loader's recording to its entry in the profile: the bottleneck, and advice with a number."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from ...diagnosis.advisories import how_to_share
from ...forensics import status_page
from ...forensics.evidence import Stage
from ...report.text import duration_text
from ...system import cgroups
from . import lines
from .copies import Copies
from .recording import LOADING, Load, LoaderRecording, Recording
from .sampling import SAMPLER, Stack, StackSampler

_LEAST_WAIT_SHARE, _LEAST_SHARE_OF_THE_RUN = 0.1, 0.05
_STEPS_FOR_A_PAUSE, _PAUSE_FACTOR = 32, 10
"""A step that is this rare and this much longer than the others is a pause, as to compile or to validate."""
_SLOW_FACTOR, _SLOW_SECONDS = 4, 0.04
"""A straggler takes this many times the mean, and long enough that a busy processor does not explain it."""
_MARGIN = 1.2
_NO_STEP = 200
"""With more workers than this needed, the loop does next to nothing with a batch."""


class Times:
    """The seconds of one loader, over all its epochs."""

    def __init__(self, record: LoaderRecording, now: float, cores: float) -> None:
        self.record, self.cores = record, cores
        stages, epochs = record.stages, list(record.epochs.values())
        times = [epoch.seconds(now if epoch.is_waiting else epoch.since) for epoch in epochs]
        self.seconds, self.waited = sum(each[0] for each in times), sum(each[1] for each in times)
        self.epochs, self.batches = len(epochs), sum(epoch.batches for epoch in epochs)
        self.workers: int = record.most_workers or record.loader["num_workers"]
        self.loading = sum(stages[stage] for stage in LOADING)
        self.collating, self.packing = stages[Stage.COLLATE], stages[Stage.PACK]
        self.working = self.loading + self.collating + self.packing
        unfinished = [epoch for epoch in epochs if epoch.ending != status_page.EXHAUSTED]
        self.step = self._usual_step(max(self.batches - len(unfinished), 1))
        dropped = sum(epoch.ending == status_page.DROPPED and epoch.batches == 1 for epoch in epochs)
        self.restarts_each_step = dropped > max(self.batches / 2, 2)
        made = max(self.batches + len(unfinished) * self.workers / 2, 1)
        self.batch, self.sample = self.working / made, self.loading / made / record.batch_size
        """What a worker takes for one."""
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
        usual = (
            (self.working - sum(firsts)) / (samples - len(firsts)) if samples > len(firsts) else self.sample
        )
        return max(self.edges - self.epochs * max(usual, 0) * self.record.batch_size, 0)

    @property
    def stragglers(self) -> list[Load]:
        least = max(_SLOW_FACTOR * self.sample, _SLOW_SECONDS)
        return [load for load in self.record.loads.values() if load.seconds > least and not load.is_first]

    @property
    def computing_share(self) -> float:
        """The share of the time in samples that went on computing.

        A worker's other threads and subprocesses may compute while it waits.
        """
        runnable, stages = self.record.runnable, self.record.stages
        elsewhere = sum(stages.values()) - self.loading - stages[Stage.IDLE]
        by_cpu_time = (sum(self.record.cpu_seconds.values()) - elsewhere) / (self.loading or 1)
        return min(max(runnable[True] / runnable.total(), by_cpu_time), 1) if runnable else 1

    @property
    def workers_needed(self) -> int:
        """How many workers would keep up with the training step.

        A worker that waits for a processor takes longer than one that has its own.
        """
        crowding = max(self.workers * self.computing_share / self.cores, 1)
        return math.ceil(_MARGIN * self.batch / crowding / max(self.step, 1e-6)) or 1


def judge(
    record: LoaderRecording, recording: Recording, sampler: StackSampler, copies: Copies
) -> dict[str, Any]:
    ranks = len({each.pid for each in recording.loaders.values()})
    times = Times(record, recording.ended, cgroups.usable_cores() / ranks)
    run_share = min(times.waited / (recording.seconds or 1), 1)
    in_trainer = sampler.stacks_of(record, in_trainer=True)
    in_workers = sampler.stacks_of(record, in_trainer=False)
    in_sampler = sum(seconds for stack, seconds in in_trainer.items() if stack[-1] == SAMPLER)
    is_the_sampler = in_sampler > in_trainer.total() / 2 and record.receiving > times.waited / 3
    is_minor = run_share < _LEAST_SHARE_OF_THE_RUN and len(recording.loaders) > ranks
    bottleneck = "none" if is_minor else _bottleneck(times, is_the_sampler)
    seconds = _scaled(in_workers, times.working) + _scaled(
        in_trainer, record.receiving + record.drawing + times.working * (not times.workers)
    )
    charged = lines.charge(seconds, copies.survey_of(record)["transforms"])
    copied = copies.of(record)
    advice = [] if bottleneck == "none" else _advice(bottleneck, times, is_the_sampler)
    advice += [how_to_share(table["path"], table["bytes"]) for table in copied[:2]]
    slowest = sorted((load for load in record.loads.values() if load.sample), key=lambda load: -load.seconds)
    distinct = {str(load.sample): load for load in reversed(slowest[:1000])}.values()
    return {
        "pid": record.pid,
        **{name: record.loader[name] for name in ("rank", "number", "dataset", "built_at")},
        "num_workers": times.workers,
        "epochs": times.epochs,
        "batches": times.batches,
        "seconds": round(times.seconds, 3),
        "wait_seconds": round(times.waited, 3),
        "wait_share": round(min(times.waited / (times.seconds or 1), 1), 4),
        "share_of_run": round(run_share, 4),
        "bottleneck": bottleneck,
        "step_seconds": round(times.step, 6),
        "batch_seconds": round(times.batch, 6),
        "sample_seconds": round(times.sample, 6),
        "workers_needed": times.workers_needed if times.workers_needed <= _NO_STEP else None,
        **charged,
        "slowest": [
            {"sample": load.sample, "seconds": round(load.seconds, 2)}
            for load in sorted(distinct, key=lambda load: -load.seconds)[:10]
            if load.seconds > _SLOW_SECONDS
        ],
        "copied": copied,
        "advice": " ".join(advice),
    }


def _scaled(seen: Counter[Stack], seconds: float) -> Counter[Stack]:
    """Scale the stacks' times to add up to `seconds`.

    Only some of the processes were sampled, for some of the time.
    """
    factor = max(seconds, 1e-3) / (seen.total() or 1)
    return Counter({stack: time * factor for stack, time in seen.items()})


def _bottleneck(times: Times, is_the_sampler: bool) -> str:
    if times.waited < _LEAST_WAIT_SHARE * times.seconds:
        return "none"
    keeps_up = (
        times.workers
        and times.waited - times.edges < times.waited / 5
        and times.workers >= times.workers_needed
    )
    if times.starting > times.waited / 2 or keeps_up or (times.workers and times.restarts_each_step):
        return "startup"
    if is_the_sampler:
        return "cpu"
    if times.workers and times.record.receiving > (times.waited - times.edges) / 2:
        return "transport"
    if max(times.collating, times.packing) > times.loading:
        return "collate" if times.collating > times.packing else "transport"
    if sum(load.seconds for load in times.stragglers) > 0.3 * times.loading:
        return "stragglers"
    return "cpu" if times.computing_share >= 0.5 else "io"


def _advice(bottleneck: str, times: Times, is_the_sampler: bool) -> list[str]:
    receiving, packing, collating = (
        duration_text(seconds / max(times.batches, 1))
        for seconds in (times.record.receiving, times.packing, times.collating)
    )
    if not times.batches and bottleneck != "startup":
        return [
            f"No batch came in {duration_text(times.seconds)}. Profile for longer (--seconds), or see where "
            "each worker is with `steadyloader status`."
        ]
    if bottleneck == "startup":
        return [_on_starting(times)]
    if is_the_sampler:
        return [f"The sampler takes {receiving} a batch, in the trainer, where no worker can help."]
    if bottleneck == "transport":
        return [
            f"Pickling a batch takes {packing}, and receiving it {receiving}.",
            "Send a few large tensors or arrays, not many Python objects.",
            "If batches are tiny, make them larger.",
        ]
    if bottleneck == "stragglers" and times.workers:
        return _on_stragglers(times) + _on_autoscale(times)
    has_room = times.workers_needed * times.computing_share <= times.cores or times.computing_share < 0.5
    collate = [f"The collate function takes {collating} a batch."] * (bottleneck == "collate")
    return collate + _on_workers(times) + _on_autoscale(times) * has_room


def _on_starting(times: Times) -> str:
    if times.workers and times.restarts_each_step:
        return (
            f"The loader was started {times.epochs:,} times, for one batch each. Call iter(loader) only once."
        )
    saving = max(times.starting - times.recurring, 0)
    edges, epoch, saved = (duration_text(s / times.epochs) for s in (times.edges, times.seconds, saving))
    if not times.workers or times.record.loader["persistent_workers"] or saving < times.edges / 3:
        where = "the sampler" if times.record.drawing > times.recurring / 2 else "opening the stream"
        why = f", mostly in {where}" * (times.recurring > times.edges / 2)
        return f"The first batch takes {edges} of each {epoch} epoch{why}. Longer epochs would hide that."
    is_rebuilt = len({each.loader["number"] for each in times.record.epochs.values()}) > 1
    setting = "persistent_workers=True" + ", on a loader that is built only once," * is_rebuilt
    return f"{setting} would save {saved} of each {epoch} epoch after the first."


def _on_stragglers(times: Times) -> list[str]:
    slow = [load.seconds for load in times.stragglers]
    ahead = math.ceil(2 * max(slow) / max(times.step, times.batch / times.workers) / times.workers)
    ahead = max(ahead, 2 * times.record.loader["prefetch_factor"])
    return [
        f"Slow samples ({len(slow):,}, of up to {duration_text(max(slow))}) hold up the batches behind them.",
        f"Mend those, or read further ahead: prefetch_factor={ahead}.",
        *(_on_workers(times) if times.workers_needed > times.workers else []),
    ]


def _on_workers(times: Times) -> list[str]:
    needed, cores = times.workers_needed, max(round(times.cores), 1)
    if needed > _NO_STEP:
        rate, step = times.batches / (times.seconds or 1), duration_text(times.step)
        more = (
            f"More workers help up to the {cores} cores."
            if times.computing_share >= 0.5
            else "More workers would raise it."
        )
        return [
            f"The step takes only {step}, so the loader sets the pace: {rate:,.1f} batches a second.",
            more,
        ]
    advice = f"About {needed} worker{'s' * (needed > 1)} would feed this step (it has {times.workers})"
    if needed <= times.workers:
        ahead = 4 * times.record.loader["prefetch_factor"]
        return [f"{advice}, so reading further ahead should even it out: try prefetch_factor={ahead}."]
    factor = needed * times.computing_share / _MARGIN / times.cores
    if factor > 1.1 and times.computing_share >= 0.5:
        lack = f"there are only {cores} cores" if cores > 1 else "there is only one core"
        return [f"{advice}, but {lack}.", f"Get more, or make the costliest lines {factor:.1f} times faster."]
    return [f"{advice}: pass num_workers={needed}."]


def _on_autoscale(times: Times) -> list[str]:
    loader = times.record.loader
    can_help = times.workers and not (loader["is_stream"] or loader["autoscale"])
    return ["--autoscale finds such settings by itself."] if can_help else []
