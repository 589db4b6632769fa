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
        """`objects` are by their paths."""
        self.attributes: set[str] = set(_ENTRY_POINTS)
        self.globals: set[str] = set()
        self.constants: set[str] = set()
        self.assigned: set[str] = set()
        self.mutated: set[str] = set()
        """The containers and arrays that it may change in place."""
        self._names, self._followed = set(_ENTRY_POINTS), set[int]()
        are_methods = {id(method) for _, method in _methods_of(map(type, objects.values()))}
        methods: dict[str, list[Any]] = defaultdict(list)
        left = dict(objects)
        while reached := {path: left.pop(path) for path in list(left) if self._may_reach(path)}:
            owners = [type(reached.pop(path)) for path in list(reached) if path.endswith(_OWNER)]
            named_only = [method for method in _methods_of(owners) if method[0] not in _ENTRY_POINTS]
            for name, method in (*_methods_of(map(type, reached.values())), *named_only):
                methods[name].append(method)
            pending = [each for each in reached.values() if id(each) not in are_methods]
            pending += [each.__func__ for each in reached.values() if type(each) is types.MethodType]
            self._follow(pending + [m for name in self._names for m in methods.pop(name, ())], methods)

    def _may_reach(self, path: str) -> bool:
        """A method's owner, such as a LightningModule, can lead to the whole trainer, which loads nothing."""
        within = re.sub(r"\._modules\['(\w+)'\]", r".\1", path.partition(_OWNER)[2])
        return self.attributes.issuperset(re.findall(r"\.((?!__)[^\W\d]\w*)", re.sub(r"\[.*?\]", "", within)))

    def _follow(self, pending: list[Any], methods: dict[str, list[Any]]) -> None:
        while pending:
            if type(function := pending.pop()) is _CACHED_FUNCTION:
                function = function.__wrapped__
            if type(function) is not types.FunctionType or id(function) in self._followed:
                continue
            self._followed.add(id(function))
            pending.append(vars(function).get("__wrapped__"))
            for code in _with_inner(function.__code__):
                self._read(code)
                self._names |= (names := set(code.co_names) - {"__init__"})
                pending += [method for name in names for method in methods.pop(name, ())]
                if not is_library(code.co_filename):
                    pending += map(function.__globals__.get, code.co_names)

    def _read(self, code: types.CodeType) -> None:
        self.constants |= {constant for constant in code.co_consts if type(constant) is str}
        lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        aliases: dict[str, set[str]] = defaultdict(set)
        for _, group in itertools.groupby(dis.get_instructions(code), lambda step: lines.get(step.offset)):
            names: dict[str, set[str]] = defaultdict(set)
            for step in (steps := list(group)):
                names[step.opname].add(str(step.argval))
            read = names["LOAD_ATTR"] | names["LOAD_METHOD"] | names["LOAD_DEREF"]
            self.attributes |= read | (names["LOAD_CONST"] if "getattr" in names["LOAD_GLOBAL"] else set())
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
    """From Python 3.13, one instruction may load two."""
    for step in line:
        if step.opname.startswith("LOAD_FAST"):
            yield from step.argval if type(step.argval) is tuple else [step.argval]


def _mutated_in(line: list[dis.Instruction]) -> set[str]:
    """The `x` of `x[key] = ...` and `x.append(...)`. Nothing for any less plain form."""
    places = [n - 2 for n, step in enumerate(line) if step.opname == "STORE_SUBSCR"]
    places += [n - 1 for n, step in enumerate(line) if step.opname in _LOADS and step.argval in _MUTATORS]
    is_plain = all(
        n >= 0
        and line[n].opname in (*_LOADS, "LOAD_FAST", "LOAD_FAST_BORROW")
        and (
            line[n + 1].opname.startswith(("LOAD_FAST", "LOAD_CONST")) or str(line[n + 1].argval) in _MUTATORS
        )
        for n in places
    ) and not any(step.argval == "shuffle" for step in line)
    return {line[n].argval for n in places} if is_plain else set()


def _methods_of(kinds: Iterable[type]) -> Iterator[tuple[str, Any]]:
    """With their names, and with the functions behind properties."""
    classes = {id(base): base for kind in kinds for base in kind.__mro__ if base is not torch.nn.Module}
    for name, member in (item for base in classes.values() for item in vars(base).items()):
        if type(member) in (staticmethod, classmethod):
            member = member.__func__
        elif type(member) in (property, functools.cached_property):
            member = member.fget if type(member) is property else member.func
        if type(member) in (types.FunctionType, _CACHED_FUNCTION):
            yield name, member


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_inner(constant)
