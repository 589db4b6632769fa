"""The verdict on an exception from loading."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from ..forensics.evidence import NOT_TRIED, Caught, Failure, FailureKind, Frame, Result, Stage, Trial
from ..report.catalogue import CONVERT_OR_COLLATE
from ..report.incident import Confidence
from .cures import OURS_ADVICE
from .finding import SAMPLE, Finding
from .recursion import as_recursion

_NOT_THE_SAMPLE = {
    "host-oom": "Memory ran out",
    "fd-exhausted": "There are too many open files",
    "shm-exhausted": "Shared memory (/dev/shm, on Linux) is full",
    "cuda-in-worker": "The dataset uses CUDA in a forked worker",
    "storage-outage": "The storage did not come back within max_recovery_time",
    "state-lost": "After a storage error, loading cannot be shown to give the right records",
    "unknown": "The disk is full",
}


def keeps_its_type(failure: Failure) -> bool:
    """Whether the trainer should see the exception's own type, as it would with torch.

    StopIteration would end the user's loop in silence, and SystemExit their program.
    """
    return (
        failure.kind is FailureKind.RAISED
        and failure.stage not in (Stage.STARTING, Stage.PACK)
        and failure.error is not None
        and failure.error.is_ordinary
    )


def _needs_other_samples(failure: Failure) -> bool:
    """Whether the verdict depends on whether other samples load."""
    return (
        failure.kind is FailureKind.RAISED
        and failure.stage is Stage.SAMPLE
        and failure.error is not None
        and failure.error.cause is None
    )


def _raises(error: Caught) -> str:
    if "returned_none" in error.facts:
        return "gives None, which the collate function cannot take"
    if error.type_name == "SystemExit":
        return f"calls sys.exit({error.message})"
    return f"raises {error.type_name}"


def judge_exception(
    failure: Failure,
    any_batch_made: bool,
    find_swallowed: Callable[[Sequence[Frame]], Caught | None],
    try_others: Callable[[], Trial],
) -> Finding:
    """Return the verdict on an exception that is about to be raised.

    Each experiment runs only if it is needed.
    """
    if (error := failure.error) and error.cycle and not error.swallowed:
        error = dataclasses.replace(error, swallowed=find_swallowed(error.cycle))
        failure = dataclasses.replace(failure, error=error)
    others = NOT_TRIED
    if _needs_other_samples(failure):
        have_loaded = failure.slot or any_batch_made
        others = Trial(Result.LOADS, "other samples have loaded") if have_loaded else try_others()
    return _judge(failure, others)


def _judge(failure: Failure, others: Trial) -> Finding:
    error = failure.error

    def finding(cause: str, confidence: Confidence, summary: str, *tested: str) -> Finding:
        evidence = {"stage": failure.stage.name.lower()} | (error.as_evidence() if error else {})
        tested = tuple(filter(None, tested))
        return Finding(cause, confidence, summary, evidence, tested, failure.slot, draws=failure.draws)

    if failure.kind is FailureKind.NOTHING_LOADS:
        if not failure.count:
            return finding(
                "every-sample-fails", "possible", f"{SAMPLE} fails, and the sampler gives no other"
            )
        summary = f"No sample loads: {SAMPLE} {_raises(error) if error else 'fails'}, and others fail too"
        return finding("every-sample-fails", "likely", summary, f"{failure.count} other samples were tried")
    assert error is not None
    if error.cycle:
        return as_recursion(
            finding("", "proved", ""), error.cycle, error.swallowed, "It ended in a RecursionError"
        )
    if error.cause:
        return finding(
            error.cause, "likely" if error.cause == "host-oom" else "proved", _NOT_THE_SAMPLE[error.cause]
        )
    if failure.stage is Stage.SAMPLE:
        if others.result is Result.FAILS:
            summary = f"No sample loads: {SAMPLE} {_raises(error)}, and others fail too"
            return finding("every-sample-fails", "likely", summary, others.account)
        confidence: Confidence = "likely" if others.result is Result.LOADS else "possible"
        return finding("bad-sample", confidence, f"{SAMPLE} {_raises(error)}", others.account)
    if failure.stage is Stage.IDLE:
        summary = f"A worker {_raises(error)} outside the dataset, between two batches"
        return dataclasses.replace(finding("unknown", "possible", summary), advice=OURS_ADVICE)
    if refused := error.facts.get("uncollatable"):
        verdict = finding("collate-failure", "proved", refusal_text(refused))
        return dataclasses.replace(verdict, advice=CONVERT_OR_COLLATE)
    return finding(*_by_stage(failure, error))


def refusal_text(refused: dict[str, str]) -> str:
    return f"{refused['path']} is {refused['type']}, which torch's default_collate does not take"


def _by_stage(failure: Failure, error: Caught) -> tuple[str, Confidence, str]:
    holder = "A batch" if failure.slot is None else SAMPLE
    match failure.stage:
        case Stage.STARTING if "__main__" in error.message or "__mp_main__" in error.message:
            return (
                "spawn-main-import",
                "proved",
                "A new interpreter does not find a class or function of the script",
            )
        case Stage.STARTING:
            return "spawn-unpicklable", "likely", "A new worker cannot unpickle the dataset"
        case Stage.INIT:
            return "worker-init-failure", "proved", f"worker_init_fn {_raises(error)}"
        case Stage.OPENING:
            return "worker-init-failure", "proved", f"The dataset's __iter__ {_raises(error)}"
        case Stage.COLLATE if "returned_none" in error.facts:
            return "bad-sample", "likely", f"{holder} {_raises(error)}"
        case Stage.COLLATE if odd := error.facts.get("mismatch"):
            return "collate-mismatch", "proved", f"{holder} does not fit its batch: {odd['description']}"
        case Stage.COLLATE:
            return "collate-failure", "likely", f"The collate function {_raises(error)}"
        case Stage.PACK if culprit := error.facts.get("unpicklable"):
            summary = f"{holder} holds a {culprit['type']}, which cannot be pickled, at {culprit['path']}"
            return "unpicklable-batch", "proved", summary
        case Stage.PACK:
            return "unpicklable-batch", "likely", "A batch cannot be carried from its worker to the trainer"
        case Stage.BATCH:
            return (
                "unknown",
                "possible",
                f"__getitems__ {_raises(error)} on a batch whose samples each load alone",
            )
    return "unknown", "possible", f"A worker {_raises(error)} while {failure.stage.activity}"


def judge_pickling_failure(path: str, kind: str, error: Caught) -> Finding:
    summary = f"{path} ({kind}) cannot be pickled, so it cannot be sent to a worker that is not a fork"
    evidence = {"error": error.as_evidence()["error"], "unpicklable": {"path": path, "type": kind}}
    return Finding("spawn-unpicklable", "proved", summary, evidence)


def judge_left_out(slot: int, error: Caught, earlier: Finding | None) -> Finding:
    """Return the verdict on a sample that raised and was left out.

    `earlier` is the verdict of the experiments on the first such error.
    """
    first = [f"the first sample with this error {account}" for account in earlier.tested] if earlier else []
    tested = ("another sample loaded right after it", *first)
    confidence, summary = earlier.confidence if earlier else "proved", f"{SAMPLE} {_raises(error)}"
    return Finding("bad-sample", confidence, summary, error.as_evidence(), tested, slot, blames_sample=True)


def judge_outage(error: Caught) -> Finding:
    summary = f"Samples that loaded before have stopped loading, with {error.type_name}"
    return Finding("storage-outage", "likely", summary, error.as_evidence())


def judge_unreachable(finding: Finding, error: Caught) -> Finding:
    """Return the verdict on a storage error that lasts, in a stream of which no worker has loaded an item."""
    summary = f"The stream raises {error.type_name} before its first item, at each try"
    return dataclasses.replace(finding, cause="storage-outage", confidence="possible", summary=summary)


def judge_retried(slot: int, error: Caught) -> Finding:
    """Return the verdict on an error that went away when it was retried.

    `slot` is negative for a batch that was loaded whole.
    """
    summary = f"{SAMPLE if slot >= 0 else 'A batch'} raised {error.type_name}, then loaded"
    return Finding("transient", "proved", summary, error.as_evidence(), slot=slot if slot >= 0 else None)


def judge_interruption(failure: Failure) -> Finding:
    assert failure.error is not None
    summary = f"{'Loading' if failure.slot is None else SAMPLE} raised {failure.error.type_name}"
    return Finding("transient", "likely", summary, failure.error.as_evidence(), slot=failure.slot)
