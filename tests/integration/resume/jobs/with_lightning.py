"""Lightning, resumed from checkpoints of every moment."""

import logging
import os
import signal
from pathlib import Path

import common
import lightning
import torch
from common import RANK, RANKS, Lines, StatefulLines
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from support import STORED, Noisy, kill
from torch.utils.data import DataLoader

import steadyloader

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Model(lightning.LightningModule):
    def __init__(self, case, at=lambda moment, model: None):
        super().__init__()
        self.layers, self.case, self.seen = common.model(), case, []
        self.hooks = [case["hook"], at] if "hook" in case else [at]

    def at(self, moment, model):
        for hook in self.hooks:
            hook(moment, model)

    def train_dataloader(self):
        return self.case["train"](self)

    def training_step(self, batch, _):
        batch = torch.cat([part for part in batch if part is not None]) if isinstance(batch, list) else batch
        loss = common.loss_of(self.layers, batch)
        self.seen.append([self.current_epoch, self.global_step, batch.tolist(), loss.item()])
        self.at("forward", self)
        return loss

    def on_train_epoch_start(self):
        self.at("epoch-start", self)

    def on_train_batch_end(self, *_):
        self.at("batch-end", self)

    def validation_step(self, batch, number):
        if number and not self.trainer.sanity_checking:
            self.at("validation", self)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.seen.append("validated")
            self.at("validated", self)

    def on_train_epoch_end(self):
        self.at("epoch-end", self)

    def configure_optimizers(self):
        if self.case.get("counts_steps"):  # as for OneCycleLR: Lightning then iterates before it restores
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: self.at("update", self))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Slurm(SLURMEnvironment):
    """Slurm's requeue, for ranks that torchrun has started."""

    main_address, main_port = "127.0.0.1", int(os.environ.get("MASTER_PORT", 0))

    def world_size(self):
        return RANKS

    def global_rank(self):
        return RANK

    def local_rank(self):
        return RANK


def fit(model, folder, start=None, callbacks=(), **for_loading):
    common.seed(RANK)
    Path("bin").mkdir(exist_ok=True)
    if not RANK and not Path("bin/scontrol").exists():
        Path("bin/scontrol").symlink_to("/bin/true")
    os.environ.update(
        SLURM_JOB_ID="1", SLURM_NODEID="0", PATH=f"{Path('bin').absolute()}:{os.environ['PATH']}"
    )
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    trainer = lightning.Trainer(
        default_root_dir=folder,
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        plugins=[Slurm()],
        precision="64-true",
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"accelerator": "cpu", "max_epochs": 3} | model.case.get("trainer", {}),
    )
    validation = model.case.get("validation")
    trainer.fit(model, val_dataloaders=validation and validation(), ckpt_path=start, **for_loading)
    return model.seen


def new_model(*arguments):
    common.seed(0)
    return Model(*arguments)


def shuffled(size=12, kind=DataLoader, **settings):
    return lambda model: kind(Noisy(size * RANKS), 4, shuffle=True, **settings)


def validation(**settings):
    return lambda: DataLoader(Noisy(8 * RANKS), 4, **settings)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
CASES = {
    "workers": {"train": shuffled(num_workers=2), "validation": validation()},
    "no-workers": {"train": shuffled(), "validation": validation(), "trainer": {"val_check_interval": 2}},
    "persistent": {"train": shuffled(**PERSISTENT), "validation": validation(**PERSISTENT)},
    "accumulating": {"train": shuffled(20, num_workers=1), "trainer": {"accumulate_grad_batches": 2}},
    "max-steps": {"train": shuffled(20), "trainer": {"max_steps": 8, "limit_train_batches": 3}},
    "counts-steps": {"train": shuffled(), "counts_steps": True},
    "stream": {"train": lambda model: DataLoader(Lines(4), 2, num_workers=2), "validation": validation()},
    "stream-no-workers": {"train": lambda model: DataLoader(StatefulLines(6), 2), "validation": validation()},
    "two-loaders": {"train": lambda model: [shuffled(8)(model), shuffled(20)(model)]},
    "reloading": {
        "train": lambda model: shuffled(12 + 4 * model.current_epoch)(model),
        "trainer": {"reload_dataloaders_every_n_epochs": 1},
    },
    "own-class": {"train": shuffled(kind=steadyloader.StatefulDataLoader), "validation": validation()},
}


