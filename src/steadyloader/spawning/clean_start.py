"""A multiprocessing context like `spawn`, except that the main script is not run again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from multiprocessing import context, spawn
from typing import Any

from ..system.platforms import at_fork

METHOD = "clean"

_one_at_a_time = threading.RLock()
at_fork(after_in_child=lambda: _one_at_a_time._at_fork_reinit())  # type: ignore[attr-defined]


class CleanProcess(context.SpawnProcess):
    """A process in a fresh interpreter that does not import the main script."""

    @staticmethod
    def _Popen(process: Any) -> Any:
        with _one_at_a_time:
            usual = spawn.get_preparation_data

            def without_the_script(name: str) -> dict[str, Any]:
                steps = usual(name)
                if name != process.name:  # another thread is starting a process of its own
                    return steps
                return {key: value for key, value in steps.items() if not key.startswith("init_main")}

            spawn.get_preparation_data = without_the_script
            try:
                return context.SpawnProcess._Popen(process)
            finally:
                spawn.get_preparation_data = usual


class CleanContext:
    """As much of a multiprocessing context as starting clean workers needs."""

    Process = CleanProcess

    def __init__(self, dumps: Callable[[Any], bytes]) -> None:
        self.dumps = dumps
        """The function that pickles what a worker needs."""

    def get_start_method(self) -> str:
        return METHOD
