"""The package, installed as users install it, runs the demo outside the checkout."""

import shutil
import site
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support import ROOT, run


def call(*command):
    status, output = run([str(word) for word in command])
    assert status == 0, output
    return output


def wheel():
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    (built,) = Path("dist").iterdir()
    with zipfile.ZipFile(built) as archive:
        assert built.name.endswith("-py3-none-any.whl") and "steadyloader/py.typed" in archive.namelist()
    return built


def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_the_demo(source):
    venv.create("fresh", symlinks=True)
    python = Path("fresh/bin/python").absolute()
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source())
    # torch and the dependencies are borrowed, as a plain folder, so that the checkout's own install is not.
    (packages,) = Path("fresh").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert "fresh" in call(python, "-c", "import steadyloader; print(steadyloader.__file__)")
    shutil.copy(ROOT / "examples/train.py", ".")
    output = call("fresh/bin/steadyloader", "run", "--on-bad-sample", "skip", "train.py", "pictures")
    assert "Sample 137 crashes its worker" in output and "training finished" in output
