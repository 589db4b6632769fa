"""Generators that the dataset keeps for itself."""

import functools
import importlib.util
import random
import types

import numpy as np
import pytest
import torch
from support import Times, epochs, kill, outline, reports, run_script
from torch.utils import data

from steadyloader import DataLoader
from steadyloader.engine.state.generators import Generators

KINDS = {
    "Generator": (np.random.default_rng, lambda g: g.normal() + g.integers(9, dtype=np.int32)),
    "Philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
    "RandomState": (np.random.RandomState, lambda g: g.normal() + g.rand(700)[-1]),
    "Random": (random.Random, lambda g: g.gauss(0, 1)),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.randn((), generator=g).item(),
    ),
}


class Jitter(torch.nn.Module):
    def __init__(self, kind, lazy=False):
        super().__init__()
        self.kind = kind
        self.rng = None if lazy else KINDS[kind][0](0)

    def forward(self, index):
        if self.rng is None:
            self.rng = KINDS[self.kind][0](int(torch.randint(1000, ())))
        return sum(KINDS[self.kind][1](self.rng) for _ in range(1 + index % 3))


class Augmented:
    def __init__(self, jitter, fault=None):
        self.transforms, self.fault = torch.nn.Sequential(jitter), fault

    def __len__(self):
        return 24

    def __getitem__(self, index):
        value = self.transforms(index)
        if index == 17 and self.fault:
            self.fault()
        return torch.tensor([index, value, torch.rand(())], dtype=torch.float64)


class AugmentedStream(Augmented, data.IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(24))


def seed_each_worker(worker):
    info = data.get_worker_info()
    jitter = info.dataset.transforms[0]
    jitter.rng = KINDS[jitter.kind][0](info.seed % 2**32)


@pytest.mark.uses_torchs_workers
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("made", ["before the fork", "by worker_init_fn", "on first use"])
def test_they_are_part_of_exact_recovery(kind, made):
    def through(loader_class, fault):
        init = seed_each_worker if made == "by worker_init_fn" else None
        dataset = Augmented(Jitter(kind, lazy=made == "on first use"), fault)
        loader = loader_class(dataset, 2, num_workers=2, worker_init_fn=init)
        return epochs(loader), loader

    ours, loader = through(DataLoader, Times(kill))
    assert ours == through(data.DataLoader, None)[0]
    warnings = [incident for incident in loader.incidents if incident.cause == "duplicate-rng"]
    assert len(warnings) == (made == "before the fork")
    assert all("dataset.transforms._modules['0'].rng" in warning.summary for warning in warnings)


@pytest.mark.uses_torchs_workers
def test_a_persistent_streams_generator_runs_on_across_epochs():
    def through(loader_class, fault):
        dataset = AugmentedStream(Jitter("Generator"), fault)
        return epochs(loader_class(dataset, 2, num_workers=1, persistent_workers=True), 2)

    first_time = Times(lambda: 1 / 0)

    def kill_in_the_second_epoch(once=Times(kill)):  # noqa: B008
        try:
            first_time()
        except ZeroDivisionError:
            return
        once()

    assert through(DataLoader, kill_in_the_second_epoch) == through(data.DataLoader, None)


def test_the_warning_comes_once_in_a_loaders_life():
    loader = DataLoader(Augmented(Jitter("Generator")), 2, num_workers=3)
    epochs(loader, 3)
    assert (
        outline(loader) == [("duplicate-rng", "warned", None)]
        and "worker_init_fn" in loader.incidents[0].advice
    )


@pytest.mark.parametrize(
    "draw",
    [
        lambda jitter, index: 0,
        lambda jitter, index: jitter.python.seed(index) or jitter.python.random(),
        lambda jitter, index: jitter.legacy.seed(index) or jitter.legacy.rand(),
        lambda jitter, index: torch.rand((), generator=jitter.torch.manual_seed(index + 1)),
        lambda jitter, index: setattr(jitter, "rng", np.random.default_rng(index)) or jitter.rng.random(),
    ],
    ids=["unused", "python", "legacy", "torch", "replaced"],
)
def test_no_warning_for_a_generator_that_is_unused_or_seeded_per_sample(draw):
    jitter = Jitter("Generator")
    jitter.python, jitter.legacy, jitter.torch = (
        random.Random(0),
        np.random.RandomState(99),
        torch.Generator(),
    )
    loader = DataLoader(range(8), None, collate_fn=functools.partial(draw, jitter), num_workers=2)
    assert len(list(loader)) == 8 and loader.incidents == []


