"""Loaders that call torch's iterator classes themselves, and those of a later torch."""

import inspect
import random
import warnings

import numpy as np
import pytest
import torch
from support import Noisy, Times, ids, kill, recoveries, run_script
from torch.utils import data
from torch.utils.data import dataloader

import steadyloader
from steadyloader.engine import selection

pytestmark = pytest.mark.uses_torchs_workers

ITERATORS = {0: dataloader._SingleProcessDataLoaderIter, 2: dataloader._MultiProcessingDataLoaderIter}


class NoLoader:
    """It has only what torch's iterators read, as fastai's has."""

    def __init__(self, loader):
        vars(self).update(vars(loader), _auto_collation=True, _index_sampler=loader.batch_sampler)
        self.multiprocessing_context, self.batch_size = None, None
        del self.sampler, self.batch_sampler, self.batch_size


def direct(dataset, workers, wrap):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    batches = ITERATORS[workers](wrap(data.DataLoader(dataset, 4, True, num_workers=workers)))
    return type(batches), [batch.tolist() for batch in batches]


@pytest.mark.parametrize("wrap", [lambda loader: loader, NoLoader], ids=["a loader", "another object"])
@pytest.mark.parametrize("workers", ITERATORS)
def test_a_direct_call_is_served_until_uninstall(workers, wrap):
    theirs = direct(Noisy(), workers, wrap)
    incidents = []
    steadyloader.install(on_incident=incidents.append)
    kind, batches = direct(Noisy(faults={13: Times(kill, times=bool(workers))}), workers, wrap)
    assert batches == theirs[1] and issubclass(kind, ITERATORS[workers]) and kind is not theirs[0]
    assert [each.evidence["recovery"] for each in incidents] == ["verified"] * bool(workers)
    steadyloader.uninstall()
    assert direct(Noisy(), workers, wrap) == theirs


@pytest.fixture
def _a_later_torch(monkeypatch):
    original = data.DataLoader.__init__

    def init(self, *arguments, novelty="off", **keywords):
        original(self, *arguments, **keywords)
        self.novelty = novelty

    signature = inspect.signature(original)
    novelty = inspect.Parameter("novelty", inspect.Parameter.KEYWORD_ONLY, default="off")
    init.__signature__ = signature.replace(parameters=[*signature.parameters.values(), novelty])
    monkeypatch.setattr(data.DataLoader, "__init__", init)
    selection.warn_of_fallback.cache_clear()


@pytest.mark.usefixtures("_a_later_torch")
def test_an_unknown_argument_gives_its_loader_to_torch_with_one_warning():
    loader = steadyloader.DataLoader(Noisy(faults={13: Times(kill)}), 4, num_workers=2, novelty="off")
    assert ids(loader) == list(range(24)) and recoveries(loader) == ["verified"]
    loader = steadyloader.DataLoader(Noisy(), 4, num_workers=2, novelty="on")
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", RuntimeWarning)
        assert [type(iter(loader)) for _ in range(2)] == [ITERATORS[2]] * 2
    assert ["novelty" in str(each.message) for each in given] == [True]


@pytest.mark.parametrize("module", ["steadyloader.engine.selection", "steadyloader.options"])
def test_a_fault_in_the_start_up_hook_lets_torch_be_imported(module):
    source = f"""
        import sys

        class Broken:
            def find_spec(self, name, *_):
                if name == {module!r}:
                    raise OSError("as on an unknown system")

        sys.meta_path.insert(0, Broken())
        import torch
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
    """
    status, output = run_script(source)
    assert status == 0 and output.count("torch's own loader is used") == 1, output


def test_a_fetcher_that_a_subclass_puts_in_is_used(caplog):
    class Tenfold:
        def fetch(self, indices):
            return [10 * index for index in indices]

    class Loader(data.DataLoader):
        def _get_iterator(self):
            batches = ITERATORS[0](self)
            batches._dataset_fetcher = Tenfold()
            return batches

    steadyloader.install()
    assert list(Loader(range(4), 2)) == [[0, 10], [20, 30]]
    assert caplog.text.count("replaced its iterator's fetcher") == 1
