"""The verdict on a worker's death, from its evidence and the experiments."""

from __future__ import annotations

import dataclasses
import signal

from ..forensics.evidence import Caught, Death, ExitReason, Frame, Result, Stage, Trial
from ..report.incident import Confidence
from ..system import ntstatus
from .cures import OURS_ADVICE, TESTED_CURE
from .finding import SAMPLE, Finding
from .recursion import as_recursion

DIFFERS_WHEN_CLEAN = "not the same there as in a fork, perhaps for lack of something that the script sets up"
HANGS = (ExitReason.DEADLOCKED, ExitReason.TIMED_OUT)
_ILLEGAL_INSTRUCTION = ("SIGILL", "STATUS_ILLEGAL_INSTRUCTION")
_BUS_ERROR = ("SIGBUS", "STATUS_IN_PAGE_ERROR")
_OWN_CODE_CAUSES = {
    Stage.INIT: ("worker-init-failure", "worker_init_fn"),
    Stage.OPENING: ("worker-init-failure", "The dataset's __iter__"),
    Stage.COLLATE: ("collate-failure", "The collate function"),
}
_DECISIVE_SUMMARIES = {
    "mapped-file-truncated": "A memory-mapped file is shorter than its mapping, or cannot be read",
    "shm-exhausted": "A file in /dev/shm could not be touched",
    "host-oom": "The kernel has no memory left for a worker's batch",
}
_START_SUMMARIES = {
    "host-oom": "There is not enough memory to start a worker",
    "fd-exhausted": "There are too many open files to start a worker",
}


def what_happened(death: Death) -> str:
    """Return words for how a worker ended, which can follow "the worker"."""
    address = f", address {death.facts['fault_address']}" if "fault_address" in death.facts else ""
    return {
        ExitReason.CRASHED: f"crashed ({death.signal_name}{address})",
        ExitReason.EXITED: "exited" if death.exit_code is None else f"exited with code {death.exit_code}",
        ExitReason.KILLED: f"was killed ({death.signal_name or 'status unknown'})",
        ExitReason.SIGNALLED: f"was sent {death.signal_name} by another process",
        ExitReason.OUT_OF_MEMORY: "was killed for lack of memory",
        ExitReason.DEADLOCKED: "deadlocked",
        ExitReason.TIMED_OUT: "overran sample_timeout",
        ExitReason.RUNAWAY: "was recursing without end",
        ExitReason.FAST_FORWARD_TOO_SLOW: "overran max_recovery_time",
        ExitReason.NEVER_STARTED: "could not be started",
    }[death.reason]


def what_and_where(death: Death) -> str:
    position = death.position
    if death.reason is ExitReason.NEVER_STARTED:
        return what_happened(death)
    if position.fast_forwarding:
        return f"{what_happened(death)} while replaying its stream"
    if position.stage is Stage.SAMPLE:
        return f"{what_happened(death)} while loading {SAMPLE}"
    return f"{what_happened(death)} while {position.stage.activity}"


def opening_for(death: Death) -> str:
    if death.pid is None:
        return "DataLoader worker could not be started."
    if death.reason in (*HANGS, ExitReason.RUNAWAY):
        return f"DataLoader worker (pid {death.pid}) is killed by signal: Killed. It {what_happened(death)}."
    if death.signal is not None and ntstatus.is_an_exception(death.signal):
        return f"DataLoader worker (pid {death.pid}) exited unexpectedly with exit code 0x{death.signal:08X}."
    if death.signal is not None:
        return f"DataLoader worker (pid {death.pid}) is killed by signal: {signal.strsignal(death.signal)}. "
    code = "" if death.exit_code is None else f" with exit code {death.exit_code}"
    return f"DataLoader worker (pid {death.pid}) exited unexpectedly{code}."


def _finding(death: Death, cause: str, confidence: Confidence, summary: str, *tested: str) -> Finding:
    in_hand = death.position.stage is Stage.SAMPLE
    return Finding(
        cause,
        confidence,
        summary,
        death.as_evidence(),
        tuple(filter(None, tested)),
        slot=death.position.slot if in_hand else None,
        signal=death.signal_name,
        pid=death.pid,
        opening=opening_for(death),
    )


