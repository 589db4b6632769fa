"""Keep one loader's incidents, and log them without flooding the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from . import files
from .console import warn
from .incident import Incident
from .redaction import printable
from .text import render

MAX_KEPT = 10_000
"""Past this many incidents the list loses its middle. The file has every incident."""
_IN_FULL_PER_CAUSE = 3
_IN_BRIEF_PER_CAUSE = 5


class Journal:
    """One loader's incidents, in a list and in this process's report file."""

    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self.report_file: str | None = None
        self._complained: set[str] = set()

    def store(self, incident: Incident, folder: str | None) -> None:
        if len(self.incidents) >= MAX_KEPT:
            del self.incidents[MAX_KEPT // 2]
        self.incidents.append(incident)
        if folder:
            try:
                self.report_file = files.append(folder, incident)
            except OSError as error:
                self.report_file = None
                self.complain_once("file", f"cannot write a report in {folder}: {error.strerror}")

    def complain_once(self, topic: str, problem: str) -> None:
        if topic not in self._complained:
            self._complained.add(topic)
            warn(printable(f"{problem}; carrying on"))


class IncidentLog:
    """A log of incidents: the first of a kind in full, the next few in a line each, and then counts."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._counts: Counter[tuple[str, str]] = Counter()
        self._shown: dict[str, set[Hashable]] = {}
        self._since_summary: Counter[tuple[str, str]] = Counter()
        self._folded_since_summary = False
        self._heads_ups = 0

    def add(self, incident: Incident) -> None:
        if incident.action == "raised":  # the error's own message shows it
            self._shown.setdefault(incident.cause, {_look(incident)})
            return
        kind = (incident.cause, incident.action)
        self._counts[kind] += 1
        self._since_summary[kind] += 1
        count, shown = self._counts[kind], self._shown.setdefault(incident.cause, set())
        if len(shown) < _IN_FULL_PER_CAUSE and (look := _look(incident)) not in shown:
            shown.add(look)
            warn(render(incident.to_dict(), self._journal.report_file))
        elif count <= _IN_BRIEF_PER_CAUSE:
            recovery = f" (recovery {outcome})" if (outcome := incident.evidence.get("recovery")) else ""
            warn(printable(f"{incident.summary}: {incident.action}{recovery}"))
        else:
            self._folded_since_summary = True
            if str(count).strip("0") == "1":
                warn(f"{count} {incident.action} so far ({incident.cause}).{self._pointer()}")

    def heads_up(self, line: str) -> None:
        self._heads_ups += 1
        if self._heads_ups <= _IN_BRIEF_PER_CAUSE:
            warn(printable(line))

    def summarise(self) -> None:
        """Log, at the end of an epoch, the incidents that were only counted."""
        if self._folded_since_summary:
            parts = [f"{count} {action} ({cause})" for (cause, action), count in self._since_summary.items()]
            warn(f"this epoch: {', '.join(parts)}.{self._pointer()}")
        self._since_summary.clear()
        self._folded_since_summary = False

    def _pointer(self) -> str:
        file = self._journal.report_file
        return printable(f" Each is in {file}") if file else ""


def _look(incident: Incident) -> Hashable:
    """Return a key that is equal for incidents that look alike, of which only one is shown in full."""
    stack = incident.evidence.get("python_stack") or [{}]
    error = incident.evidence.get("error") or {}
    differs = incident.evidence.get("recovery") == "differs"
    return incident.signal, error.get("type"), stack[0].get("file"), stack[0].get("line"), differs
