import contextlib
import gc
import multiprocessing
import os
import shutil
import subprocess
import threading
from multiprocessing import forkserver, resource_tracker
from pathlib import Path

import hypothesis
import pytest
import torch
from support import wait_for

import steadyloader
from steadyloader.engine.backends.linux import probe
from steadyloader.system import cgroups, proc

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _helpers():
    """multiprocessing's helper processes live on, so they start before any leak check."""
    multiprocessing.set_start_method("fork", force=True)
    forkserver.set_forkserver_preload(["torch", "steadyloader.engine.worker.entry"])
    resource_tracker.ensure_running()
    forkserver.ensure_running()
    multiprocessing.Value("i")  # as does its shared heap
    torch.set_num_threads(1)
    gc.freeze()  # each test's collection then looks only at what is new


def _descendants(pid):
    children = proc.children(pid)
    return children.union(*map(_descendants, children))


def _held():
    gc.collect()
    descriptors = {}
    for entry in Path("/proc/self/fd").iterdir():
        if entry.is_symlink():
            descriptors[entry.name] = os.readlink(entry)
    return {
        "processes": _descendants(os.getpid()),
        "descriptors": set(descriptors.items()),
        "mappings": {
            line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:steady" in line
        },
        "threads": {thread for thread in threading.enumerate() if thread.name.startswith("steadyloader")},
    }


@pytest.fixture(autouse=True)
def _isolated_and_leak_free(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    for name in [name for name in os.environ if name.startswith("STEADYLOADER_")]:
        monkeypatch.delenv(name)
    before = _held()
    yield
    steadyloader.uninstall()
    if request.node.stash.get(_FAILED, False):
        return  # pytest keeps a failed test's frames, and all that they hold
    # A worker that has cleaned up is reaped a moment after its epoch.
    with contextlib.suppress(AssertionError):
        gc.collect()
        wait_for(lambda: _descendants(os.getpid()) <= before["processes"], 5)
    leaked = {kind: now - before[kind] for kind, now in _held().items()}
    if request.node.get_closest_marker("uses_torchs_workers"):
        del leaked["descriptors"]  # its feeder threads close theirs when they get to it
    assert not any(leaked.values()), leaked


@pytest.fixture(scope="session")
def victim(tmp_path_factory):
    """The path of a C++ library with real bugs in it."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    library = tmp_path_factory.mktemp("native") / "libvictim.so"
    source = Path(__file__).with_name("victim.cpp")
    subprocess.run(
        ["c++", "-O2", "-fno-optimize-sibling-calls", "-shared", "-fPIC", "-pthread", source, "-o", library],
        check=True,
    )
    return str(library)


@pytest.fixture
def _no_clean_probe(monkeypatch):
    """A clean interpreter takes seconds. For tests of something else, it is one that cannot be had."""

    def refuse(args):
        raise RuntimeError("not in this test")

    monkeypatch.setattr(probe, "dumps_for_probe", refuse)


@pytest.fixture
def small_cgroup():
    """A new cgroup of 700 MB beneath this process's own."""
    own = cgroups.own_cgroup()
    folder = Path(own.folders[0] if own else "/nonexistent", f"steadyloader-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs to create a memory cgroup")
    try:
        limit = folder / ("memory.max" if own.version == 2 else "memory.limit_in_bytes")
        if not limit.exists():
            pytest.skip("needs the memory controller")
        limit.write_text(str(700 << 20))
        yield ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]
    finally:
        # The workers of a killed trainer take a moment to go.
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@pytest.fixture
def accelerator(monkeypatch):
    """Enough of one for batches that pin themselves."""
    if not hasattr(torch, "accelerator"):
        pytest.skip("needs torch.accelerator")
    chosen = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 5)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    return chosen


_FAILED = pytest.StashKey()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[_FAILED] = True
    return report


def pytest_configure(config):
    config.addinivalue_line("markers", "uses_torchs_workers: runs torch's own multi-process loader here")
