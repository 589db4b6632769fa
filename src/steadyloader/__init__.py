"""A drop-in PyTorch DataLoader that survives its workers and says why they failed."""

import importlib
from typing import TYPE_CHECKING, Any

from ._version import __version__ as __version__

if TYPE_CHECKING:
    from .installation import install, uninstall
    from .loader import DataLoader, StatefulDataLoader
    from .packed_list import PackedList
    from .report.incident import Incident, WorkerError

__all__ = [
    "DataLoader",
    "Incident",
    "PackedList",
    "StatefulDataLoader",
    "WorkerError",
    "install",
    "uninstall",
]

_HOMES = {
    "DataLoader": "loader",
    "Incident": "report.incident",
    "PackedList": "packed_list",
    "StatefulDataLoader": "loader",
    "WorkerError": "report.incident",
    "install": "installation",
    "uninstall": "installation",
}


def __getattr__(name: str) -> Any:
    # Every Python under `run` imports this package; torch must wait for the script to set its environment.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
