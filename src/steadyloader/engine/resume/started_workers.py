"""Remember which loaders, such as one for validation, had started persistent workers before a checkpoint.

torch draws a seed from the trainer's generator when it starts them, and never again. After a resume they are
started once more, and that draw would shift all that follows it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..reporting.loader_record import keeps_its_place
from .identity import Identity

Key = tuple[Any, ...]
"""Recognises a loader in another process."""

_expected: list[Key] = []


def _key(identity: Identity) -> Key:
    return identity.dataset, identity.size, identity.batch_size, identity.num_workers


def among(loaders: Iterable[Any], checkpointer_of: Callable[[Any], Any]) -> list[Key]:
    """List those that have started their workers, in this process or before its resume."""
    started = [each for each in loaders if keeps_its_place(each) and each._iterator is not None]
    running = Counter(_key(each.identity) for each in map(checkpointer_of, started) if each.epoch)
    return list((running | Counter(_expected)).elements())


def expect(keys: Sequence[Key]) -> None:
    _expected[:] = keys


def had_started(identity: Identity) -> bool:
    """Say whether a loader that is about to start persistent workers had done so before the resume."""
    if _key(identity) not in _expected:
        return False
    _expected.remove(_key(identity))
    return True
