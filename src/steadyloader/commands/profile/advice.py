"""What to do about each bottleneck, with a number."""

from __future__ import annotations

import math

from ...report.text import duration_text, size_text
from .times import MARGIN, NO_STEP, Times

_LARGE_BATCH = 1 << 20
_FEW_OBJECTS_BYTES = 16 << 10
_NOTABLE_QUEUEING = 0.25
_SMALL_BATCHES_AHEAD, _AFFORDABLE_BYTES = 24, 1 << 30


def advice_on(bottleneck: str, times: Times, is_the_sampler: bool) -> list[str]:
    receiving, packing, collating = (
        duration_text(seconds / max(times.batches, 1))
        for seconds in (
            times.record.receiving,
            times.own_share * times.packing,
            times.own_share * times.collating,
        )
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
        return [f"Packing a batch takes {packing}, and receiving it {receiving}.", _on_transport(times)]
    if bottleneck == "starved":
        return [_on_starving(times)]
    if bottleneck == "stragglers" and times.workers:
        return _on_stragglers(times) + _on_autoscale(times)
    has_room = times.workers_needed * times.computing_share <= times.cores or times.computing_share < 0.5
    collate = [f"The collate function takes {collating} a batch."] * (bottleneck == "collate")
    if 1 - times.own_share >= _NOTABLE_QUEUEING and times.workers > times.cores:
        return [*collate, _on_crowding(times)]
    return collate + _on_workers(times) + _on_autoscale(times) * has_room


def _on_transport(times: Times) -> str:
    size, pickled = times.record.batch_bytes, times.record.pickled_bytes
    if size >= _LARGE_BATCH and pickled < _FEW_OBJECTS_BYTES:
        return (
            f"A batch is {size_text(size)} of tensors or arrays. Send fewer bytes: pictures as uint8, say, "
            "converted in the step."
        )
    if pickled:
        return "Send a few large tensors or arrays, not many Python objects."
    return (
        "Each batch has a fixed cost, so make them larger. With small samples in memory, try num_workers=0."
    )


def _on_starving(times: Times) -> str:
    allowed, cores = len(times.record.scheduling.allowed_cores), round(times.cores)
    finding = f"The loading gets {times.cores_used:.1f} of {cores} core{'s' * (cores != 1)}, so more workers"
    if 0 < allowed < min(cores, times.workers):
        return (
            f"{finding} will not help. Its CPU affinity allows it only {allowed}: look for taskset, "
            "OMP_PROC_BIND, KMP_AFFINITY or a call of os.sched_setaffinity."
        )
    return (
        f"{finding} will not help. Look for what else is running (`top`): other jobs, or the trainer's own "
        "threads (torch.set_num_threads). A CPU quota or a priority can do this too."
    )


def _on_crowding(times: Times) -> str:
    cores = max(round(times.cores), 1)
    return (
        f"The {times.workers} workers take turns on {cores} core{'s' * (cores > 1)}, so more workers will "
        "not help. Get more cores, or make the costliest lines faster."
    )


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
    ahead = max(ahead, _further_ahead(times, 2))
    return [
        f"Slow samples ({len(slow):,}, of up to {duration_text(max(slow))}) hold up the batches behind them.",
        f"Mend those, or read further ahead: prefetch_factor={ahead}.",
        *(_on_workers(times) if times.workers_needed > times.workers else []),
    ]


def _further_ahead(times: Times, factor: int) -> int:
    """Return a `prefetch_factor` that is more than the loader has, and than it may have taken by itself."""
    ahead: int = factor * times.record.loader["prefetch_factor"]
    are_small = times.record.batch_bytes * times.workers * _SMALL_BATCHES_AHEAD < _AFFORDABLE_BYTES
    return max(ahead, _SMALL_BATCHES_AHEAD) if are_small else ahead


def _on_workers(times: Times) -> list[str]:
    needed, cores = times.workers_needed, max(round(times.cores), 1)
    if needed > NO_STEP:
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
    factor = needed * times.computing_share / MARGIN / times.cores
    if factor > 1.1 and times.computing_share >= 0.5:
        lack = f"there are only {cores} cores" if cores > 1 else "there is only one core"
        return [f"{advice}, but {lack}.", f"Get more, or make the costliest lines {factor:.1f} times faster."]
    if needed <= times.workers:
        ahead = _further_ahead(times, 4)
        return [f"{advice}, so reading further ahead should even it out: try prefetch_factor={ahead}."]
    return [f"{advice}: pass num_workers={needed}."]


def _on_autoscale(times: Times) -> list[str]:
    loader = times.record.loader
    can_help = times.workers and not (loader["is_stream"] or loader["autoscale"])
    return ["--autoscale finds such settings by itself."] if can_help else []
