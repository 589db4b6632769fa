"""Whole jobs that train on a GPU, under each command."""

import json
import shlex

import pytest
import torch
from support import LAUNCHER, OFFLINE, command, reports, run, run_script, torchrun, write_script

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TRAINING = """
    import torch
    from torch.utils.data import DataLoader

    class Labelled:
        def __len__(self):
            return 400
        def __getitem__(self, index):
            return {{"x": torch.randn(4), "label": 10 if index == {bad} else index % 10}}

    model, dataset = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 10)).cuda(), Labelled()
    dataset.model = model
    for epoch in range({epochs}):
        for batch in DataLoader(dataset, 8, num_workers=2, pin_memory=True):
            x, label = (part.cuda(non_blocking=True) for part in batch.values())
            loss = torch.nn.functional.cross_entropy(model(x), label)
            loss.backward()
            loss.item()
"""


def test_a_device_side_assert_leads_to_its_label():
    status, output = run_script(TRAINING.format(bad=171, epochs=1))
    assert status != 0 and "device-side assert" in output
    assert [incident["cause"] for incident in reports()] == ["step-failed"], output

    words = shlex.split(output.rpartition("steadyloader replay ")[2].partition("\n")[0])
    status, text, errors = command("replay", "--json", *words)
    assert status == 0, errors
    batches = json.loads(text)["batches"]
    assert {batch["check"] for batch in batches} == {"verified"}
    assert [each["index"] for batch in batches for each in batch["samples"] if each["unusual"]] == [171]


def test_a_healthy_job_is_quiet_under_run_and_scan():
    status, output = run_script(TRAINING.format(bad=None, epochs=2))
    assert status == 0 and reports() == [], output
    status, text, errors = command("scan", "--json", "train.py")
    (loader,) = json.loads(text)["loaders"]
    assert (status, loader["warnings"], loader["recovery"]) == (0, [], "verified"), errors


def test_profile_ends_a_job_that_holds_the_gpu():
    script = write_script(TRAINING.format(bad=None, epochs=10_000))
    status, text, errors = command("profile", "--json", "--seconds=3", script)
    assert status == 0 and json.loads(text)["loaders"], errors


# NCCL refuses two ranks on one GPU unless it takes them for two machines.
LATE_RANK = """
    import datetime, os, resource, time, torch, torch.distributed as dist
    from support import Noisy
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["NCCL_HOSTID"] = "machine" + os.environ["RANK"]
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1, device="cuda"))
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
    dataset = Noisy(8, {2: lambda: time.sleep(80)} if dist.get_rank() else {})
    for batch in torch.utils.data.DataLoader(dataset, num_workers=1, pin_memory=True):
        batch = batch.cuda(non_blocking=True)
        dist.all_reduce(batch)
        batch.sum().item()
"""
QUICK_NCCL = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
}


def test_nccls_timeout_names_the_rank_that_was_loading():
    status, output = run([*LAUNCHER, "--", *torchrun(write_script(LATE_RANK))], env=OFFLINE | QUICK_NCCL)
    raised = [each for each in reports() if each["action"] == "raised" and each["cause"] != "step-failed"]
    assert status == 1 and len(raised) == 1, output
    assert (raised[0]["cause"], raised[0]["confidence"]) == ("collective-timeout", "proved"), output
    assert "Rank 1 had been inside next()" in raised[0]["summary"] and "sample 2" in raised[0]["summary"]
    assert (
        json.loads(command("explain", "--json", "output.txt")[1])["findings"][0]["cause"]
        == raised[0]["cause"]
    )
