import pickle
from pathlib import Path

import numpy as np
import pytest
from support import Noisy, Times, epochs, kill, raised_by, reports, run_script, write_script
from torch.utils import data

from steadyloader import DataLoader
from steadyloader.spawning import clean_pickler


@pytest.mark.uses_torchs_workers
def test_the_batches_are_a_forks_also_after_a_kill():
    ours = DataLoader(Noisy(faults={13: Times(kill)}), 3, shuffle=True, num_workers=1, clean_start=True)
    assert epochs(ours) == epochs(data.DataLoader(Noisy(), 3, shuffle=True, num_workers=1))


def test_a_script_as_people_write_it():
    """No main guard, a lambda, changed globals here and in modules, and batches of its own classes."""
    write_script(
        """
        import threading, types
        cfg = types.SimpleNamespace(scale=1)
        OFFSET, MISSING, LOCK = 0, object(), threading.Lock()

        class Defaults:
            bias = 0

        def shifted(value, extra=MISSING):
            with LOCK:
                return value + OFFSET + Defaults.bias + (0 if extra is MISSING else 999)
        """,
        "settings.py",
    )
    write_script(
        "from settings import cfg\ndef scaled(value, cfg=cfg): return value * cfg.scale", "helpers.py"
    )
    write_script("FACTOR = 1\ndef factor(): return FACTOR", "by-path.py")
    status, output = run_script(
        """
        import dataclasses, importlib.util, sys, torch
        from torch.utils.data import DataLoader
        import helpers, settings

        spec = importlib.util.spec_from_file_location("recipe", "by-path.py")
        recipe = sys.modules["recipe"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(recipe)
        print("started")

        @dataclasses.dataclass
        class Batch:
            values: list

        class Numbers:
            transform = staticmethod(lambda value: value * SIGN * recipe.factor())

            def __len__(self):
                return 2

            def __getitem__(self, index):
                from settings import shifted
                return self.transform(shifted(helpers.scaled(index))), str(torch.ones(1).dtype)

        SIGN, recipe.FACTOR = -1, 2
        settings.cfg.scale, settings.OFFSET, settings.Defaults.bias = 10, 100, 1000
        torch.set_default_dtype(torch.float64)
        (batch,) = DataLoader(Numbers(), 2, num_workers=1, collate_fn=Batch)
        assert batch == Batch([(-2200, "torch.float64"), (-2220, "torch.float64")]), batch
        """,
        "--clean-start",
    )
    assert (status, output) == (0, "started\n")


def test_a_global_that_cannot_be_carried_is_mentioned():
    write_script("import threading\nSTATE = {'lock': threading.Lock()}\ndef same(x): return x", "state.py")
    source = """
        import state, torch
        print(list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=state.same)))
    """
    status, output = run_script(source, "--clean-start")
    assert status == 0 and "state.STATE is as importing makes it" in output and "[[1]]" in output


@pytest.mark.parametrize("mode", ["r", "rb"])
@pytest.mark.parametrize(
    "start",
    [{"clean_start": True}, {"multiprocessing_context": "spawn"}, {"multiprocessing_context": "forkserver"}],
)
def test_what_cannot_be_carried_over_is_named_by_its_path(start, mode):
    inner = Noisy()
    with open(__file__, mode) as file:
        inner.owner = dataset = data.Subset(inner, [0])
        inner.readers = [None, {"file": file}]
        loader = DataLoader(dataset, num_workers=2, **start)
        incident, text = raised_by(loader)
    assert incident.cause == "spawn-unpicklable" and "dataset.dataset.readers[1]['file']" in text


