"""Visit the objects that a dataset and its transforms hold, to find generators, counters and handles.

The walk is bounded, and reads only stored values: no property, `__getattr__` or `__iter__` runs. It goes
breadth first, so each object is known by its shortest path, which is the same in every worker.

Most of what a large dataset holds is data: records in long lists, and trees of settings. Those wait for all
else, and a *quick* walk leaves each of them as soon as it stops finding generators there.
"""

from __future__ import annotations

import enum
import functools
import itertools
import logging
import random
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...forensics.attributes import cached_by_class, storage_of
from ...forensics.stacks import PACKAGE, is_library
from ...system.platforms import at_fork

_MAX_OBJECTS = 20_000
_MAX_DEPTH = 16
_SHORT = 64
"""A longer container is taken for data, and only its start is read, unless that holds objects."""
_MAX_ITEMS = 4096
_BARREN_MEMBERS = 8
"""A quick walk leaves a long container after this many members in a row that lead to no generator."""
_BARREN_OBJECTS = 600
"""A quick walk ends after this many objects in a row that are no generator."""
_BARREN_TREE = 100
"""A quick walk enters this many containers in containers, and one more for each generator that it finds."""

_DATA = (str, bytes, int, float, bool, complex, type(None), range)
_DATA_IDS = frozenset(map(id, _DATA))
_WRAPPED_FUNCTION = {
    id(staticmethod): "__func__",
    id(classmethod): "__func__",
    id(property): "fget",
    id(functools.cached_property): "func",
}
_CONTAINERS = (dict, list, tuple, deque)
_IMMUTABLE_TYPE = 1 << 8
"""The flag of a built-in class, which cannot be given attributes."""

_is_a_fork = False
at_fork(after_in_child=lambda: globals().update(_is_a_fork=True))


class Kind(enum.Enum):
    """How the walk treats an object."""

    OPAQUE = enum.auto()
    GENERATOR = enum.auto()
    CONTAINER = enum.auto()
    OBJECT = enum.auto()


@cached_by_class
def _classify(kind: Any) -> Kind:
    generators: list[Any] = [random.Random, torch.Generator]
    opaque: list[Any] = [torch.Tensor, types.ModuleType, type, logging.Logger, random.SystemRandom, *_DATA]
    opaque.append(logging.Handler)  # its connection is only written to
    opaque.append(torch.utils.data.DataLoader)  # it leads to its sampler's generator, or the whole program
    if numpy := sys.modules.get("numpy"):
        generators += [numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator]
        opaque += [numpy.ndarray, numpy.generic]
    for name, members in ((Kind.OPAQUE, opaque), (Kind.GENERATOR, generators), (Kind.CONTAINER, _CONTAINERS)):
        if any(base is member for base in kind.__mro__ for member in members):
            return name
    return Kind.OBJECT


def is_generator(value: Any) -> bool:
    if _classify(type(value)) is not Kind.GENERATOR:
        return False
    # In a fork, asking a CUDA generator for its state can start CUDA, which kills the process.
    return not (_is_a_fork and isinstance(value, torch.Generator) and value.device.type != "cpu")


class Place:
    """One value that the walk has come to, and where it is stored."""

    __slots__ = ("depth", "get", "holder", "key", "kind", "parent", "step", "value")

    def __init__(
        self, value: Any, parent: Place | None, step: str, key: Any, get: Any = None, holder: Any = None
    ) -> None:
        """Record that `value` is reached from `parent` by `step`, which is a format for `key`.

        `get(holder, key)` reads the place again, if it can change.
        """
        self.value = value
        self.parent = parent
        self.step = step
        self.key = key
        self.get, self.holder = get, holder
        self.depth: int = parent.depth + 1 if parent else 0
        self.kind = _classify(type(value))

    @property
    def path(self) -> str:
        """Return the path as the user would type it, such as `dataset.transforms[0].rng`."""
        if self.parent is None or self.step == "{}":
            return self.step.format(self.key)
        return self.parent.path + self.step.format(self.key)

    @property
    def is_the_users(self) -> bool:
        """Say whether a dataset or the user's own code holds the value, and not an object of some library."""
        holder = self.parent
        while holder and holder.kind is Kind.CONTAINER:
            holder = holder.parent
        if holder is None or holder.parent is None or self.step == "{}":  # a root's, or a global
            return True
        return _holds_the_users_values(type(holder.value))

    def reader(self) -> Callable[[], Any]:
        """Return a function that gives what is in this place by then, or None."""
        value = self.value
        return functools.partial(self.get, self.holder, self.key) if self.get else lambda: value


