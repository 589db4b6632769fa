"""Lightning with unusual loaders and callbacks: the resume is exact, or Lightning's own with one warning."""

import shutil
import time
from collections import deque

import common
import lightning
import numpy as np
import torch
import with_lightning
from common import RANK, Lines, StatefulLines, StaysAtItsEnd, warnings_given, without_steadyloader
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from support import STORED, Noisy
from torch.utils.data import DataLoader
from with_lightning import check_moments, fit, new_model, shuffled  # noqa: F401


def peek(moment, model):
    if moment in ("epoch-start", "batch-end"):
        next(iter(model.trainer.train_dataloader))


def set_epoch(moment, model):
    if moment == "epoch-start":
        model.trainer.train_dataloader.dataset.set_epoch(model.current_epoch)


class HoldsArrays(StatefulLines):
    def state_dict(self):
        extra = {
            np.int64(1): np.arange(3.0),
            "rows": deque([b"\xff", {2}], 5),
            "rng": np.random.PCG64(1).state,
        }
        return {"place": np.int64(super().state_dict()["place"]), "extra": extra}

    def load_state_dict(self, state):
        assert repr(state["extra"]) == repr(self.state_dict()["extra"])
        super().load_state_dict(state)


def streams(mode):
    return lambda model: CombinedLoader([DataLoader(Lines(4), 2), DataLoader(Lines(10), 2)], mode)


with_lightning.CASES |= {
    "peeking": {"train": shuffled(), "hook": peek},
    "peeking-workers": {"train": shuffled(num_workers=1), "hook": peek},
    "twice": {"train": lambda model: [shuffled()(model)] * 2},
    "stays-at-end": {"train": lambda model: DataLoader(StaysAtItsEnd(5), 2)},
    "cut-short": {
        "train": lambda model: DataLoader(StaysAtItsEnd(10), 2),
        "trainer": {"limit_train_batches": 3},
    },
    "max-size": {
        "train": lambda model: CombinedLoader([shuffled(4)(model), shuffled(16)(model)], "max_size")
    },
    "max-size-streams": {"train": streams("max_size")},
    "cycling-streams": {"train": streams("max_size_cycle")},
    "set-epoch": {"train": lambda model: DataLoader(Lines(6), 2), "hook": set_epoch},
    "set-epoch-workers": {"train": lambda model: DataLoader(Lines(6), 2, num_workers=1), "hook": set_epoch},
    "reloading-seldom": {
        "train": lambda model: shuffled(8 + 4 * model.current_epoch)(model),
        "trainer": {"reload_dataloaders_every_n_epochs": 2},
    },
    "arrays": {"train": lambda model: DataLoader(HoldsArrays(6), 2)},
}


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class ReadsAhead(DataLoader):
    def __iter__(self):
        yield from list(super().__iter__())


class Settings:
    pass


class HoldsAnObject(StatefulLines):
    def state_dict(self):
        return super().state_dict() | {"settings": Settings()}


def saved_at_step_2(case):
    shutil.rmtree("saved", ignore_errors=True)
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    return fit(new_model(case), "saved", None, [saver]), "saved/step=2.ckpt"


def is_lightnings_own(case, checkpoint, words):
    with without_steadyloader():
        plain = fit(new_model(case), "plain", checkpoint)
    with warnings_given() as given:
        assert fit(new_model(case), "resumed", checkpoint) == plain and plain
    assert len(given) == 1 and words in given[0], given


NOT_EXACT = {
    "wrapper": (lambda model: Wrapper(shuffled(20)(model)), "Wrapper has no state_dict"),
    "mixed": (lambda model: [shuffled(20)(model), Wrapper(shuffled(20)(model))], "Wrapper has no state_dict"),
    "reads-ahead": (shuffled(20, ReadsAhead), "place was not that of the batches"),
    "twice-persistent": (
        lambda model: [shuffled(40, **with_lightning.PERSISTENT)(model)] * 2,
        "place was not that of the batches",
    ),
}


def check_what_cannot_be_exact(*names):
    for name in names or NOT_EXACT:
        train, words = NOT_EXACT[name]
        is_lightnings_own({"train": train}, saved_at_step_2({"train": train})[1], words)


def check_another_batch_size():
    _, checkpoint = saved_at_step_2({"train": shuffled(20)})
    is_lightnings_own({"train": lambda model: DataLoader(Noisy(20), 2)}, checkpoint, "batch size 4")


def check_a_checkpoint_of_plain_lightning():
    case = {"train": lambda model: [shuffled(20)(model), Counted()], "trainer": {"limit_train_batches": 5}}
    with without_steadyloader():
        _, checkpoint = saved_at_step_2(case)
    is_lightnings_own(case, checkpoint, "not saved under --resumable")


class Counted:
    """A loader with a state of its own."""

    given = 0

    def __iter__(self):
        while True:
            self.given += 1
            yield torch.full((1, 5), float(self.given), dtype=torch.float64)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def check_plain_lightning_resumes_from_ours():
    for train in (shuffled(20), lambda model: CombinedLoader([shuffled(20)(model), Counted()])):
        case = {"train": lambda model, train=train: train(model), "trainer": {"limit_train_batches": 5}}
        with without_steadyloader():
            expected = fit(new_model(case), "plain", saved_at_step_2(case)[1])
        _, checkpoint = saved_at_step_2(case)
        with without_steadyloader():
            assert fit(new_model(case), "plain", checkpoint) == expected


def check_an_object_in_a_datasets_state():
    case = {"train": lambda model: DataLoader(HoldsAnObject(10), 2)}
    whole, checkpoint = saved_at_step_2(case)
    assert torch.load(checkpoint, weights_only=True)["global_step"] == 2
    if tuple(map(int, lightning.__version__.split(".")[:2])) >= (2, 6):
        is_lightnings_own(case, checkpoint, "add_safe_globals")
        assert fit(new_model(case), "resumed", checkpoint, weights_only=False) == whole[2:]
    with torch.serialization.safe_globals([Settings]):
        assert fit(new_model(case), "resumed", checkpoint) == whole[2:]


def check_stored_records():
    """Each is from step 2. Another machine may round the losses otherwise."""
    for name in ("workers", "arrays"):
        case = with_lightning.CASES[name]
        whole = [event[:3] for event in fit(new_model(case), "whole")]
        resumed = fit(new_model(case), "resumed", STORED / "lightning-record-1" / f"{name}.ckpt")
        assert [event[:3] for event in resumed] == whole[2:], name


def check_a_dump_on_rank_0_alone():
    seconds = []

    def dump(moment, model):
        if moment == "batch-end" and not RANK:
            began = time.monotonic()
            assert model.trainer._checkpoint_connector.dump_checkpoint()["global_step"]
            seconds.append(time.monotonic() - began)

    with warnings_given() as given:
        fit(new_model({"train": shuffled()}, dump), "dumped")
    assert RANK or (len(seconds) == 9 and sum(seconds) < 15 and len(given) == 1), (seconds, given)


if __name__ == "__main__":
    common.main(globals())
