import csv
import re
import time
from pathlib import Path

import pytest
import torch
from support import ROOT, Noisy, error, needs

import steadyloader


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_are_flat_numbers_that_follow_the_epoch(workers):
    data = Noisy(24, {3: lambda: time.sleep(0.3), 7: error})
    loader = steadyloader.DataLoader(data, 4, num_workers=workers, on_bad_sample="skip")
    before = loader.stats
    seen = [(loader.stats["epoch"], loader.stats["batches"]) for _ in range(2) for _ in loader]
    assert seen == [(epoch, batch) for epoch in range(2) for batch in range(1, 7)]
    stats = loader.stats
    assert stats.keys() == before.keys() and {type(value) for value in stats.values()} == {int, float}
    assert (stats["total_batches"], stats["workers"], stats["bad_samples"]) == (12, workers, 1)
    assert 0.3 <= stats["wait_seconds"] < stats["total_wait_seconds"] and 0 < stats["wait_share"] <= 1
    assert stats["incidents"] == len(loader.incidents) > 0 and loader.stats == stats


def test_torchs_loader_has_them_once_installed_and_a_subclass_keeps_the_name():
    class Own(torch.utils.data.DataLoader):
        def __init__(self):
            super().__init__(range(3))
            self.stats = "mine"

    steadyloader.install()
    loader = torch.utils.data.DataLoader(range(3))
    assert (len(list(loader)), loader.stats["batches"], Own().stats) == (3, 3, "mine")


def test_many_loaders_share_one_descriptor_and_all_keep_count():
    before = len(list(Path("/proc/self/fd").iterdir()))
    loaders = [steadyloader.DataLoader(range(2)) for _ in range(300)]
    assert {(len(list(loader)), loader.stats["batches"]) for loader in loaders} == {(2, 2)}
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + 1


def recipe(word):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guide/slow.md").read_text(), re.DOTALL)
    return next(block for block in blocks if word in block)


@needs("tensorboard")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_recipe_for_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    exec(recipe("SummaryWriter"), {"loader": steadyloader.DataLoader(range(250))})
    events = EventAccumulator(str(next(Path("runs").iterdir()))).Reload().Scalars("loader/batches")
    assert [(event.step, event.value) for event in events] == [(0, 1), (100, 101), (200, 201)]


@pytest.mark.slow
@needs("lightning")
@pytest.mark.filterwarnings("ignore")
def test_the_recipe_for_a_logger_that_takes_a_dict():
    from lightning.fabric.loggers import CSVLogger

    logger = CSVLogger("logs")
    logger.log = logger.log_metrics
    exec(recipe("run.log"), {"loader": steadyloader.DataLoader(range(250)), "run": logger})
    logger.save()
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [(row["step"], row["loader/batches"]) for row in rows] == [
        ("0", "1"),
        ("100", "101"),
        ("200", "201"),
    ]
