import json
import sys
from pathlib import Path

import pytest
from support import LAUNCHER, OFFLINE, command, finish, free_port, reports, run, start, torchrun, write_script

pytestmark = pytest.mark.slow

SCRIPT = """
    import datetime, os, sys, time, torch, torch.distributed as dist
    way, rank = sys.argv[1], int(os.environ["RANK"])
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(10 + 2 * rank, 4), num_workers=rank)):
        if way != "evaluates":
            model(x).sum().backward()
        elif step == 10:
            time.sleep(12)
    if way == "stalls":
        while not os.path.exists("steadyloader-reports"): time.sleep(0.1)
    if way == "evaluates":
        dist.barrier()
    os._exit(way == "fails")
"""


@pytest.mark.parametrize(("way", "confidence"), [("stalls", "likely"), ("exits", "possible")])
def test_a_rank_that_goes_on_alone_is_reported_with_each_count(way, confidence):
    status, output = run([*LAUNCHER, "--", *torchrun(write_script(SCRIPT), way)], env=OFFLINE)
    assert status and [(r["cause"], r["confidence"]) for r in reports()] == [("rank-desync", confidence)]
    assert "rank 0 ended after 10 batches; rank 1 went on to 11 batches" in output


def test_uneven_evaluation_that_ends_well_is_no_fault():
    assert run([*LAUNCHER, "--", *torchrun(write_script(SCRIPT), "evaluates")], env=OFFLINE)[0] == 0
    assert not Path("steadyloader-reports").exists()


def test_explain_compares_ranks_that_had_different_launchers():
    shared, words = (
        OFFLINE | {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())},
        [write_script(SCRIPT), "fails"],
    )
    jobs = [start([*LAUNCHER, "--", sys.executable, *words], env=shared | {"RANK": rank}) for rank in "01"]
    assert [finish(job)[0] for job in jobs] == [1, 1]
    (finding,) = json.loads(command("explain", "--json", "steadyloader-reports")[1])["findings"]
    assert finding["cause"] == "rank-desync" and "rank 0 ended after 10 batches" in finding["summary"]
    one = next(Path("steadyloader-reports").iterdir())
    assert "rank-desync" not in command("explain", one)[1]
