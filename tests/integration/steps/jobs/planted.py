"""Training jobs with four planted samples. One in the epoch's last batch has a label that is too high."""

import sys

import torch
from torch.utils.data import DataLoader

NAN, LARGE, LONG, LABEL = 301, 306, 311, 317
WORDS = "<script> the a film was not very good bad slow long and but plot acting".split()  # noqa: SIM905


def label_of(index):
    return 10 if index == LABEL and "typo" not in sys.argv else index % 10


def scale_of(index):
    return {NAN: torch.nan, LARGE: 10_000.0}.get(index, 1.0)


def words_of(index):
    generator = torch.Generator().manual_seed(index)
    length = 3000 if index == LONG else 4 + int(torch.randn((), generator=generator).mul(0.6).add(3).exp())
    return torch.randint(len(WORDS), (length,), generator=generator)


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 320

    def __getitem__(self, index):
        blotches = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(index))
        picture = torch.nn.functional.interpolate(blotches, (32, 32), mode="bilinear")[0]
        if torch.rand(()) < 0.5:
            picture = picture.flip(2)
        picture = (picture + torch.randn(3, 32, 32) / 50) * scale_of(index)
        return {"picture": picture, "label": label_of(index), "caption": words_of(index), "by": "<script>"}


def stack_pictures(samples):
    return torch.utils.data.default_collate([(sample["picture"], sample["label"]) for sample in samples])


def pictures():
    return DataLoader(Pictures(), 8, num_workers=2, collate_fn=stack_pictures)


def network():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(3 * 32 * 32, 10))


def pictures_with_lightning():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            pass

        def on_train_epoch_end(self):
            assert "typo" not in sys.argv, "a typo"

        def train_dataloader(self):
            return pictures()

        def val_dataloader(self):
            return DataLoader(range(64), 8)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(Classifier())


def pictures_with_accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model, loader = accelerator.prepare(network(), pictures())
    for number, (batch, labels) in enumerate(loader):
        assert loader.recent_batches[-1]["batch"] in (number, number + 1)
        accelerator.backward(torch.nn.functional.cross_entropy(model(batch), labels))


class Reviews(torch.utils.data.Dataset):
    def __len__(self):
        return 320

    def __getitem__(self, index):
        ids = words_of(index)
        text = " ".join(WORDS[word] for word in ids)
        weight = (1 + torch.rand(()).item()) * scale_of(index)
        return {"text": text, "input_ids": ids.tolist(), "weight": weight, "labels": label_of(index)}


def text_with_transformers():
    import transformers

    def padded(samples):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in samples], True)
        rest = {name: torch.tensor([each[name] for each in samples]) for name in ("weight", "labels")}
        return transformers.BatchEncoding({"input_ids": ids, **rest})

    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.dropout = torch.nn.EmbeddingBag(len(WORDS), 10), torch.nn.Dropout()

        def forward(self, input_ids, weight, labels):
            assert "typo" not in sys.argv, "a typo"
            losses = torch.nn.functional.cross_entropy(
                self.dropout(self.bag(input_ids)), labels, reduction="none"
            )
            return {"loss": (losses * weight).mean()}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *arguments):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    settings = transformers.TrainingArguments(
        "output",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=10,
        remove_unused_columns=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    InOrder(Bag(), settings, padded, Reviews()).train()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
