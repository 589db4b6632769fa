"""The processes that serve one iterator on any system, and where later ones come from.

The training loop may change the dataset, and torch's workers never see that. So every later worker gets the
first worker's pickle. If that was good for only one process, the worker is *late*, and has to show that it
loads the same.
"""

from __future__ import annotations

import threading
from typing import Any

from ....forensics.stalls import WaitHistory
from ....options import Options
from ....spawning.worker_pickling import Pickle, pickler_of
from ...protocol import StartPlan, WorkerArgs, WorkerConfig
from ...state.snapshots import WorkerState
from ..processes.pool import Pool
from ..processes.replies import Pinner
from .monitor import PortableMonitor
from .process import PortableWorker
from .replies import Mail


class PortablePool(Pool[PortableMonitor]):
    """A pool whose workers are all the trainer's own children."""

    def __init__(self, config: WorkerConfig, context: Any, options: Options, history: WaitHistory) -> None:
        super().__init__()
        self._config, self._context, self._options, self._history = config, context, options, history
        self.start_method = str(context.get_start_method())
        self.mail = Mail()
        self._first_pickle: Pickle | None = None
        self._has_first_workers = False

    def start(self, worker_id: int, state: WorkerState, plan: StartPlan) -> None:
        args = WorkerArgs(self._config, worker_id, state, worker_id in self._processes, plan.may_load_twice)
        self._serve_with(PortableMonitor(self.new_worker(args, self.mail), self._options, self._history))

    def new_worker(self, args: WorkerArgs, mail: Mail) -> PortableWorker:
        first = self._first_pickle
        if self._has_first_workers and first and first.can_be_used_again:
            return PortableWorker(self._context, args, first, mail)
        pickle = Pickle(args.config.users_objects, pickler_of(self._context))
        worker = PortableWorker(self._context, args, pickle, mail)
        worker.is_late = self._has_first_workers
        self._first_pickle = first or pickle
        return worker

    def finish_starting(self) -> None:
        self._has_first_workers = self._has_first_workers or bool(self.serving)

    def forget_first_workers(self) -> None:
        """Let the workers that are started next count as the first."""
        self._first_pickle, self._has_first_workers = None, False

    def start_pinning(self, device_type: str | None) -> None:
        self.mail.pinner = self.mail.pinner or Pinner(device_type)

    @property
    def pinning_thread(self) -> threading.Thread | None:
        """Return one of the threads that pin batches. Each worker has its own."""
        threads = (monitor.replies.thread for monitor in self.serving.values())
        return next(threads, None) if self.mail.pinner else None
