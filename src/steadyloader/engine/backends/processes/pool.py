"""The processes that serve one iterator, as far as that is the same on every system."""

from __future__ import annotations

import abc
import threading
import time
import weakref
from typing import Any, Generic, TypeVar

from ....forensics.evidence import Death, ExitReason, Stage
from ....forensics.status_page import StatusPage
from ....system import proc
from .monitor import Monitor
from .worker import EXIT_SECONDS, WorkerHandle, shut_down

TICK = 0.1
"""Seconds between looks at the workers. A closed channel misses a death when a grandchild holds it."""

_SECONDS_TO_GO_IDLE = 5

_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()
_Monitor = TypeVar("_Monitor", bound=Monitor)


class Pool(abc.ABC, Generic[_Monitor]):
    """The worker processes of one iterator: those that serve, and those that are on their way out."""

    def __init__(self) -> None:
        self.serving: dict[int, _Monitor] = {}
        self._processes: dict[int, Any] = {}
        self._leaving: list[tuple[WorkerHandle, float]] = []
        """The dismissed workers, oldest first, each with the time of its dismissal."""
        self._next_check = 0.0
        _pools.add(self)

    @abc.abstractmethod
    def start_pinning(self, device_type: str | None) -> None:
        """Have batches pinned on another thread from now on. It may be called again."""

    @property
    @abc.abstractmethod
    def pinning_thread(self) -> threading.Thread | None: ...

    @property
    def processes(self) -> list[Any]:
        """Return the latest process of each worker id, also if it has exited."""
        return [process for _, process in sorted(self._processes.items())]

    def show_in(self, page: StatusPage) -> None:
        """Show the workers in an epoch's page. This must come before any is started."""
        self.page = page
        for worker_id, monitor in self.serving.items():
            page.show_worker(worker_id, monitor.worker.pid)

    def _serve_with(self, monitor: _Monitor) -> None:
        worker = monitor.worker
        self.serving[worker.worker_id] = monitor
        self._processes[worker.worker_id] = worker.process
        self.page.show_worker(worker.worker_id, worker.pid)

    def discard(self, worker_id: int) -> None:
        """Kill a worker if it is alive, and free all that belongs to it."""
        self.serving[worker_id].replies.close()
        self.serving[worker_id].worker.discard()
        del self.serving[worker_id]
        self.page.show_worker(worker_id, 0)

    def dismiss(self, worker_id: int) -> None:
        """Let a worker go without waiting for it."""
        self.serving[worker_id].replies.close()
        worker = self.serving[worker_id].worker
        self._leaving.append((worker, time.monotonic()))
        del self.serving[worker_id]
        self.page.show_worker(worker_id, 0)
        worker.dismiss()
        worker.leases.close()

    def pids(self) -> list[int]:
        return [monitor.worker.pid for monitor in self.serving.values()]

    def wait_until_idle(self) -> bool:
        """Wait until no worker is loading. Return False if one still is, after a while."""
        deadline = time.monotonic() + _SECONDS_TO_GO_IDLE
        marks = None
        workers = [monitor.worker for monitor in self.serving.values()]
        while time.monotonic() < deadline:
            earlier, marks = marks, [worker.progress.mark for worker in workers]
            if marks == earlier and not any(map(_is_loading, workers)):
                return True
            time.sleep(0.01)
        return False

    @property
    def a_check_is_due(self) -> bool:
        return time.monotonic() >= self._next_check

    def due_for_a_check(self) -> list[_Monitor]:
        """Return the serving workers if a look at them is due, and then also reap the dismissed ones."""
        if not self.a_check_is_due:
            return []
        self._next_check = time.monotonic() + TICK
        self._reap_leavers()
        return list(self.serving.values())

    def _reap_leavers(self) -> None:
        """Free the dismissed workers that have left, or have outstayed a later one of the same id.

        As in torch, one whose threads still work has until the epoch ends. But they must not pile up.
        """
        latest = {worker.worker_id: worker for worker, _ in self._leaving}
        for worker, since in list(self._leaving):
            worker.crash_log.read()
            has_outstayed = latest[worker.worker_id] is not worker and time.monotonic() > since + EXIT_SECONDS
            if worker.has_exited() or worker.crash_log.shows_a_crash or has_outstayed:
                worker.discard()
                self._leaving.remove((worker, since))

    def shut_down(self, hurry: bool) -> None:
        monitors = list(self.serving.values())
        for monitor in monitors:
            monitor.replies.close()
            self.page.show_worker(monitor.worker.worker_id, 0)
        leaving = [worker for worker, _ in self._leaving]
        shut_down(leaving + [monitor.worker for monitor in monitors], hurry)
        self._leaving.clear()
        self.serving.clear()


def _is_loading(worker: WorkerHandle) -> bool:
    """Say whether a worker is in a batch, or needs only a processor to begin its next."""
    if worker.progress.is_between_batches or worker.progress.position.stage is Stage.WAITING:
        activity = proc.activity(worker.pid)
        return bool(activity and activity.is_runnable)
    worker.crash_log.read()
    return not (worker.crash_log.shows_a_crash or worker.has_exited())


def unnoticed_death() -> Death | None:
    """Return the death of a worker in mid-batch that its iterator, being outside `next()`, has not seen."""
    for pool in list(_pools):
        for worker in [monitor.worker for monitor in list(pool.serving.values())]:
            if worker.seems_dead() and not worker.progress.is_between_batches:
                return Death(worker.worker_id, worker.pid, ExitReason.EXITED, worker.progress.position)
    return None
