"""The Trainer with unusual loaders and callbacks: the resume is exact, or its own with one warning."""

import itertools

import common
import transformers
import with_transformers
from common import StatefulLines, StaysAtItsEnd, warnings_given, without_steadyloader
from support import Noisy
from torch.utils.data import DataLoader
from with_transformers import check_every_step, fit  # noqa: F401


class Peeking(transformers.TrainerCallback):
    def __init__(self, hook, batches=1):
        def peek(args, state, control, train_dataloader, **_):
            list(itertools.islice(train_dataloader, batches))

        setattr(self, hook, peek)


class CopiesItsCursor(StatefulLines):
    """Two iterators of it do not disturb each other."""

    def __iter__(self):
        for place in range(self.first_place(), self.size):
            self.place = place + 1
            yield Noisy()[place + 1000 * self.epoch]


with_transformers.CASES |= {
    "peek-at-steps": {"dataset": Noisy(8), "callbacks": [Peeking("on_step_end")]},
    "pass-at-steps": {"dataset": Noisy(8), "callbacks": [Peeking("on_step_begin", None)]},
    "peek-at-epochs": {"dataset": Noisy(6), "callbacks": [Peeking("on_epoch_begin")]},
    "peek-first": {"dataset": Noisy(6), "callbacks": [Peeking("on_train_begin")]},
    "peek-at-a-stream": {
        "dataset": lambda: CopiesItsCursor(8),
        "max_steps": 6,
        "dataloader_num_workers": 1,
        "callbacks": [Peeking("on_train_begin"), Peeking("on_step_end", 2)],
    },
    "stays-at-end": {"dataset": lambda: StaysAtItsEnd(5), "max_steps": 8},
}


class Unprepared(transformers.Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, 2, True, collate_fn=self.data_collator)


def check_a_loader_that_was_not_prepared():
    case = {"dataset": Noisy(8), "kind": Unprepared}
    fit(case, "whole")
    with without_steadyloader():
        plain = fit(case, "plain", "whole/checkpoint-2")
    with warnings_given() as given:
        assert fit(case, "resumed", "whole/checkpoint-2") == plain
    assert len(given) == 1 and "accelerator.prepare" in given[0], given


if __name__ == "__main__":
    common.main(globals())
