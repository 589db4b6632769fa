"""A library is known as one wherever it is installed."""

import importlib
import sys
import types
from pathlib import Path

import pytest
from support import raised_by

from steadyloader import DataLoader
from steadyloader.forensics.stacks import is_library
from steadyloader.spawning import user_modules


@pytest.fixture(params=["with a record", "without"])
def vendor(request, tmp_path, monkeypatch):
    """A folder as `pip install --target` leaves it, which also has a module of the user's."""
    folder = tmp_path / "vendor"
    for name in ("codec", "codec-1.0.dist-info"):
        (folder / name).mkdir(parents=True)
    (folder / "codec/__init__.py").write_text("def decode(index):\n    raise ValueError\n")
    (folder / "mine.py").write_text("import codec\ndef load(index):\n    codec.decode(index)\n")
    if request.param == "with a record":
        (folder / "codec-1.0.dist-info/RECORD").write_text("codec/__init__.py,sha256=x,40\n")
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("mine")
    del sys.modules["mine"], sys.modules["codec"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_report_has_the_locals_of_the_users_frames(vendor, workers):
    class Records:
        def __getitem__(self, index):
            vendor.load(index)

    incident, _ = raised_by(DataLoader(Records(), sampler=[0], num_workers=workers))
    frames = incident.evidence["python_stack"]
    assert [frame["function"] for frame in frames if "locals" in frame] == ["load", "__getitem__"]
    assert "open_files" not in incident.evidence


def test_a_clean_start_carries_only_the_users_modules(vendor):
    assert dict(user_modules._own_modules()).keys() & {"mine", "codec", "torch"} == {"mine"}


def test_the_folder_is_read_once(vendor):
    assert is_library(vendor.codec.__file__)
    Path("vendor").rename("moved")
    assert is_library(vendor.codec.__file__) and not is_library(vendor.__file__)


def test_torch_built_from_source(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__file__="/src/torch/__init__.py"))
    assert is_library("/src/torch/utils/data/dataset.py") and not is_library("/src/torch_train.py")
