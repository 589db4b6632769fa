"""A process died, and the log says little more than how."""

from __future__ import annotations

from collections.abc import Sequence

from ...forensics import wordings as said
from ...forensics.clues import Clue
from . import frames, memory
from .lead import Lead, candidates, ends
from .signals import ABRT, BUS, FPE, ILL, KILL, SEGV, TERM, Signal
from .transcript import Hit, Transcript

# In letters and digits.
_A_LINE = 150
_A_FEW_FRAMES = 1200
_A_STACK = 6000
_SPAWNING_SYSTEM = Clue(line=r"\b[A-Za-z]:\\|\\site-packages\\|/Users/|/opt/homebrew/|/Library/Frameworks/")
_CURRENT_THREAD = Clue("Current thread 0x", "received signal SIG", "Program terminated with signal")
_OTHER_THREAD = Clue(line=r"^Thread 0x|^Extension modules|^Traceback")

_ONE_SAMPLE = ("native-crash-on-sample", "One damaged sample can crash a decoder or a kernel.")
_FORK = ("fork-native-crash", "A library whose threads did not survive the fork crashes like this.")
_BUILD = ("binary-mismatch", "It fits if the crash comes on the first batch, even with num_workers=0.")


def worker_crash(log: Transcript) -> list[Lead]:
    if hits := _of_worker(log, ILL):
        return _illegal_instruction(hits)
    if hits := _of_worker(log, BUS):
        return _bus_error(log, hits)
    aborted = _of_worker(log, ABRT)
    if not (hits := _of_worker(log, SEGV) or _of_worker(log, FPE) or aborted):
        return []
    if build := log.find(said.WRONG_BUILD):
        return [Lead("binary-mismatch", "likely", "Native libraries clash.", [build[0], *hits])]
    stack = _crashed_stack(log)
    if place := log.find(frames.COLLATE, *stack):
        reason = "The crash is under the collate function."
        return [*candidates([place[0], *hits], ("collate-failure", reason)), *candidates(hits, _FORK, _BUILD)]
    if shutdown := log.before(hits[-1], frames.SHUTDOWN, _A_FEW_FRAMES):
        stopping = ("loader-lifecycle-bug", "The worker died while the loader was stopping it.")
        return candidates([shutdown[-1], *hits], stopping, _FORK, _ONE_SAMPLE)
    early = ends(log.find(frames.EPOCH_START) or log.find(frames.POOL_AFTER_FORK, *stack))
    several = _several_crashed(log)
    if early or several:
        clauses = ["at the start of an epoch"] * bool(early) + ["several at once"] * bool(several)
        reason = f"Workers crashed {', '.join(clauses)}, which one bad sample would hardly do."
        fork = Lead("fork-native-crash", "likely" if early else "possible", reason, [*hits, *early, *several])
        return [fork, *candidates(hits, _ONE_SAMPLE, _BUILD)]
    if not aborted and (epoch := log.before(hits[0], said.EPOCH_END, _A_LINE)):
        after = ("fork-native-crash", "The crash follows a whole epoch, in which every sample loaded.")
        return candidates([epoch[-1], *hits], after, _ONE_SAMPLE)
    hits = [*log.find(said.HEAP_DAMAGE)[:1], *log.find(frames.GETITEM, *stack)[:1], *hits]
    retries = ("retry-recursion", "Python before 3.10 aborts when a dataset retries without end.")
    return candidates(hits, _ONE_SAMPLE, *[retries] * bool(aborted), _FORK, _BUILD)


def worker_killed(log: Transcript) -> list[Lead]:
    hits = log.find(KILL.in_worker)[:1]
    return memory.killed(log, hits) if hits else []


def trainer_crash(log: Transcript) -> list[Lead]:
    if hits := log.find(ILL.anywhere)[:1]:
        return _illegal_instruction(hits)
    if hits := log.find(BUS.anywhere)[:1]:
        return _bus_error(log, hits)
    hits = (log.find(SEGV.anywhere) or log.find(FPE.anywhere))[:1]
    return _crash_without_worker_line(log, hits) if hits else []


def trainer_killed(log: Transcript) -> list[Lead]:
    hits = log.find(KILL.anywhere)[:1]
    if not hits or log.find(said.COLLECTIVE_TIMEOUT, 0, hits[0].start) or log.find(said.GPU_ERROR):
        return []
    return memory.killed(log, hits)


def trainer_abort(log: Transcript) -> list[Lead]:
    hits = log.find(ABRT.anywhere)[:1]
    if not hits or log.find(said.GPU_ERROR):
        return []
    return _crash_without_worker_line(log, [*log.find(said.HEAP_DAMAGE)[:1], *hits])