def rest_of(whole, saved_at, moment):
    """What has to come after a resume. A step that had not changed the weights is made again."""
    steps = [number for number, event in enumerate(whole) if event != "validated"]
    if moment == "epoch-start":
        return whole[saved_at:]
    trained = max(number for number in steps if number < saved_at)
    is_stepped = trained == steps[-1] or whole[steps[steps.index(trained) + 1]][1] > whole[trained][1]
    if moment == "forward" or not is_stepped:
        return whole[min(number for number in steps if whole[number][1] == whole[trained][1]) :]
    return whole[saved_at:]


def check_moments(stride, *names):
    """Slurm's signal comes at each moment of the first two epochs, and the job goes on after it."""
    for name in names:
        moments = []

        def requeue(moment, model, moments=moments):
            if model.current_epoch < 2:
                moments.append((moment, len(model.seen)))
                signal.raise_signal(signal.SIGUSR1)

        whole = fit(new_model(CASES[name], requeue), name)
        assert whole == fit(new_model(CASES[name]), f"{name}-calm"), name
        for number, (moment, saved_at) in list(enumerate(moments, 1))[:: int(stride)]:
            resumed = fit(new_model(CASES[name]), f"{name}-resumed", f"{name}/hpc_ckpt_{number}.ckpt")
            assert resumed == rest_of(whole, saved_at, moment), (name, number, moment, saved_at)


def check_ranks_at_other_moments():
    """Each pair is where ranks 0 and 1 get the signal. With None, rank 1 waits in a collective meanwhile."""
    case = CASES["workers"]
    pairs = [(("batch-end", 1), None), (("forward", 2), None), (("forward", 2), ("batch-end", 1))]
    for number, pair in enumerate(pairs):

        def requeue(moment, model, pair=pair):
            if (moment, len(model.seen)) == pair[RANK]:
                model.trainer.strategy.barrier = lambda *_: (
                    None
                )  # which would meet another kind of collective
                signal.raise_signal(signal.SIGUSR1)
                del model.trainer.strategy.barrier

        whole = fit(new_model(case, requeue), f"skewed-{number}")
        assert fit(new_model(case), "resumed", f"skewed-{number}/hpc_ckpt_1.ckpt") == whole[1:], pair


def check_in_chunks():
    case = {"train": shuffled(20, num_workers=1)}
    whole, parts = fit(new_model(case), "whole"), []
    for steps in (3, 5, 8, 15):
        saver = ModelCheckpoint("chunks", "last", enable_version_counter=False)
        model = new_model(case | {"trainer": {"max_steps": steps}})
        parts += fit(model, "parts", "chunks/last.ckpt" if parts else None, [saver])
    assert parts == whole


class StandIn:
    """The generator of an accelerator that has been started, from which the model draws its dropout."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(RANK)
        torch.xpu.is_initialized = lambda: True
        torch.xpu.get_rng_state, torch.xpu.set_rng_state = self.generator.get_state, self.generator.set_state

    def __call__(self, moment, model):
        if moment == "forward":
            model.seen[-1].append(torch.rand((), generator=self.generator).item())


def check_the_accelerators_generator(kind):
    case = CASES["workers"] | ({"trainer": {"accelerator": "gpu"}} if kind == "gpu" else {})

    def seen(start, callbacks):
        model = new_model(case) if kind == "gpu" else new_model(case, StandIn())
        return fit(model, "saved", start, callbacks)

    whole = seen(None, [ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)])
    assert seen("saved/step=2.ckpt", []) == whole[2:]


RELEASED = {"workers": {"step=4": 5, "epoch=0": 4}, "stream-no-workers": {"step=2": 2}}
"""The checkpoints in tests/stored/, with the count of events before each."""


def check_stored_checkpoints():
    """They have a state of format 1 and nothing else. Another machine may round the losses otherwise."""

    def batches(events):
        return [event[:3] for event in events]

    for name, checkpoints in RELEASED.items():
        whole = fit(new_model(CASES[name]), "whole")
        for checkpoint, events in checkpoints.items():
            resumed = fit(
                new_model(CASES[name]), "resumed", STORED / "lightning-1" / f"{name}-{checkpoint}.ckpt"
            )
            assert batches(resumed) == batches(whole[events:]), (name, checkpoint)


def train(name, *last_steps):
    """Save every other step, and die at those steps."""

    def at(moment, model):
        if moment == "forward":
            common.log(name, model.seen[-1][1:])
            if str(model.global_step) in last_steps:
                kill()

    saver = ModelCheckpoint(name, "last", every_n_train_steps=2, enable_version_counter=False)
    last = Path(name, "last.ckpt")
    fit(new_model(CASES["workers"], at), name, last if last.exists() else None, [saver])


if __name__ == "__main__":
    common.main(globals())
