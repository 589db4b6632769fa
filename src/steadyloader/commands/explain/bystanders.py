"""Errors that follow from a failure elsewhere, and warnings that healthy runs print too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...forensics import wordings as said
from . import frames
from .lead import Lead, candidates
from .signals import TERM
from .transcript import Hit, Transcript

_A_FEW_FRAMES = 600

_EFFECTS = (
    (said.SIGCHLD_HANDLER, "SIGCHLD raised this wherever the trainer was; the frames above it are innocent."),
    (said.NO_INPUT, "The new process got no dataset, because the trainer failed while sending it."),
    (said.LOST_PEER, "The process at the other end had already gone."),
    (said.PIN_THREAD_GONE, "That thread ends on any error in receiving a batch."),
    (said.EMPTY_QUEUE, "The trainer's wait for a batch ran out, as it does every few seconds."),
    (said.WORKER_GONE, "This only says that a worker ended, not why."),
    (said.HALF_BUILT, "Clean-up of an iterator that had failed to start."),
    (said.LOST_RANK, "This rank lost another, which had failed first."),
    (said.COLLECTIVE_TIMEOUT, "This rank was waiting for the one that failed."),
    (said.LAUNCHER_CLEANUP, "The launcher stops the other ranks when one fails."),
    (TERM.in_worker, "Workers are terminated when their job is shut down."),
    (said.LAUNCHER_ERROR, "The launcher only reports that a rank failed."),
    (said.NFS_BUSY, "A temporary folder on NFS could not be removed, which stops nothing."),
    (said.LEAKED, "Any abrupt end leaves these behind."),
    (said.FORK_WARNING, "Healthy runs print this warning too."),
)


def find(log: Transcript, leads: Sequence[Lead]) -> Iterator[tuple[Hit, str]]:
    """Yield one line of each kind that is no evidence for a lead, with why it is not the cause."""
    evidence = {index for lead in leads for hit in lead.hits for index in hit.lines}
    for clue, why in _EFFECTS if leads else ():
        hits = log.find(clue)
        if clue is said.NO_INPUT:
            hits = [hit for hit in hits if log.before(hit, frames.SPAWNED, _A_FEW_FRAMES)]
        if hits and not any(evidence.intersection(hit.lines) for hit in hits):
            yield hits[0], why


def lost_semaphore(log: Transcript) -> list[Lead]:
    for hit in log.find(said.NOT_FOUND):
        if semaphore := log.before(hit, frames.SEMAPHORE, _A_FEW_FRAMES // 3):
            reason = "A semaphore in /dev/shm was gone: removed, or closed by a parent that had ended."
            return candidates([semaphore[-1], hit], ("ipc-files-removed", reason))
    return []


def guesses(log: Transcript) -> list[Lead]:
    """Return the suspects for a log that has the effects of a loader's failure, but not the failure."""
    if log.find(said.GPU_ERROR):
        return []
    if hits := log.find(said.PIN_THREAD_GONE)[:1]:
        return candidates(
            hits,
            (
                "fd-exhausted",
                "That thread's own error, printed earlier, is most often a lack of descriptors.",
            ),
            ("host-oom", "It also ends when a worker is killed while sending."),
            ("loader-lifecycle-bug", "It fits on torch 1.7 with persistent workers."),
        )
    for hit in log.find(said.NO_INPUT)[:1]:
        if log.before(hit, frames.SPAWNED, _A_FEW_FRAMES) and not log.find(frames.OTHER_STARTER):
            reason = "This is the new process's side; look for a pickling error in the trainer's."
            return candidates([hit], ("spawn-unpicklable", reason))
    if hits := log.find(said.GONE_AT_EXIT)[:1]:
        return candidates(hits, ("loader-lifecycle-bug", "The loader was cleaned up late, as Python exited."))
    return _lost_peer(log)


def _lost_peer(log: Transcript) -> list[Lead]:
    for hit in log.find(said.LOST_PEER)[:1] or log.find(said.NOT_FOUND)[:1]:
        if log.before(hit, frames.SPAWNING, _A_FEW_FRAMES) and log.find(frames.LOADER):
            return candidates(
                [hit],
                ("spawn-main-import", "The new worker ended before it had read the dataset."),
                ("host-oom", "It fits if the dataset is large: each spawned worker gets a copy."),
            )
        if shutdown := log.before(hit, frames.SHUTDOWN, 4 * _A_FEW_FRAMES):
            reason = "The error came while the loader was stopping its workers."
            return candidates([shutdown[-1], hit], ("loader-lifecycle-bug", reason))
        if log.before(hit, frames.RECEIVING, 2 * _A_FEW_FRAMES):
            reason = "A worker ended while its batch was being received, and the log does not say why."
            return candidates(
                [hit],
                ("unknown", reason),
                ("host-oom", "It may have been killed for memory."),
                ("native-crash-on-sample", "It may have crashed on its next sample."),
                ("external-signal", "Another process may have ended it."),
            )
    return []
