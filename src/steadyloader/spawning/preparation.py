"""Change the steps by which multiprocessing prepares a new interpreter, before it imports the script."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import spawn
from typing import Any

from ..system.platforms import at_fork

Steps = dict[str, Any]

_one_at_a_time = threading.RLock()
at_fork(after_in_child=lambda: _one_at_a_time._at_fork_reinit())  # type: ignore[attr-defined]

# The new interpreter has no `sys.path` yet by which it could import a function of this package.
_SET_VARIABLES = """
import os
for name in added: os.environ.pop(name, None)
os.environ.update(changed)
"""


@contextlib.contextmanager
def changed_for(process: Any, change: Callable[[Steps], Steps]) -> Iterator[None]:
    """Pass the steps for a process that is started within this block through `change`."""
    with _one_at_a_time:
        usual = spawn.get_preparation_data

        def steps_for(name: str) -> Steps:
            # Another thread may be starting a process of its own.
            return change(usual(name)) if name == process.name else usual(name)

        spawn.get_preparation_data = steps_for
        try:
            yield
        finally:
            spawn.get_preparation_data = usual


class Surroundings:
    """The working directory, `sys.path`, `sys.argv` and environment of this process at one moment."""

    def __init__(self) -> None:
        first_directory = vars(multiprocessing.process)["ORIGINAL_DIR"]
        self._variables = dict(os.environ)
        self._steps = {
            "dir": os.getcwd(),
            "sys_path": [entry or first_directory for entry in sys.path],
            "sys_argv": list(sys.argv),
        }

    def given_to(self, process: Any, start_method: str) -> contextlib.AbstractContextManager[None]:
        """Have a process that is started within the block begin as it would have at that moment."""
        now = Surroundings()
        if vars(now) == vars(self):
            return contextlib.nullcontext()
        steps: Steps = dict(self._steps)
        if start_method != "forkserver":  # whose workers all get the server's environment
            steps["environment"] = _Variables(now._variables, self._variables)
        return changed_for(process, lambda usual: usual | steps)


class _Variables:
    """An object that changes the environment of the process which unpickles it."""

    def __init__(self, inherited: dict[str, str], wanted: dict[str, str]) -> None:
        changed = {name: value for name, value in wanted.items() if inherited.get(name) != value}
        self._names = {"added": inherited.keys() - wanted.keys(), "changed": changed}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_SET_VARIABLES, self._names)
