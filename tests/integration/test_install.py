import inspect
import multiprocessing.dummy
import pickle
import sys

import pytest
import torch
from support import Noisy, error, ids, outline, run, run_script
from torch.utils import data

import steadyloader
from steadyloader.engine import selection


def is_ours(loader):
    return type(iter(loader)).__module__.startswith("steadyloader")


class Endless(data.DataLoader):
    """As ultralytics does: the iterator is made without `__iter__`."""

    on_bad_sample = "means something else"

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.batches = self._get_iterator()


def test_install_reaches_existing_loaders_and_subclasses():
    earlier = data.DataLoader(Noisy(8, {3: error}), 4, num_workers=1)
    signature = inspect.signature(data.DataLoader)
    steadyloader.install()
    steadyloader.install(on_bad_sample="skip")
    line, later = inspect.currentframe().f_lineno, Endless(Noisy(8, {3: error}), 4, num_workers=1)
    assert ids(earlier) == ids(later.batches) == [0, 1, 2, 4, 5, 6, 7]
    assert outline(earlier) == [("bad-sample", "skipped", 3)]
    assert later.incidents[0].loader["built_at"] == f"{__file__}:{line}"
    assert inspect.signature(data.DataLoader) == signature
    assert b"steadyloader.casebook" not in pickle.dumps(earlier)


def test_uninstall_restores_torch():
    before = dict(vars(data.DataLoader))
    steadyloader.install()
    steadyloader.uninstall()
    steadyloader.uninstall()
    assert dict(vars(data.DataLoader)) == before and not is_ours(data.DataLoader([1]))


def test_uninstall_beneath_someone_elses_patch():
    steadyloader.install()
    ours = data.DataLoader._get_iterator
    data.DataLoader._get_iterator = lambda self: ours(self)
    try:
        steadyloader.uninstall()
        assert not is_ours(data.DataLoader([1]))
        steadyloader.install()
        assert is_ours(data.DataLoader([1]))
    finally:
        data.DataLoader._get_iterator = ours


def test_the_disable_variable(monkeypatch):
    steadyloader.install()
    monkeypatch.setenv("STEADYLOADER_DISABLE", "1")
    assert not is_ours(steadyloader.DataLoader([1])) and not is_ours(data.DataLoader([1]))


@pytest.fixture
def _fresh_checks():
    yield [selection.torchs_obstacle.cache_clear(), selection.warn_of_fallback.cache_clear()]
    selection.torchs_obstacle.cache_clear()


@pytest.mark.usefixtures("_fresh_checks")
def test_an_old_torchs_loader_takes_over_with_one_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "1.13.1")
    with pytest.warns(RuntimeWarning, match="1.13.1") as warnings:
        assert [is_ours(steadyloader.DataLoader([1])) for _ in range(2)] == [False, False]
    assert len(warnings) == 1


class Threads(multiprocessing.context.SpawnContext):
    Process = multiprocessing.dummy.DummyProcess


@pytest.mark.uses_torchs_workers
@pytest.mark.usefixtures("_fresh_checks")
def test_a_context_of_threads_is_left_to_torch():
    loader = data.DataLoader([1], num_workers=1, multiprocessing_context=Threads())
    with pytest.warns(RuntimeWarning, match="Threads"):
        assert selection.make_iterator(loader, lambda _: "torch's") == "torch's"


def test_importing_the_package_imports_no_torch():
    assert run(
        [sys.executable, "-c", "import sys, steadyloader.cli.main; print('torch' in sys.modules)"]
    ) == (0, "False\n")


@pytest.mark.parametrize(
    "change",
    [
        "del torch.utils.data._utils.worker._generate_state",
        "del torch.utils.data.dataloader._BaseDataLoaderIter._reset",
    ],
)
def test_a_torch_whose_private_names_have_moved_gets_one_warning(change):
    status, output = run_script(f"""
        import torch
        {change}
        print([list(torch.utils.data.DataLoader([1], None)) for _ in range(2)])
    """)
    assert (
        status == 0 and "[[1], [1]]" in output and output.count("steadyloader is using torch's own") == 1
    ), output
