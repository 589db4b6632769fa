"""A loop with Accelerate, resumed from a `save_state` after each step and each epoch."""

import signal
from pathlib import Path

import accelerate
import common
import torch
from accelerate import skip_first_batches
from common import RANK, RANKS, StatefulLines
from support import Noisy, kill
from torch.utils.data import DataLoader

PERSISTENT = {"num_workers": 1, "persistent_workers": True}
CASES = {
    "workers": lambda: DataLoader(Noisy(8 * RANKS), 2, True, num_workers=2),
    "no-workers": lambda: DataLoader(Noisy(8 * RANKS), 2, True),
    "persistent": lambda: DataLoader(Noisy(6 * RANKS), 2, True, **PERSISTENT),
    "stream": lambda: DataLoader(StatefulLines(4 * RANKS), 2, num_workers=2),
    "stream-no-workers": lambda: DataLoader(StatefulLines(7 * RANKS), 2),
}


def fit(name, how, start=None, after_step=lambda *_: None):
    """`start` is a folder, an epoch and its count of batches. `how` is "stateful" or "skipping"."""
    common.seed(0)
    settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=how == "stateful")
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    layers = common.model()
    layers, optimizer, loader, validation = accelerator.prepare(
        layers,
        torch.optim.Adam(layers.parameters(), 0.01),
        CASES[name](),
        DataLoader(Noisy(4), 2, **PERSISTENT),
    )
    common.seed(RANK)
    folder, first_epoch, done = start or (None, 0, 0)
    seen = []
    if folder:
        accelerator.load_state(folder)
    for epoch in range(first_epoch, 3):
        for batch in skip_first_batches(loader, done) if done and how == "skipping" else loader:
            optimizer.zero_grad()
            accelerator.backward(loss := common.loss_of(layers, batch))
            optimizer.step()
            seen.append([batch.tolist(), loss.item()])
            done += 1
            if not (
                how == "stateful" and loader.end_of_dataloader
            ):  # its next loop would be the next epoch's
                after_step(accelerator, seen, epoch, done)
        list(validation)
        after_step(accelerator, seen, epoch + 1, done := 0)
    accelerator.wait_for_everyone()
    return seen


def check_every_step(how, *names):
    for name in names:
        starts = []

        def save(accelerator, seen, epoch, done, name=name, starts=starts):
            if epoch < 2:
                starts.append((len(seen), (f"{name}-{epoch}-{done}", epoch, done)))
                signal.signal(signal.SIGTERM, lambda *_: accelerator.save_state(starts[-1][1][0]))
                signal.raise_signal(signal.SIGTERM)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

        whole = fit(name, how, after_step=save)
        assert whole == fit(name, how), name
        for steps, start in starts:
            assert fit(name, how, start) == whole[steps:], start
            if how == "stateful":
                assert "steadyloader" not in torch.load(f"{start[0]}/dl_state_dict.bin")


def train(name, *last_steps):
    def after_step(accelerator, seen, epoch, done):
        step = 4 * epoch + done
        if done:
            common.log(name, [step - 1, *seen[-1]])
        if done and str(step - 1) in last_steps:
            kill()
        if done and step % 2 == 0:
            accelerator.save_state(f"{name}/{epoch}-{done}")
            accelerator.wait_for_everyone()

    latest = max(Path(name).glob("*-*"), default=None)
    fit("workers", "skipping", latest and (latest, *map(int, latest.name.split("-"))), after_step)


if __name__ == "__main__":
    common.main(globals())
