"""A multiprocessing context like `spawn`, except that the main script is not run again."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from multiprocessing import context, popen_spawn_posix, reduction, resource_tracker, spawn, util
from typing import Any

METHOD = "clean"


class _Popen(popen_spawn_posix.Popen):
    """The start of a spawned process, without the step that runs the main script."""

    _fds: list[int]

    def _launch(self, process: Any) -> None:
        preparation = spawn.get_preparation_data(process.name)
        preparation = {key: value for key, value in preparation.items() if not key.startswith("init_main")}
        greeting = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(preparation, greeting)
            reduction.dump(process, greeting)
        finally:
            context.set_spawning_popen(None)

        tracker = resource_tracker.getfd()
        assert tracker is not None
        self.sentinel, held_by_child = os.pipe()
        read_by_child, to_child = os.pipe()
        self.finalizer = util.Finalize(self, util.close_fds, (self.sentinel, to_child))  # type: ignore[attr-defined]
        try:
            command = spawn.get_command_line(tracker_fd=tracker, pipe_handle=read_by_child)
            inherited = [*self._fds, tracker, held_by_child, read_by_child]
            self.pid = util.spawnv_passfds(os.fsencode(spawn.get_executable()), command, inherited)
        finally:
            os.close(held_by_child)
            os.close(read_by_child)
        with open(to_child, "wb", closefd=False) as pipe:
            pipe.write(greeting.getbuffer())


class CleanProcess(context.SpawnProcess):
    """A process in a fresh interpreter that does not import the main script."""

    @staticmethod
    def _Popen(process: Any) -> _Popen:
        return _Popen(process)


class CleanContext:
    """As much of a multiprocessing context as starting clean workers needs."""

    Process = CleanProcess

    def __init__(self, dumps: Callable[[Any], bytes]) -> None:
        self.dumps = dumps
        """The function that pickles what a worker needs."""

    def get_start_method(self) -> str:
        return METHOD
