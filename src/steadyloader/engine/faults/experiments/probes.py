"""What experiments need of a backend: throwaway workers."""

from __future__ import annotations

from typing import Protocol

from ....forensics.evidence import Death
from ...core.messages import Epoch
from ...core.schedule import Task
from ...protocol import Reply, WorkerArgs


class Probe(Protocol):
    """One throwaway worker."""

    def load(self, task: Task, epoch: Epoch, seconds: float) -> Reply | Death | None:
        """Have it do a task. Return None if that takes longer, or it waits for what a dead process holds."""

    def opened_files(self) -> list[str]:
        """Return the files that its latest sample has opened."""

    def close(self) -> None:
        """End it, whatever it is doing."""


class Probes(Protocol):
    """The source of one iterator's throwaway workers."""

    @property
    def start_method(self) -> str:
        """That of the iterator's own workers."""

    def start(self, args: WorkerArgs, is_clean: bool) -> Probe:
        """Start one as the iterator's workers are started, or with `is_clean` as a new interpreter."""

    def wait_until_idle(self) -> bool:
        """Wait until none of the iterator's workers is loading. Return False if one goes on for long."""