@cached_by_class
def _holds_the_users_values(kind: Any) -> bool:
    if issubclass(kind, torch.utils.data.Dataset) or kind.__name__ in ("function", "SimpleNamespace"):
        return True
    return kind.__module__ == "__main__" or any(map(_own_methods, kind.__mro__))


def without_keys(path: str) -> str:
    """Hide the text keys in a path for a report, since the key of a dictionary may be private data."""
    return re.sub(r"\[b?(['\"]).*?(?<!\\)\1\]", "[...]", path)


def walk(roots: dict[str, Any], with_data: bool = False, is_quick: bool = False) -> Iterator[Place]:
    """Yield the objects under `roots`. `with_data` adds arrays, and attributes such as numbers."""
    return iter(_Walk(roots, with_data, is_quick))


class _Walk:
    """One pass over the user's objects."""

    def __init__(self, roots: dict[str, Any], with_data: bool, is_quick: bool) -> None:
        self._with_data, self._is_quick = with_data, is_quick
        self._seen: dict[int, Any] = {}
        self._near = deque(Place(value, None, "{}", name) for name, value in roots.items())
        self._tables: deque[Iterator[Place]] = deque()
        """The members of each long container."""
        self._branches: deque[Place] = deque()
        """Containers that are deep in other containers."""
        self._generators = 0
        """How many generators have been found."""
        self._barren = 0
        """How many objects have been visited since the last generator."""

    def __iter__(self) -> Iterator[Place]:
        seen = self._seen
        for place in self._in_order():
            value, kind = place.value, place.kind
            if kind is Kind.OPAQUE:
                if self._with_data:
                    yield place
            elif id(value) not in seen:
                seen[id(value)] = value
                yield place
                if kind is Kind.GENERATOR:
                    self._generators += 1
                    self._barren = 0
                elif place.depth < _MAX_DEPTH:
                    self._barren += 1
                    self._look_into(place)
                if len(seen) >= _MAX_OBJECTS or (self._is_quick and self._barren > _BARREN_OBJECTS):
                    return

    def _in_order(self) -> Iterator[Place]:
        near = self._near
        for place in self._waiting_data():
            near.extend(place)
            while near:
                yield near.popleft()

    def _waiting_data(self) -> Iterator[tuple[Place, ...]]:
        """Yield the data that was put off, a piece at a time. Each is walked to its end before the next."""
        yield ()
        branches = 0
        while self._tables or self._branches:
            is_within_limit = branches <= _BARREN_TREE + self._generators
            if self._branches and (is_within_limit or not (self._tables or self._is_quick)):
                branches += 1
                yield (self._branches.popleft(),)
            elif self._tables:
                yield from self._while_fruitful(self._tables.popleft())
            else:
                return

    def _while_fruitful(self, members: Iterator[Place]) -> Iterator[tuple[Place, ...]]:
        """Yield the members of a long container. A quick walk stops when they lead to no more generators."""
        barren = 0
        for member in members:
            before = self._generators
            yield (member,)
            barren = barren + 1 if self._generators == before else 0
            if self._is_quick and barren >= _BARREN_MEMBERS:
                return

    def _look_into(self, place: Place) -> None:
        """Queue what the object in `place` holds."""
        value, kind = place.value, type(place.value)
        if place.kind is Kind.CONTAINER:
            self._add_members(place)
        elif kind is types.FunctionType:
            self._near.extend(_parts_of_function(place))
            if id(value.__code__) not in self._seen:
                self._seen[id(value.__code__)] = value.__code__
                self._near.extend(_globals_used_by(place))
        elif kind is functools.partial:
            for name in ("func", "args", "keywords"):
                self._near.append(Place(getattr(value, name), place, ".{}", name))
        elif kind is types.MethodType or kind is types.BuiltinMethodType:
            self._near.append(Place(value.__self__, place, ".{}", "__self__"))
        self._add_attributes(place)
        if id(kind) not in self._seen:
            self._near.extend(_class_attributes(place, self._seen))

    def _add_members(self, place: Place) -> None:
        base: Any = _base_of(type(place.value))
        if not (count := base.__len__(place.value)):
            return
        members = _members(place, base, count)
        if count > _SHORT:
            self._tables.append(members)
        elif place.parent and place.parent.kind is Kind.CONTAINER:
            for member in members:
                waiting = self._branches if member.kind is Kind.CONTAINER else self._near
                waiting.append(member)
        else:
            self._near.extend(members)

    def _add_attributes(self, place: Place) -> None:
        value = place.value
        skipped = () if self._with_data else _DATA_IDS
        for name, member in storage_of(type(value)):
            if name != "__dict__":
                get = functools.partial(_slot, member)
                self._near.append(Place(get(value, name), place, ".{}", name, get, value))
            elif type(stored := member.__get__(value)) is dict:
                for key, item in list(itertools.islice(stored.items(), _MAX_ITEMS)):
                    if id(type(item)) not in skipped and type(key) is str:
                        self._near.append(Place(item, place, ".{}", key, dict.get, stored))


