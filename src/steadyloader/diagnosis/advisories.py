"""Findings about damage that no failure would have revealed."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from ..forensics.evidence import Frame
from ..forensics.growth import Growth, workers_growth
from ..report.catalogue import WHOLE_GROUP_IS_KILLED
from ..report.incident import Confidence
from ..report.text import size_text
from .finding import Finding

_REPEATED = "DataLoader workers would repeat each other's data."
_ONE_OFFSET = "With torch's loader they share one offset, and tear or lose records if reads are buffered."
_ONE_CONNECTION = "As with torch's loader, they can read each other's replies: wrong data, with no error."
_SHARD = (
    "Shard the stream: in __iter__, take info = torch.utils.data.get_worker_info() and read "
    "itertools.islice(lines, info.id, None, info.num_workers)."
)


def duplicate_generators(paths: Sequence[str], is_stream: bool) -> Finding:
    others = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
    notes = ["That is as it should be if the stream uses it to shuffle alike before it shards."] * is_stream
    return Finding(
        "duplicate-rng",
        "possible" if is_stream else "likely",
        f"Workers draw the same random numbers from {paths[0]}{others}",
        {"generators": list(paths[:20]), "notes": notes},
        advice="Give it a new seed in worker_init_fn, from torch.utils.data.get_worker_info().seed; "
        "that worker's copy of the dataset is get_worker_info().dataset. "
        "Seeding the global generators does not reach it.",
    )


def unsharded_stream(workers: int, batches: int) -> Finding:
    summary = f"All {workers} workers yield the same items, so each item comes {workers} times in an epoch"
    return Finding(
        "unsharded-stream",
        "likely",
        summary,
        tested=(f"their first {batches} batches are equal",),
        advice=_SHARD,
    )


def each_worker_gives_all(workers: int, length: int) -> Finding:
    summary = (
        f"Each of {workers} workers yields all {length:,} items, so each comes {workers} times in an epoch"
    )
    tested = (
        "each gave len(dataset) items",
        "a part of their batches, such as the labels, is the same in all",
    )
    return Finding("unsharded-stream", "likely", summary, tested=tested, advice=_SHARD)


def repeated_order() -> Finding:
    summary = "This epoch has the order of the last one: the DistributedSampler's epoch has not been set"
    return Finding("repeated-order", "likely", summary)


def stale_dataset(changes: Sequence[tuple[str, str, str]]) -> Finding:
    """Return the finding that persistent workers have old values of the dataset's attributes.

    `changes` has the path of each, what it was and what it is.
    """
    path, before, after = changes[0]
    how = f"from {before} to {after}" if before != after else f"({after})"
    others = f", and {len(changes) - 1} more" if len(changes) > 1 else ""
    summary = (
        f"The trainer has changed {path} {how}{others}, but the persistent workers still have the old value"
    )
    return Finding("stale-dataset", "likely", summary, {"attributes": [change[0] for change in changes[:20]]})


def _of_one_offset(confidence: Confidence, path: str, sign: str, *tested: str) -> Finding:
    summary = f"Workers each read {path}, which was opened before the fork, and {sign}"
    evidence = {"open_files": [path], "notes": [_ONE_OFFSET]}
    return Finding("shared-handle", confidence, summary, evidence, tested, opening=_REPEATED, advice=_SHARD)


def repeated_stream(path: str, may_shard: bool) -> Finding:
    sign = "begin with the same batch: every record would come once per worker"
    return _of_one_offset("likely" if may_shard else "proved", path, sign)


def augmented_copies(path: str) -> Finding:
    sign = "differ only in their random numbers: every record would come once per worker"
    tested = "given another worker's random state, a worker gave that worker's batches"
    return _of_one_offset("proved", path, sign, tested)


def same_records(path: str) -> Finding:
    return _of_one_offset("likely", path, "go through the same records: each would come once per worker")


def read_in_turn(path: str) -> Finding:
    return Finding(
        "shared-handle",
        "proved",
        f"The dataset takes the next record of {path}, which was opened before the fork, whatever the "
        "index. Each worker has its own offset in it, so all workers would give the same records",
        {"open_files": [path], "notes": [_ONE_OFFSET]},
        ("loading one batch again and again kept moving through the file",),
        opening=_REPEATED,
        advice="Read by index: file.seek(index * record_size) first. Or, to keep one offset for all "
        "workers, open the file with mode 'r+b' and buffering=0.",
    )


def clean_start_differs(type_name: str, caught_at: Frame) -> Finding:
    summary = f"In a clean interpreter, the dataset caught a library's {type_name} in its first batch"
    return Finding("clean-start-differs", "possible", summary, {"python_stack": [caught_at._asdict()]})


def autoscale_differs(parts: Sequence[str]) -> Finding:
    summary = f"Batches depend on more than their seed: made again, one differed in {', '.join(parts[:3])}"
    return Finding("autoscale-differs", "proved", summary, {"differing_parts": list(parts)})


def shared_connection(path: str, peer: str, num_workers: int) -> Finding:
    return Finding(
        "shared-handle",
        "possible",
        f"{num_workers} workers share {path}, a connection to {peer} that was opened before the fork",
        {"peers": [peer], "notes": [_ONE_CONNECTION]},
        advice="Connect on first use in each worker. "
        "If they take turns under a multiprocessing.Lock, all is well.",
    )


def memory_limit_exceeded(worker: int, size: int, limit: int, batches: int) -> Finding:
    summary = f"Worker {worker} grew to {size_text(size)} in {batches} batches, "
    summary += f"past max_worker_memory ({size_text(limit)})"
    return Finding("memory-growth", "proved", summary, {"private_memory": size, "max_worker_memory": limit})


def limit_too_low(size: int, limit: int) -> Finding:
    return Finding(
        "memory-growth",
        "proved",
        f"A fresh worker already needs {size_text(size)}, more than max_worker_memory ({size_text(limit)})",
        {"private_memory": size, "max_worker_memory": limit},
        opening="DataLoader worker cannot stay within max_worker_memory.",
        advice="Raise --max-worker-memory, or max_worker_memory, well above that; or use smaller batches.",
    )


def how_to_share(path: str, size: int, is_a_list: bool) -> str:
    problem = f"Each worker copies {path} ({size_text(size)}) by reading it."
    if not is_a_list:
        return f"{problem} Keep its rows in a steadyloader.PackedList, or in arrays not of dtype object."
    name = re.sub(r"^__main__\.|^.*\.<(\w+)>", r"\1", path)  # as the script itself calls a variable
    return (
        f"{problem} Once nothing changes it or its items, write `{name} = steadyloader.PackedList({name})`."
    )


def growth_under_autoscale(finding: Finding) -> Finding:
    advice = (
        "Autoscale has added workers or read further ahead, which may be all that this is; --max-workers, or "
        f"max_workers, caps it. If the growth goes on: {finding.advice}"
    )
    return dataclasses.replace(finding, confidence="possible", advice=advice)


def memory_growth(growth: Growth, can_recycle: bool, copied: Sequence[tuple[str, int, bool]] = ()) -> Finding:
    """Return the finding that memory is rising toward its limit, and whose it is.

    `copied` has the arguments of `how_to_share` for each table that the workers were found to copy.
    """
    room, first, last, kills_whole_group = growth
    seconds = max(last.time - first.time, 0.001)
    trainer, workers = last.trainer - first.trainer, workers_growth(first, last)
    recycle = (
        " Meanwhile --max-worker-memory, or max_worker_memory, replaces a worker that outgrows it."
        * can_recycle
    )
    if trainer > workers:
        who, advice = (
            "trainer",
            "Look for what the training loop keeps: batches, or losses that are not detached.",
        )
    elif copied and last.workers_resident - first.workers_resident < workers / 2:
        who, advice = "workers", how_to_share(*copied[0]) + recycle
    elif last.workers_resident - first.workers_resident < workers / 2:
        who = "workers"
        advice = (
            "They are copying the trainer's objects by reading them: put large lists in a "
            "steadyloader.PackedList." + recycle
        )
    else:
        who, advice = "workers", "Look for a cache or a leak in the dataset." + recycle
    rate = max(trainer, workers) / seconds
    return Finding(
        "memory-growth",
        "likely",
        f"Memory is at {room.used / room.limit:.0%} of the {room.source}'s {size_text(room.limit)} "
        f"and rising: the {who} grew by {size_text(max(trainer, workers))} in {seconds:.1f} s "
        f"({size_text(60 * rate)} a minute)",
        {
            "growing": who,
            "bytes_per_second": round(rate),
            "memory_limit": {"bytes": room.limit, "source": room.source},
            **({"copied": [{"path": path, "bytes": size} for path, size, _ in copied]} if copied else {}),
            **({"notes": [WHOLE_GROUP_IS_KILLED]} if kills_whole_group else {}),
        },
        advice=advice,
    )
