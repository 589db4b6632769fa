"""`exclude` goes by class and size, and refuses a list whose indices have come to mean other files."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import OFFLINE, command, needs, run_script, segfault, write_script
from torch.utils import data

from steadyloader import DataLoader

pytestmark = pytest.mark.usefixtures("_no_clean_probe")


def frame(paths):
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame({"label": ["cat"] * len(paths), "path": paths})


TABLES = {
    "strings": list,
    "paths": lambda paths: list(map(Path, paths)),
    "pairs": lambda paths: [(path, 0) for path in paths],
    "dicts": lambda paths: [{"boxes": "all.json", "image": path} for path in paths],
    "names": lambda paths: list(map(os.path.basename, paths)),
    "ids": lambda paths: [Path(path).stem for path in paths],
    "array": np.array,
    "frame": frame,
}


class Files:
    """Gives the number in each file of a folder. An empty file is bad."""

    def __init__(self, folder="files", table="strings", fault=None):
        paths = sorted(map(str, Path(folder).iterdir()))
        self.table, self.path_of, self.fault = TABLES[table](paths), paths.__getitem__, fault

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        path = self.path_of(index)
        text = Path(path).read_text()
        if not text and self.fault:
            self.fault()
        return int(text)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def write_files(folder="files", numbers=range(10, 18), bad=13):
    Path(folder).mkdir()
    for number in numbers:
        Path(folder, f"n{number}.txt").write_text("" if number == bad else str(number))


def replace_a_file(number):
    Path(f"files/n{number}.txt").unlink()
    Path("files/n99.txt").write_text("99")


def loader_of(dataset, **options):
    return DataLoader(dataset, None, on_bad_sample="skip", **options)


def listing(dataset, **options):
    list(loader_of(dataset, report_dir="found", **options))
    return "found"


GOOD = [10, 11, 12, 14, 15, 16, 17]


@pytest.mark.parametrize("deleted", [11, 13])
@pytest.mark.parametrize("table", TABLES)
def test_one_file_deleted_and_another_added(table, deleted):
    write_files()
    found = listing(Files(table=table))
    loader = loader_of(Files(table=table), exclude=found)
    assert list(loader) == GOOD and not loader.incidents
    del loader
    replace_a_file(deleted)
    with pytest.raises(ValueError, match=r"n13.txt at index 3, which now is .*n14.* stale"):
        iter(loader_of(Files(table=table), exclude=found))


@pytest.mark.parametrize(
    "wrap",
    [Wrapper, lambda files: data.Subset(files, [7, 3]), lambda files: data.ConcatDataset([range(3), files])],
)
def test_behind_another_dataset(wrap):
    write_files()
    found = listing(wrap(Files()))
    replace_a_file(11)
    with pytest.raises(ValueError, match="stale"):
        iter(loader_of(wrap(Files()), exclude=found))


def test_the_check_neither_forks_nor_loads(monkeypatch):
    write_files()
    found = listing(Files(fault=segfault), num_workers=1)
    monkeypatch.delattr(os, "fork")
    assert list(loader_of(Files(fault=segfault), exclude=found)) == GOOD
    replace_a_file(11)
    with pytest.raises(ValueError, match="stale"):
        iter(loader_of(Files(fault=segfault), exclude=found))


def test_the_data_may_move_and_may_change_after_the_listed_samples():
    write_files()
    found = listing(Files())
    replace_a_file(17)
    shutil.move("files", "scratch")
    assert list(loader_of(Files("scratch"), exclude=found)) == [*GOOD[:-1], 99]


@pytest.mark.parametrize(
    ("file", "is_stale"), [("files/n13.txt", False), ("masks/n13_mask.txt", False), ("files/n12.txt", True)]
)
@pytest.mark.parametrize("index", [3, 3.0])
def test_a_scan_that_has_only_the_file_that_failed(index, file, is_stale):
    write_files()
    entry = {"cause": "bad-sample", "confidence": "proved", "sample": {"index": index}, "files": [file]}
    loader = {"dataset": "Files", "size": 8, "bad_samples": [entry]}
    Path("scan.json").write_text(json.dumps({"format": 1, "kind": "scan", "loaders": [loader]}))
    if is_stale:
        with pytest.raises(ValueError, match="stale"):
            iter(loader_of(Files(), exclude="scan.json"))
    else:
        assert list(loader_of(Files(), exclude="scan.json")) == GOOD


def test_files_tell_two_datasets_of_one_class_and_size_apart():
    write_files()
    write_files("others", bad=None)
    found = listing(Files())
    others, files = (loader_of(Files(folder), exclude=found) for folder in ("others", "files"))
    assert (list(others), list(files)) == (list(range(10, 18)), GOOD)


def test_run_refuses_a_stale_scan():
    write_files()
    script = write_script("""
        import glob
        from torch.utils.data import DataLoader

        class Files:
            def __init__(self):
                self.paths = sorted(glob.glob("files/*"))

            def __len__(self):
                return len(self.paths)

            def __getitem__(self, index):
                return int(open(self.paths[index]).read())

        print(list(DataLoader(Files(), None)))
    """)
    Path("scan.json").write_text(command("scan", "--json", script)[1])
    replace_a_file(11)
    status, output, errors = command("run", "--exclude", "scan.json", script)
    assert (status, output) == (1, "") and "The list is stale" in errors


@pytest.mark.slow
@needs("lightning")
@pytest.mark.parametrize("training_size", [8, 16])
def test_validation_is_still_covered_after_lightning_resumes_in_mid_epoch(training_size):
    script = f"""
        import os, lightning, torch
        from lightning.pytorch.callbacks import ModelCheckpoint
        from torch.utils.data import DataLoader
        from support import Noisy, error

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(5, 1)

            def training_step(self, batch, _):
                return self.layer(batch.float()).sum()

            def validation_step(self, batch, _):
                print("validated")

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.001)

            def train_dataloader(self):
                return DataLoader(Noisy({training_size}), 2)

            def val_dataloader(self):
                return DataLoader(Noisy(8, {{1: error}}), 2)

        saved = "last.ckpt" if os.path.exists("last.ckpt") else None
        trainer = lightning.Trainer(
            max_steps=10 if saved else 2, logger=False, enable_progress_bar=False, accelerator="cpu",
            callbacks=[ModelCheckpoint(".", every_n_train_steps=1, save_last=True)],
        )
        trainer.fit(Model(), ckpt_path=saved)
    """
    assert run_script(script, "--on-bad-sample", "skip", "--report-dir", "found", env=OFFLINE)[0] == 0
    status, output = run_script(script, "--exclude", "found", env=OFFLINE)
    assert status == 0 and "validated" in output, output
