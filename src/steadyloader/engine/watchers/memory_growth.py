"""Warn before the job runs out of memory, and say what is growing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...diagnosis.advisories import growth_under_autoscale, memory_growth
from ...forensics.growth import GrowthWatch
from ...options import Options
from ...report.console import carry_on
from ...system import memory
from ..fetch_spec import FetchSpec, can_recycle
from ..reporting.observer import BatchContext
from ..reporting.reporter import Reporter
from ..state import copied_tables

_WORKERS_EXAMINED = 4


class MemoryGrowth:
    """The watch on the memory of one loader's trainer and workers."""

    def __init__(
        self, spec: FetchSpec, options: Options, reporter: Reporter, has_scaled_up: Callable[[], bool] = bool
    ) -> None:
        """Watch one loader. `has_scaled_up` says whether autoscale uses more than the job asked for."""
        self._spec = spec
        self._options = options
        self._reporter = reporter
        self._has_scaled_up = has_scaled_up
        self._watch = reporter.loader_record.memory(GrowthWatch)

    def look(self, worker_pids: Sequence[int]) -> None:
        try:
            growth = self._watch.look(lambda: worker_pids)
        except Exception as error:
            carry_on("measuring memory", error)
            return
        if not growth:
            return
        may_help = can_recycle(self._spec.dataset) and not self._options.max_worker_memory
        finding = memory_growth(growth, may_help, self._copied_tables(worker_pids[:_WORKERS_EXAMINED]))
        if self._has_scaled_up():
            finding = growth_under_autoscale(finding)
        self._reporter.record(finding, BatchContext(None), "warned", "nothing yet")

    def _copied_tables(self, pids: Sequence[int]) -> list[tuple[str, int, bool]]:
        """Describe each of the dataset's tables whose pages those workers have copied."""
        if not self._reporter.forks:
            return []
        try:
            return [
                (table.path, table.bytes, table.is_a_list)
                for table in copied_tables.find(self._spec.roots)
                if any(memory.share_copied(pid, table.addresses) for pid in pids)
            ]
        except Exception as error:
            carry_on("looking for what workers copy", error)
            return []
