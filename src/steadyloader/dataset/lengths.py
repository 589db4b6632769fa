"""Find a dataset's length without calling `len()` on it, and so learn that such a call changes nothing.

`__len__` is the user's code, and may open a file or shuffle a list. Here it is run on a stand-in that can
only be read, and without its module's functions. If it gets to its end like that, it only reads.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import math
import numbers
import operator
import types
from typing import Any

from ..system.signal_handlers import suppress_faults

_BUILTINS = {name: getattr(builtins, name) for name in ("int", "len", "max", "min", "range", "round", "sum")}
_VALUES = (numbers.Number, str, type(None))
_CONTAINERS = (list, tuple, dict, range)
_TABLES = ("DataFrame", "Series", "Size", "Table", "Tensor", "memmap", "ndarray")
_TABLE_LIBRARIES = ("numpy", "pandas", "pyarrow", "torch")
_SIZES = ("num_rows", "shape", "size")


class _Refused(BaseException):
    """The code has asked for more than a stand-in gives. They are counted, since it may catch one."""

    count = 0

    def __init__(self) -> None:
        _Refused.count += 1


def length_if_only_read(dataset: Any) -> int | None:
    """Return what `len(dataset)` would, or None if that call might do anything but read."""
    refusals = _Refused.count
    with contextlib.suppress(_Refused), suppress_faults():
        length = len(_ReadOnly(dataset))
        if _Refused.count == refusals:
            return length
    return None


class _ReadOnly:
    """A stand-in for one of the user's objects. All that it gives out is a plain value, or another such."""

    def __init__(self, original: Any) -> None:
        object.__setattr__(self, "_original", original)

    def __getattribute__(self, name: str) -> Any:
        original = _original_of(self)
        if _is_a_table(original) and name in _SIZES:
            return getattr(original, name)
        if isinstance(type(original).__getattribute__, types.FunctionType):
            raise _Refused
        member = inspect.getattr_static(original, name, _Refused)
        if member is _Refused:
            raise _Refused
        if type(member) is property:
            return _without_its_module(member.fget)(self)
        if type(member) is types.FunctionType and member is getattr(type(original), name, None):
            return functools.partial(_without_its_module(member), self)
        if type(member) is types.MemberDescriptorType:  # a slot
            return _stand_in(member.__get__(original))
        if hasattr(type(member), "__get__"):
            raise _Refused
        return _stand_in(member)

    def __len__(self) -> int:
        original = _original_of(self)
        if type(original) in _CONTAINERS or _is_a_table(original):
            return len(original)
        return operator.index(_without_its_module(type(original).__len__)(self))

    def __getitem__(self, key: Any) -> Any:
        original = _original_of(self)
        if type(original) not in _CONTAINERS:
            raise _Refused
        return _stand_in(original[key])

    def _refuse(self, *arguments: Any) -> Any:
        raise _Refused

    __setattr__ = __delattr__ = __setitem__ = __call__ = __eq__ = __hash__ = __iter__ = _refuse


def _original_of(stand_in: _ReadOnly) -> Any:
    return object.__getattribute__(stand_in, "_original")


def _stand_in(value: Any) -> Any:
    return value if issubclass(type(value), _VALUES) else _ReadOnly(value)


def _is_a_table(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ in _TABLES and kind.__module__.partition(".")[0] in _TABLE_LIBRARIES


class _Globals(dict[str, Any]):
    """The built-ins of a function that has lost its module, where Python looks last for a global name."""

    def __init__(self, module: dict[str, Any]) -> None:
        self._module = module

    def __missing__(self, name: str) -> Any:
        if name not in self._module and name in _BUILTINS:
            return _BUILTINS[name]
        value = self._module.get(name, _Refused)
        if value is math or issubclass(type(value), _VALUES):
            return value
        raise _Refused


def _without_its_module(function: Any) -> Any:
    """Return a copy of a Python function that can reach only its arguments, `math` and plain values."""
    if type(function) is not types.FunctionType or function.__closure__:
        raise _Refused
    namespace = {"__builtins__": _Globals(function.__globals__)}

    def call(*arguments: Any) -> Any:
        result = types.FunctionType(function.__code__, namespace)(*arguments)
        if len(namespace) > 1:  # it has assigned to a global
            raise _Refused
        return result

    return call
