"""Throwaway worker processes, for experiments."""

from __future__ import annotations

from ....forensics.evidence import Death
from ....forensics.stalls import WaitHistory
from ....options import Options
from ...core.backend import Attention
from ...protocol import Reply, WorkerArgs
from ..processes import probe
from ..processes.pool import TICK
from .monitor import PortableMonitor
from .pool import PortablePool
from .replies import Mail


class Probes:
    """The source of one iterator's throwaway workers, which is that of its later workers too."""

    def __init__(self, pool: PortablePool, options: Options) -> None:
        self._pool, self._options = pool, options
        self.start_method = pool.start_method

    def start(self, args: WorkerArgs, is_clean: bool) -> Probe:
        """Start one. Each is a clean interpreter, since no worker here is a fork."""
        mail = Mail()
        return Probe(PortableMonitor(self._pool.new_worker(args, mail), self._options, WaitHistory()), mail)

    def wait_until_idle(self) -> bool:
        return self._pool.wait_until_idle()


class Probe(probe.Probe):
    """A throwaway worker whose replies come through a thread."""

    _monitor: PortableMonitor

    def __init__(self, monitor: PortableMonitor, mail: Mail) -> None:
        super().__init__(monitor)
        self._mail = mail

    def _wait_for_news(self) -> None:
        if not self._monitor.replies.has_news:
            self._mail.wait(TICK)

    def _next_reply(self) -> Reply | None:
        arrival = self._monitor.replies.next()
        return arrival.reply if arrival else None

    def _death(self) -> Death | None:
        death = self._monitor.check(Attention.SUSPECT)
        return death if self._monitor.replies.have_ended else None