def judge_once(death: Death, forked: bool, recovered: bool) -> Finding:
    """Return the verdict on a death that did not repeat. Unless `recovered`, nothing has been tried since."""
    cause: str
    confidence: Confidence = "likely"
    if death.cause:
        cause = death.cause
    elif death.reason is ExitReason.SIGNALLED:
        cause, confidence = "external-signal", "proved"
    elif death.reason is ExitReason.KILLED and death.signal is not None:
        cause = "external-signal"
        if not recovered or death.facts.get("out_of_memory", False) is None:
            confidence = "possible"
    elif death.reason is ExitReason.OUT_OF_MEMORY:
        cause = "host-oom"
    elif death.reason is ExitReason.DEADLOCKED and forked:
        cause, confidence = "fork-deadlock", "likely" if recovered else "possible"
    elif recovered:
        cause = "transient"
    else:
        cause, confidence = "unknown", "possible"
    tested = "a new worker made that batch" if recovered else ""
    return _finding(death, cause, confidence, f"Worker {death.worker} {what_and_where(death)}", tested)


def judge_without_experiments(death: Death, count: int, method: str) -> Finding | None:
    """Return the verdict on a repeated death if its evidence settles the matter, and otherwise None."""
    times = f"it happened {count} times with no batch in between" if count > 1 else ""
    summary = f"Worker {death.worker} {what_and_where(death)}"
    if death.cause:
        summaries = _START_SUMMARIES if death.reason is ExitReason.NEVER_STARTED else _DECISIVE_SUMMARIES
        return _finding(death, death.cause, "proved", summaries.get(death.cause, summary), times)
    if death.reason is ExitReason.OUT_OF_MEMORY:
        return _finding(death, "host-oom", "proved", summary, times)
    if death.reason is ExitReason.SIGNALLED:
        return _finding(death, "external-signal", "proved", summary, times)
    if death.reason is ExitReason.NEVER_STARTED:
        return _finding(death, "unknown", "possible", summary, times)
    if death.position.stage is Stage.EXITING and death.exit_code == 1:
        summary = "A Python exception from outside the dataset ends each worker; it is printed above"
        return dataclasses.replace(_finding(death, "unknown", "possible", summary, times), advice=OURS_ADVICE)
    if death.position.stage is Stage.STARTING and death.reason is ExitReason.EXITED and method != "fork":
        summary = (
            f"Workers exit while they import the main script ({method}); their own error is printed above"
        )
        return _finding(death, "spawn-main-import", "likely", summary, times)
    return None


def judge_repeat(death: Death, count: int, forked: bool, others: Trial, clean: Trial) -> Finding:
    """Return the verdict on a death that came back in the same place."""
    again = "fails again in a new worker" if count == 2 else f"fails in each of {count} workers"
    tested = (again, others.account, clean.account)
    if clean.result is Result.LOADS:
        return _loads_when_clean(death, forked, others, tested)
    # Without native frames, an earlier trial may have been of another fault behind the same line.
    is_this_fault = not clean.reused or death.native_site
    sure: Confidence = "proved" if clean.result is Result.FAILS and is_this_fault else "likely"
    if forked and death.facts.get("on_a_lock") and clean.result is Result.INCONCLUSIVE:
        return _finding(
            death, "fork-deadlock", "possible", f"Every new worker {what_and_where(death)}", *tested
        )
    if death.position.stage in _OWN_CODE_CAUSES and not death.position.fast_forwarding:
        cause, subject = _OWN_CODE_CAUSES[death.position.stage]
        return _finding(death, cause, sure, f"{subject} fails: the worker {what_happened(death)}", *tested)
    if death.position.stage is not Stage.SAMPLE or death.position.fast_forwarding:
        return _finding(death, "unknown", "possible", f"Every new worker {what_and_where(death)}", *tested)
    if others.result is Result.FAILS:
        cause = "binary-mismatch" if death.signal_name in _ILLEGAL_INSTRUCTION else "every-sample-fails"
        confidence: Confidence = "likely" if clean.result is Result.FAILS else "possible"
        summary = f"No sample loads: the worker {what_and_where(death)}, and others fail too"
        return _finding(death, cause, confidence, summary, *tested)
    # An earlier trial with the same stack proves a fault in the code, but was not about this sample.
    return _the_sample(death, "likely" if clean.reused else sure, others, clean, tested)


def _loads_when_clean(death: Death, forked: bool, others: Trial, tested: tuple[str, ...]) -> Finding:
    if not forked:
        return _finding(death, "unknown", "possible", f"Every new worker {what_and_where(death)}", *tested)
    cause = "fork-deadlock" if death.reason in HANGS else "fork-native-crash"
    library = f", in {death.facts['library']}" if "library" in death.facts else ""
    summary = f"The fork is at fault, not the data: every forked worker {what_happened(death)}{library}"
    # Another heap can hide a bad sample, so when the other samples load this is no proof.
    finding = _finding(
        death, cause, "likely" if others.result is Result.LOADS else "proved", summary, *tested
    )
    return dataclasses.replace(finding, advice=TESTED_CURE)


