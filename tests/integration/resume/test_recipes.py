"""Each recipe runs as written, is killed in the middle of an epoch, and goes on with the same losses."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import OFFLINE, ROOT, finish, free_port, needs, reports, start

pytestmark = [pytest.mark.timeout(400), pytest.mark.slow]

KILLER = """
import os, pathlib, signal, sys

is_a_trainer = sys.orig_argv[-1].endswith("train.py") and len(sys.orig_argv) <= 3
if is_a_trainer and os.environ.get("GROUP_RANK", "1") == "1":
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps, mark = [], pathlib.Path("killed-" + os.environ.get("LOCAL_RANK", "0"))

    def count(*_):
        steps.append(None)
        if len(steps) == 35 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(count)
"""
SLURM = {
    "SLURM_JOB_NODELIST": "here",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_GPUS_ON_NODE": "2",
    "SLURM_JOB_ID": "1",
}
COMMANDS = {"scontrol": "echo 127.0.0.1", "srun": '"$@" & first=$!\n"$@" && wait $first'}


def follow(recipe, folder, is_killed=False, variables=None):
    """Returns its exit status, and each loss that it has printed."""
    page = (ROOT / "docs/recipes" / f"{recipe}.md").read_text()
    (script,), (commands,) = (
        re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("python", "sh")
    )
    for name in ("bin", "hook", f"{folder}/data"):
        Path(name).mkdir(parents=True, exist_ok=True)
    for name, source in COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{source}\n")
        Path("bin", name).chmod(0o755)
    for shard in range(4):
        rows = (json.dumps({"text": f"row {number} of shard {shard}"}) for number in range(300))
        Path(folder, "data", f"{shard}.jsonl").write_text("\n".join(rows))
    quick_imports = (ROOT / "tests/sitecustomize.py").read_text()
    Path("hook/sitecustomize.py").write_text(quick_imports + KILLER * is_killed)
    Path(folder, "train.py").write_text(script)
    Path(folder, "job.sh").write_text(commands)
    environment = {
        "PATH": f"{Path('bin').absolute()}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(Path("hook").absolute()),
        "MASTER_PORT": str(free_port()),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "HF_HOME": str(Path("hf").absolute()),
    }
    job = start(["bash", "job.sh"], env=OFFLINE | environment | (variables or {}), cwd=folder)
    status, output = finish(job, 180)
    assert not reports(f"{folder}/steadyloader-reports") or is_killed, output
    return status, re.findall(r"(?:rank \d )?step \d+ loss [\d.e-]+", output), output


@pytest.mark.parametrize(
    ("recipe", "losses"),
    [
        ("own-loop", 60),
        pytest.param("lightning-ddp", 120, marks=needs("lightning")),
        pytest.param("trainer-stream", 60, marks=needs("transformers", "accelerate", "datasets")),
    ],
)
def test_a_killed_job_is_started_again(recipe, losses):
    status, whole, output = follow(recipe, "whole")
    assert (status, len(whole)) == (0, losses), output
    status, before, output = follow(recipe, "killed", is_killed=True)
    assert status != 0, output
    status, after, output = follow(recipe, "killed")
    assert status == 0 and set(before + after) == set(whole), output
    assert "steadyloader:" not in output
    assert len(after) == losses // 2 or recipe == "trainer-stream"  # which prints its whole history


def test_two_agents_restart_after_all_ranks_of_one_are_killed():
    status, whole, output = follow("slurm-torchrun", "whole", variables=SLURM)
    assert (status, len(whole)) == (0, 4 * 60), output
    status, restarted, output = follow("slurm-torchrun", "killed", is_killed=True, variables=SLURM)
    assert sorted(path.name for path in Path("killed").glob("killed-*")) != [], output
    assert status == 0 and set(restarted) == set(whole) and len(restarted) > len(whole), output
