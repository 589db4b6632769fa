"""Stop a dataset that relied on one offset for all workers, in a file opened before the fork.

Each worker has its own offset here, so such a dataset would give every record once per worker. What it calls
says nothing: only an experiment shows whether it reads on from wherever the offset is. A finding is raised.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from ...diagnosis import advisories
from ...diagnosis.finding import Finding
from ..protocol import FilesMoved, FilesReadInTurn
from ..reporting.loader_record import LoaderRecord
from ..state.snapshots import WorkerState

_SMALLEST_BUFFER = 4096
_MOST_TESTS = 8
"""For a loader. A dataset with hundreds of archives reads them all alike."""


@dataclass
class FileTests:
    """What experiments have shown of the files that one loader's workers inherit."""

    count: int = 0
    sound: set[str] = field(default_factory=set)
    """The files in which the dataset seeks before it reads."""
    read_in_turn: str | None = None
    """A file that a map-style dataset reads without seeking."""


class FirstMoves:
    """Where each worker stopped when it first read in each file."""

    def __init__(self, tests: FileTests) -> None:
        self._tests = tests
        self._offsets: dict[str, dict[int, int]] = {}

    def note(self, worker: int, notice: FilesMoved) -> list[str]:
        """Note a worker's move, and return the files that may be read in turn.

        Workers that do so stop at the same offset, or at least go only as far as they read.
        """
        suspects = []
        for path, offset in notice.offsets.items():
            offsets = self._offsets.setdefault(path, {})
            if worker not in offsets and (path not in notice.jumped_in or offset in offsets.values()):
                suspects.append(path)
            offsets.setdefault(worker, offset)
        is_spent = self._tests.count >= _MOST_TESTS
        return [path for path in suspects if path not in self._tests.sound and not is_spent]

    def readers_of(self, path: str) -> int:
        return len(self._offsets[path])


class MapOffsets:
    """The judge of how the workers of a map-style dataset read their files."""

    def __init__(self, loader_record: LoaderRecord) -> None:
        self._tests = loader_record.memory(FileTests)
        self._moves = FirstMoves(self._tests)

    def judge(
        self, worker: int, notice: FilesMoved, experiment: Callable[[], FilesReadInTurn]
    ) -> Finding | None:
        tests = self._tests
        if self._moves.note(worker, notice) and not tests.read_in_turn:
            found = experiment()
            tests.count += 1
            tests.sound.update(found.others)
            tests.read_in_turn = min(found.paths, default=None)
        return advisories.read_in_turn(tests.read_in_turn) if tests.read_in_turn else None


class StreamTrials(Protocol):
    """The experiments on one worker's stream."""

    def gives_the_stream_of(self, other: WorkerState, seed_shift: int) -> bool:
        """Say whether it gives the stream of that state, with so much added to its seed."""

    def seeks(self, first_move: FilesMoved) -> bool:
        """Say whether it does as well when its files begin at other offsets."""


class StreamOffsets:
    """A comparison of how the workers' streams begin, and of where they leave their files."""

    def __init__(self, loader_record: LoaderRecord) -> None:
        self._tests = loader_record.memory(FileTests)
        self._moves = FirstMoves(self._tests)
        self._beginnings: dict[int, tuple[FilesMoved, WorkerState]] = {}
        self._second_moves: dict[int, FilesMoved] = {}

    def judge(
        self, worker: int, notice: FilesMoved, state: WorkerState, trials: StreamTrials
    ) -> Finding | None:
        suspects, finding = self._moves.note(worker, notice), None
        if notice.offsets.keys() <= self._tests.sound or self._tests.count >= _MOST_TESTS:
            return None
        if notice.number == 1:
            self._beginnings[worker] = notice, state
        elif notice.number == 2:
            self._second_moves[worker] = notice
        if notice.number <= 2 and worker in self._beginnings:
            judge_pair = self._judge_beginnings if notice.number == 1 else self._judge_second_moves
            others = [other for other in self._beginnings if other != worker]
            finding = next(filter(None, (judge_pair(worker, other, trials) for other in others)), None)
        # One move in a file may be a look at its header, unless each goes through file after file.
        shared = [path for path in suspects if self._moves.readers_of(path) > 1]
        if shared and notice.number > 2 and not notice.may_shard:
            finding = advisories.same_records(shared[0])
        if finding and trials.seeks(self._beginnings.get(worker, (notice,))[0]):
            self._note_sound(notice)
            return None
        return finding

    def _note_sound(self, notice: FilesMoved) -> None:
        self._tests.sound.update(notice.offsets)
        self._tests.count += 1

    def _begin_alike(self, worker: int, other: int) -> bool | None:
        """Say whether two workers' first batches are equal, or return None if those are of two epochs."""
        ours, theirs = (self._beginnings[each][1].stream for each in (worker, other))
        assert ours is not None and theirs is not None
        return ours.earlier_marks[:1] == theirs.earlier_marks[:1] if ours.epoch == theirs.epoch else None

    def _judge_beginnings(self, worker: int, other: int, trials: StreamTrials) -> Finding | None:
        ours, theirs = (self._beginnings[each][0] for each in (worker, other))
        begin_alike = self._begin_alike(worker, other)
        path = min(ours.offsets.keys() & theirs.offsets.keys(), default=None)
        if path is None or begin_alike is None:
            return None
        if begin_alike:
            return advisories.repeated_stream(path, ours.may_shard)
        if not ours.offsets[path] == theirs.offsets[path] == -1:
            return None
        # Each has read it all, so there will be no second move.
        if not ours.may_shard:
            return advisories.same_records(path)
        if self._differ_only_at_random(worker, other, trials):
            return advisories.augmented_copies(path)
        return None

    def _judge_second_moves(self, worker: int, other: int, trials: StreamTrials) -> Finding | None:
        """Find two workers that go through a file in step. One move could be a look at a header."""
        ours, theirs = self._second_moves[worker], self._second_moves.get(other)
        if theirs is None or self._begin_alike(worker, other) is not False:
            return None
        if not (in_step := ours.offsets.items() & theirs.offsets.items()):
            in_same_file = ours.offsets.keys() & theirs.offsets.keys()
            is_unsharded = in_same_file and not (ours.may_shard or ours.jumped_in or theirs.jumped_in)
            return advisories.same_records(min(in_same_file)) if is_unsharded else None
        path, offset = min(in_step)
        # Without a buffer, workers that took different records would not stop at the same offsets.
        first = self._beginnings[worker][0].offsets.get(path, -1)
        is_unbuffered = min(first, offset) >= 0 and (offset - first) % _SMALLEST_BUFFER
        if is_unbuffered or not ours.may_shard:
            return advisories.same_records(path)
        if self._differ_only_at_random(worker, other, trials):
            return advisories.augmented_copies(path)
        return None

    def _differ_only_at_random(self, worker: int, other: int, trials: StreamTrials) -> bool:
        """Say whether this worker gives the other's batches when it has the other's generators and seed."""
        others = self._beginnings[other][1]
        if any(trials.gives_the_stream_of(others, shift) for shift in (0, other - worker)):
            return True
        self._note_sound(self._beginnings[worker][0])  # once is enough for a job that goes on
        return False