def _the_sample(
    death: Death, sure: Confidence, others: Trial, clean: Trial, tested: tuple[str, ...]
) -> Finding:
    cause = "hang-on-sample" if death.reason in HANGS else "native-crash-on-sample"
    verb = {
        ExitReason.CRASHED: what_happened(death).replace("crashed", "crashes its worker"),
        ExitReason.DEADLOCKED: "deadlocks its worker",
        ExitReason.TIMED_OUT: "does not load within sample_timeout",
    }.get(death.reason, f"ends its worker, which {what_happened(death)}")
    # A kill that names no sender could be anyone's, unless it follows the sample into a clean interpreter.
    anonymous = death.reason is ExitReason.KILLED
    blamed = others.result is Result.LOADS and not (anonymous and clean.result is not Result.FAILS)
    # Without its address, a bus error may be a truncated mapping.
    blamed &= death.signal_name not in _BUS_ERROR or "native_stack" in death.facts
    confidence: Confidence = "possible" if not blamed else "likely" if anonymous else sure
    finding = _finding(death, cause, confidence, f"{SAMPLE} {verb}", *tested)
    notes = ["It does not fail every time."] * clean.is_sporadic * (clean.result is Result.FAILS)
    if clean.result is Result.INCONCLUSIVE:
        notes.append("The fork is not ruled out: see whether the sample loads with num_workers=0.")
    if notes:
        finding.evidence["notes"] = [*finding.evidence.get("notes", []), *notes]
    return dataclasses.replace(finding, blames_sample=blamed)


def judge_alone(finding: Finding, alone: Trial) -> Finding:
    """Return the final verdict on a sample that fails in its batch, given the trial of it alone."""
    tested = tuple(filter(None, (*finding.tested, alone.account)))
    finding = dataclasses.replace(finding, tested=tested, draws=alone.draws)
    if alone.result is not Result.LOADS:
        return finding
    return dataclasses.replace(
        finding,
        cause="unknown",
        confidence="possible",
        summary=f"Workers die on {SAMPLE}, but only after the samples before it in its batch",
        blames_sample=False,
        advice="An earlier sample may damage memory, or state may build up in the library that failed. "
        "Load that batch under a checker such as AddressSanitizer, or try another version of the library.",
    )


def judge_known(death: Death, earlier: Finding) -> Finding:
    """Return the verdict on a sample that was judged before, and has ended its worker in the same way."""
    finding = _finding(death, earlier.cause, earlier.confidence, earlier.summary, "it was judged earlier")
    if files := earlier.evidence.get("open_files"):
        finding.evidence.setdefault("open_files", files)
    return dataclasses.replace(finding, blames_sample=True)


def judge_redrawn(finding: Finding) -> Finding:
    """Return the verdict on a sample that was blamed, but has loaded with other random numbers."""
    return dataclasses.replace(
        finding,
        confidence="likely",
        summary=f"{finding.summary}, but only with certain random numbers",
        evidence=finding.evidence | {"loads_when_redrawn": True},
        tested=(*finding.tested, "loads with other random numbers"),
        blames_sample=False,
        advice="This sample is sound. Look at what it chose at random: another record, as mosaic and mixup "
        "read, or an augmentation's parameters.",
    )


def judge_scattered(death: Death, count: int, forked: bool, clean: Trial) -> Finding:
    """Return the verdict on deaths in different places, with no batch between them."""
    tested = (f"{count} workers in a row died before finishing a batch", clean.account)
    summary = f"Workers keep dying; the last {what_and_where(death)}"
    if death.reason is ExitReason.KILLED:
        return _finding(death, "external-signal", "possible", summary, *tested)
    if clean.result is Result.LOADS and forked:
        cause = "fork-deadlock" if death.reason in HANGS else "fork-native-crash"
        return dataclasses.replace(_finding(death, cause, "likely", summary, *tested), advice=TESTED_CURE)
    return _finding(death, "unknown", "possible", summary, *tested)


def judge_recursion(death: Death, cycle: list[Frame], swallowed: Caught | None) -> Finding:
    finding = _finding(death, "", "proved", "", "a traced rerun showed the error" if swallowed else "")
    return as_recursion(finding, cycle, swallowed, f"The worker {what_happened(death)}")
