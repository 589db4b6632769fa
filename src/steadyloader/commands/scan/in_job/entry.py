"""In the job: scan the loaders that exist, and keep the command informed."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Hashable
from typing import Any

from ....dataset.samplers import shuffles
from ....engine.reporting.loader_names import answers_to
from ....system import libc
from ....system.platforms import IS_LINUX, signals
from ...inject.loaders import existing, is_before_training, rank_and_world
from ...inject.peers import AT_WORK, wait_for_peers
from ...mailbox import Mailbox
from ...output import say_job_runs_on
from .plan import plan_for
from .scanner import Scanner
from .sharing import share_of

_SECONDS_BETWEEN_NEWS = 0.2
_STOP_SIGNALS = signals("SIGINT", "SIGTERM", "SIGHUP")


class Scan:
    """The part of `scan` that runs in one process of the job."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._request = mailbox, mailbox.request
        self._scanners: dict[Hashable, Scanner] = {}
        self._next_news = self._next_save = 0.0

    def on_loader(self, iterated: Any) -> bool:
        """Scan the loaders that exist by now, and return whether the scan is over."""
        selector = self._request["loader"]
        loaders = [loader for loader in existing(iterated) if not selector or answers_to(loader, selector)]
        if not loaders:
            say_job_runs_on()
            return False
        is_early = not selector and is_before_training()
        for number in _STOP_SIGNALS:  # the script's own handling might save a checkpoint
            if threading.current_thread() is threading.main_thread():
                signal.signal(number, _interrupt)
            elif IS_LINUX:
                libc.default_on(number)
        stage = "failed"
        try:
            for scanner in self._new_scanners(loaders, iterated):
                self._save(AT_WORK)
                scanner.run(self._on_progress)
            stage = "waiting" if is_early else "done"
        except KeyboardInterrupt:
            stage = "interrupted"
        finally:
            self._save(stage)
        if stage != "waiting" and not wait_for_peers(self._mailbox, stage == "done") and stage == "done":
            self._save("alone")
        return stage != "waiting"

    def _new_scanners(self, loaders: list[Any], iterated: Any) -> list[Scanner]:
        """Return a scanner for each loader that has had none.

        Of loaders that ask the same of the same samples, as a framework's copies do, one is enough.
        """

        def preference(loader: Any) -> tuple[bool, ...]:
            return share_of(loader).parts > 1, shuffles(loader._index_sampler), loader is iterated

        new: dict[Hashable, Scanner] = {}
        for loader in sorted(loaders, key=preference):
            plan = plan_for(loader, share_of(loader))
            demands = loader.batch_size == 1, loader.num_workers > 0, id(loader.collate_fn)
            if (work := (id(loader.dataset), plan.scope, demands)) not in self._scanners:
                new[work] = Scanner(loader, plan, self._request["workers"], self._request["max_samples"])
        self._scanners |= new
        return sorted(new.values(), key=lambda scanner: scanner.number)

    def _on_progress(self) -> None:
        if (now := time.monotonic()) < self._next_news:
            return
        self._next_news = now + _SECONDS_BETWEEN_NEWS
        self._tell_progress(AT_WORK)
        if now >= self._next_save:  # in case of a kill
            self._save(AT_WORK)
            self._next_save = now + max(1, 100 * (time.monotonic() - now))

    def _tell_progress(self, stage: str) -> None:
        scanners = self._scanners.values()
        totals = [s.plan.total and math.ceil(s.plan.total / s.plan.share.parts) for s in scanners]
        self._mailbox.write(
            "progress",
            stage=stage,
            read=sum(scanner.read for scanner in scanners),
            total=None if None in totals else sum(filter(None, totals)),
            bad=sum(len(scanner.bad) for scanner in scanners),
        )

    def _save(self, stage: str) -> None:
        states = [scanner.state() for scanner in self._scanners.values()]
        self._mailbox.write("scan", stage=stage, rank=rank_and_world()[0], loaders=states)
        self._tell_progress(stage)


def _interrupt(number: int, frame: object) -> None:
    for other in _STOP_SIGNALS:  # torchrun repeats the terminal's
        signal.signal(other, signal.SIG_IGN)
    raise KeyboardInterrupt
