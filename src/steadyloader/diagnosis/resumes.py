"""What to say of a resume that cannot give the uninterrupted run's batches."""

from __future__ import annotations

from collections.abc import Sequence

from ..forensics.evidence import Check
from ..report.incident import Confidence
from .checks import ADVICE
from .finding import Finding

GOES_ON = "training goes on from the saved place"
READ_AGAIN_IN_VAIN = "read again from the start of its epoch: it gave another batch than before"
_INTO_THE_STATE = "What the dataset keeps for itself resumes if it is in its state_dict()."
_SAME_SAMPLES = "The samples are the right ones, but their augmentations are not the uninterrupted run's"


def _inexact(summary: str, advice: str, confidence: Confidence = "proved", **evidence: object) -> Finding:
    return Finding("resume-differs", confidence, summary, evidence, advice=advice)


def dataset_differs() -> Finding:
    summary = "After the resume, the dataset does not make the batch that it made before the checkpoint"
    return _inexact(summary, _INTO_THE_STATE)


def worker_differs(check: Check) -> Finding:
    advice = f"{ADVICE} {_INTO_THE_STATE}"
    summary = "After the resume, a worker does not make the batch that it made before the checkpoint"
    return _inexact(
        summary, advice, "proved" if check.outcome == "differs" else "possible", **check.as_evidence()
    )


def other_rank(saved: int, own: int) -> Finding:
    summary = (
        f"Rank {own} was given rank {saved}'s state, and takes only its place in the epoch. {_SAME_SAMPLES}"
    )
    return _inexact(
        summary, "For an exact resume, save each rank's own state_dict(), and load it on that rank."
    )


def other_ranks(saved: int, own: int) -> Finding:
    summary = (
        f"The state is from one of {saved} ranks, and these {own} divide the rest of its epoch. Each sample "
        "comes once, but the batches and their augmentations are not the uninterrupted run's"
    )
    return _inexact(summary, "For an exact resume, use as many ranks, and give each its own state_dict().")


def other_worker_count(saved: int, own: int) -> Finding:
    summary = f"The state is from {saved} workers, and this loader has {own}. {_SAME_SAMPLES}"
    return _inexact(summary, f"For an exact resume, use num_workers={saved}.")


def other_scaling(was_autoscaled: bool) -> Finding:
    how = "with" if was_autoscaled else "without"
    summary = f"The state was saved {how} autoscale, unlike this loader. {_SAME_SAMPLES}"
    return _inexact(summary, f"For an exact resume, load it {how} autoscale too.")


def out_of_order() -> Finding:
    summary = "With in_order=False no sample is lost or repeated, but their order and augmentations are new"
    return _inexact(summary, "For an exact resume, use in_order=True.")


def skipped_out_of_order(steps: int) -> Finding:
    summary = (
        f"With in_order=False, torchdata's state resumes by skipping the next {steps:,} batches that arrive. "
        "They may not be the ones that were trained on, so samples may repeat or be missed"
    )
    return _inexact(summary, "Use in_order=True, or steadyloader.StatefulDataLoader.", "possible")


def sampler_differs(batches: int) -> Finding:
    summary = (
        f"Run again from the start of its epoch, the sampler gave other indices for the first {batches:,} "
        "batches. Unless it draws each batch independently, some samples will repeat and others be missed"
    )
    return _inexact(
        summary, "Give the sampler state_dict() and load_state_dict(), or a generator of its own."
    )


def trainers_generators(names: Sequence[str]) -> Finding:
    summary = (
        f"With num_workers=0 the dataset draws from the trainer's generators ({', '.join(names)}), which are "
        f"not as they were at the checkpoint. {_SAME_SAMPLES}"
    )
    return _inexact(summary, "Save and restore them with the checkpoint, before the loader is iterated.")


def stream_differs() -> Finding:
    summary = (
        "Brought back from its state_dict, the stream did not give the last batch before the checkpoint "
        "again. Items may repeat or be missed, unless only their augmentations differ"
    )
    return _inexact(summary, "Put all that the stream keeps, such as a shuffle buffer, in its state_dict().")


def stream_read_again(batches: int) -> Finding:
    summary = (
        f"The stream could not be shown to be back at its place, so its first {batches:,} batches are read "
        "again and skipped, as they are without steadyloader. Unless it repeats itself, some items will "
        "repeat and others be missed"
    )
    advice = "Put all that the stream keeps, such as a shuffle buffer, in its state_dict()."
    return _inexact(summary, advice, "possible")


def stream_begins_again() -> Finding:
    summary = "The stream does not repeat itself, so its epoch begins again, and items repeat"
    return _inexact(summary, "state_dict() and load_state_dict() on the dataset would let it resume.")


def stream_not_reached(tried: Sequence[str], was_too_slow: bool) -> Finding:
    advice = "state_dict() and load_state_dict() on the dataset would let it resume. "
    advice += "--max-recovery-time, or max_recovery_time, allows longer. " * was_too_slow
    advice += "--on-stream-loss continue begins the stream again, so items repeat."
    summary = "The stream cannot be brought back to the checkpoint's place"
    opening = "DataLoader could not resume."
    return Finding("resume-differs", "proved", summary, tested=tuple(tried), opening=opening, advice=advice)


# Under a framework, where the resume is left to that

_AS_WITHOUT = "so the resume is the framework's own, and may not be exact"
NO_PREPARED_LOADER = f"no loader had been through accelerator.prepare before load_state, {_AS_WITHOUT}"
OTHER_ROWS_IN_THE_BUFFER = "after the resume, the stream's shuffle buffer has other rows than it had before"


def left_to_the_framework(reason: str) -> str:
    return f"{reason}, {_AS_WITHOUT}"


def not_followed(kind: str) -> str:
    reason = f"the Trainer's {kind} is not a DataLoader that has been through accelerator.prepare"
    return left_to_the_framework(f"{reason} without use_stateful_dataloader")


def skipped_otherwise(saved: int, skipped: int) -> str:
    reason = f"the checkpoint is from after {saved:,} batches of its epoch"
    if skipped:
        return left_to_the_framework(f"{reason}, but skip_first_batches is to skip {skipped:,}")
    return left_to_the_framework(f"{reason}, but skip_first_batches was not asked to skip them")
