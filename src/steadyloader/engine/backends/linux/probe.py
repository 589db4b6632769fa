"""Throwaway worker processes, for experiments."""

from __future__ import annotations

from typing import Any

from ....forensics.stalls import WaitHistory
from ....options import Options
from ....spawning.clean_start import CleanContext
from ....spawning.worker_pickling import dumps_for_probe
from ...protocol import (
    Reply,
    WorkerArgs,
)
from ..processes import probe
from ..processes.pool import TICK
from .monitor import WorkerMonitor
from .pool import LinuxPool, Poller
from .process import WorkerProcess
from .template import start_worker


class Probes:
    """The source of one iterator's throwaway workers, which is that of its later workers too."""

    def __init__(self, pool: LinuxPool, options: Options) -> None:
        self._pool, self._options = pool, options
        self.start_method = pool.template.get_start_method()

    def start(self, args: WorkerArgs, is_clean: bool) -> Probe:
        origin = CleanContext(dumps_for_probe) if is_clean else self._pool.template
        return Probe(origin, args, self._options)

    def wait_until_idle(self) -> bool:
        return self._pool.wait_until_idle()


class Probe(probe.Probe):
    """A throwaway worker whose batches are never unpacked."""

    worker: WorkerProcess

    def __init__(self, origin: Any, args: WorkerArgs, options: Options) -> None:
        monitor = WorkerMonitor(start_worker(origin, args), options, WaitHistory())
        super().__init__(monitor)
        self._poller = Poller([monitor])

    def _wait_for_news(self) -> None:
        self.worker.channel.flush()
        self._poller.with_news(self._poller.poll(TICK))

    def _next_reply(self) -> Reply | None:
        return self.worker.next_reply()
