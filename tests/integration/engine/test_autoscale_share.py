"""A rank's share of the machine, and what autoscale spends on its own checks."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from autoscaling import autoscaled
from support import LAUNCHER, run, start, wait_for, write_script

from steadyloader import torch_private
from steadyloader.engine.autoscale import machine
from steadyloader.system import cgroups

CORES = sorted(os.sched_getaffinity(0))
TELLS_ITS_CORES = """
    from steadyloader.engine.autoscale import machine
    print("cores:", machine.cores(machine.ranks()))
"""
BINDS = "import os, sys; os.sched_setaffinity(0, [int(sys.argv[1])]); os.execv(sys.argv[2], sys.argv[2:])"


@pytest.mark.skipif(cgroups.usable_cores() < 2, reason="needs a core for each of two ranks")
@pytest.mark.parametrize("told", [{"SLURM_NTASKS_PER_NODE": "2"}, {"SLURM_STEP_TASKS_PER_NODE": "2(x3)"}])
@pytest.mark.parametrize("launcher", [[sys.executable], LAUNCHER], ids=["python", "run"])
def test_a_rank_that_is_bound_to_its_cores_has_all_of_them(launcher, told):
    _, output = run(
        [sys.executable, "-c", BINDS, str(CORES[0]), *launcher, write_script(TELLS_ITS_CORES)], env=told
    )
    assert "cores: 1\n" in output


def test_ranks_that_share_their_starters_cores_divide_them():
    starter = (
        "import os, subprocess, sys; subprocess.run(sys.argv[1:], env=os.environ | {'LOCAL_WORLD_SIZE': '2'})"
    )
    rank = [*LAUNCHER, write_script(TELLS_ITS_CORES)]
    _, output = run([sys.executable, "-c", BINDS, str(CORES[0]), sys.executable, "-c", starter, *rank])
    assert "cores: 0.5\n" in output


@pytest.mark.parametrize("told", ["", "1"])
def test_without_a_launchers_word_the_ranks_here_are_counted(monkeypatch, told):
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", told)
    script = """
        import time, steadyloader
        batches = iter(steadyloader.DataLoader(range(3), num_workers=1))
        print("begun", flush=True)
        time.sleep(60)
    """

    def ranks_among(pids):
        monkeypatch.setattr(machine.proc, "own_processes", lambda: pids)  # as a container shows only its own
        with mock.patch.object(torch_private, "world_size_and_rank", return_value=(16, 3)):
            return machine.ranks()

    other = start([sys.executable, write_script(script)])
    try:
        wait_for(lambda: "begun" in Path("output.txt").read_text(), 60)
        assert ranks_among([os.getpid()]) == 1
        assert ranks_among([os.getpid(), *machine.proc.with_descendants(other.pid)]) == 2
    finally:
        other.kill()
        other.wait()


class CountsInEachWorker:
    loads = 0

    def __len__(self):
        return 110

    def __getitem__(self, index):
        time.sleep(0.025)
        CountsInEachWorker.loads += 1
        return self.loads


def test_slow_batches_are_checked_too_though_the_loader_is_built_for_each_epoch():
    causes = []
    for _ in range(3):
        loader = autoscaled(CountsInEachWorker(), 4, 1, report_dir=False)
        list(loader)
        causes += [incident.cause for incident in loader.incidents]
    assert "autoscale-differs" in causes
