"""The option `record`: append every batch's recipe to a file of its loader's own.

A generator's state takes kilobytes, so it is left out where the worker's previous batch has left it so. Such
a line names the batch `from` which a replay must begin, and now and then a new beginning is made.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from ...report import batch_records, files
from ...report.journal import Journal
from ...system import standard_streams
from ..state.snapshots import States
from .lines import Recipe, line_of

_BATCHES_PER_BEGINNING = 32


class RecordPath:
    """The path of one loader's record in this process, once it has one."""

    path: str | None = None
    epoch_line: Mapping[str, Any] | None = None
    """The last that was written."""


class _Run:
    """One worker's batches since its last beginning."""

    def __init__(self, first: int) -> None:
        self.first, self.batches = first, 0
        self.known: States = {}
        """The states that a replay has once it has made those batches."""


class RecordFile:
    """One epoch's part of a record. Each line is written at once, so a kill loses none."""

    def __init__(
        self, folder: str, kept: RecordPath, epoch_line: Mapping[str, Any], journal: Journal
    ) -> None:
        self._folder = os.path.join(folder, batch_records.FOLDER)
        self._kept, self._epoch_line, self._journal = kept, epoch_line, journal
        self._fd: int | None = None
        self._pid = os.getpid()
        self._runs: dict[int | None, _Run] = {}

    def add(self, recipe: Recipe, after: States, start_states: States | None) -> None:
        number, worker, drawn = recipe[0], recipe[1], recipe[-1]
        run = self._runs.get(worker)
        is_a_stream = start_states is not None
        if run is None or (run.batches >= _BATCHES_PER_BEGINNING and not is_a_stream):
            run = self._runs[worker] = _Run(number)
        new = {name: state for name, state in drawn.items() if run.known.get(name) != state}
        first_states = None if run.batches else start_states
        line = line_of((*recipe[:-1], new), self._epoch_line["is_batched"], first_states)
        if run.batches and (is_a_stream or len(new) < len(drawn)):
            line["from"] = run.first
        run.batches += 1
        for name in drawn:
            run.known[name] = after.get(name, b"")
        try:
            self._append(line)
        except OSError as error:
            self.close()
            self._journal.complain_once(
                "record", f"cannot record batches in {self._folder}: {error.strerror}"
            )

    def _append(self, line: Mapping[str, Any]) -> None:
        lines: list[Mapping[str, Any]] = []
        if self._fd is None:
            self._kept.path = self._kept.path or os.path.join(self._folder, files.new_name())
            with standard_streams.reserved:
                self._fd = files.open_to_append(self._kept.path)
            if not os.fstat(self._fd).st_size:
                lines, self._kept.epoch_line = [batch_records.HEADER], None
        if self._kept.epoch_line is not self._epoch_line:  # two iterators of one loader may be read in turn
            lines.append(self._epoch_line)
        lines.append(line)
        text = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in lines)
        files.write_all_or_nothing(self._fd, text.encode())
        self._kept.epoch_line = self._epoch_line

    def close(self) -> None:
        """Close the file. A later batch opens it again, and makes a new beginning."""
        fd, self._fd = self._fd, None
        self._runs.clear()
        if fd is not None and self._pid == os.getpid():
            os.close(fd)
