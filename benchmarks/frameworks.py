"""What keeping a loader's place costs a step under Accelerate and Lightning, if no checkpoint is saved."""

import logging
import multiprocessing
import statistics
import time
import warnings

import accelerate
import lightning
import torch
from torch.utils.data import DataLoader
from workloads import Computed

import steadyloader

BATCHES, ROUNDS = 2000, 5


def augmented(_, index):
    return index + torch.rand(4)


def loader(workers):
    return DataLoader(Computed(4 * BATCHES, augmented), 4, shuffle=True, num_workers=workers)


def with_accelerate(workers, is_torchdatas=False):
    settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=is_torchdatas)
    for _ in accelerate.Accelerator(cpu=True, dataloader_config=settings).prepare(loader(workers)):
        torch.rand(())  # as dropout would


def with_accelerate_and_torchdata(workers):
    with_accelerate(workers, is_torchdatas=True)


class Idle(lightning.LightningModule):
    def training_step(self, batch):
        torch.rand(())

    def configure_optimizers(self):
        return None


def with_lightning(workers):
    lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Idle(), loader(workers))


def microseconds(loop, workers, settings):
    """The trainer's own CPU time for one step."""
    steadyloader.uninstall()
    if settings is not None:
        steadyloader.install(**settings)
    began = time.process_time()
    loop(workers)
    return 1e6 * (time.process_time() - began) / BATCHES


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)
    ways = {"torch": None, "run": {}, "run --resumable": {"resumable": True}}
    for loop in (with_accelerate, with_accelerate_and_torchdata, with_lightning):
        for workers in (0, 2):
            rounds = [[microseconds(loop, workers, way) for way in ways.values()] for _ in range(ROUNDS)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            times = ", ".join(f"{name} {median:.0f}" for name, median in zip(ways, medians, strict=True))
            print(f"{loop.__name__}, {workers} workers, microseconds a step: {times}", flush=True)


if __name__ == "__main__":
    main()
