"""Find the trainers on this machine, and read what each of their loaders is doing."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...forensics import pyspy, stacks, status_reader
from ...forensics.evidence import Frame, Stage
from ...forensics.progress import Progress
from ...forensics.status_reader import Epoch, OtherVersion, Trainer
from ...report.console import say
from ...report.redaction import environment_secrets, redact
from ...system import memory, proc

FORMAT = 1
_SECONDS_FOR_DETAILS = 0.5
"""The time allowed for lines and memory, which are slow to read.

They are left out where it does not suffice.
"""


class NotAJob(Exception):
    """The message says why that pid has nothing to show."""


def find_trainers(pid: int | None) -> list[Trainer]:
    """Return the trainers at or beneath that process, or without one, all of this user's."""
    if pid is not None and not proc.is_alive(pid):
        raise NotAJob(f"there is no process {pid}")
    trainers = []
    for candidate in proc.own_processes() if pid is None else proc.with_descendants(pid):
        try:
            trainer = status_reader.trainer_at(candidate)
        except OtherVersion as error:
            say(str(error))
        else:
            trainers += [trainer] if trainer else []
    if pid is not None and not trainers:
        if pid not in proc.own_processes() and os.geteuid():
            raise NotAJob(f"process {pid} is another user's")
        if status_reader.progress_at(pid):
            raise NotAJob(f"process {pid} is a worker; its trainer is process {proc.parent(pid)}")
        raise NotAJob(
            f"process {pid} ({proc.command_name(pid)}) is not a job with a loader of steadyloader's"
        )
    return trainers


def read(trainers: list[Trainer]) -> dict[str, Any]:
    now = time.monotonic()
    loaders = [_loader(trainer, epoch, now) for trainer in trainers for epoch in _current(trainer)]
    _add_details(loaders)
    loaders.sort(key=lambda loader: (loader["rank"], loader["pid"], loader["number"]))
    return {"format": FORMAT, "kind": "status", "loaders": redact(loaders, environment_secrets())}


def _current(trainer: Trainer) -> list[Epoch]:
    """Return each loader's epoch that is under way, or else its last.

    Of loaders that are built anew for each epoch, only the last counts.
    """
    epochs = sorted(trainer.epochs(), key=lambda epoch: (epoch.is_open, epoch.since))
    latest = {epoch.loader["number"]: epoch for epoch in epochs}.values()
    return [epoch for epoch in latest if epoch.is_open or not epoch.is_forgotten]


def _loader(trainer: Trainer, epoch: Epoch, now: float) -> dict[str, Any]:
    seconds, waited = epoch.seconds(now)
    workers = [
        {"id": worker, "pid": pid, **_position(page, epoch, worker)}
        for worker, pid in epoch.workers.items()
        for page in [status_reader.progress_at(pid)]
    ]
    own = _position(trainer.progress_of(epoch), epoch, None) if epoch.thread else None
    return {
        "pid": trainer.pid,
        **{name: epoch.loader[name] for name in ("rank", "number", "dataset", "built_at")},
        "role": epoch.loader.get("role"),
        "epoch": epoch.number,
        "is_under_way": epoch.is_open,
        "batches": epoch.batches,
        "batches_per_second": round(seconds and epoch.batches / seconds, 3),
        "wait_share": round(seconds and min(waited / seconds, 1), 4),
        "trainer": "waiting" if epoch.is_waiting else "busy",
        "trainer_seconds": round(max(now - epoch.since, 0), 3),
        "trainer_line": None,
        "incidents": epoch.incidents,
        "workers": workers,
        "in_trainer": own,
    }


def _position(page: Progress | None, epoch: Epoch, worker: int | None) -> dict[str, Any]:
    if page is None:  # its trainer finds out inside `next()`
        return {"stage": "gone", "sample": None, "seconds": 0.0, "memory": None, "line": None}
    stage, since, sample, _ = status_reader.position_in(page, epoch.loader, worker)
    seconds = round(max(time.monotonic() - (since or epoch.began), 0), 3)
    return {"stage": stage.name.lower(), "sample": sample, "seconds": seconds, "memory": None, "line": None}


def _add_details(loaders: list[dict[str, Any]]) -> None:
    """Add lines and memory to the loaders, first for the processes that have been longest in one place."""
    deadline = time.monotonic() + _SECONDS_FOR_DETAILS
    jobs: list[tuple[float, Callable[..., None], tuple[Any, ...]]] = []
    for loader in loaders:
        if loader["in_trainer"]:
            jobs.append(
                (
                    loader["in_trainer"]["seconds"],
                    _add_line,
                    (loader["in_trainer"], "line", loader["pid"], True),
                )
            )
        elif loader["is_under_way"]:
            jobs.append(
                (loader["trainer_seconds"], _add_line, (loader, "trainer_line", loader["pid"], False))
            )
        for worker in loader["workers"]:
            jobs.append((0.5, _add_memory, (worker,)))
            if worker["stage"] not in (Stage.IDLE.name.lower(), "gone"):
                jobs.append((worker["seconds"], _add_line, (worker, "line", worker["pid"], True)))
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) + 1, 8)) as pool:
        for _, add, arguments in sorted(jobs, key=lambda job: -job[0]):
            pool.submit(add, deadline, *arguments)


def _add_memory(deadline: float, worker: dict[str, Any]) -> None:
    if time.monotonic() < deadline:
        worker["memory"] = memory.private_memory(worker["pid"])


def _add_line(deadline: float, record: dict[str, Any], key: str, pid: int, is_loading: bool) -> None:
    if (seconds := deadline - time.monotonic()) <= 0:
        return
    try:
        threads = pyspy.stacks(pid, with_locals=False, seconds=seconds)
    except pyspy.Unavailable as error:
        record["missing"] = str(error)
        return
    with contextlib.suppress(StopIteration):
        frames: list[Frame]
        found = [[each.frame for each in spied] for _, spied in sorted(threads, key=lambda t: t[0] != pid)]
        if is_loading:
            frames = next(
                filter(None, (stacks.user_frames(each) for each in found if stacks.serves_loader(each)))
            )
        else:
            frames = next(
                filter(None, ([f for f in each if not f.file.startswith(stacks.PACKAGE)] for each in found))
            )
        record[key] = stacks.own_frame(frames)._asdict()
