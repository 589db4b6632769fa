"""The processes that serve one iterator on Linux, and the wait for any of them."""

from __future__ import annotations

import select
import threading
from collections.abc import Iterable
from typing import Any

from ....forensics.stalls import WaitHistory
from ....forksafety.thread_pools import poll_idly
from ....options import Options
from ...protocol import StartPlan, WorkerArgs, WorkerConfig
from ...state.snapshots import WorkerState
from ..processes.pool import Pool
from .monitor import WorkerMonitor
from .pinning import PinThread
from .process import WorkerProcess
from .template import Template


class LinuxPool(Pool[WorkerMonitor]):
    """A pool whose later workers come from a template, and whose descriptors are polled."""

    def __init__(self, config: WorkerConfig, context: Any, options: Options, history: WaitHistory) -> None:
        super().__init__()
        self._config, self._options, self._history = config, options, history
        self.template = Template(context, config)
        self._pin_thread: PinThread | None = None
        self._poller: Poller | None = None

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
        monitor = WorkerMonitor(worker, self._options, self._history)
        self._serve_with(monitor)
        if self._pin_thread:
            monitor.replies = self._pin_thread.take_over(worker)

    def start_pinning(self, device_type: str | None) -> None:
        if self._pin_thread:
            return
        self._pin_thread, self._poller = PinThread(device_type), None
        for monitor in self.serving.values():
            monitor.replies = self._pin_thread.take_over(monitor.worker)

    @property
    def pinning_thread(self) -> threading.Thread | None:
        return self._pin_thread.thread if self._pin_thread else None

    def discard(self, worker_id: int) -> None:
        self._poller = None
        super().discard(worker_id)

    def dismiss(self, worker_id: int) -> None:
        self._poller = None
        super().dismiss(worker_id)

    def poller(self) -> Poller:
        if self._poller is None:
            self._poller = Poller(self.serving.values())
        return self._poller

    def shut_down(self, hurry: bool) -> None:
        self._poller = None
        try:
            super().shut_down(hurry)
        finally:
            if self._pin_thread:
                self._pin_thread.stop()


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
