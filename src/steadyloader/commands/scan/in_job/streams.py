"""What a scan finds out about a stream as a whole: its workers' shares, and what its handlers meet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from .repeats import Marks, Repeats
from .webdataset_errors import Met


class StreamChecks:
    """The items of one pass over a stream."""

    def __init__(self) -> None:
        self.positions: Counter[int] = Counter()
        """How many items each worker has given."""
        self._whole, self._texts = Repeats(), Repeats()
        self.swallowed: list[Met] = []

    def add(self, worker: int, count: int, marks: Sequence[Marks]) -> None:
        self.positions[worker] += count
        self._whole.add(worker, (whole for whole, _ in marks))
        self._texts.add(worker, (texts for _, texts in marks))

    def warnings(self, workers: int, has_ended: bool) -> list[dict[str, Any]]:
        """`workers` is the loader's own number, or 0 if the scan has used another."""
        found = []
        if workers and (summary := self._repeats()):
            advice = (
                "Give each worker its own share, by get_worker_info(). If the workers shuffle before they "
                "divide the items, they must all shuffle alike."
            )
            found.append({"cause": "unsharded-stream", "summary": summary, "advice": advice})
        idle = [worker for worker in range(workers) if not self.positions[worker]]
        if has_ended and 0 < len(idle) < workers:
            summary = f"{len(idle)} of the {workers} workers get no item"
            found.append({"cause": "empty-share", "summary": summary})
        if self.swallowed:
            kinds = ", ".join(sorted({met.error.type_name for met in self.swallowed}))
            summary = f"The pipeline's handler passes over {len(self.swallowed):,} errors ({kinds})"
            if endings := sum(met.ends_the_stream for met in self.swallowed):
                summary += f". At {endings:,} of them it drops the rest of that worker's stream"
            advice = (
                "Training goes without those records or shards. To list them all, scan without the handler."
            )
            found.append({"cause": "bad-sample", "summary": summary, "advice": advice})
        return found

    def _repeats(self) -> str | None:
        if share := self._whole.share_repeated():
            return f"{share:.0%} of the items are repeats of one that another worker gives in the same epoch"
        if share := self._texts.share_repeated():
            return f"{share:.0%} of the items may be repeats: another worker gives one with the same texts"
        return None
