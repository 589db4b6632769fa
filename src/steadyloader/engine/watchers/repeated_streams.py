"""Notice that every worker of an `IterableDataset` yields the same items, by their batches' fingerprints."""

from __future__ import annotations

from ...dataset.indices import size_of
from ...diagnosis import advisories
from ..protocol import Reply, WorkerConfig
from ..reporting.reporter import Reporter
from ..state.fingerprint import Fingerprint

_BATCHES_COMPARED = 8
_BETTER_EXPLANATIONS = {"unsharded-stream", "shared-handle", "duplicate-rng"}


class RepeatedStreams:
    """The first batches of each worker in one epoch. A stream that is constant shows nothing by them."""

    def __init__(self, config: WorkerConfig, reporter: Reporter) -> None:
        self._dataset, self._reporter = config.spec.dataset, reporter
        self._batches: list[list[Fingerprint]] = [[] for _ in range(config.num_workers)]
        self._items = [0] * config.num_workers
        self._ended: set[int] = set()
        self.is_open = config.num_workers > 1 and config.is_training

    def note(self, worker: int, reply: Reply, has_ended: bool) -> None:
        """Record a worker's reply, and compare the workers once each has given enough batches or ended."""
        own, step = self._batches[worker], reply.stream_step
        if step:
            self._items[worker] = step.items
            if step.is_exhausted:  # the request that found the end was counted too
                self._items[worker] -= 1
        if has_ended:
            self._ended.add(worker)
        elif step and not step.is_exhausted and len(own) < _BATCHES_COMPARED:  # a short batch differs anyway
            own.append(reply.fingerprint or ())
        else:
            return
        if all(len(some) == _BATCHES_COMPARED or n in self._ended for n, some in enumerate(self._batches)):
            self._compare()

    def _compare(self) -> None:
        """Warn if the workers' first batches are the same, or if each worker gave the whole dataset."""
        first, count = self._batches[0], len(self._batches)
        self.is_open = False
        if not (first and all(first)) or self._reporter.loader_record.has_warned_of(_BETTER_EXPLANATIONS):
            return
        if len(set(first)) > 1 and all(other == first for other in self._batches):
            self._reporter.warn_once(advisories.unsharded_stream(count, len(first)))
        elif set.intersection(*map(_varying_parts, self._batches)):
            # Such as the labels beside augmented images; but a counter beside random numbers looks the same.
            self.is_open = len(self._ended) < count
            length = self._items[0]
            if not self.is_open and self._items == [length] * count and length == size_of(self._dataset):
                self._reporter.warn_once(advisories.each_worker_gives_all(count, length))


def _varying_parts(batches: list[Fingerprint]) -> set[tuple[int, ...]]:
    """Return the run of hashes of each part of these batches that is not always the same."""
    return {hashes for hashes in zip(*batches, strict=False) if len(set(hashes)) > 1}
