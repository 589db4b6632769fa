"""Read another process's status pages, and its workers' progress pages. That process takes no part in it."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
from typing import Any, NamedTuple

from ..report.incident import stream_item
from ..system import proc
from . import progress
from . import status_page as layout
from .evidence import Stage
from .progress import Progress
from .recipe_ring import RecipeRing


class OtherVersion(Exception):
    """The process runs a steadyloader whose pages are laid out differently."""


class Epoch(NamedTuple):
    """One status page at one moment. Times are those of the monotonic clock."""

    place: int
    loader: dict[str, Any]
    workers: dict[int, int]
    """The pid, by worker id."""
    serial: int
    state: int
    since: float
    began: float
    ending: int
    number: int
    batches: int
    all_batches: int
    incidents: int
    thread: int
    waited: float
    first_wait: float
    last_wait: float
    is_forgotten: int

    @property
    def is_open(self) -> bool:
        return self.ending == layout.OPEN

    @property
    def is_waiting(self) -> bool:
        return self.state != layout.BUSY

    def seconds(self, now: float) -> tuple[float, float]:
        """Return the seconds that the epoch has taken, and how many of them were spent in the loader."""
        more = max(now - self.since, 0) if self.is_open else 0
        return self.since - self.began + more, self.waited + more * self.is_waiting


class Position(NamedTuple):
    """What a process that loads samples is doing."""

    stage: Stage
    since: float
    sample: dict[str, Any] | None
    batch_size: int


class Trainer:
    """The status file of one process. It stays readable when the process has ended."""

    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, 0, access=mmap.ACCESS_READ)
        version, self.pid, _ = layout.HEADER.unpack_from(self._memory)
        if version != layout.VERSION:
            raise OtherVersion(f"process {self.pid} runs another version of steadyloader")
        self._descriptions: dict[int, tuple[float, dict[str, Any]]] = {}

    @property
    def epochs_begun(self) -> int:
        return int(layout.HEADER.unpack_from(self._memory)[2])

    def epochs(self) -> list[Epoch]:
        """Return the epochs that the pages show, oldest first."""
        found = map(self.epoch_at, range(min(self.epochs_begun, layout.PAGES)))
        return sorted(filter(None, found), key=lambda epoch: epoch.serial)

    def _page(self, place: int) -> memoryview:
        return memoryview(self._memory)[layout.FIRST_PAGE_AT + place * layout.PAGE_SIZE :][: layout.PAGE_SIZE]

    def epoch_at(self, place: int) -> Epoch | None:
        page = self._page(place)
        cells = page[: layout.TEXT_AT].cast("d").tolist()
        if not (serial := cells[layout.SERIAL]):
            return None
        if self._descriptions.get(place, (0,))[0] != serial:
            try:
                text = page[layout.TEXT_AT :][: int(cells[layout.TEXT_LENGTH])].tobytes()
                self._descriptions[place] = serial, json.loads(text)
            except ValueError:  # the page is being used again
                return None
        pids = page[layout.PIDS_AT : layout.PROGRESS_AT].cast("i")[: int(cells[layout.WORKERS])]
        counters: list[Any] = [
            int(value) if cell not in _SECONDS else value
            for cell, value in enumerate(cells[: layout.TEXT_LENGTH])
        ]
        workers = {worker: pid for worker, pid in enumerate(pids) if pid}
        return Epoch(place, self._descriptions[place][1], workers, *counters)

    def has_forgotten(self, epoch: Epoch) -> bool:
        now = self.epoch_at(epoch.place)
        return now is None or now.serial != epoch.serial or bool(now.is_forgotten)

    @property
    def ring(self) -> RecipeRing:
        return RecipeRing(memoryview(self._memory)[layout.RING_AT :])

    def progress_of(self, epoch: Epoch) -> Progress:
        """Return the progress page of a loader that has no workers."""
        return Progress(self._page(epoch.place)[layout.PROGRESS_AT :])


_SECONDS = (layout.SINCE, layout.BEGAN, layout.WAITED, layout.FIRST_WAIT, layout.LAST_WAIT)


def trainer_at(pid: int) -> Trainer | None:
    """Return the status pages of that process, or None if it has none. Raises OtherVersion."""
    with contextlib.ExitStack() as stack:
        for fd in (fds := proc.open_memory_files(pid, layout.NAME)):
            stack.callback(os.close, fd)
        for fd in fds:
            # A fork that Python was not told of still has its parent's.
            if os.pread(fd, 8, 0).strip(b"\0") and (trainer := Trainer(fd)).pid == pid:
                return trainer
    return None


def progress_at(worker_pid: int) -> Progress | None:
    with contextlib.ExitStack() as stack:
        for fd in (fds := proc.open_memory_files(worker_pid, progress.NAME)):
            stack.callback(os.close, fd)
        return Progress(mmap.mmap(fds[0], 0, access=mmap.ACCESS_READ)) if len(fds) == 1 else None


def position_in(page: Progress, loader: dict[str, Any], worker: int | None) -> Position:
    for _ in range(3):
        mark, since, (stage, _, slot, _) = page.mark, page.cells[progress.SINCE], page.position
        sample = None
        if stage is Stage.SAMPLE:
            sample = stream_item(slot, worker) if loader["is_stream"] else page.sample_at(slot)
        if page.mark == mark:
            break
        sample = None
    return Position(stage, since / 1e9, sample, page.cells[progress.SAMPLES])
