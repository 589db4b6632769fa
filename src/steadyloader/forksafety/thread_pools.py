"""Native thread pools, whose threads a fork leaves behind, and what makes each safe.

Only libraries that are already loaded are touched, and only around this package's own forks.
MKL and the LLVM and Intel OpenMP runtimes have fork handlers of their own.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import select
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..forensics.native import elf
from ..report.console import warn
from ..system import cgroups, kernel, libc, proc
from ..system.signal_handlers import suppress_faults

_STANDARD_LIBRARY = os.path.join(os.path.dirname(threading.__file__), "")
_WAITS = ("wait", "get", "select", "poll", "join", "accept", "_recv", "_worker", "_wait_for_tstate_lock")
"""The standard library's functions in which an idle thread is found."""
_GNU_OPENMP, _OPENBLAS = "libgomp", r"lib\w*openblas"
_SECONDS_FOR_A_CALL = 5
_SECONDS_WITHOUT_POOL = 0.02
_SPARE_TASKS = 256
_SAFE_FOR_LU = 3
"""In OpenBLAS 0.3.30, an LU factorisation on more threads deadlocks if it has to restart the pool."""
_QUIET_ROUNDS = 3
"""How many rounds must find no thread running. One look at each in turn can miss the pool changing hands."""

Undo = Callable[[], object]


class Measures(NamedTuple):
    """What is left to do after the fork."""

    in_trainer: Undo | None = None
    in_worker: Undo | None = None


@functools.lru_cache(maxsize=1)
def _pooled_libraries(size_of_libraries: object) -> dict[str, list[str]]:
    """Return the paths of the loaded copies of each library with a pool.

    The argument is only the cache's key, and changes when a library is loaded.
    """
    paths = {mapping.path: None for mapping in proc.mappings(os.getpid()) if "x" in mapping.permissions}
    return {
        pattern: [path for path in paths if re.match(pattern, os.path.basename(path))]
        for pattern in (_GNU_OPENMP, _OPENBLAS)
    }


def _copies_of(pattern: str) -> list[str]:
    """Return the copies of a library that may have a pool.

    Wheels bring their own, and in a process with one thread none has a pool.
    """
    threads, size_of_libraries = proc.own_status("Threads", "VmLib")
    return [] if threads == "1" else _pooled_libraries(size_of_libraries or object())[pattern]


def _busy_threads() -> list[int]:
    """Return the other Python threads that may be inside a native library, or about to be."""
    codes = {ident: frame.f_code for ident, frame in sys._current_frames().items()}
    del codes[threading.get_ident()]
    return [ident for ident, code in codes.items() if not _is_a_wait(code)]


def _is_a_wait(code: types.CodeType) -> bool:
    return code is poll_idly.__code__ or (
        code.co_name in _WAITS and code.co_filename.startswith(_STANDARD_LIBRARY)
    )


def poll_idly(poll: select.poll, seconds: float | None) -> list[tuple[int, int]]:
    """Wait as this package's own threads do, so that a fork on another thread knows them to be idle."""
    return poll.poll(None if seconds is None else seconds * 1000)


def _gnu_openmp() -> Measures:
    """Return the measure that makes a worker forget libgomp's pools.

    A pool belongs to the thread that started it, which knows of it only through thread-local storage. The
    worker wipes its copy of that, and is then as a new thread. The trainer is not touched.
    """
    runtimes = filter(None, map(_gnu_openmp_at, _copies_of(_GNU_OPENMP)))
    return Measures(in_worker=functools.partial(_forget_pools, list(runtimes)))


@functools.cache
def _gnu_openmp_at(path: str) -> libc.GnuOpenMp | None:
    with contextlib.suppress(OSError, AttributeError, proc.Unreadable):
        runtime = libc.GnuOpenMp(path)
        runtime.storage_size = elf.zeroed_thread_storage(runtime.read, runtime.base)
        return runtime
    return None


def _forget_pools(runtimes: list[libc.GnuOpenMp]) -> None:
    for runtime in runtimes:
        runtime.forget_pool()


def unprotected_openmp() -> list[str]:
    """Return the loaded copies of libgomp whose pools a worker cannot be made to forget."""
    return [path for path in _pooled_libraries(object())[_GNU_OPENMP] if _gnu_openmp_at(path) is None]


_openblas_at = functools.cache(libc.OpenBlas)


def _openblas() -> Measures:
    """Keep other threads out of OpenBLAS's pool during a fork, and return the measures that undo this.

    Its own fork handler joins its pool, and hangs the trainer if another thread has work in it.
    """
    copies = map(_openblas_at, _copies_of(_OPENBLAS))
    settings = [(blas, count) for blas in copies if (count := blas.threads) > 1]
    fragile = [(blas, count) for blas, count in settings if count > _SAFE_FOR_LU and blas.version == "0.3.30"]
    lowered = settings if len(sys._current_frames()) > 1 else []  # an idle thread may wake during the fork
    for blas, _ in lowered:
        blas.use_threads(1)
    if lowered:
        _await_calls_in_progress(_busy_threads(), [blas for blas, _ in lowered])

    def restore() -> None:
        for blas, count in lowered:
            blas.use_threads(count)

    def restart_and_restore() -> None:
        for blas, count in settings:
            if (blas, count) in fragile:
                _restart_or_shrink(blas, count)
            elif lowered:
                blas.use_threads(count)

    return Measures(restart_and_restore, restore)


