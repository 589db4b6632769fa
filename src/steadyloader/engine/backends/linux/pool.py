"""The processes that serve one iterator, and the wait for any of them."""

from __future__ import annotations

import select
import time
import weakref
from collections.abc import Iterable
from typing import Any

from ....forensics.evidence import Death, ExitReason, Stage
from ....forensics.stalls import WaitHistory
from ....forensics.status_page import StatusPage
from ....forksafety.thread_pools import poll_idly
from ....options import Options
from ....system import proc
from ...protocol import StartPlan, WorkerArgs, WorkerConfig
from ...state.snapshots import WorkerState
from .monitor import WorkerMonitor
from .pinning import PinThread
from .process import EXIT_SECONDS, WorkerProcess, shut_down
from .template import Template

TICK = 0.1
"""Seconds between looks at the workers. A closed channel misses a death when a grandchild holds it."""

_SECONDS_TO_GO_IDLE = 5

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Pool:
    """The worker processes of one iterator: those that serve, and those that are on their way out."""

    def __init__(self, config: WorkerConfig, context: Any, options: Options, history: WaitHistory) -> None:
        self._config = config
        self._options = options
        self._history = history
        self.template = Template(context, config)
        self.serving: dict[int, WorkerMonitor] = {}
        self._processes: dict[int, Any] = {}
        self.pin_thread: PinThread | None = None
        self._leaving: list[tuple[WorkerProcess, float]] = []
        """The dismissed workers, oldest first, each with the time of its dismissal."""
        self._poller: Poller | None = None
        self._next_check = 0.0
        _pools.add(self)

    @property
    def processes(self) -> list[Any]:
        """Return the latest process of each worker id, also if it has exited."""
        return [process for _, process in sorted(self._processes.items())]

    def show_in(self, page: StatusPage) -> None:
        """Show the workers in an epoch's page. This must come before any is started."""
        self.page = page
        for worker_id, monitor in self.serving.items():
            page.show_worker(worker_id, monitor.worker.pid)

    def start(self, worker_id: int, state: WorkerState, plan: StartPlan, avoids_template: bool) -> None:
        """Start a worker from the plan's standby, or else from the template, or else from the trainer."""
        is_replacement = worker_id in self._processes
        args = WorkerArgs(self._config, worker_id, state, is_replacement, plan.may_load_twice)
        if plan.standby:
            worker = WorkerProcess(plan.standby, args)
        elif avoids_template:
            worker = self.template.start_from_trainer(args)
        else:
            worker = self.template.start(args)
        self._poller = None
        monitor = self.serving[worker_id] = WorkerMonitor(worker, self._options, self._history)
        self._processes[worker_id] = worker.process
        self.page.show_worker(worker_id, worker.pid)
        if self.pin_thread:
            monitor.replies = self.pin_thread.take_over(worker)

    def start_pinning(self, pin_thread: PinThread) -> None:
        self.pin_thread, self._poller = pin_thread, None
        for monitor in self.serving.values():
            monitor.replies = pin_thread.take_over(monitor.worker)

    def discard(self, worker_id: int) -> None:
        """Kill a worker if it is alive, and free all that belongs to it."""
        self._poller = None
        self.serving[worker_id].replies.close()
        self.serving[worker_id].worker.discard()
        del self.serving[worker_id]
        self.page.show_worker(worker_id, 0)

    def dismiss(self, worker_id: int) -> None:
        """Let a worker go without waiting for it."""
        self._poller = None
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

    def poller(self) -> Poller:
        if self._poller is None:
            self._poller = Poller(self.serving.values())
        return self._poller

    @property
    def a_check_is_due(self) -> bool:
        return time.monotonic() >= self._next_check

    def due_for_a_check(self) -> list[WorkerMonitor]:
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
        self._poller = None
        monitors = list(self.serving.values())
        try:
            for monitor in monitors:
                monitor.replies.close()
                self.page.show_worker(monitor.worker.worker_id, 0)
            leaving = [worker for worker, _ in self._leaving]
            shut_down(leaving + [monitor.worker for monitor in monitors], hurry)
        finally:
            if self.pin_thread:
                self.pin_thread.stop()
        self._leaving.clear()
        self.serving.clear()


def _is_loading(worker: WorkerProcess) -> bool:
    if worker.progress.is_between_batches or worker.progress.position.stage is Stage.WAITING:
        return False
    worker.crash_log.read()
    return not (worker.crash_log.shows_a_crash or worker.has_exited())


def unnoticed_death() -> Death | None:
    """Return the death of a worker in mid-batch that its iterator, being outside `next()`, has not seen."""
    for pool in list(_pools):
        for worker in [monitor.worker for monitor in list(pool.serving.values())]:
            is_parked = any(thread.is_parked for thread in proc.threads(worker.pid))
            if (is_parked or not proc.is_alive(worker.pid)) and not worker.progress.is_between_batches:
                return Death(worker.worker_id, worker.pid, ExitReason.EXITED, worker.progress.position)
    return None


class Poller:
    """A wait on the replies and crash logs of many workers at once."""

    def __init__(self, monitors: Iterable[WorkerMonitor]) -> None:
        self._poll = select.poll()
        self._channels = {monitor.replies.fileno(): monitor for monitor in monitors}
        self._crash_pipes = {
            monitor.worker.crash_log.fileno(): monitor for monitor in self._channels.values()
        }
        for fd in (*self._channels, *self._crash_pipes):
            self._poll.register(fd, select.POLLIN)

    def poll(self, seconds: float) -> list[tuple[int, int]]:
        """Wait for readable descriptors. It changes nothing, so it is safe to interrupt."""
        return poll_idly(self._poll, seconds)

    def with_news(self, events: list[tuple[int, int]]) -> list[WorkerMonitor]:
        """Return the workers that those descriptors belong to, after reading their crash logs."""
        monitors = []
        for fd, _ in events:
            if monitor := self._crash_pipes.get(fd):
                if not monitor.worker.crash_log.read():
                    self._poll.unregister(fd)
            else:
                monitor = self._channels[fd]
            if monitor not in monitors:
                monitors.append(monitor)
        return monitors
