"""Sample the stacks of the processes that load, waiting ones included, with one py-spy for each.

Attaching to a process costs py-spy about 50 ms, and workers are alike. So only a few are followed at a time,
and where epochs are short, not those of every epoch.
"""

from __future__ import annotations

import bisect
import contextlib
import json
import os
import signal
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ...engine import sampling
from ...forensics import pyspy, stacks
from ...forensics.evidence import Frame
from ...system import proc
from .recording import TRAINER, LoaderRecording, Recording

Stack = tuple[Frame, ...]
"""The frames of a stack, innermost first, as far as the loader."""

SAMPLER = Frame("<frozen sampler>", 0, "the sampler")
"""The outermost frame of a stack in which the trainer draws an index."""

_DRAWING_INDICES = os.path.join(os.path.dirname(sampling.__file__), "")
_SAMPLES_A_SECOND = 25
_WORKERS_AT_ONCE, _AT_ONCE = 2, 16
"""The most workers of one loader, and the most processes of the job, that are sampled at once."""
_FIRST_ATTACHES, _SECONDS_AN_ATTACH = 6, 3.0
_SECONDS_TO_FINISH = 5


@dataclass
class _Spy:
    """One run of py-spy."""

    pid: int
    target: int
    record: LoaderRecording
    began: float
    file: str


class StackSampler:
    """The runs of py-spy for one job."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._spies: dict[int, _Spy] = {}
        """The py-spy for each process, by that process's pid."""
        self._running: list[_Spy] = []
        self._next_attach: dict[int, float] = {}
        self.problem: str | None = None

    def follow(self, recording: Recording) -> None:
        now = time.monotonic()
        self._running = [spy for spy in self._running if proc.is_alive(spy.pid)]
        for record in recording.loaders.values():
            for pid in record.busy_pids:
                own = sum(spy.record is record and spy.target != record.pid for spy in self._running)
                due = max(self._next_attach.get(id(record), 0), now - _FIRST_ATTACHES * _SECONDS_AN_ATTACH)
                if pid == record.pid:
                    is_wanted = (
                        not record.loader["num_workers"]
                        or record.receiving + record.drawing > 0.1 * (now - (recording.began or 0)) > 0.02
                    )
                else:
                    is_wanted = own < _WORKERS_AT_ONCE and due < now
                if is_wanted and pid not in self._spies and len(self._running) < _AT_ONCE:
                    self._next_attach[id(record)] = due + _SECONDS_AN_ATTACH
                    self._attach(pid, record)

    def _attach(self, target: int, record: LoaderRecording) -> None:
        file = os.path.join(self._folder, f"stacks-{target}")
        flags = ["--nonblocking", "--idle", "--full-filenames", "--format=chrometrace"]
        words = ["record", f"--pid={target}", f"--rate={_SAMPLES_A_SECOND}", f"--output={file}", *flags]
        streams = [
            (os.POSIX_SPAWN_OPEN, fd, f"{file}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            for fd in (1, 2)
        ]
        try:
            program, began = pyspy.program(), time.monotonic()
            # In a group of its own, so that Ctrl-C does not end it before the job.
            pid = os.posix_spawn(program, [program, *words], {}, file_actions=streams, setpgroup=0)
        except (pyspy.Unavailable, OSError) as error:
            self.problem = str(error)
        else:
            self._spies[target] = _Spy(pid, target, record, began, file)
            self._running.append(self._spies[target])

    def stop(self) -> None:
        """Stop the copies of py-spy that still run.

        Those that have ended may have been reaped, and their pids be another's.
        """
        running = [spy for spy in self._running if proc.parent(spy.pid) == os.getpid()]
        deadline, self._running = time.monotonic() + _SECONDS_TO_FINISH, []
        for spy in running:
            os.kill(spy.pid, signal.SIGINT)
        for spy in running:
            while proc.is_alive(spy.pid) and time.monotonic() < deadline:
                time.sleep(0.01)
            os.kill(spy.pid, signal.SIGKILL)
            os.waitpid(spy.pid, 0)

    def stacks_of(self, record: LoaderRecording, in_trainer: bool) -> Counter[Stack]:
        """Return the stacks of a loader's trainer or workers, with the seconds for which each was seen."""
        found: Counter[Stack] = Counter()
        spans = [span for span in record.lanes.get(TRAINER, ()) if span.doing != "step"]
        for spy in self._spies.values():
            if spy.target == record.pid if in_trainer else spy.record is record and spy.target != record.pid:
                for start, seconds, stack in self._read(spy):
                    # The trainer may serve other loaders too.
                    place = bisect.bisect(spans, start + seconds + 0.1, key=lambda span: span.start)
                    if not in_trainer or (place and spans[place - 1].end > start - 0.1):
                        found[stack] += seconds  # type: ignore[assignment]
        return found

    def _read(self, spy: _Spy) -> Iterator[tuple[float, float, Stack]]:
        try:
            with open(spy.file, "rb") as file:
                events = json.load(file)
        except (OSError, ValueError):
            with (
                contextlib.suppress(OSError, StopIteration),
                open(f"{spy.file}.log", errors="replace") as log,
            ):
                self.problem = self.problem or f"py-spy said: {next(filter(str.strip, log)).strip()[:200]}"
            return
        threads: dict[int, tuple[float, list[Frame]]] = {}
        for event in events:
            now = event["ts"] / 1e6
            since, frames = threads.get(event["tid"], (now, []))
            if now > since and stacks.serves_loader(frames) and (stack := stacks.user_frames(frames[::-1])):
                if any(frame.file.startswith(_DRAWING_INDICES) for frame in frames):
                    stack.append(SAMPLER)
                yield spy.began + since, now - since, tuple(stack)
            if event["ph"] == "B":
                frames.append(
                    Frame(event["args"]["filename"], event["args"]["line"], event["name"].rpartition(".")[2])
                )
            elif frames:
                frames.pop()
            threads[event["tid"]] = now, frames
