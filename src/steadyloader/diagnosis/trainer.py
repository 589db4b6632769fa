"""The verdict on a crash of the training process itself. No experiment is possible, so little is proved."""

from __future__ import annotations

from typing import Any

from ..forensics import recursion
from ..forensics.evidence import Death, ExitReason, Stage
from ..report.incident import Confidence
from ..system.memory import Room
from .deaths import what_happened
from .finding import SAMPLE, Finding

_NARROWING = (
    "To narrow it down, run once with synthetic batches in place of the loader, once with num_workers=0, and "
    "once on one GPU. Then report it, with both stacks, to the library that crashed."
)
_WITH_WORKERS = "Run with num_workers=1: the crash is then survived, and its cause tested."


def judge_trainer(death: Death, is_a_new_fork: bool, in_loader: bool, loading_elsewhere: bool) -> Finding:
    """Return the verdict on a crash of the trainer, or of a process that it has just forked.

    `loading_elsewhere` says that the death's place is that of another thread than the one that crashed.
    """
    library = f" in {death.facts['library']}" if "library" in death.facts else ""
    summary, stage = f"The trainer (pid {death.pid}) {what_happened(death)}{library}", death.position.stage

    def finding(
        cause: str, confidence: Confidence, summary: str, advice: str | None = None, note: str = ""
    ) -> Finding:
        evidence = death.as_evidence() | ({"notes": [note]} if note else {})
        slot = death.position.slot if stage is Stage.SAMPLE and cause != "external-signal" else None
        return Finding(
            cause, confidence, summary, evidence, slot=slot, signal=death.signal_name, advice=advice
        )

    if death.reason is ExitReason.SIGNALLED:
        return finding("external-signal", "proved", summary)
    if is_a_new_fork:
        summary = f"A process forked from the trainer {what_happened(death)}{library} before it could start"
        return finding("fork-native-crash", "likely", summary)
    if death.cause:
        return finding(death.cause, "proved", summary)
    if death.facts.get("stack_overflow") and recursion.dataset_calls_itself(death.stack):
        return finding(
            "retry-recursion", "likely", f"{summary}: the dataset calls itself without end", _WITH_WORKERS
        )
    if loading_elsewhere:
        note = "If the dataset hands work to other threads, the data may be the cause."
        doing = f"loading {SAMPLE}" if stage is Stage.SAMPLE else stage.activity
        return finding(
            "trainer-crash", "proved", f"{summary} while another thread was {doing}", _WITH_WORKERS, note
        )
    if stage is Stage.SAMPLE:
        return finding(
            "native-crash-on-sample", "possible", f"{summary} while loading {SAMPLE}", _WITH_WORKERS
        )
    if stage is Stage.COLLATE:
        return finding("collate-failure", "likely", f"{summary} while {stage.activity}")
    if stage is Stage.BATCH:
        return finding("trainer-crash", "proved", f"{summary} while {stage.activity}", _WITH_WORKERS)
    note = "" if in_loader else "No loader frame is on the stack that crashed."
    return finding("trainer-crash", "proved", summary, _NARROWING, note)


def judge_trainer_killed(pid: int, peak: int, room: Room | None) -> Finding:
    evidence: dict[str, Any] = {"out_of_memory": True, "peak_memory": peak}
    if room:
        evidence["memory_limit"] = {"bytes": room.limit, "source": room.source}
    return Finding(
        "host-oom", "likely", f"The job (pid {pid}) was killed for lack of memory", evidence, signal="SIGKILL"
    )


def judge_stuck_trainer(pid: int, seconds: float, facts: dict[str, Any]) -> Finding:
    summary = (
        f"A worker died. Now the trainer (pid {pid}) has been waiting for {seconds:.0f} s on a lock that is "
        "shared between processes"
    )
    return Finding("lock-abandoned", "likely", summary, facts | {"stalled_seconds": round(seconds, 1)})
