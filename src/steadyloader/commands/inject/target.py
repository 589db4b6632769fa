"""Stands in for a training script, given MODULE:CALLABLE for a dataset or a loader."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...engine.reporting import loader_record
from ...engine.reporting.loader_record import record_of
from ...options import MAILBOX_VARIABLE
from ...report.redaction import printable
from .entry import on_loader

_BATCH_SIZE = 32
_MAX_PARTS = 16


def _find(target: str) -> Any:
    module, _, name = target.rpartition(":")
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
        sys.path.insert(0, folder)
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        sys.exit(printable(f"steadyloader: there is no module {module}"))
    try:
        return functools.reduce(getattr, name.split("."), imported)
    except AttributeError:
        sys.exit(printable(f"steadyloader: {module} has no {name}"))


def _is_data(value: Any) -> bool:
    from torch.utils.data import DataLoader, IterableDataset

    is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    return isinstance(value, DataLoader | IterableDataset) or (
        is_indexed and not isinstance(value, str | bytes | type)
    )


def _loaders_in(value: Any, target: str) -> list[Any]:
    from torch.utils.data import DataLoader, IterableDataset

    from .loaders import IS_BARE

    if isinstance(value, DataLoader):
        return [value]
    parts = list(value.values()) if isinstance(value, dict) else value
    if isinstance(parts, list | tuple) and any(map(_is_more_than_a_sample, parts[:_MAX_PARTS])):
        return [
            loader for part in filter(_is_more_than_a_sample, parts) for loader in _loaders_in(part, target)
        ]
    if isinstance(value, tuple | dict):  # whatever it holds, it is likelier a bundle than a dataset
        sys.exit(
            printable(f"steadyloader: {target} gave a {type(value).__name__} with no dataset or loader in it")
        )
    if not _is_data(value):
        sys.exit(
            printable(f"steadyloader: {target} gave a {type(value).__name__}, not a dataset or a loader")
        )
    # A stream may not divide itself among workers.
    loader = DataLoader(value, _BATCH_SIZE, num_workers=int(isinstance(value, IterableDataset)))
    vars(loader)[IS_BARE] = True
    record_of(loader).built_at = None
    return [loader]


def _is_more_than_a_sample(value: Any) -> bool:
    """Say whether a value is data that cannot be a mere sample. A list may be a dataset, or several."""
    is_a_sample = isinstance(value, Mapping | Sequence) or hasattr(value, "dtype") or hasattr(value, "keys")
    return _is_data(value) and not is_a_sample


def main() -> None:
    del sys.argv[0]
    mailbox = os.environ.pop(MAILBOX_VARIABLE)  # the callable may iterate loaders of its own
    found = _find(sys.argv[0])
    loaders = _loaders_in(found if _is_data(found) or not callable(found) else found(), sys.argv[0])
    os.environ[MAILBOX_VARIABLE] = mailbox
    loader_record.loaders.clear()
    loader_record.loaders.update({record_of(loader).number: loader for loader in loaders})
    on_loader(loaders[0])


if __name__ == "__main__":
    main()
