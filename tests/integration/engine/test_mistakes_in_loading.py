"""Mistakes in the loading code that a running job is told of. Each has a sound look-alike beside it."""

import collections
import sys
import time
import types

import numpy as np
import pytest
import torch
from support import OFFLINE, finish, needs, start, write_script
from torch.utils import data

from steadyloader import DataLoader


def causes_after(loop, workers=0, **sampling):
    sampler = data.DistributedSampler(range(16), 2, 0, **sampling)
    batches = DataLoader(range(16), 2, sampler=sampler, num_workers=workers, report_dir=False)
    for epoch in range(3):
        loop(batches, epoch)
    return [incident.cause for incident in batches.incidents]


def trains(loader, epoch):
    list(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_whose_epoch_is_never_set(workers):
    assert causes_after(trains, workers) == ["repeated-order"]
    assert not causes_after(trains, workers, shuffle=False)


def sets_the_epoch(loader, epoch):
    if epoch == 0:
        list(loader)  # as for the data's mean
    next(iter(loader))
    loader.sampler.set_epoch(epoch)
    list(loader)


def sets_the_seed(loader, epoch):
    loader.sampler.seed = epoch
    list(loader)


def evaluate(loader, epoch):
    list(loader)


@pytest.mark.parametrize("loop", [sets_the_epoch, sets_the_seed, evaluate, torch.no_grad()(trains)])
def test_a_loader_that_is_shuffled_anew_or_only_evaluates(loop):
    assert not causes_after(loop)


def test_a_loader_beside_one_whose_epoch_is_set_or_that_is_named_for_validation():
    val_loader = DataLoader(range(16), sampler=data.DistributedSampler(range(16), 2, 0))
    assert list(val_loader) == list(val_loader) and not val_loader.incidents
    training = DataLoader(range(16), sampler=data.DistributedSampler(range(16), 2, 0))
    assert not causes_after(lambda loader, epoch: (training.sampler.set_epoch(epoch), list(loader)))


Tile = collections.namedtuple("Tile", "pixels notes")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (Tile(np.zeros(2), {"organ": "kidney", "finding": None}), "sample.notes['finding'] is None"),
        (types.SimpleNamespace(), "sample is of type SimpleNamespace"),
        ((1, np.array(["a"])), "sample[1] is an array of dtype <U1"),
    ],
)
def test_a_type_that_torch_does_not_collate(sample, words, workers):
    loader = DataLoader([sample] * 4, 2, num_workers=workers, report_dir=False)
    with pytest.raises(TypeError, match="default_collate"):
        list(loader)
    (incident,) = loader.incidents
    assert words in incident.summary and "collate_fn" in incident.advice and "Mend" not in incident.advice


class Waits(data.IterableDataset):
    def __init__(self, computes):
        self.computes = computes

    def __iter__(self):
        until = time.monotonic() + 3
        while time.monotonic() < until:
            if not self.computes:
                time.sleep(1)
        yield 0


@pytest.mark.parametrize(("computes", "cause"), [(True, "empty-share"), (False, "slow-sample")])
def test_a_worker_that_computes_and_yields_nothing(monkeypatch, computes, cause):
    monkeypatch.setattr("steadyloader.engine.backends.processes.stall.FIRST_WARNING", 0.5)
    loader = DataLoader(Waits(computes), num_workers=1, report_dir=False)
    assert len(list(loader)) == 1
    incident = loader.incidents[0]
    assert incident.cause == cause and ("timeout" in incident.advice) != computes
    assert incident.evidence["python_stack"][0]["function"] == "__iter__"


@pytest.mark.slow
@needs("accelerate", "datasets")
def test_a_stream_that_accelerate_splits_again():
    script = """
        import datasets, steadyloader, torch
        from accelerate.data_loader import IterableDatasetShard
        from datasets.distributed import split_dataset_by_node
        whole = datasets.Dataset.from_dict({"n": range(16)}).to_iterable_dataset()
        split = split_dataset_by_node(whole, 0, 2)
        for name, stream, ranks in (("whole", whole, 2), ("alone", split, 1), ("twice", split, 2)):
            loader = steadyloader.DataLoader(IterableDatasetShard(stream, num_processes=ranks))
            print(name, len(list(loader)), len(list(loader)), flush=True)
    """
    status, output = finish(start([sys.executable, write_script(script)], env=OFFLINE))
    before, _, after = output.partition("Accelerate splits it again")
    assert status == 0 and "alone 8" in before and "twice 4" in after and "splits it again" not in after


@pytest.mark.slow
@needs("lightning")
def test_lightnings_loaders_are_named_for_what_they_do():
    script = """
        import lightning, steadyloader, torch
        class Fails:
            def __len__(self): return 4
            def __getitem__(self, i): return torch.ones(2) * (1 // i)
        class Model(lightning.LightningModule):
            def __init__(self): super().__init__(); self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch): return self.layer(batch).sum()
            def validation_step(self, batch): pass
            test_step = validation_step
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        loaders = [steadyloader.DataLoader(Fails(), 2, on_bad_sample="skip") for _ in range(3)]
        trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
        trainer.fit(Model(), *loaders[:2])
        trainer.test(Model(), loaders[2])
        print([loader.incidents[0].loader["role"] for loader in loaders], loaders[1].incidents[0])
    """
    status, output = finish(start([sys.executable, write_script(script)], env=OFFLINE))
    assert status == 0 and "['training', 'validation', 'test']" in output and "Fails (validation)" in output