@cached_by_class
def _base_of(kind: Any) -> Any:
    return next(base for base in _CONTAINERS if issubclass(kind, base))


def _slot(member: Any, holder: Any, name: str) -> Any:
    try:
        return member.__get__(holder)
    except AttributeError:
        return None


def _cell(cell: Any, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _item(holder: Any, position: int) -> Any:
    try:
        return _base_of(type(holder)).__getitem__(holder, position)
    except IndexError:
        return None


def _members(place: Place, base: Any, count: int) -> Iterator[Place]:
    """Yield the members of a container that are not plain data. Of a long one, maybe only the first few."""
    value = place.value
    items = iter(dict.items(value)) if base is dict else enumerate(base.__iter__(value))
    start = list(itertools.islice(items, _SHORT if count <= _SHORT else 4))
    holds_objects = (_classify(type(item)) in (Kind.OBJECT, Kind.GENERATOR) for _, item in start)
    rest: Iterable[tuple[Any, Any]] = ()
    if _SHORT < count <= _MAX_ITEMS and any(holds_objects):
        rest = items
    get = dict.get if base is dict else _item  # dict.__getitem__ would call __missing__
    for position, (key, item) in enumerate(itertools.chain(start, rest)):
        if id(type(item)) in _DATA_IDS:
            continue
        if id(type(key)) in _DATA_IDS:
            yield Place(item, place, "[{!r}]", key, get, value)
        else:  # hashing or showing this key would run its code
            yield Place(item, place, "[<key {}>]", position)


def _parts_of_function(place: Place) -> Iterator[Place]:
    function = place.value
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Place(_cell(cell, name), place, ".<{}>", name, _cell, cell)
    for name in ("__defaults__", "__kwdefaults__"):
        if defaults := getattr(function, name):
            yield Place(defaults, place, ".{}", name)


def _named(namespace: Any, path: str) -> Any:
    return namespace.get(path.rpartition(".")[2])


def _class_attributes(place: Place, seen: dict[int, Any]) -> Iterator[Place]:
    """Yield the attributes of the object's classes: any generator, and the values of the user's classes.

    The user's methods are yielded too, since they lead to the globals that they use.
    """
    for kind in type(place.value).__mro__:
        is_new = id(kind) not in seen
        seen[id(kind)] = kind
        if not is_new or kind.__flags__ & _IMMUTABLE_TYPE:
            continue
        members, own = vars(kind), _own_methods(kind)
        for name, member in members.items():
            is_public_value = not name.startswith("_") and not hasattr(type(member), "__get__")
            if is_generator(member) or (own and is_public_value):
                yield Place(member, place, "{}", f"{kind.__name__}.{name}", _named, members)
        for method in own:
            if method.__name__ != "__init__":
                yield Place(method, place, "{}", f"{kind.__name__}.{method.__name__}")


def _own_methods(kind: type) -> list[types.FunctionType]:
    """Return the functions of this very class that the user has written."""
    methods = []
    for member in vars(kind).values():
        if id(type(member)) in _WRAPPED_FUNCTION:
            member = getattr(member, _WRAPPED_FUNCTION[id(type(member))])
        if type(member) is types.FunctionType and is_the_users(member.__code__.co_filename):
            methods.append(member)
    return methods


def is_the_users(file: str) -> bool:
    return not (is_library(file) or file.startswith(PACKAGE))


def codes_in(function: types.FunctionType) -> list[types.CodeType]:
    """Return the function's code, and that of its inner functions and comprehensions."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is types.CodeType]
    return codes


def _globals_used_by(place: Place) -> Iterator[Place]:
    """Yield the globals that a function names, if it is the user's, where a module-level `rng` is common."""
    function = place.value
    if not is_the_users(function.__code__.co_filename):
        return
    names = dict.fromkeys(name for code in codes_in(function) for name in code.co_names)
    namespaces = [function.__globals__]
    for value in map(function.__globals__.get, names):  # as in `settings.rng`
        if type(value) is types.ModuleType and is_the_users(vars(value).get("__file__") or "<frozen "):
            namespaces.append(vars(value))
    for namespace, name in itertools.product(namespaces, names):
        if name in namespace:
            path = f"{namespace.get('__name__')}.{name}"
            yield Place(namespace[name], place, "{}", path, _named, namespace)
