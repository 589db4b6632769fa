"""What a rank needs for the same losses, besides its loaders' places: its random generators."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..resume import started_workers, state_format
from ..resume.checkpointer import checkpointer_of
from ..state.generators import Generators
from ..state.snapshots import States
from ..state.state_bytes import are_equal

_ACCELERATORS = ("cuda", "xpu", "npu", "hpu", "mlu", "musa", "mtia")


@functools.cache
def global_generators() -> Generators:
    return Generators()


def _started_accelerators() -> dict[str, Any]:
    """Asking one that has not been started for its generator would start it, and no fork can use it then."""
    modules = {name: vars(torch).get(name) for name in _ACCELERATORS}
    return {name: module for name, module in modules.items() if getattr(module, "is_initialized", bool)()}


def _shared_with_the_script(loader: Any) -> States:
    """Capture a loader's own generators, from which a validation loader or a second iterator may draw too."""
    checkpointer = checkpointer_of(loader)
    if checkpointer.epoch is None:
        return {}
    generators = checkpointer.sampler.generators
    states = generators.capture()
    return {name: states[name] for name in generators.owned}


class TrainerState(NamedTuple):
    """The generators of one rank at one moment."""

    generators: States
    """The global ones, and that of the current device of each accelerator, by the accelerator's name."""
    of_loaders: Sequence[States] = ()
    started_workers: Sequence[started_workers.Key] = ()

    @classmethod
    def now(cls, own_loaders: Sequence[Any], other_loaders: Sequence[Any] = ()) -> TrainerState:
        """Capture it, for a checkpoint that has the places of `own_loaders`, and not of the others."""
        states = global_generators().capture()
        for name, module in _started_accelerators().items():
            states[name] = bytes(module.get_rng_state().tolist())
        return cls(
            states,
            list(map(_shared_with_the_script, own_loaders)),
            started_workers.among(other_loaders, checkpointer_of),
        )

    def restore(self) -> None:
        self.restore_generators()
        started_workers.expect(self.started_workers)

    def restore_generators(self) -> None:
        global_generators().restore(self.generators)
        for name, module in _started_accelerators().items():
            if name in self.generators:
                module.set_rng_state(
                    torch.tensor(list(self.generators[name]), dtype=torch.uint8, device="cpu")
                )

    def restore_own_generators(self, number: int, loader: Any, as_in_its_place: States) -> None:
        """Move on those of a resumed loader's generators that had moved since its place was noted."""
        states = self.of_loaders[number] if number < len(self.of_loaders) else {}
        moved = {
            name: state
            for name, state in states.items()
            if not are_equal(state, as_in_its_place.get(name, b""))
        }
        if moved and checkpointer_of(loader).epoch:
            checkpointer_of(loader).sampler.restore_generators(moved)

    def write(self) -> dict[str, Any]:
        return {
            "generators": state_format.write_generators(self.generators),
            "of_loaders": list(map(state_format.write_generators, self.of_loaders)),
            "started_workers": list(map(list, self.started_workers)),
        }

    @classmethod
    def read(cls, plain: Mapping[str, Any]) -> TrainerState:
        return cls(
            state_format.read_generators(plain["generators"]),
            list(map(state_format.read_generators, plain["of_loaders"])),
            list(map(tuple, plain["started_workers"])),
        )
