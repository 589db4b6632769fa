"""Causes that a message names, or nearly."""

from __future__ import annotations

from collections.abc import Iterator

from ...forensics import wordings as said
from . import advice, frames
from .cut_off import may_hide_the_loader
from .lead import Lead, candidates, ends
from .transcript import Hit, Transcript

# In letters and digits.
_A_LINE = 150
_A_FEW_FRAMES = 1200
_A_TRACEBACK = 4000


def leads(log: Transcript) -> Iterator[Lead]:
    spawning = (_starting, _pickling, _huge_dataset)
    for rule in (*spawning, _cuda, _descriptors, _shared_memory, _recursion, _fork, _old_loader):
        yield from rule(log)


def _starting(log: Transcript) -> Iterator[Lead]:
    if hits := log.find(said.BOOTSTRAPPING):
        reason = "A new worker ran the main script again and reached the loader."
        yield Lead("spawn-main-import", "proved", reason, hits[:1])
    for hit in log.find(said.NOT_IN_MAIN)[:1]:
        # torch.load gives the same error for a checkpoint that names a missing class.
        if log.before(hit, frames.SPAWNED, _A_FEW_FRAMES) or not log.find(frames.ANY):
            reason = "A new worker did not find the class or function in its copy of the main module."
            yield Lead("spawn-main-import", "proved", reason, [hit])


def _pickling(log: Transcript) -> Iterator[Lead]:
    for hit in _first_and_last(log.find(said.PICKLING)):
        sending = log.before(hit, frames.FEEDER, _A_FEW_FRAMES)
        starting = log.before(hit, frames.SPAWNING, _A_TRACEBACK)
        by_loader = log.before(hit, frames.LOADER, _A_TRACEBACK)
        if not by_loader and log.find(frames.OTHER_STARTER):
            continue
        if sending:
            reason = "Pickling failed in the thread that sends batches, so that batch never arrives."
            yield Lead("unpicklable-batch", "proved", reason, [sending[-1], hit])
        elif starting:
            reason = "Pickling failed while a worker was being started."
            huge = advice.HUGE_DATASET if log.around(hit, said.TOO_LARGE, _A_LINE) else None
            hits = [starting[-1], hit]
            yield Lead("spawn-unpicklable", "proved" if by_loader else "likely", reason, hits, huge)
        elif may_hide_the_loader(log):
            yield from candidates(
                [hit],
                ("spawn-unpicklable", "It fits if the error came when the workers were started."),
                ("unpicklable-batch", "It fits if the error came from the queue's _feed."),
            )


def _huge_dataset(log: Transcript) -> Iterator[Lead]:
    for hit in log.raised(said.INVALID_ARGUMENT)[:1]:
        if (starting := log.before(hit, frames.SPAWNING, _A_FEW_FRAMES)) and log.find(frames.LOADER):
            reason = "Windows gives this error when several gigabytes are written to a new worker's pipe."
            yield Lead("spawn-unpicklable", "likely", reason, [starting[-1], hit], advice.HUGE_DATASET)


def _cuda(log: Transcript) -> Iterator[Lead]:
    if hits := log.find(said.CUDA_AFTER_FORK):
        yield Lead("cuda-in-worker", "proved", "CUDA refused to start in a forked process.", hits[:1])
    elif hits := log.find(said.CUDA_INITIALISATION):
        signs = (said.CAUGHT, frames.WORKER_LOOP, said.WORKER_SIGNALLED, said.WORKER_GONE, frames.FORKING)
        if worker := ends(*map(log.find, signs)):
            yield Lead("cuda-in-worker", "likely", "CUDA failed to start in a worker.", [hits[0], worker[0]])
        elif may_hide_the_loader(log):
            reason = "A forked worker that touches CUDA gets this error; so does a broken driver."
            yield Lead("cuda-in-worker", "possible", reason, hits[:1])
    elif hits := log.find(said.CUDA_BATCH):
        yield Lead("cuda-in-worker", "likely", "A batch was on the GPU before it was pinned.", hits[:1])
    elif (hits := log.find(said.DEVICE_TENSOR)[:1]) and (log.find(frames.LOADER) or may_hide_the_loader(log)):
        reason = "torch was asked to share a tensor that is not on the CPU."
        yield Lead("cuda-in-worker", "likely", reason, hits, advice.OFF_THE_CPU)


def _descriptors(log: Transcript) -> Iterator[Lead]:
    if hits := log.find(said.NO_DESCRIPTORS):
        yield Lead("fd-exhausted", "proved", "A process could not open or receive a descriptor.", hits[:1])
    elif hits := log.find(said.MANY_DESCRIPTORS):
        yield Lead("fd-exhausted", "likely", "A process has more descriptors than select() takes.", hits[:1])


def _shared_memory(log: Transcript) -> Iterator[Lead]:
    full = [hit for hit in log.find(said.SHM_FULL) if not log.around(hit, said.NO_DESCRIPTORS, _A_LINE)]
    if full:
        yield Lead("shm-exhausted", "proved", "torch could not get room for a batch in /dev/shm.", full[:1])
    elif hits := log.find(said.SHM_FULL_ELSEWHERE):
        yield Lead("shm-exhausted", "likely", "Something could not get room in /dev/shm.", hits[:1])
    if hits := log.find(said.SHM_REMOVED):
        yield Lead("ipc-files-removed", "likely", "A file that torch made in /dev/shm was gone.", hits[:1])
    elif (hits := log.find(said.SHM_UNOPENED)) and not full and not log.find(said.NO_DESCRIPTORS):
        yield from candidates(
            hits[:1],
            ("fd-exhausted", "Opening shared memory takes a descriptor, but no room."),
            ("shm-exhausted", "/dev/shm may be full, missing or read-only."),
        )
    if hits := log.find(said.SHM_UNMAPPED)[:1]:
        small = log.find(said.SMALL_MAPPING_REFUSED)
        reason = "Each tensor kept from a worker holds a mapping, up to vm.max_map_count."
        yield Lead("memory-growth", "likely" if small else "possible", reason, hits, advice.MAPPINGS)
        yield from candidates(
            hits,
            ("host-oom", "The kernel refuses a mapping when memory or address space is short."),
            ("shm-exhausted", "The file to be mapped is in /dev/shm."),
        )
    if hits := log.find(said.WINDOWS_MAPPING)[:1]:
        reason = "Windows backs the batches in flight with RAM and its paging file, which may be full."
        yield from candidates(hits, ("host-oom", reason))


