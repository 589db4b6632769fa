"""The random generators of torch, Python and numpy, behind one interface.

A generator's *state* is bytes that any process can restore. Making it takes microseconds, which is too long
for every batch when there are hundreds. So each generator also offers its *parts*: views of its raw memory,
which show a change and can be written back, but only in this process.
"""

from __future__ import annotations

import functools
import random
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ...forensics.attributes import cached_by_class
from ...system import libc
from .state_bytes import are_equal, dump_state, load_state

_TWISTER_BYTES = 625 * 4  # 624 words and a position


class Part(NamedTuple):
    """A piece of one generator's state, with the functions that read and write it quickly."""

    save: Callable[[], Any]
    rewind: Callable[[Any], object]


class Generator(Protocol):
    """A random generator of any library, as the engine uses it."""

    parts: list[Part]

    def capture(self) -> bytes: ...
    def restore(self, state: bytes) -> None: ...
    def advance(self) -> object: ...
    def seed(self, seed: int) -> object: ...


class TorchGenerator:
    """A `torch.Generator`, whose state is its own bytes."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self.parts = [Part(functools.partial(_state_of, generator), functools.partial(_put_into, generator))]

    def capture(self) -> bytes:
        return _state_of(self._generator)

    def restore(self, state: bytes) -> None:
        _put_into(self._generator, state)

    def advance(self) -> object:
        return torch.rand((), generator=self._generator, device=self._generator.device)

    def seed(self, seed: int) -> object:
        return self._generator.manual_seed(seed)


def _state_of(generator: torch.Generator) -> bytes:
    tensor = generator.get_state()
    return libc.view_memory(tensor.data_ptr(), tensor.numel()).tobytes()


def _put_into(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class PickledGenerator:
    """A generator of Python or numpy, whose state is pickled."""

    def __init__(
        self,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        draw: Callable[[], object],
        seed: Callable[[int], object],
        parts: list[Part] | None = None,
    ) -> None:
        """Wrap a generator's four functions. `parts` is None if its memory has no known layout."""
        self._get = get
        self._put = put
        self._draw = draw
        self._seed = seed
        if parts is None:
            self.capture()  # which raises if it will not tell its state
        self.parts = parts or [Part(self.capture, self.restore)]

    def capture(self) -> bytes:
        return dump_state(self._get())

    def restore(self, state: bytes) -> None:
        self._put(load_state(state))

    def advance(self) -> object:
        return self._draw()

    def seed(self, seed: int) -> object:
        return self._seed(seed)


def _memory_part(owner: Any, offset: int, size: int) -> Part:
    """Make a part of `size` bytes inside `owner`. They must hold no reference to a Python object."""
    return Part(libc.view_memory(id(owner) + offset, size).tobytes, functools.partial(_write, owner, offset))


def _write(owner: Any, offset: int, saved: bytes) -> None:
    libc.copy_memory(id(owner) + offset, saved, len(saved))


def python_generator(generator: random.Random) -> Generator:
    methods = (random.Random.getstate, random.Random.setstate, random.Random.random, random.Random.seed)
    get, put, draw, seed = (functools.partial(method, generator) for method in methods)
    if not python_layout_is_known():
        return PickledGenerator(get, put, draw, seed)
    spare = Part(
        functools.partial(getattr, generator, "gauss_next", None),
        functools.partial(setattr, generator, "gauss_next"),
    )
    return PickledGenerator(get, put, draw, seed, [_python_words(generator), spare])


def _python_words(generator: random.Random) -> Part:
    return _memory_part(generator, object.__basicsize__, _TWISTER_BYTES)


@functools.cache
def python_layout_is_known() -> bool:
    """Say whether `random.Random` keeps its state where `_python_words` reads it."""
    if sys.implementation.name != "cpython":
        return False
    if random.Random.__basicsize__ < object.__basicsize__ + _TWISTER_BYTES:
        return False
    sample = random.Random(0)
    sample.random()
    *words, position = sample.getstate()[1]
    return bool(_python_words(sample).save() == struct.pack("i624I", position, *words))