def terminated(log: Transcript) -> list[Lead]:
    hits = (log.find(TERM.in_worker) or log.find(TERM.anywhere))[:1]
    if not hits or log.find(said.LAUNCHER_CLEANUP) or log.find(said.GPU_ERROR):
        return []
    if shutdown := log.find(frames.SHUTDOWN):
        reason = "torch itself terminates a worker that is slow to stop."
        return candidates(
            [*hits, shutdown[0]], ("loader-lifecycle-bug", reason), ("external-signal", "So can others.")
        )
    return candidates(
        hits,
        ("external-signal", "SIGTERM comes from another process: a scheduler, a launcher or a person."),
        ("host-oom", "The kernel never sends SIGTERM for memory, but earlyoom and some schedulers do."),
    )


def worker_gone(log: Transcript) -> list[Lead]:
    hits = (log.find(said.WORKER_GONE) or log.find(said.WORKER_SIGNALLED))[:1]
    if not hits or (log.find(said.LAUNCHER_CLEANUP) and log.find(TERM.in_worker)):
        return []
    return unexplained_exit(log, hits)


def unexplained_exit(log: Transcript, hits: Sequence[Hit]) -> list[Lead]:
    if build := log.find(said.WRONG_BUILD):
        return [Lead("binary-mismatch", "likely", "Native libraries clash.", [build[0], *hits])]
    short = ("host-oom", "A worker that is killed for memory leaves no message of its own.")
    main = ("spawn-main-import", "Spawned workers die like this when they cannot import the main script.")
    if log.find(_SPAWNING_SYSTEM) or log.find(frames.SPAWNED):
        return candidates(hits, main, short, _ONE_SAMPLE)
    shm = ("shm-exhausted", "It fits if the full log mentions a bus error.")
    return candidates(hits, short, _ONE_SAMPLE, shm, _FORK)


def _of_worker(log: Transcript, signal: Signal) -> list[Hit]:
    if hits := log.find(signal.in_worker):
        return [hits[0], hits[-1]]
    hits = log.find(signal.anywhere)[:1]
    return hits if hits and log.find(frames.WORKER_LOOP, *_crashed_stack(log)) else []


def _crashed_stack(log: Transcript) -> tuple[int, int]:
    """Return the stretch of the log in which faulthandler or gdb printed the thread that crashed."""
    for heading in log.find(_CURRENT_THREAD)[:1]:
        others = log.find(_OTHER_THREAD, heading.end)
        return heading.end, others[0].start if others else heading.end + _A_STACK
    return 0, 0


def _several_crashed(log: Transcript) -> list[Hit]:
    # Each worker writes one notice, and each trainer one error: a log pasted twice doubles both.
    notices = log.find(said.CRASH_NOTICE)
    outnumber = len(notices) > max(len(log.find(said.WORKER_SIGNALLED)), 1)
    return log.find(said.SEVERAL_GONE)[:1] or (notices[1:2] if outnumber else [])


def _illegal_instruction(hits: Sequence[Hit]) -> list[Lead]:
    return [
        Lead("binary-mismatch", "likely", "A library used an instruction that this processor lacks.", hits)
    ]


def _bus_error(log: Transcript, hits: Sequence[Hit]) -> list[Lead]:
    shm = ("shm-exhausted", "A full /dev/shm is the usual cause, but torch suggests it for every bus error.")
    if mapped := log.find(frames.MAPPED_FILE):
        reason = "The log mentions a mapped file, and reading past the end of one is a bus error."
        return [Lead("mapped-file-truncated", "possible", reason, [mapped[0], *hits]), *candidates(hits, shm)]
    return candidates(hits, shm, ("mapped-file-truncated", "It fits if the dataset maps a file."))


def _crash_without_worker_line(log: Transcript, hits: Sequence[Hit]) -> list[Lead]:
    stack = _crashed_stack(log)
    if pool := log.find(frames.POOL_AFTER_FORK, *stack):
        reason = "The crash is in a fork handler, or in resizing a thread pool."
        return candidates([*hits, pool[0]], ("fork-native-crash", reason), _BUILD)
    if dataset := log.find(frames.FETCH, *stack) or log.find(frames.GETITEM, *stack):
        reason = "The crash is in the dataset, which ran in the trainer."
        return candidates([*hits, dataset[0]], ("native-crash-on-sample", reason), _BUILD)
    if model := log.find(frames.MODEL, *stack):
        reason = "No worker is reported dead, and the stack is in the model or a kernel."
        return [Lead("trainer-crash", "likely", reason, [*hits, model[0]])]
    return candidates(
        hits,
        ("trainer-crash", "A process crashed, and torch reported no dead worker."),
        ("native-crash-on-sample", "With num_workers=0, a damaged sample crashes the trainer itself."),
        _BUILD,
    )
