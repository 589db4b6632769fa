"""Which attributes the code that loads samples reads, and which it sets itself. It goes by names alone."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ...forensics.stacks import is_library

_CACHED_FUNCTION: Any = type(functools.lru_cache(int))
_OWNER = ".__self__"
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "popleft", "popitem"}
_MUTATORS |= {"remove", "clear", "sort", "shuffle", "move_to_end", "add_", "copy_", "fill"}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")


class LoadingCode:
    """The names in all the code that can be reached from the entry points of some objects."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        """Read the code that can be reached from `objects`, which are given by their paths."""
        self.attributes: set[str] = set(_ENTRY_POINTS)
        self.globals: set[str] = set()
        self.constants: set[str] = set()
        self.assigned: set[str] = set()
        self.mutated: set[str] = set()
        """The containers and arrays that it may change in place."""
        self._names = set(_ENTRY_POINTS)
        self._followed: set[int] = set()
        are_methods = {id(method) for _, method in _methods_of(map(type, objects.values()))}
        methods: dict[str, list[Any]] = defaultdict(list)
        left = dict(objects)
        while left:
            reached = {path: left.pop(path) for path in list(left) if self._may_reach(path)}
            if not reached:
                break
            owners = [type(reached.pop(path)) for path in list(reached) if path.endswith(_OWNER)]
            named_only = [(name, method) for name, method in _methods_of(owners) if name not in _ENTRY_POINTS]
            for name, method in (*_methods_of(map(type, reached.values())), *named_only):
                methods[name].append(method)
            pending = [each for each in reached.values() if id(each) not in are_methods]
            pending += [each.__func__ for each in reached.values() if type(each) is types.MethodType]
            pending += [method for name in self._names for method in methods.pop(name, ())]
            self._follow(pending, methods)

    def _may_reach(self, path: str) -> bool:
        """Say whether the code read so far names each attribute on `path` that comes after a method's owner.

        A method's owner, such as a LightningModule, can lead to the whole trainer, which loads nothing.
        """
        within = re.sub(r"\._modules\['(\w+)'\]", r".\1", path.partition(_OWNER)[2])
        return self.attributes.issuperset(re.findall(r"\.((?!__)[^\W\d]\w*)", re.sub(r"\[.*?\]", "", within)))

    def _follow(self, pending: list[Any], methods: dict[str, list[Any]]) -> None:
        """Read the `pending` functions, and in turn the methods and the user's globals that they name."""
        while pending:
            function = pending.pop()
            if type(function) is _CACHED_FUNCTION:
                function = function.__wrapped__
            if type(function) is not types.FunctionType or id(function) in self._followed:
                continue
            self._followed.add(id(function))
            pending.append(vars(function).get("__wrapped__"))
            for code in _with_inner(function.__code__):
                self._read(code)
                names = set(code.co_names) - {"__init__"}
                self._names |= names
                pending += [method for name in names for method in methods.pop(name, ())]
                if not is_library(code.co_filename):
                    pending += map(function.__globals__.get, code.co_names)

    def _read(self, code: types.CodeType) -> None:
        """Note the names that `code` reads, assigns and changes in place, a line at a time."""
        self.constants |= {constant for constant in code.co_consts if type(constant) is str}
        lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        aliases: dict[str, set[str]] = defaultdict(set)
        for _, group in itertools.groupby(dis.get_instructions(code), lambda step: lines.get(step.offset)):
            names: dict[str, set[str]] = defaultdict(set)
            steps = list(group)
            for step in steps:
                names[step.opname].add(str(step.argval))
            read = names["LOAD_ATTR"] | names["LOAD_METHOD"] | names["LOAD_DEREF"]
            self.attributes |= read
            if "getattr" in names["LOAD_GLOBAL"]:
                self.attributes |= names["LOAD_CONST"]
            for load, store in itertools.pairwise(steps):  # as in `cache = self.cache`
                if load.opname in _LOADS and store.opname == "STORE_FAST":
                    aliases[store.argval].add(load.argval)
            self.globals |= names["LOAD_GLOBAL"]
            self.assigned |= names["STORE_ATTR"] | names["STORE_GLOBAL"] | names["STORE_DEREF"]
            if names["STORE_SUBSCR"] or names["STORE_SLICE"] or read & _MUTATORS:
                self.mutated |= _mutated_in(steps) or read | names["LOAD_GLOBAL"]
                for local in _locals_in(steps):
                    self.mutated |= aliases[local]


def _locals_in(line: list[dis.Instruction]) -> Iterator[str]:
    """Yield the local variables that a line loads. From Python 3.13, one instruction may load two."""
    for step in line:
        if step.opname.startswith("LOAD_FAST"):
            yield from step.argval if type(step.argval) is tuple else [step.argval]


def _mutated_in(line: list[dis.Instruction]) -> set[str]:
    """Return the `x` of each `x[key] = ...` and `x.append(...)` in a line; none if any is less plain."""
    places = [n - 2 for n, step in enumerate(line) if step.opname == "STORE_SUBSCR"]
    places += [n - 1 for n, step in enumerate(line) if step.opname in _LOADS and step.argval in _MUTATORS]
    if any(step.argval == "shuffle" for step in line):
        return set()
    for n in places:
        if n < 0 or line[n].opname not in (*_LOADS, "LOAD_FAST", "LOAD_FAST_BORROW"):
            return set()
        following = line[n + 1]
        is_a_plain_key = following.opname.startswith(("LOAD_FAST", "LOAD_CONST"))
        if not (is_a_plain_key or str(following.argval) in _MUTATORS):
            return set()
    return {line[n].argval for n in places}


def _methods_of(kinds: Iterable[type]) -> Iterator[tuple[str, Any]]:
    """Yield the name and function of each method of these classes, and of each property's getter."""
    classes = {id(base): base for kind in kinds for base in kind.__mro__ if base is not torch.nn.Module}
    for name, member in (item for base in classes.values() for item in vars(base).items()):
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        elif type(member) is property:
            member = member.fget
        elif type(member) is functools.cached_property:
            member = member.func
        if type(member) in (types.FunctionType, _CACHED_FUNCTION):
            yield name, member


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_inner(constant)
