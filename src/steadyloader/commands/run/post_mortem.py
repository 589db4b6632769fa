"""In the launcher: read a crashed Python of the job, and report it."""

from __future__ import annotations

import dataclasses
from typing import Any

from ... import options
from ...diagnosis.compose import compose
from ...diagnosis.finding import SAMPLE, Finding
from ...diagnosis.trainer import judge_stuck_trainer, judge_trainer, judge_trainer_killed
from ...forensics import autopsy
from ...forensics.environment import environment_of
from ...forensics.evidence import Death, ExitReason, Stage, WorkerPosition
from ...report.incident import Incident, stream_item
from ...system import memory, proc
from .monitor import JobProcess


def examine(process: JobProcess, pid: int, thread: proc.Thread | None) -> tuple[Incident, int]:
    """Return the incident of a crash, and the signal that the process would have died of.

    With no `thread`, it has died already.
    """
    log = process.crash_log
    assert log is not None
    stack, announced = log.undisputed_stack(), log.announced_signal(dump=-1)
    if thread:
        found = autopsy.examine(pid, thread, stack, announced)
        done = "the process was read and then killed, so its parent may report SIGKILL"
    else:
        found = dataclasses.replace(autopsy.without_process(stack), number=announced)
        found.in_loader = log.is_in_loader()
        done = "the process died"
    position, elsewhere = WorkerPosition(Stage.IDLE), False
    loader: dict[str, Any] = {}
    for epoch in process.trainer.epochs() if process.trainer else ():
        is_here = epoch.thread == thread.id if thread else found.in_loader
        if process.trainer and epoch.thread and (is_here or not loader):
            progress, loader, elsewhere = process.trainer.progress_of(epoch), epoch.loader, not is_here
            position = progress.position
    reason = ExitReason.SIGNALLED if found.was_sent else ExitReason.CRASHED
    death = Death(
        -1, pid, reason, position, found.number, stack=found.stack, facts=found.facts, cause=found.cause
    )
    finding = judge_trainer(
        death, is_a_new_fork=pid != process.pid, in_loader=found.in_loader, loading_elsewhere=elsewhere
    )

    sample: dict[str, object] | None = None
    if finding.slot is not None:
        sample = (loader and progress.sample_at(finding.slot)) or stream_item(finding.slot, worker=None)
    name = "a sample" if sample is None or sample["index"] is None else f"sample {sample['index']!r}"
    finding = dataclasses.replace(finding, summary=finding.summary.replace(SAMPLE, name, 1))
    loader = {key: loader[key] for key in ("dataset", "built_at", "number", "num_workers") if loader}
    return incident_in(process, pid, finding, done, sample, loader), found.number


def stuck_on_a_lock(process: JobProcess) -> Incident:
    facts = autopsy.examine_alive(process.pid).facts
    finding = judge_stuck_trainer(process.pid, process.stuck.seconds, facts)
    return incident_in(process, process.pid, finding, "the trainer was interrupted")


def out_of_memory(pid: int, process: JobProcess | None, peak: int) -> Incident:
    return incident_in(process, pid, judge_trainer_killed(pid, peak, memory.room()), "the kernel killed it")


def environment_in(pid: int, process: JobProcess | None) -> dict[str, Any]:
    """Return what can be seen of the process's environment, with what it has told of it."""
    return environment_of(pid) | (process.environment if process else {}) | {"pid": pid}


def incident_in(
    process: JobProcess | None,
    pid: int,
    finding: Finding,
    done: str,
    sample: dict[str, object] | None = None,
    loader: dict[str, Any] | None = None,
) -> Incident:
    """Make the incident of a failure that ends that process of the job, or its child with that pid."""
    environment, loader = environment_in(pid, process), loader or {}
    show_locals = process is not None and _shows_locals(process, loader.get("number"))
    return compose(
        finding, "raised", done, environment, show_locals=show_locals, sample=sample, loader=loader
    )


def _shows_locals(process: JobProcess, number: int | None) -> bool:
    """Go by the loader that was loading; or by all that the process has iterated; or by its environment."""
    if number in process.show_locals:
        return process.show_locals[number]
    if process.show_locals:
        return all(process.show_locals.values())
    return options.switched_on(options.OPTIONS["show_locals"].variable, proc.environment(process.pid))
