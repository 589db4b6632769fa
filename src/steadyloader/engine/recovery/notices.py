"""In the trainer: compare what the workers notice, and decide what it calls for."""

from __future__ import annotations

from collections import Counter

from ...diagnosis import advisories
from ..protocol import GeneratorUsed, MemoryLimitExceeded, SwallowedInLibrary, WorkerConfig
from .reporter import Reporter

_FRESH_WORKERS_OVER_THE_LIMIT = 3


class Notices:
    """What one iterator's workers have told of their generators and their memory."""

    def __init__(self, config: WorkerConfig, reporter: Reporter) -> None:
        self._config, self._reporter = config, reporter
        self._uses: dict[str, dict[int, GeneratorUsed]] = {}
        self._over_at_once: Counter[int] = Counter()

    def generators_used(self, worker: int, uses: list[GeneratorUsed]) -> None:
        duplicated = []
        for use in uses:
            others = self._uses.setdefault(use.path, {})
            others[worker] = use
            if any(use.repeats(other) for number, other in others.items() if number != worker):
                duplicated.append(use.path)
        if duplicated:
            is_stream = not self._config.spec.loads_by_index
            self._reporter.warn_once(advisories.duplicate_generators(duplicated, is_stream))

    def error_swallowed(self, notice: SwallowedInLibrary) -> None:
        self._reporter.warn_once(advisories.clean_start_differs(*notice))

    def is_limit_too_low(self, worker: int, notice: MemoryLimitExceeded) -> bool:
        """Whether replacing the worker is no use."""
        # One large sample can take a fresh worker over the limit; only a run of them shows that any would.
        self._over_at_once[worker] = self._over_at_once[worker] + 1 if notice.batches <= 1 else 0
        return not notice.batches or self._over_at_once[worker] >= _FRESH_WORKERS_OVER_THE_LIMIT
