"""What to say of a replacement: whether it makes its predecessor's batches, and what follows for training."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..forensics.evidence import Caught, Check, Failure, FailureKind
from .finding import Finding

_MAX_PARTS = 5

SAME_LAST_BATCH = Check("verified", "the new worker made the old one's last batch again, and it is the same")
UNREADABLE = Check("unchecked", "steadyloader cannot read this dataset's batches to compare them")
SEEDS_EACH_EPOCH = Check(
    "unchecked",
    "the dataset's random numbers seem to depend on the epoch, and the old worker had made no batch in this "
    "one to compare with. The new worker let the dataset seed itself",
)
NO_BATCH = Check("unchecked", "the worker before it left no batch to compare with")
NOT_LOADED_TWICE = Check(
    "unchecked",
    "nothing was compared, since that could use up records that the workers share. Those that the old worker "
    "had in hand are lost",
)
NOTHING_DELIVERED = Check(
    "unchecked",
    "the old worker had delivered nothing in this epoch to compare with, so the new one began the stream "
    "again",
)
FRESH_STANDBY = Check("unchecked", "it is a copy of the old worker, taken after its last batch")
NOT_SET_UP = Check("unchecked", "the new worker failed before it could compare anything")
_MADE_DIFFERENTLY = (
    "a batch that was read ahead and thrown away came out differently, so a record may be lost"
)
MADE_DIFFERENTLY = Check("differs", _MADE_DIFFERENTLY, doubt=_MADE_DIFFERENTLY)
AS_TORCH = "With prefetch_factor=2, no batch is made sooner than in torch."
ADVICE = "To be recovered exactly, make each sample depend only on its index and on random generators."
STREAM_ADVICE = "Nothing shows that the item is bad. The note says what would let the stream go on."
NOT_YET = Check("unchecked", "each new worker checks itself later, and one that differs gets an incident")


def _listed(parts: Sequence[str]) -> str:
    more = f" and {len(parts) - _MAX_PARTS} more parts" if len(parts) > _MAX_PARTS else ""
    return ", ".join(parts[:_MAX_PARTS]) + more


def last_batch_failed(error_type: str) -> Check:
    return Check("unchecked", f"the old worker's last batch raised {error_type} when it was made again")


def last_batch_differs(parts: Sequence[str]) -> Check:
    account = f"the new worker made the old one's last batch again, and {_listed(parts)} came out differently"
    return Check("differs", account, tuple(parts[:_MAX_PARTS]))


def same_records(check: Check, fields: Sequence[str]) -> Check:
    account = (
        f"{check.account}. Its records are the right ones, going by {_listed(fields)}. But what the old "
        "worker kept for itself (a buffer, an unseen random generator) starts afresh, so augmentations and "
        "losses may not match an undisturbed run's"
    )
    return check._replace(account=account)


def unknown_records(check: Check) -> Check:
    doubt = f"{check.account}, and no label, name or id shows that its records are the same"
    return check._replace(account=f"{doubt}. Some may be lost, repeated or swapped", doubt=doubt)


def keeps_a_position(paths: Sequence[str]) -> Check:
    doubt = f"loading changes {_listed(paths)}, which starts afresh in a new worker"
    account = f"{doubt}. If the data depends on it, records may be lost, repeated or changed"
    return Check("differs", account, tuple(paths[:_MAX_PARTS]), doubt)


def takes_from(source: object) -> str:
    return f"the dataset can take records from {source}, and what the old worker had taken is gone"


def meets_at(barrier: str) -> str:
    return f"the workers meet at {barrier}, a barrier, where a new one would wait alone"


HAS_THE_TRAINERS_DATASET = (
    "the new worker has the dataset as the trainer has it now, and does not make the old one's last "
    "batch alike"
)
BEGINS_DIFFERENTLY = "from the start of the epoch: two new workers began it with different batches"
OTHER_FIRST_RECORDS = "two new workers gave different records for the batch that the old one was making"
DIES_IN_THE_CHECK = "new workers die while they make the old one's last batch again"
_STATE_LOSS_CURE = "--on-state-loss continue, or on_state_loss='continue', goes on all the same."


def state_lost(first: Finding | None, check: Check) -> Finding:
    """Return the finding that a new worker cannot be shown to load the right records.

    `first` is the verdict on the death, if there was one.
    """
    what = first.summary if first else "A worker had to be replaced"
    cause = {"caused_by": first.cause} if first else {}
    return Finding(
        "state-lost",
        "proved",
        f"{what}, and a new worker cannot be shown to load the right records",
        (first.evidence if first else {}) | cause | check.as_evidence() | {"recovery_note": check.doubt},
        signal=first.signal if first else None,
        pid=first.pid if first else None,
        opening="DataLoader worker exited unexpectedly or could not go on.",
        advice=f"{ADVICE} {_STATE_LOSS_CURE}",
    )


def lost_in_reading_ahead(check: Check) -> Finding:
    """Return the `state-lost` finding for a worker that was let go only because it had read ahead."""
    finding = state_lost(None, check)
    summary = "A worker that had read ahead was replaced, and the new one may not load the right records"
    return dataclasses.replace(finding, summary=summary, advice=f"{AS_TORCH} {_STATE_LOSS_CURE}")


def retry_given_up(interruption: Failure, doubt: str, flag_would_help: bool) -> Failure:
    notes = [f"It was not survived, because {doubt}.", *[_STATE_LOSS_CURE] * flag_would_help]
    return with_notes(interruption, notes, cause="state-lost")


def differs_in_new_epoch(check: Check) -> Check:
    return Check(
        "unchecked",
        "the old worker had made no batch in this epoch. Its last one now differs in "
        f"{_listed(check.parts) or 'some way'}: either the dataset depends on the epoch, or what the old "
        "worker kept for itself starts afresh",
        check.parts,
    )


def same_stream(way: str, compared: int, has_history: bool) -> Check:
    if not has_history:
        return Check(
            "unchecked",
            f"the stream was brought back {way}, and its last batches are the same. But there was no time to "
            "open it once for each earlier epoch, so a dataset that counts epochs may shuffle differently",
        )
    batches = "the last batch was" if compared == 1 else f"the last {compared:,} batches were"
    return Check("verified", f"the stream was brought back {way}; {batches} made again, and found the same")


def continued(from_state: bool, repeated: int, shared: object = None) -> Check:
    where = "its last state_dict" if from_state else "the start of its epoch"
    effects = [f"The items of up to {repeated:,} of its batches may repeat."] * bool(repeated)
    effects += ["Items that the state leaves out, such as a shuffle buffer's, are lost."] * from_state
    effects += [f"What the old worker had taken from {shared}, is lost."] * bool(shared)
    return Check(
        "differs",
        f"the stream could not be brought back exactly, so this worker went on from {where}. "
        f"{' '.join(effects)} With several ranks, they may now end the epoch at different steps",
    )


def why_it_diverged(way: str, failure: Failure) -> str:
    error: Caught | None = failure.error
    if error:
        return f"{way}: it raised {error.type_name}: {error.message[:200]}"
    parts = f", in {_listed(failure.parts)}" if failure.parts else ""
    return f"{way}: it differs by batch {failure.count:,}{parts}"


def stream_lost(
    first: Finding | None, has_diverged: bool, tried: Sequence[str], cures: Sequence[str]
) -> Finding:
    """Return the finding that a worker's stream cannot be brought back.

    `first` is the verdict on the death, if there was one.
    """
    advice = " ".join(cures)
    if has_diverged or first is None:
        return Finding(
            "stream-diverged" if has_diverged else "unknown",
            "proved" if has_diverged else "possible",
            "A worker was lost, and "
            + (
                "its stream did not come back the same when it was replayed"
                if has_diverged
                else "its stream with it"
            ),
            {"recovery": "differs" if has_diverged else "unchecked"},
            tuple(tried),
            opening="DataLoader worker exited unexpectedly or could not go on.",
            advice=advice,
        )
    summary = f"{first.summary}, and its stream cannot be brought back"
    return dataclasses.replace(first, summary=summary, tested=tuple(tried), advice=advice)


def cures_for_a_lost_stream(
    has_standby: bool,
    obstacle: str | None,
    remedy: str | None,
    has_state: bool,
    was_too_slow: bool,
    continues: bool,
) -> list[str]:
    cures = []
    if remedy:
        cures.append(f"{remedy}, with --stream-standby, recovers exactly from a copy of the worker.")
    elif obstacle:
        cures.append(f"A standby cannot help, because {obstacle}.")
    elif not has_standby:
        cures.append("--stream-standby, or stream_standby=True, recovers exactly from a copy of the worker.")
    if not has_state:
        cures.append("state_dict() and load_state_dict() on the dataset would let a new worker resume it.")
    if was_too_slow:
        cures.append("--max-recovery-time, or max_recovery_time, allows longer.")
    return [*cures, last_cure(continues)]


BARRIER_ADVICE = (
    "One worker cannot pass a barrier alone, so --on-stream-loss continue does not help. Restart the job "
    "from its last checkpoint, which starts all workers together."
)


def last_cure(continues: bool) -> str:
    if continues:
        return "Continuing did not help: each new worker failed too."
    return "--on-stream-loss continue keeps the job going, though items may repeat or be lost."


def with_notes(interruption: Failure, notes: list[str], cause: str | None = None) -> Failure:
    """Return a storage error as one that is raised after all, with notes on what was tried."""
    assert interruption.error is not None
    facts = interruption.error.facts | {"notes": notes}
    error = dataclasses.replace(interruption.error, facts=facts, cause=cause or interruption.error.cause)
    return dataclasses.replace(interruption, kind=FailureKind.RAISED, error=error)
