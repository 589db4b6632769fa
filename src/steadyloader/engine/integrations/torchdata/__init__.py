"""torchdata's StatefulDataLoader on this engine. Its checkpoints keep their layout, and gain one key."""

from __future__ import annotations

import sys
from typing import Any

from ....options import Options
from ...state.generators import Generators
from ...worker.dataset_state import is_stateful
from . import extra_key
from .in_process import InProcess
from .with_workers import MODULE, TorchdataIterator


def can_serve(loader: Any) -> bool:
    return hasattr(loader, "next_iter_state") and hasattr(loader, "in_order")  # since 0.11


def iterator_for(loader: Any, options: Options, context: Any) -> Any:
    """Return the engine's iterator for torchdata's loader, from the state that it was given if any."""
    state, loader.next_iter_state = loader.next_iter_state, None
    if context is not None:
        return TorchdataIterator(loader, options, context, state)
    trainers = Generators()
    found = trainers.capture()
    theirs = sys.modules[MODULE]._StatefulSingleProcessDataLoaderIter(loader, state)
    if state and extra_key.NAME in state and not is_stateful(loader.dataset):  # whose state may set them
        trainers.restore(found)
    return InProcess(loader, options, theirs, state)
