"""From one loader's recording to its entry in the profile."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...diagnosis.advisories import how_to_share
from ...system import cgroups
from . import growth, lines
from .advice import advice_on
from .copies import Copies
from .recording import LoaderRecording, Recording
from .sampling import SAMPLER, Stack, StackSampler
from .times import NO_STEP, SLOW_SECONDS, Times

_LEAST_WAIT_SHARE, _LEAST_SHARE_OF_THE_RUN = 0.1, 0.05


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
    advice = [] if bottleneck == "none" else advice_on(bottleneck, times, is_the_sampler)
    advice += [how_to_share(table["path"], table["bytes"], table["is_a_list"]) for table in copied[:2]]
    # A trainer's growth goes with the loader that it spends the most time on.
    peers = (each for each in recording.loaders.values() if each.pid == record.pid)
    is_main = record is max(peers, key=lambda each: each.sizes.readings)
    growing = record.sizes.growth(copies.survey_of(record).get("epoch_batches"), with_the_trainer=is_main)
    held = copies.held_by(record)
    advice += [growth.advice_on(entry, held, bool(times.workers)) for entry in growing]
    slowest = sorted((load for load in record.loads.values() if load.sample), key=lambda load: -load.seconds)
    distinct = {str(load.sample): load for load in reversed(slowest[:1000])}.values()
    return {
        "pid": record.pid,
        **{name: record.loader[name] for name in ("rank", "number", "dataset", "built_at", "role")},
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
        "core_wait_seconds": round(times.queueing, 6),
        "waits_for": record.scheduling.usual_reason_to_block if bottleneck == "io" else None,
        "workers_needed": times.workers_needed if times.workers_needed <= NO_STEP else None,
        **charged,
        "slowest": [
            {"sample": load.sample, "seconds": round(times.own_share * load.seconds, 2)}
            for load in sorted(distinct, key=lambda load: -load.seconds)[:10]
            if times.own_share * load.seconds > SLOW_SECONDS
        ],
        "copied": copied,
        "growth": growing,
        "held": held,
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
    if times.is_starved:
        return "starved"
    if max(times.collating, times.packing) > times.loading:
        return "collate" if times.collating > times.packing else "transport"
    if sum(load.seconds for load in times.stragglers) > 0.3 * times.loading:
        return "stragglers"
    return "cpu" if times.computing_share >= 0.5 else "io"
