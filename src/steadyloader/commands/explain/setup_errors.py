"""Errors in how the loader is built, used or hosted, which come before any sample matters."""

from __future__ import annotations

from collections.abc import Iterator

from ...forensics import wordings as said
from ...report.incident import Confidence
from . import advice, frames
from .cut_off import may_hide_the_loader
from .lead import Lead, ends
from .transcript import Hit, Transcript

# In letters and digits.
_A_FEW_FRAMES = 700
_A_TRACEBACK = 4000

# The catalogue has no cause for these: the message says what is wrong, and steadyloader would say the same.
_MISUSES = (
    (said.BAD_ARGUMENTS, advice.BAD_ARGUMENTS),
    (said.GENERATOR_DEVICE, advice.GENERATOR_DEVICE),
    (said.NOT_AN_ITERATOR, advice.NOT_AN_ITERATOR),
)


def leads(log: Transcript) -> Iterator[Lead]:
    for rule in (_empty, _daemon, _temporary_folder, _misuse, _thread_limit):
        yield from rule(log)


def busy_temporary_folder(log: Transcript) -> list[Lead]:
    """Blame a temporary folder on NFS, if the log has no other error. Training goes on after this one."""
    hits = log.find(said.NFS_BUSY)[:1]
    if not hits or any(not log.find(said.NFS_BUSY, error.start, error.end) for error in log.exceptions):
        return []
    if cleanup := log.find(frames.FINALIZER)[:1]:
        reason = "A process could not remove its temporary folder from NFS as it ended. Training can go on."
        return [Lead("tmpdir-unusable", "likely", reason, [*cleanup, *hits])]
    reason = "It fits if the error comes at the end of each epoch."
    return [] if log.find(frames.ANY) else [Lead("tmpdir-unusable", "possible", reason, hits)]


def idle_workers(log: Transcript) -> list[Lead]:
    """Blame a stream with too few shards, if the log has no error. Training goes on after this warning."""
    hits = log.find(said.IDLE_WORKERS)[:1]
    if log.exceptions or not hits:
        return []
    return [Lead("empty-share", "proved", "Hugging Face has stopped the workers that got no shard.", hits)]


def _empty(log: Transcript) -> Iterator[Lead]:
    if hits := log.find(said.NO_SAMPLES):
        yield Lead("empty-dataset", "proved", "The sampler was given a length of 0.", hits[:1])
    elif hits := log.raised(said.NO_ROWS):
        reason = "A Hugging Face dataset had no rows when it was indexed."
        yield Lead("empty-dataset", "likely", reason, hits[:1], advice.NO_COLUMNS)
    elif hits := log.raised(said.FEW_SHARDS):
        yield Lead("empty-share", "likely", "A worker was left with no shard.", hits[:1])
        yield Lead("empty-dataset", "possible", "It fits if the shards' pattern matches nothing.", hits[:1])
    elif hits := log.raised(said.NOTHING_FOUND):
        yield Lead("empty-dataset", "likely", "The search for samples found none.", hits[:1])
    for hit in log.raised(said.NO_ARRAYS)[-1:]:
        indexing = log.before(hit, frames.INDEXING, _A_TRACEBACK) or log.find(said.DATASET_CLASS)
        if indexing and not log.find(frames.GETITEM) and not log.find(said.CAUGHT):
            reason = "The list of samples was empty when it was put in order."
            yield Lead("empty-dataset", "likely", reason, [indexing[-1], hit], advice.ALL_FILTERED)


def _daemon(log: Transcript) -> Iterator[Lead]:
    for hit in log.find(said.DAEMON)[-1:]:
        if worker := ends(
            *(log.before(hit, sign, _A_TRACEBACK) for sign in (said.CAUGHT, frames.WORKER_LOOP))
        ):
            reason = "The error was raised inside a worker, and workers are daemonic."
            yield Lead("every-sample-fails", "likely", reason, [worker[0], hit], advice.NESTED_PROCESSES)
        elif loader := log.before(hit, frames.LOADER, _A_FEW_FRAMES):
            yield Lead("daemon-parent", "proved", "Python refused to start the workers.", [loader[-1], hit])
        elif not log.before(hit, frames.OTHER_STARTER, _A_FEW_FRAMES):
            reason = "Python refused to start a process, though the log does not show that it was a worker."
            yield Lead("daemon-parent", "possible" if log.find(frames.ANY) else "likely", reason, [hit])


def _temporary_folder(log: Transcript) -> Iterator[Lead]:
    for hit in log.raised(said.BAD_TMPDIR)[:1]:
        sending = log.before(hit, frames.SHARING, _A_TRACEBACK)[-1:]
        if sending or may_hide_the_loader(log) or log.before(hit, frames.BINDING, _A_FEW_FRAMES):
            reason = "A worker sends tensors through a socket in the temporary folder, and could not make it."
            yield Lead("tmpdir-unusable", "proved" if sending else "likely", reason, [*sending, hit])


def _misuse(log: Transcript) -> Iterator[Lead]:
    for clue, words in _MISUSES:
        for hit in log.raised(clue)[-1:]:
            # A model's own use of a generator gives the same message.
            if clue is not said.GENERATOR_DEVICE or _in_loader(log, hit) or may_hide_the_loader(log):
                yield Lead("unknown", "likely", "The message is typical of this mistake.", [hit], words)


def _thread_limit(log: Transcript) -> Iterator[Lead]:
    forks = [hit for hit in log.raised(said.TRY_AGAIN) if _in_loader(log, hit) and not log.find(said.CAUGHT)]
    for hit in (log.find(said.NO_THREADS) or forks)[:1]:
        if log.find(frames.THROUGH_LOADER) or log.find(said.WORKER_GONE) or may_hide_the_loader(log):
            confidence: Confidence = "likely" if _in_loader(log, hit) else "possible"
            reason = "The kernel refuses a new process or thread when a limit on their number is reached."
            yield Lead("unknown", confidence, reason, [hit], advice.THREAD_LIMIT)


def _in_loader(log: Transcript, hit: Hit) -> bool:
    return bool(log.before(hit, frames.THROUGH_LOADER, _A_TRACEBACK))
