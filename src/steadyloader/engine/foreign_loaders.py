"""Let an object that is no DataLoader, but is given to torch's iterator class, pass for one.

fastai's has only the attributes that torch's iterator reads.
"""

from __future__ import annotations

from typing import Any

_DEFAULTS = {
    "batch_size": None,
    "sampler": None,
    "batch_sampler": None,
    "_iterator": None,
}


class ForeignLoader:
    """Such an object, with the rest of a DataLoader's attributes. What is set on it is set on the object."""

    __slots__ = ("__dict__", "__weakref__", "_original")

    def __init__(self, original: Any) -> None:
        self._original, self.__dict__ = original, getattr(original, "__dict__", {})

    def __getattr__(self, name: str) -> Any:
        if name in _DEFAULTS:
            return getattr(self._original, name, _DEFAULTS[name])
        return getattr(self._original, name)
