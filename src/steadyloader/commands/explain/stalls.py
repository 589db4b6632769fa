"""Nothing crashed: the job waited, or was told to stop."""

from __future__ import annotations

from ...forensics import wordings as said
from ...report.incident import Confidence
from . import frames
from .lead import Lead, candidates, ends
from .signals import KILL, TERM
from .transcript import Hit, Transcript

_A_STACK = 2500

_DEADLOCK = ("fork-deadlock", "A worker may wait for a lock or a thread that the fork left behind.")
_HANG = ("hang-on-sample", "One sample may never finish loading.")
_SLOW = ("slow-sample", "Loading may only be slow.")
_SPIN = ("retry-recursion", "It fits if the dataset retries on errors and the workers are busy.")


def told_to_stop(log: Transcript) -> list[Lead]:
    """Blame whoever told the job to stop, unless it was already in trouble.

    Hung and failed jobs get cancelled too.
    """
    decisive = log.find(said.CANCELLED) or log.find(said.HANG_UP)
    if not decisive and not _interrupted_wait(log):
        decisive = log.find(said.CTRL_C)
    if not (hits := decisive or ([] if _interrupted_wait(log) else log.find(said.ASKED_TO_STOP))):
        return []
    troubles = (said.LOADER_TIMEOUT, said.COLLECTIVE_TIMEOUT, said.GPU_ERROR, KILL.in_worker, KILL.anywhere)
    if any(log.find(trouble, 0, hits[0].start) for trouble in troubles):
        return []
    reason = "The job was told to stop by a person, a scheduler or a closing terminal."
    after_error = any(0 <= hits[0].start - error.end < _A_STACK for error in _errors_of_its_own(log))
    confidence: Confidence = "possible" if after_error else "proved" if decisive else "likely"
    return [Lead("external-signal", confidence, reason, [hits[0], *log.find(TERM.in_worker)[:1]])]


def loader_waits(log: Transcript) -> list[Lead]:
    if hits := log.find(said.LOADER_TIMEOUT)[:1]:
        return _stuck_worker(log, hits) or _by_fork_warning(log, hits, _HANG, _DEADLOCK, _SLOW)
    if hits := _interrupted_wait(log):
        by_hand = ("external-signal", "A healthy run that is interrupted is often waiting here too.")
        return _stuck_worker(log, hits) or _by_fork_warning(
            log, hits, _DEADLOCK, _HANG, _SLOW, by_hand, _SPIN
        )
    stopped = ends(log.find(said.STACK_DUMP), log.find(said.INTERRUPT))
    if stopped and (shutdown := log.find(frames.SHUTDOWN)):
        reason = "The trainer was waiting for its workers to stop."
        return candidates([shutdown[0], *stopped], ("loader-lifecycle-bug", reason), _DEADLOCK)
    if dump := log.find(said.STACK_DUMP):
        waiting = log.find(frames.WAITING)[:1]
        stuck = _stuck_worker(log, waiting or dump[:1])
        return stuck or (_by_fork_warning(log, waiting, _DEADLOCK, _HANG, _SLOW) if waiting else [])
    return []


def ranks_wait(log: Transcript) -> list[Lead]:
    """Return a collective's timeout, and then what may have kept the other rank.

    The timeout is all that the log shows.
    """
    timeouts = log.find(said.COLLECTIVE_TIMEOUT)
    hits = (timeouts or log.find(said.TIMEOUT_OR_ERROR))[:1]
    if not hits or log.find(said.GPU_ERROR, 0, hits[0].start):
        return []
    if timeouts:
        waited = Lead("collective-timeout", "proved", "A collective ran out of time on this rank.", hits)
    else:
        reason = "NCCL's heartbeat monitor says this after a timeout or an error on any rank."
        waited = Lead("collective-timeout", "possible", reason, hits)
    causes = candidates(
        hits,
        ("rank-desync", "Some rank never joined a collective, as when it has fewer batches."),
        ("hang-on-sample", "A rank that waits for a stuck worker looks the same."),
        ("fork-deadlock", "So does one whose worker deadlocked after the fork."),
    )
    return [waited, *causes]


def interrupted(log: Transcript) -> list[Lead]:
    hits = log.find(said.INTERRUPT)[:1]
    if not hits:
        return []
    stopped = Lead(
        "external-signal", "likely", "The job got SIGINT while it was not waiting for a batch.", hits
    )
    if dataset := log.before(hits[0], frames.GETITEM, _A_STACK):
        return [*candidates([dataset[-1], *hits], _HANG, _SLOW), stopped._replace(confidence="possible")]
    return [stopped]


def _interrupted_wait(log: Transcript) -> list[Hit]:
    """Return the lines of a Ctrl-C that found the trainer waiting for a batch.

    The user may have been ending a hang.
    """
    for hit in log.find(said.INTERRUPT):
        if waiting := log.before(hit, frames.WAITING, _A_STACK):
            return [waiting[-1], hit]
    # Notebooks name the exception first, and the paste may stop before they name it again.
    return ends(log.find(frames.WAITING), log.find(said.INTERRUPT)) if _only_interrupted(log) else []


def _only_interrupted(log: Transcript) -> bool:
    return bool(log.find(frames.WAITING)) and len(log.exceptions) == len(log.find(said.INTERRUPT)) == 1


def _errors_of_its_own(log: Transcript) -> list[Hit]:
    effects = (said.INTERRUPT, said.WORKER_SIGNALLED, said.WORKER_GONE, said.HANG_UP, said.ASKED_TO_STOP)
    return [
        error
        for error in log.exceptions
        if not any(log.find(effect, error.start, error.end) for effect in (*effects, said.LOST_PEER))
    ]


def _stuck_worker(log: Transcript, hits: list[Hit]) -> list[Lead]:
    """Return the suspects that a dump of the worker's own stack shows, if the log has one."""
    dataset = log.find(frames.GETITEM)[:1]
    pool = log.find(frames.LEFT_BY_FORK)[:1]
    if not log.find(said.STACK_DUMP) or not (dataset or pool):
        return []
    if lock := pool or log.before(dataset[0], frames.LOCK, _A_STACK)[-1:]:
        reason = "A stack shows a wait for a lock or a thread pool, which a fork can leave behind."
        sure = dataset and log.find(frames.WORKER_LOOP)
        deadlock = Lead("fork-deadlock", "likely" if sure else "possible", reason, [*lock, *dataset])
        return [deadlock, *candidates([*dataset, *hits], _HANG)]
    return candidates(
        [*dataset, *hits], ("hang-on-sample", "A stack shows the dataset at work."), _SLOW, _DEADLOCK
    )


def _by_fork_warning(log: Transcript, hits: list[Hit], *reasons: tuple[str, str]) -> list[Lead]:
    if not (warning := log.find(said.FORK_WARNING)[:1]):
        return candidates(hits, *reasons)
    reason = "A library warned about the fork and the loader then waited, though healthy runs warn too."
    return [Lead("fork-deadlock", "possible", reason, [*warning, *hits]), *candidates(hits, *reasons)]