def _recursion(log: Transcript) -> Iterator[Lead]:
    errors = log.find(said.RECURSION)
    repeats = _repeating_dataset_frames(log)
    if errors and repeats:
        reason = "The stack overflowed with the dataset's frames repeating."
        yield Lead("retry-recursion", "proved", reason, [*_swallowed(log, repeats[0]), *repeats, errors[-1]])
    elif repeats and ends(*map(log.find, (said.INTERRUPT, said.STACK_DUMP, said.WORKER_SIGNALLED))):
        yield Lead("retry-recursion", "likely", "The dataset was calling itself, many levels deep.", repeats)
    elif errors and not log.find(said.REPEATED_LINE):
        dataset = log.around(errors[-1], frames.GETITEM, _A_TRACEBACK)
        if worker := ends(dataset, log.find(said.CAUGHT), log.find(said.WORKER_SIGNALLED)):
            reason = "The stack overflowed while loading, but the frames that repeat are not shown."
            yield Lead("retry-recursion", "likely", reason, [errors[-1], worker[0]])
        elif may_hide_the_loader(log):
            yield Lead("retry-recursion", "possible", "It fits if the dataset's frames repeat.", errors[-1:])


def _repeating_dataset_frames(log: Transcript) -> list[Hit]:
    """Return the lines that show a dataset's frames repeating, if they do.

    Wrappers nest `__getitem__` too, but never at one line thrice. Other ranks' tracebacks do not count.
    """
    hits = log.find(frames.GETITEM)
    for hit in hits:
        for note in log.find(said.REPEATED_LINE, hit.end, hit.end + _A_LINE):
            if not log.find(frames.ANY, hit.end, note.start) or "skipping" in note.text:
                return [hit, note]
    for same in _by_place(hits):
        entries = ends(*(log.find(f, same[0].start, same[-1].end) for f in (frames.FETCH, frames.LOADER)))
        stacks = max(len(log.find(frames.WORKER_LOOP)), len(log.find(frames.FETCH)), 1) if entries else 1
        if len(same) >= (3 if log.find(said.RECURSION) else 10) * stacks:
            return same[:2]
    # A fatal error prints only the innermost frames, which may all be the dataset's helpers.
    stacks = len(log.find(said.TRACEBACK)) + 1
    return next(
        (same[:2] for same in _by_place(log.find(frames.DATASET_FILE)) if len(same) >= 5 * stacks + 5), []
    )


def _by_place(hits: list[Hit]) -> list[list[Hit]]:
    places: dict[str, list[Hit]] = {}
    for hit in hits:
        places.setdefault(hit.text, []).append(hit)
    return list(places.values())


def _swallowed(log: Transcript, frame: Hit) -> list[Hit]:
    """Return the root of the chain of exceptions, which is the mistake that the retries hide."""
    chain = log.find(said.CHAINED, frame.start - _A_TRACEBACK)[:1]
    return [
        error
        for link in chain
        for error in log.exceptions
        if link.start - _A_FEW_FRAMES < error.end <= link.start
    ][-1:]


def _fork(log: Transcript) -> Iterator[Lead]:
    deaths = ends(*map(log.find, (said.WORKER_SIGNALLED, said.WORKER_GONE, said.CRASH_NOTICE)))[:1]
    if hits := log.find(said.NUMBA_FORK):
        reason = "numba ended a process that was forked after its OpenMP threads had started."
        yield Lead("fork-native-crash", "proved", reason, hits[:1])
    elif hits := log.find(said.APPLE_FORK):
        yield Lead("fork-native-crash", "likely", "macOS ended a forked process.", hits[:1])
    elif (hits := log.find(said.GRPC_FORK)) and log.find(said.WORKER_CRASHED):
        reason = "A library said that the fork was unsafe, and a worker then crashed."
        yield Lead("fork-native-crash", "proved", reason, [hits[0], *deaths])
    for hit in _first_and_last(log.find(said.SAYS_NOT_FORK_SAFE)):
        stalled = log.find(said.LOADER_TIMEOUT) or (log.find(said.INTERRUPT) and log.find(frames.WAITING))
        reason = "A library says that it cannot be used after a fork."
        if hit in log.raised(said.SAYS_NOT_FORK_SAFE) and not log.before(hit, said.WARNING, _A_LINE):
            yield Lead("fork-error", "proved", reason, [hit])
        elif stalled:
            yield Lead("fork-deadlock", "likely", reason, [hit, *stalled[-1:]])


def _old_loader(log: Transcript) -> Iterator[Lead]:
    for hit in _first_and_last(log.find(said.UNPACKING)):
        if frame := log.before(hit, frames.PIN_LOOP, 2 * _A_LINE):
            reason = "The pin-memory thread misread a message; torch 1.7 does so with persistent workers."
            yield Lead("loader-lifecycle-bug", "likely", reason, [frame[-1], hit])


def _first_and_last(hits: list[Hit]) -> list[Hit]:
    return hits if len(hits) <= 2 else [hits[0], hits[-1]]
