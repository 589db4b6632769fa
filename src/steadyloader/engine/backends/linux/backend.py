"""The backend for Linux, whose workers are polled, and whose later workers come from a template."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from ....forensics import launcher_link
from ....forensics.evidence import Death
from ....forensics.stalls import WaitHistory
from ....forensics.status_page import BLOCKED, STATE
from ....options import Options
from ...core.interruption import InterruptionGuard
from ...core.messages import Died
from ...protocol import StartPlan, WorkerConfig
from ...state.snapshots import WorkerState
from ..processes.backend import ProcessBackend
from ..processes.pool import TICK
from .monitor import WorkerMonitor
from .pool import LinuxPool, Poller
from .probe import Probes


class LinuxBackend(ProcessBackend):
    """One iterator's worker processes on Linux."""

    pool: LinuxPool

    def __init__(self, config: WorkerConfig, context: Any, options: Options, waits: WaitHistory) -> None:
        """Prepare to start workers through multiprocessing's `context`."""
        super().__init__(LinuxPool(config, context, options, waits), waits)
        self._options = options
        self.seconds_waited = self.seconds_starting = 0.0
        """The time spent waiting for workers and starting them. Whoever measures them may reset both."""
        self._avoids_template: dict[int, bool] = {}
        """The ids whose worker has deadlocked in a fork of the template; True until another is started."""

    def start(self, worker: int, state: WorkerState, plan: StartPlan | None) -> None:
        began = time.monotonic()
        avoids_template = self._avoids_template.get(worker, False)
        if avoids_template:
            self._avoids_template[worker] = False
        self.pool.start(worker, state, plan or StartPlan(), avoids_template)
        self.seconds_starting += time.monotonic() - began

    def finish_starting(self) -> None:
        self.pool.template.make()

    def probes(self) -> Probes:
        return Probes(self.pool, self._options)

    def _with_news(self, may_wait: bool, guard: InterruptionGuard) -> Iterable[WorkerMonitor]:
        poller = self.pool.poller()
        if may_wait:
            readable = self._wait(poller, guard)
        else:
            readable = guard.pause_for(poller.poll, 0)
        if poller is not self.pool.poller():  # a signal handler has shut the workers down
            return ()
        return poller.with_news(readable)

    def _wait(self, poller: Poller, guard: InterruptionGuard) -> list[tuple[int, int]]:
        cells, began = self.pool.page.cells, time.monotonic()
        state, cells[STATE] = cells[STATE], BLOCKED
        readable = guard.pause_for(poller.poll, TICK)
        cells[STATE] = state
        self.seconds_waited += time.monotonic() - began
        return readable

    def _note_recovery(self, worker: Any) -> None:
        super()._note_recovery(worker)
        was_deadlocked = self._avoids_template.pop(worker.worker_id, None) is not None
        if was_deadlocked and worker.is_late:  # so the template was forked while a lock was held
            self.pool.template.give_up()

    def _died(self, worker: Any, death: Death) -> Died:
        worker_id = worker.worker_id
        launcher_link.tell(worker_died=True)
        # A template can inherit a held lock, as any fork can. So the next worker comes from the trainer.
        is_on_a_lock = worker.is_from_template and bool(death.facts.get("on_a_lock"))
        is_excused = is_on_a_lock and worker_id not in self._avoids_template
        if is_excused:
            self._avoids_template[worker_id] = True
        return Died(worker_id, death, is_excused)

    def shut_down(self, hurry: bool) -> None:
        try:
            self.pool.template.prepare_to_close()
            self.pool.shut_down(hurry)
        finally:
            self.pool.template.close()
