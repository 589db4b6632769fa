"""The samples with which Accelerate's dispatcher fills up an epoch's last batch, so that each rank has some.

It cuts them from the first batch that it fetches. After a resume, that is not the epoch's first.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def pads(prepared: Any) -> bool:
    return (
        hasattr(type(prepared), "_fetch_batches")
        and prepared.state.num_processes > 1
        and not prepared._drop_last
    )


@contextlib.contextmanager
def kept_in(tensors: list[Any], dispatcher: Any) -> Iterator[None]:
    """Around a dispatcher's first batch: fill the empty list with its padding, or give it the list's."""
    own_slice, for_each_tensor = dispatcher.slice_fn, sys.modules["accelerate.utils"].recursively_apply

    def first_slice(*arguments: Any, **keywords: Any) -> Any:
        dispatcher.slice_fn = own_slice
        padding = own_slice(*arguments, **keywords)
        found: list[Any] = []
        for_each_tensor(found.append, padding)
        if len(found) != len(tensors):
            tensors[:] = [tensor.clone() for tensor in found]
            return padding
        saved = iter(tensors)
        return for_each_tensor(lambda tensor: next(saved).to(tensor.device), padding)

    dispatcher.slice_fn = first_slice
    try:
        yield
    finally:
        dispatcher.slice_fn = own_slice