def _restart_or_shrink(blas: libc.OpenBlas, count: int) -> None:
    if cgroups.room_for_tasks() > count + _SPARE_TASKS:  # OpenBLAS raises SIGINT if it cannot start a thread
        blas.start_pool(count)
        return
    blas.use_threads(_SAFE_FOR_LU)
    warn(
        f"OpenBLAS 0.3.30 now uses {_SAFE_FOR_LU} threads instead of {count}. With more it can deadlock "
        "after a fork, and a limit on threads (ulimit -u or pids.max) may leave no room to restart its pool."
    )


def _await_calls_in_progress(idents: list[int], copies: list[libc.OpenBlas]) -> None:
    """Wait until the other threads' calls that use OpenBLAS's pool have ended.

    A thread that is seen asleep has left its call, or is queuing for the pool behind one that has not. So the
    wait is repeated until the queue has drained. Later calls do not use the pool. A thread that computes for
    a while with every pool asleep is busy with something else.
    """
    threads = [thread.native_id or 0 for thread in threading.enumerate() if thread.ident in idents]
    deadline = time.monotonic() + _SECONDS_FOR_A_CALL
    quiet_rounds = 0
    for _ in threads:
        running = _running(threads)
        quiet_rounds = 0 if running else quiet_rounds + 1
        if quiet_rounds == _QUIET_ROUNDS:
            return
        since: dict[int, float] = {}
        while running and time.monotonic() < deadline:
            if not _pools_are_asleep(copies):
                since.clear()
            clocks = {thread: _cpu_seconds(thread) for thread in running}
            if all(now - since.setdefault(t, now) > _SECONDS_WITHOUT_POOL for t, now in clocks.items()):
                return
            running = _running(running)


def _cpu_seconds(thread: int) -> float:
    try:
        return time.clock_gettime(~thread << 3 | 6)  # the kernel's clock for that thread
    except OSError:
        return 0


def _pools_are_asleep(copies: list[libc.OpenBlas]) -> bool:
    """Say whether the threads of every pool are asleep. They wait on locks in their library's own data."""
    if not (copies := [blas for blas in copies if blas.pool_size != 0]):
        return True
    pythons = {thread.native_id for thread in threading.enumerate()}
    others = [thread for thread in proc.threads(os.getpid()) if thread.id not in pythons]
    homes = [libc.library_at(thread.futex) for thread in others if thread.futex]
    return all(thread.state == "S" for thread in others) or all(
        homes.count(blas.base) == blas.pool_size for blas in copies
    )


def _running(threads: list[int]) -> list[int]:
    """Return those of the threads that are running, or are in a page fault, which shows as D."""
    return [thread for thread in threads if libc.thread_state(thread) in ("R", "D")]


def _opencv() -> Measures:
    """Stop OpenCV's pool for a fork, or else return the measure that keeps the worker off it.

    `setNumThreads(1)` joins the pool's threads; the usual advice, 0, only stops using them.
    """
    cv2: Any = sys.modules.get("cv2")
    if not hasattr(cv2, "setNumThreads"):
        return Measures()
    # In a fork the pool may have lost its threads already. And it is freed without the lock that a thread
    # handing out work would need to hold.
    if kernel.may_be_a_fork() or _busy_threads():
        return Measures(in_worker=functools.partial(_keep_opencv_off_its_pool, cv2))
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    return Measures(in_trainer=functools.partial(cv2.setNumThreads, threads))


def _keep_opencv_off_its_pool(cv2: Any) -> None:
    """Make OpenCV use no pool in this worker, for good.

    Resizing a pool whose threads are gone is what crashes.
    """
    cv2.setNumThreads(0)
    cv2.setNumThreads = lambda nthreads: None


def _tokenizers() -> Measures:
    """Return the measure that turns off the parallelism of tokenizers in a worker.

    The library guards itself after a fork only if this variable is not set.
    """
    if "tokenizers" not in sys.modules:
        return Measures()
    return Measures(in_worker=functools.partial(os.environ.__setitem__, "TOKENIZERS_PARALLELISM", "false"))


HAZARDS: dict[str, Callable[[], Measures]] = {
    "GNU OpenMP": _gnu_openmp,
    "OpenBLAS": _openblas,
    "OpenCV": _opencv,
    "tokenizers": _tokenizers,
}
"""The precaution for each library, which is called just before a fork."""


@contextlib.contextmanager
def made_safe() -> Iterator[list[Undo]]:
    """Take every library's precaution around a fork, and yield what the child must call."""
    for_worker = []
    with contextlib.ExitStack() as after_fork:
        for prepare in HAZARDS.values():
            with suppress_faults():  # a precaution that fails leaves things as torch has them
                in_trainer, in_worker = prepare()
                if in_trainer:
                    after_fork.callback(in_trainer)
                if in_worker:
                    for_worker.append(in_worker)
        yield for_worker
