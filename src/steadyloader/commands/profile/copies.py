"""What the trainers have told of their datasets and batches, and the tables that workers have copied."""

from __future__ import annotations

import time
from typing import Any

from ...system import memory
from ..mailbox import Mailbox
from .recording import LoaderRecording, Recording

_SHARE_OF_TIME = 0.005
_BATCHES_IN_USE = 8


class Copies:
    """The trainers' surveys of their datasets, and the most that a worker was seen to have copied."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._surveys: dict[int, dict[str, Any]] = {}
        self._shares: dict[tuple[int, str], float] = {}
        self._next_look = 0.0

    def survey_of(self, record: LoaderRecording) -> dict[str, Any]:
        if id(record) not in self._surveys:
            told = {each["pid"]: each["loaders"] for each in self._mailbox.read("survey")}.get(record.pid, {})
            self._surveys[id(record)] = told.get(
                str(record.loader["number"]), {"tables": [], "transforms": {}}
            )
        return self._surveys[id(record)]

    def held_by(self, record: LoaderRecording) -> dict[str, int] | None:
        """Return the count of the batches that the trainer still holds, if that is most of them."""
        told = {each["pid"]: each["loaders"] for each in self._mailbox.read("held")}.get(record.pid, {})
        held: dict[str, int] | None = told.get(str(record.loader["number"]))
        return held if held and held["batches"] > max(held["of"] / 2, _BATCHES_IN_USE) else None

    def measure(self, recording: Recording, is_last: bool = False) -> None:
        now = time.monotonic()
        if now < self._next_look and not is_last:
            return
        for record, epoch in recording.open_epochs:
            # The survey's addresses are those of the first loader that was built there.
            is_surveyed = epoch.loader["number"] == record.loader["number"]
            if epoch.workers and epoch.loader["start_method"] == "fork" and is_surveyed:
                for path, _, addresses, _ in self.survey_of(record)["tables"]:
                    share = memory.share_copied(max(epoch.workers.values()), addresses)
                    self._shares[id(record), path] = max(self._shares.get((id(record), path), 0), share)
        is_early = now < (recording.began or now) + 3
        self._next_look = now + (0 if is_early else (time.monotonic() - now) / _SHARE_OF_TIME)

    def of(self, record: LoaderRecording) -> list[dict[str, Any]]:
        return [
            {"path": path, "bytes": size, "copied_share": round(share, 3), "is_a_list": is_a_list}
            for path, size, _, is_a_list in self.survey_of(record)["tables"]
            if (share := self._shares.get((id(record), path)))
        ]
