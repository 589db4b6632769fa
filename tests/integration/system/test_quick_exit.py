import os

import psutil
import pytest

from steadyloader.system import quick_exit


@pytest.mark.parametrize(("code", "is_waited_for"), [(0, False), (1, True)])
def test_only_an_exit_that_nobody_waits_for_gives_way(code, is_waited_for, monkeypatch):
    monkeypatch.setattr(quick_exit, "close_files", lambda: True)
    if (pid := os.fork()) == 0:
        quick_exit.announce_exit(int, quick_exit.usage())
        os._exit(code)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    niceness = psutil.Process(pid).nice()
    os.waitpid(pid, 0)
    assert niceness == (os.nice(0) if is_waited_for else min(os.nice(0) + 10, 19))
