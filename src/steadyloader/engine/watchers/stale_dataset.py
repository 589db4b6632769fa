"""Warn when the script changes a dataset of which persistent workers have their own copies."""

from __future__ import annotations

from typing import Any

from ...diagnosis import advisories
from ...system.signal_handlers import suppress_faults
from ..reporting.reporter import Reporter
from ..state.dataset_changes import DatasetChanges


class StaleDataset:
    """The user's objects as the workers got them, until a change has been found."""

    def __init__(self, users_objects: dict[str, Any], reporter: Reporter) -> None:
        self._reporter = reporter
        self._changes: DatasetChanges | None = None
        with suppress_faults():  # such as another thread changing a container under the walk
            self._changes = DatasetChanges(users_objects)

    def look(self) -> None:
        """Compare the objects with how they were, before another epoch of the same workers."""
        changes = []
        if self._changes and self._changes.is_due:
            with suppress_faults():
                changes = self._changes.find()
        if changes:
            self._changes = None
            self._reporter.warn_once(advisories.stale_dataset(changes))
