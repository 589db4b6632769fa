import contextlib
import gc
import multiprocessing
import os
import shutil
import subprocess
import threading
import types
from multiprocessing import forkserver, resource_tracker
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import hypothesis
import psutil
import pytest
import torch
from support import wait_for

import steadyloader
from steadyloader.spawning import clean_pickler
from steadyloader.system import cgroups, proc
from steadyloader.system.platforms import IS_LINUX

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
    multiprocessing.set_start_method(os.environ.get("START_METHOD", "fork"), force=True)
    if not IS_LINUX:
        ForkingPickler.reducer_override = _by_value_if_local
    forkserver.set_forkserver_preload(["torch", "steadyloader.engine.worker.serving"])
    resource_tracker.ensure_running()
    forkserver.ensure_running()
    multiprocessing.Value("i")  # as does its shared heap
    torch.set_num_threads(1)
    gc.freeze()  # each test's collection then looks only at what is new


def _by_value_if_local(pickler, value):
    """Tests that are written for fork have lambdas and local classes in their datasets."""
    if isinstance(value, type | types.FunctionType) and "<" in value.__qualname__:
        return clean_pickler.loads_one, (clean_pickler.dumps_one(value),)
    return NotImplemented


def _descendants(pid):
    children = psutil.Process(pid).children(recursive=True)
    return {child.pid for child in children if not _is_torchs_manager(child)}


def _is_torchs_manager(process):
    """It stays for as long as any process that has used it."""
    with contextlib.suppress(psutil.Error):
        return process.name().startswith("torch_shm")
    return False


def _our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("steadyloader")}


def _held():
    gc.collect()
    descriptors = {}
    for entry in Path("/proc/self/fd").iterdir():
        if entry.is_symlink():
            descriptors[entry.name] = os.readlink(entry)
    if not IS_LINUX:  # torch keeps a socket to each of its managers
        descriptors = {fd: name for fd, name in descriptors.items() if not name.startswith("socket:")}
    return {
        "processes": _descendants(os.getpid()),
        "descriptors": set(descriptors.items()),
        "mappings": {
            line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:steady" in line
        },
        "threads": _our_threads(),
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
    # A worker that has cleaned up is reaped a moment after its epoch, and a pipe's thread ends with the pipe.
    with contextlib.suppress(AssertionError):
        gc.collect()
        wait_for(lambda: _descendants(os.getpid()) <= before["processes"], 5)
        wait_for(lambda: _our_threads() <= before["threads"], 5)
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

    if IS_LINUX:
        monkeypatch.setattr("steadyloader.engine.backends.linux.probe.dumps_for_probe", refuse)


@pytest.fixture
def _no_leftover_mappings(monkeypatch):
    """What other tests have left mapped would rule out reading ahead."""
    from steadyloader.engine.read_ahead import sharing

    paths = [mapping.path for mapping in proc.shared_mappings(os.getpid())]
    monkeypatch.setattr(sharing, "_ONLY_INHERITED", (*sharing._ONLY_INHERITED, *paths))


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


def pytest_collection_modifyitems(items):
    for item in () if IS_LINUX else items:
        asks_for_forks = "fork" in item.name.partition("[")[2].rstrip("]").split("-")
        if asks_for_forks or item.get_closest_marker("needs_linux"):
            item.add_marker(pytest.mark.skip(reason="needs Linux, or forked workers"))


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_linux: is skipped on the portable backend")
    config.addinivalue_line("markers", "slow: takes long, mostly to import a framework")
    config.addinivalue_line("markers", "uses_torchs_workers: runs torch's own multi-process loader here")
