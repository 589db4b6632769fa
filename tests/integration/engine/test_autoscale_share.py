"""A rank's share of the machine, and what autoscale spends on its own checks."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from autoscaling import autoscaled
from support import LAUNCHER, epochs, run, start, wait_for, write_script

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


def test_without_a_launchers_word_the_ranks_here_are_counted(monkeypatch):
    script = """
        import time, steadyloader
        batches = iter(steadyloader.DataLoader(range(3), num_workers=1))
        print("begun", flush=True)
        time.sleep(60)
    """

    def ranks_among(pids):
        machine._trainers_here.cache_clear()
        monkeypatch.setattr(machine.proc, "own_processes", lambda: pids)  # as a container shows only its own
        with mock.patch.object(torch_private, "world_size_and_rank", return_value=(16, 3)):
            return machine.ranks()

    other = start([sys.executable, write_script(script)])
    try:
        wait_for(lambda: "begun" in Path("output.txt").read_text(), 60)
        assert ranks_among([os.getpid()]) == 1
        assert ranks_among([os.getpid(), *machine.proc.with_descendants(other.pid)]) == 2
    finally:
        machine._trainers_here.cache_clear()
        other.kill()
        other.wait()


class Slow:
    def __init__(self, seeds_itself):
        self.needs_seeding = seeds_itself

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.needs_seeding:
            np.random.seed(torch.utils.data.get_worker_info().id)
            self.needs_seeding = False
        time.sleep(0.01)
        with open("loads", "ab") as file:
            file.write(b".")
        return np.random.rand()


@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.parametrize("seeds_itself", [False, True])
def test_later_epochs_load_nothing_twice_unless_the_dataset_seeds_itself(seeds_itself, is_persistent):
    def loader(workers):
        return autoscaled(Slow(seeds_itself), workers, max_workers=workers, persistent_workers=is_persistent)

    two = loader(2)
    assert epochs(loader(1), 3) == epochs(two, 3)
    os.remove("loads")
    list(two)
    assert os.path.getsize("loads") == 8 + 2 * seeds_itself
