import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import noise

from steadyloader.engine.state import generator_kinds as rng
from steadyloader.engine.state.generators import Generators

DRAWS = [
    lambda: torch.randn(()),
    lambda: torch.rand(700),
    random.random,
    lambda: random.gauss(0, 1),
    np.random.normal,
    lambda: np.random.rand(312),
    lambda: np.random.seed(3),
]


@given(st.lists(st.sampled_from(DRAWS), max_size=8))
def test_a_capture_after_any_draws_restores_exactly(draws):
    generators = Generators()
    for draw in draws:
        generators.capture()
        draw()
    states = generators.capture()
    expected = noise()
    generators.restore(states)
    assert noise() == expected


def test_the_fast_path_is_in_use_on_this_python_and_numpy():
    assert rng.python_layout_is_known() and rng.numpy_spare_offset() is not None


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_without_the_fast_path(bits, monkeypatch):
    monkeypatch.setattr(rng, "numpy_spare_offset", lambda: None)
    monkeypatch.setattr(rng, "python_layout_is_known", lambda: False)
    legacy, python = np.random.RandomState(bits(1)), random.Random(1)
    for generator, draw in (
        (rng.numpy_legacy_generator(legacy), legacy.normal),
        (rng.python_generator(python), python.random),
    ):
        generator.capture()
        draw()
        state, expected = generator.capture(), draw()
        generator.restore(state)
        assert draw() == expected


KINDS = {
    "python": lambda: (generator := random.Random(1), lambda: generator.gauss(0, 1)),
    "torch": lambda: (generator := torch.Generator(), lambda: torch.randn((), generator=generator).item()),
    "legacy": lambda: (generator := np.random.RandomState(1), generator.normal),
    **{
        bits.__name__: lambda bits=bits: (
            generator := np.random.Generator(bits(1)),
            lambda: generator.integers(1 << 30, dtype="uint32"),
        )
        for bits in (
            np.random.PCG64,
            np.random.PCG64DXSM,
            np.random.MT19937,
            np.random.Philox,
            np.random.SFC64,
        )
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_draw_is_seen_and_can_be_undone(kind):
    generator, draw = KINDS[kind]()
    generators = Generators({"own": generator})
    for _ in range(9):
        saved, states, expected = generators.save(), generators.capture(), draw()
        assert list(generators.drawn_since(states)) == ["own"]
        assert rng.are_equal(generators.states_at(saved)["own"], states["own"])
        saved.rewind()
        assert draw() == expected


@pytest.mark.parametrize("kind", KINDS)
def test_the_states_that_a_seed_would_give_are_found_without_seeding(kind):
    generators = Generators({"own": KINDS[kind]()[0]})
    before, foreseen = generators.capture(), generators.states_after_seeding(5)
    assert generators.capture() == before
    generators.seed(5)
    assert all(rng.are_equal(state, foreseen[name]) for name, state in generators.capture().items())


def test_the_global_numpy_generator_may_be_given_other_bits():
    generators, original = Generators(), np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        for _ in range(2):
            states, expected = generators.capture(), np.random.rand()
            generators.restore(states)
            assert np.random.rand() == expected
    finally:
        np.random.set_bit_generator(original)
