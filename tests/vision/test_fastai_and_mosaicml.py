"""fastai, which calls torch's iterator class itself, and mosaicml-streaming, which has a barrier."""

import pytest
from support import OFFLINE, reports, run_script, scanned_quietly

FASTAI = """
    import os, torch
    from fastai.basics import *
    from support import Times, segfault

    class Rows:
        def __init__(self, fault):
            self.fault = fault

        def __len__(self):
            return 64

        def __getitem__(self, index):
            if index == 37:
                self.fault()
            return torch.rand(3) + index, torch.rand(1)

    def losses(is_ours, fault=int):
        os.environ["STEADYLOADER_DISABLE"] = str(int(not is_ours))
        set_seed(0)
        training = DataLoader(Rows(fault), bs=4, shuffle=True, num_workers=2)
        loaders = DataLoaders(training, DataLoader(Rows(int), bs=8, num_workers=0))
        learner = Learner(loaders, nn.Linear(3, 1), MSELossFlat())
        with learner.no_logging():
            learner.fit(2)
        return [loss.item() for loss in learner.recorder.losses], learner.recorder.values

    theirs = losses(False)
    assert len(theirs[0]) == 32 and losses(True) == theirs == losses(True, Times(segfault))
"""

MOSAICML = """
    import multiprocessing, os, signal
    import streaming

    with streaming.MDSWriter(out="data", columns={"number": "int"}, size_limit=1 << 12) as writer:
        for number in range(2000):
            writer.write({"number": number})

    dataset = streaming.StreamingDataset(local="data", batch_size=4, shuffle=True)
    loader = streaming.StreamingDataLoader(dataset, batch_size=4, num_workers=2)
    assert sorted(number for batch in loader for number in batch["number"].tolist()) == list(range(2000))
    for step, batch in enumerate(loader):
        if step == 4:
            [worker, *_] = multiprocessing.active_children()
            os.kill(worker.pid, signal.SIGKILL)
"""


def test_fastai_trains_through_a_crash_with_the_same_losses():
    status, output = run_script(FASTAI, env=OFFLINE)
    assert status == 0, output
    assert [(each["action"], each["evidence"]["recovery"]) for each in reports()] == [("retried", "verified")]


@pytest.mark.parametrize("flags", [(), ("--on-stream-loss", "continue")])
def test_mosaicmls_lost_worker_is_an_error_that_names_the_barrier(flags):
    status, output = run_script(MOSAICML, *flags, env=OFFLINE)
    [incident] = reports()
    assert status == 1 and (incident["cause"], incident["action"]) == ("external-signal", "raised"), output
    assert "_shared_barrier, a barrier" in output and "filelock" not in output
    assert "last checkpoint" in incident["advice"]


def test_a_scan_of_mosaicmls_loader_is_quiet():
    assert scanned_quietly(MOSAICML)