def test_under_spawn_a_lambda_is_named_with_the_cure():
    loader = DataLoader([1], num_workers=1, collate_fn=lambda x: x, multiprocessing_context="spawn")
    with pytest.raises(
        (AttributeError, pickle.PicklingError), match=r"(?s)collate_fn \(function\).*--clean-start"
    ):
        iter(loader)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        """
        from torch.utils.data import DataLoader
        list(DataLoader([bytes(1 << 20)], num_workers=1, multiprocessing_context="spawn"))
        """,
        """
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            class Hidden(list): pass
            list(DataLoader(Hidden([1]), num_workers=1, multiprocessing_context="spawn"))
        """,
    ],
    ids=["no main guard", "class under the guard"],
)
def test_a_main_script_that_spawn_cannot_use(source):
    status, _ = run_script(source)
    assert status == 1 and [report["cause"] for report in reports()] == ["spawn-main-import"]


def test_mapped_arrays_go_by_path():
    np.save("table.npy", np.arange(1_000_000).reshape(1000, 1000))
    table = np.load("table.npy", mmap_mode="r")
    views = [table, table[5:, ::-2], np.asarray(table)[7].view(np.uint8)]
    pickled = clean_pickler.dumps_one(views)
    assert len(pickled) < 2000
    for sent, got in zip(views, clean_pickler.loads_one(pickled), strict=True):
        assert type(got) is type(sent) and np.array_equal(got, sent) and not got.flags.writeable


def test_patches_aliases_and_shared_arrays_arrive_as_in_a_fork():
    write_script(
        """
        import math as backend, types
        cfg = types.SimpleNamespace(scale=1, worker=None)

        def scale(cfg=cfg):
            return cfg.scale, cfg.worker

        class Base:
            def transform(self):
                return "original"
        """,
        "library.py",
    )
    status, output = run_script("""
        import cmath, functools, os, numpy as np, torch
        import library, steadyloader
        from library import cfg

        cfg.scale, library.backend, library.Base.transform = 5, cmath, lambda self: "patched"
        np.save("a.npy", [1]), np.save("b.npy", [2])
        mapped, shared = np.load("a.npy", mmap_mode="r"), torch.zeros(2).share_memory_().numpy()[1:]
        os.replace("b.npy", "a.npy")
        cached = functools.lru_cache(lambda: library.Base().transform())

        def init(worker):
            cfg.worker, shared[0] = worker, shared[0] + 1

        def look(_):
            return library.scale(), library.backend.__name__, cached(), int(mapped[0])

        for clean in (False, True):
            hooks = {"collate_fn": look, "worker_init_fn": init}
            print(*steadyloader.DataLoader([0], num_workers=1, clean_start=clean, **hooks))
        print(shared)
    """)
    assert (status, output) == (
        0,
        "((5, 0), 'cmath', 'patched', 1)\n" * 2 + "[2.]\n",
    )


def test_registries_and_libraries_outside_site_packages_are_left_as_they_are():
    write_script("MODELS, NAMES = {}, set()", "registry.py")
    write_script(
        """
        import registry, vendored

        def double(samples):
            return [2 * sample for sample in samples], vendored.STATE

        assert "double" not in registry.NAMES
        registry.NAMES.add("double")
        registry.MODELS["double"] = double
        """,
        "models.py",
    )
    write_script("STATE = 'as imported'", "vendored.py")
    Path("vendored-1.0.dist-info").mkdir()
    Path("vendored-1.0.dist-info/RECORD").write_text("vendored.py,,\n")
    source = """
        import models, torch, vendored
        vendored.STATE = "changed"
        print(*torch.utils.data.DataLoader([1], num_workers=1, collate_fn=models.double))
    """
    status, output = run_script(source, "--clean-start")
    assert status == 0 and "([2], 'as imported')\n" in output


def test_samples_of_a_class_with_slots():
    assert run_script(
        """
        import dataclasses
        from torch.utils.data import DataLoader

        @dataclasses.dataclass(slots=True)
        class Sample:
            value: int

        class Named(Sample):
            __slots__ = ("name", "__weakref__")

        def collate(indices):
            named = Named(indices[0])
            named.name = "one"
            return Sample(indices[0]), named

        ((sample, named),) = DataLoader([7], collate_fn=collate, num_workers=1)
        print(sample, named.value, named.name)
        """,
        "--clean-start",
    ) == (0, "Sample(value=7) 7 one\n")