def _own_fields(bits: Any) -> Part:
    """Make a part of the fields that a numpy bit generator adds to its base class, which hold its state."""
    start = sys.modules["numpy.random"].BitGenerator.__basicsize__
    return _memory_part(bits, start, type(bits).__basicsize__ - start)


@cached_by_class
def numpy_layout_is_known(kind: Any) -> bool:
    """Say whether writing `_own_fields` back restores this kind of bit generator."""
    if not kind.__module__.startswith("numpy.random.") or kind.__name__ == "BitGenerator":
        return False
    sample = kind(0)
    part = _own_fields(sample)
    saved = part.save()
    state = dump_state(sample.state)
    sys.modules["numpy.random"].Generator(sample).integers(9, size=1001, dtype="uint32")
    part.rewind(saved)
    return are_equal(dump_state(sample.state), state)


def numpy_generator(bits: Any) -> Generator:
    put = functools.partial(setattr, bits, "state")
    return PickledGenerator(
        functools.partial(getattr, bits, "state"),
        put,
        bits.random_raw,
        lambda seed: put(type(bits)(seed).state),
        [_own_fields(bits)] if numpy_layout_is_known(type(bits)) else None,
    )


def numpy_legacy_generator(generator: Any) -> Generator:
    """Wrap a RandomState, which is a bit generator plus a spare normal deviate that it keeps itself."""
    get = functools.partial(generator.get_state, legacy=False)
    bits, offset = generator._bit_generator, numpy_spare_offset()

    def seed(seed: int) -> None:
        kind = type(generator._bit_generator)
        if kind.__name__ == "MT19937":
            generator.seed(divmod(seed, 1 << 32))
        else:
            generator.set_state(kind(seed).state)

    if offset is None or not numpy_layout_is_known(type(bits)):
        return PickledGenerator(get, generator.set_state, generator.rand, seed)
    words = _own_fields(bits)

    def save() -> Any:  # `numpy.random.set_bit_generator` gives it another
        return words.save() if generator._bit_generator is bits else [dump_state(get())]

    def rewind(saved: Any) -> object:
        return generator.set_state(load_state(saved[0])) if type(saved) is list else words.rewind(saved)

    parts = [Part(save, rewind), _memory_part(generator, offset, 16)]
    return PickledGenerator(get, generator.set_state, generator.rand, seed, parts)


@functools.cache
def numpy_spare_offset() -> int | None:
    """Find where a RandomState keeps its spare deviate. Returns None if its layout is not the known one."""
    sample = sys.modules["numpy.random"].RandomState(0)
    sample.standard_normal()
    memory = libc.view_memory(id(sample), type(sample).__basicsize__).tobytes()
    *_, spare = sample.get_state()
    offset = memory.find(struct.pack("d", spare)) - 8  # a flag comes first, which says that there is one
    if offset >= 0 and struct.unpack_from("i", memory, offset) == (1,):
        return offset
    return None


def wrapped(value: Any) -> Generator:
    """Put a generator of torch, Python or numpy behind the common interface."""
    if isinstance(value, torch.Generator):
        return TorchGenerator(value)
    if isinstance(value, random.Random):
        return python_generator(value)
    numpy_random = sys.modules["numpy.random"]
    if isinstance(value, numpy_random.RandomState):
        return numpy_legacy_generator(value)
    return numpy_generator(value.bit_generator if isinstance(value, numpy_random.Generator) else value)


def another_like(value: Any) -> Generator:
    """Make a new generator of the same kind, which can be seeded without any effect on the job."""
    if isinstance(value, torch.Generator):
        return TorchGenerator(torch.Generator(value.device))
    if isinstance(value, random.Random):
        return python_generator(random.Random(0))
    legacy = sys.modules["numpy.random"].RandomState
    if isinstance(value, legacy):
        return numpy_legacy_generator(legacy(type(value._bit_generator)(0)))
    return numpy_generator(type(getattr(value, "bit_generator", value))(0))
