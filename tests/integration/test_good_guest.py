"""The loader leaves the job's own variables and warnings as they are with torch's."""

import sys
import weakref

import pytest
import torch
from support import LAUNCHER, Noisy, error, needs, run, write_script
from torch.utils import data

import steadyloader
from steadyloader.forensics.frame_locals import locals_of


class Trainer:
    def frees_its_checkpoint(self, kind):
        checkpoint = torch.zeros(1)
        is_held = weakref.ref(checkpoint)
        list(kind(range(4), num_workers=1))
        del checkpoint
        return is_held() is None


@pytest.mark.parametrize("kind", [data.DataLoader, steadyloader.DataLoader])
def test_a_method_that_builds_a_loader_can_free_its_locals(kind):
    steadyloader.install()
    assert Trainer().frees_its_checkpoint(kind)


def test_a_running_frame_in_an_errors_chain_can_free_its_locals():
    checkpoint = torch.zeros(1)
    is_held = weakref.ref(checkpoint)
    try:
        error()
    except ValueError as caught:
        earlier = caught

    def fail():
        raise KeyError from earlier

    with pytest.raises(KeyError):
        list(steadyloader.DataLoader(Noisy(2, {1: fail})))
    del checkpoint
    assert is_held() is None


def test_the_dict_from_locals_is_left_to_whoever_holds_it():
    number = 7
    held = locals()
    assert locals_of(sys._getframe())["number"] == held["number"] == number


WARNINGS = """
    import os, sys, warnings, torch
    from MODULE import KIND as Loader

    class Longer(torch.utils.data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(range(2))

    def show(message, category, file, line, *_):
        if "pin_memory" in str(message) or "worker processes" in str(message) or "Length" in str(message):
            print(file, line, str(message)[:30])

    def load():
        for workers in (0, 1):
            for _ in Loader(range(2), num_workers=workers, pin_memory=True):
                pass
        for _ in Loader(range(2), num_workers=2):
            pass

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    warnings.showwarning = show
    warnings.simplefilter("always")
    load()
    if Loader is torch.utils.data.DataLoader:
        for workers in (0, 1):
            len(loader := Loader(Longer(), num_workers=workers))
            for _ in loader:
                pass
    print("filtered")
    warnings.filterwarnings("ignore", module="torch")
    load()
"""


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("torch.utils.data", "DataLoader"),
        pytest.param("torchdata.stateful_dataloader", "StatefulDataLoader", marks=needs("torchdata")),
    ],
)
def test_torchs_warnings_come_from_the_same_lines_and_obey_the_same_filters(module, kind):
    script = write_script(WARNINGS.replace("MODULE", module).replace("KIND", kind))
    status, output = run([sys.executable, script])
    assert status == 0 and "This DataLoader will create" in output and output.endswith("filtered\n")
    assert run([*LAUNCHER, script]) == (status, output)
