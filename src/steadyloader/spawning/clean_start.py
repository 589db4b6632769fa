"""A multiprocessing context like `spawn`, except that the main script is not run again."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import context
from typing import Any

from . import preparation

METHOD = "clean"


class CleanProcess(context.SpawnProcess):
    """A process in a fresh interpreter that does not import the main script."""

    @staticmethod
    def _Popen(process: Any) -> Any:
        with preparation.changed_for(process, _without_the_script):
            return context.SpawnProcess._Popen(process)


def _without_the_script(steps: preparation.Steps) -> preparation.Steps:
    return {name: value for name, value in steps.items() if not name.startswith("init_main")}


class CleanContext:
    """As much of a multiprocessing context as starting clean workers needs."""

    Process = CleanProcess

    def __init__(self, dumps: Callable[[Any], bytes]) -> None:
        self.dumps = dumps
        """The function that pickles what a worker needs."""

    def get_start_method(self) -> str:
        return METHOD
