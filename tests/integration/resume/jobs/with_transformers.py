"""The transformers Trainer, resumed from each of its checkpoints."""

import gc
import os
import signal
import sys
from pathlib import Path

import common
import torch
import transformers
from common import RANK, RANKS, Lines, StatefulLines
from support import Noisy, kill, wait_for

transformers.logging.set_verbosity_error()
# On several ranks transformers 4 loads the optimizer onto "cpu:0", which torch does not know.
torch.serialization.register_package(
    100, lambda storage: None, lambda storage, location: storage if location == "cpu:0" else None
)


class Model(torch.nn.Module):
    def __init__(self, at_step):
        super().__init__()
        self.layers, self.seen, self.at_step = common.model(), [], at_step

    def forward(self, rows):
        loss = common.loss_of(self.layers, rows)
        if self.training:
            self.seen.append([self.step(), rows.tolist(), loss.item()])
            self.at_step(self)
        return {"loss": loss}


def collate(rows):
    """It masks at random, as the collators for language models do."""
    rows = torch.stack(rows)
    return {"rows": rows * (torch.rand(rows.shape) > 0.1)}


def fit(case, folder, start=None, at_step=id, callbacks=(), **more):
    common.seed(0)
    model, settings = Model(at_step), dict(case, **more)
    dataset, kind = settings.pop("dataset"), settings.pop("kind", transformers.Trainer)
    callbacks = settings.pop("callbacks", callbacks)
    arguments = transformers.TrainingArguments(
        folder,
        **{"num_train_epochs": 2, "save_steps": 1, "learning_rate": 0.01} | settings,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = kind(model, arguments, collate, dataset() if callable(dataset) else dataset, Noisy(4 * RANKS))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.callback_handler.callbacks[:0] = callbacks
    model.step = lambda: trainer.state.global_step
    common.seed(RANK)
    trainer.train(start)
    trainer.accelerator.wait_for_everyone()
    return model.seen


EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
CASES = {
    "workers": {"dataset": lambda: Noisy(8 * RANKS), "dataloader_num_workers": 2, **EVALUATING},
    "no-workers": {"dataset": lambda: Noisy(10 * RANKS), "gradient_accumulation_steps": 2, **EVALUATING},
    "persistent": {
        "dataset": lambda: Noisy(6 * RANKS),
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        **EVALUATING,
    },
    "stream": {"dataset": lambda: StatefulLines(4 * RANKS), "dataloader_num_workers": 2, "max_steps": 10},
    "stream-no-workers": {"dataset": lambda: StatefulLines(8 * RANKS), "max_steps": 10},
    "no-state": {"dataset": lambda: Lines(6 * RANKS), "dataloader_num_workers": 2, "max_steps": 8},
    "sharded": {
        "dataset": lambda: StatefulLines(8 * RANKS),
        "max_steps": 6,
        "accelerator_config": {"dispatch_batches": False},
    },
}


def after(whole, step):
    return [event for event in whole if event[0] >= step]


def check_every_step(*names):
    for name in names:
        whole = fit(CASES[name], name)
        for step in range(1, whole[-1][0] + 1):
            resumed = fit(CASES[name], "resumed", f"{name}/checkpoint-{step}", save_strategy="no")
            assert resumed == after(whole, step), (name, step)


def check_a_stream_goes_straight_to_its_place():
    for workers in (0, 1):
        case = {"dataloader_num_workers": workers, "max_steps": 105, "save_steps": 100}
        whole = fit(case | {"dataset": StatefulLines(1000)}, "whole")
        stream = StatefulLines(1000, counts_loads=True)
        assert fit(case | {"dataset": stream}, "resumed", "whole/checkpoint-100") == whole[100:]
        assert stream.loads.path.stat().st_size < 50, stream.loads.path.stat().st_size


class Terminating(transformers.TrainerCallback):
    """Sends SIGTERM, and waits until the Trainer is due to save in this same hook."""

    def __init__(self, hook, step):
        def terminate(args, state, control, **_):
            if state.global_step == step:
                manager = signal.getsignal(signal.SIGTERM).__self__
                manager.kill_wait = 0
                os.kill(os.getpid(), signal.SIGTERM)
                wait_for(lambda: manager.is_checkpoint_requested)

        setattr(self, hook, terminate)


def check_sigterm(*names):
    moments = [
        ("on_step_begin", 3),
        ("on_pre_optimizer_step", 1),
        ("on_pre_optimizer_step", 4),
        ("on_step_end", 5),
    ]
    for name in names:
        case = CASES[name] | {"save_strategy": "no"}
        whole = fit(case, "whole")
        for hook, step in moments:
            folder = f"{name}-{hook}-{step}"
            fit(case, folder, callbacks=[Terminating(hook, step)], enable_jit_checkpoint=True)
            assert fit(case, "resumed", f"{folder}/checkpoint-{step}") == after(whole, step), folder


class ByTheClock(Lines):
    def __iter__(self):
        return (row + int.from_bytes(os.urandom(2), sys.byteorder) for row in super().__iter__())


class ForgetsItsBuffer(StatefulLines):
    def __iter__(self):
        buffer = []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) > 6:
                yield buffer.pop(int(row[0]) % 5)


def records(events):
    return [row[0] for _, rows, _ in events for row in rows]


def check_streams_are_read_again_if_they_must():
    """As the Trainer does by itself, however long that takes."""
    os.environ["STEADYLOADER_MAX_RECOVERY_TIME"] = "0.000001"
    for workers in (0, 2):
        case = {"dataloader_num_workers": workers, "max_steps": 16, "save_steps": 12}
        for dataset, repeats in {Lines: True, ForgetsItsBuffer: True, ByTheClock: False}.items():
            case["dataset"] = lambda dataset=dataset: dataset(100)
            whole, resumed = fit(case, "whole"), fit(case, "resumed", "whole/checkpoint-12")
            assert len(resumed) == 4 and (records(resumed) == records(whole[12:])) == repeats, (
                workers,
                dataset,
            )


def check_a_checkpoint_without_the_file():
    """The Trainer skips by itself then, and a stream's next checkpoint is exact again."""
    for name in ("workers", "stream"):
        whole = fit(CASES[name], name)
        Path(name, "checkpoint-1", "steadyloader_rank_0.pt").unlink()
        skipped = fit(CASES[name], "skipped", f"{name}/checkpoint-1")
        again = fit(CASES[name], "again", "skipped/checkpoint-2")
        assert len(skipped) == len(whole) - 1 and len(again) == len(whole) - 2
        assert again == skipped[1:] or name != "stream"


def train(name, *last_steps):
    def at_step(model):
        common.log(name, model.seen[-1])
        if str(model.step()) in last_steps:
            kill()

    fit(
        CASES["workers"],
        name,
        any(Path(name).glob("checkpoint-*")),
        at_step,
        save_steps=2,
        num_train_epochs=3,
    )
    if torch.distributed.is_initialized():  # or a thread of gloo's may abort the interpreter's exit
        gc.collect()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    common.main(globals())