MODULE_RNG = random.Random(0)


class Hostile:
    __slots__ = ("rng", "unset")

    def __getattr__(self, name):
        raise AssertionError("user code ran")

    __iter__ = __eq__ = __hash__ = __len__ = __bool__ = __repr__ = __class__ = property(__getattr__)


class HostileDict(dict):
    def items(self):
        raise AssertionError("user code ran")

    __iter__ = __getitem__ = __len__ = items


class Everywhere:
    on_class = np.random.default_rng(0)

    def __getitem__(self, index):
        return MODULE_RNG.random()


def test_the_walk_finds_them_everywhere_without_running_user_code():
    in_closure = random.Random(1)
    dataset, hostile = Everywhere(), Hostile()
    hostile.rng = torch.Generator()
    dataset.hostile, dataset.table = hostile, HostileDict(a=random.Random(2))
    dataset.shift, dataset.draw = lambda: in_closure.random(), np.random.default_rng(3).normal
    dataset.parts = [Jitter("Random") for _ in range(300)]
    dataset.itself = dataset
    paths = set(Generators({"dataset": dataset}).owned)
    assert paths == {
        "dataset.hostile.rng",
        "dataset.table['a']",
        "dataset.shift.<in_closure>",
        "dataset.draw.__self__",
        "Everywhere.on_class",
        f"{__name__}.MODULE_RNG",
        *(f"dataset.parts[{number}].rng" for number in range(300)),
    }


def test_the_walk_does_not_read_through_a_long_list():
    records = [{"id": 0}] * 1_000_000 + [random.Random(0)]
    assert not Generators({"dataset": records}).owned


@pytest.mark.needs_linux
def test_albumentations():
    if not importlib.util.find_spec("albumentations"):
        pytest.skip("needs albumentations")
    status, output = run_script(
        """
        import os, albumentations as A, numpy as np, torch
        from torch.utils.data import DataLoader
        from support import Times, kill

        class Pictures:
            def __init__(self, fault):
                self.augment = A.Compose([A.RandomCrop(8, 8), A.OneOf([A.GaussNoise(), A.Rotate()])], seed=1)
                self.fault = fault

            def __len__(self):
                return 24

            def __getitem__(self, index):
                if index == 17:
                    self.fault()
                return self.augment(image=np.arange(768, dtype="u1").reshape(16, 16, 3))["image"]

        def epoch(fault):
            torch.manual_seed(0)
            return torch.cat(list(DataLoader(Pictures(fault), 2, num_workers=2)))

        ours = epoch(Times(kill))
        os.environ["STEADYLOADER_DISABLE"] = "1"
        theirs = epoch(lambda: None)
        assert torch.equal(ours, theirs)
        assert torch.equal(theirs[:2], theirs[2:4]), "plain PyTorch's two workers draw the same numbers"
        """,
        env={"NO_ALBUMENTATIONS_UPDATE": "1"},
    )
    assert status == 0 and sorted(r["cause"] for r in reports()) == ["duplicate-rng", "external-signal"], (
        output
    )


class SeedsOnFirstUse(Jitter):
    seeded = False

    def forward(self, index):
        if not self.seeded:
            self.seeded, self.rng = True, np.random.default_rng(data.get_worker_info().seed)
        return super().forward(index)


@pytest.mark.uses_torchs_workers
def test_a_generator_that_is_seeded_on_first_use_is_not_rewound():
    ours = DataLoader(Augmented(SeedsOnFirstUse("Generator"), Times(kill)), 2, num_workers=2)
    assert epochs(ours) == epochs(data.DataLoader(Augmented(SeedsOnFirstUse("Generator")), 2, num_workers=2))


def test_odd_keys_and_classes_and_many_records_do_not_hide_a_generator():
    class Unhashable(type):
        def __eq__(cls, other):
            raise AssertionError("user code ran")

    def record():
        return types.SimpleNamespace(**{name: [] for name in "abcdefgh"})

    deep = [[[[[random.Random(0)]]]]]
    dataset = [
        Unhashable("Odd", (), {})(),
        {(1,): random.Random(1), (2,): random.Random(2)},
        [record() for _ in range(4000)],
        deep,
    ]
    assert len(set(Generators({"dataset": dataset}).owned)) == 3
