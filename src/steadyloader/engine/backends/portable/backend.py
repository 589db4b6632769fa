"""The backend whose workers are watched with what every system has."""

from __future__ import annotations

from typing import Any

from ....forensics.stalls import WaitHistory
from ....options import Options
from ...core.interruption import InterruptionGuard
from ...protocol import StartPlan, WorkerConfig
from ...state.snapshots import WorkerState
from ..processes.backend import ProcessBackend
from ..processes.pool import TICK
from .monitor import PortableMonitor
from .pool import PortablePool
from .probe import Probes


class PortableBackend(ProcessBackend):
    """One iterator's worker processes on a system other than Linux."""

    pool: PortablePool

    def __init__(self, config: WorkerConfig, context: Any, options: Options, waits: WaitHistory) -> None:
        """Prepare to start workers through multiprocessing's `context`."""
        super().__init__(PortablePool(config, context, options, waits), waits)
        self._options = options

    def start(self, worker: int, state: WorkerState, plan: StartPlan | None) -> None:
        self.pool.start(worker, state, plan or StartPlan())

    def finish_starting(self) -> None:
        self.pool.finish_starting()

    def probes(self) -> Probes:
        return Probes(self.pool, self._options)

    def _with_news(self, may_wait: bool, guard: InterruptionGuard) -> list[PortableMonitor]:
        monitors = self._those_with_news()
        if may_wait and not monitors:
            guard.pause_for(self.pool.mail.wait, TICK)
            return self._those_with_news()
        return monitors

    def _those_with_news(self) -> list[PortableMonitor]:
        return [monitor for monitor in self.pool.serving.values() if monitor.replies.has_news]

    def shut_down(self, hurry: bool) -> None:
        try:
            super().shut_down(hurry)
        finally:
            self.pool.forget_first_workers()
