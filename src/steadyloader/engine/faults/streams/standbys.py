"""The trainer's handles on the sleeping copies that a stream's workers make of themselves."""

from __future__ import annotations

from typing import Any

from ....options import Options
from ....report.console import warn
from ....report.redaction import printable
from ...protocol import CannotBeCopied
from ...reporting.loader_record import LoaderRecord


class Standbys:
    """The standbys of one iterator's workers, and what prevents them if there can be none."""

    def __init__(self, options: Options, loader_record: LoaderRecord) -> None:
        self._are_wanted, self._loader_record = options.stream_standby, loader_record
        self._handles: dict[int, list[Any]] = {}
        """By worker, oldest first."""
        self.obstacle: CannotBeCopied | None = None

    def oldest(self, worker: int) -> Any:
        """Return the standby to go on from, or None."""
        handles = self._handles.get(worker)
        return handles[0] if handles else None

    def after_a_batch(self, worker: int, new: Any) -> None:
        """Keep a `new` one, if any. The older one goes once a batch has followed it, to check it against."""
        if new is None and worker not in self._handles:
            return
        handles = self._handles.setdefault(worker, [])
        while len(handles) > 1:
            handles.pop(0).close()
        if new is not None:
            handles.append(new)

    def note_obstacle(self, obstacle: CannotBeCopied) -> None:
        self.obstacle = obstacle
        if self._are_wanted and self._loader_record.is_first_warning("standby"):
            remedy = f". It can with {obstacle.remedy}" if obstacle.remedy else ""
            warn(printable(f"stream_standby can make no standby while {obstacle.reason}{remedy}"))

    def drop_oldest(self, worker: int) -> None:
        if handles := self._handles.get(worker):
            handles.pop(0).close()

    def release(self, worker: int) -> None:
        for handle in self._handles.pop(worker, ()):
            handle.close()

    def release_all(self) -> None:
        for worker in list(self._handles):
            self.release(worker)
