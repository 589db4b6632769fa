"""Describe the local variables of another process, from py-spy's text and from that process's memory."""

from __future__ import annotations

import re

from ..system.proc import Memory
from . import pyspy, remote, variables
from .evidence import Variable

_NUMBER = re.compile(r"-?(\d+(\.\d+)?(e[+-]?\d+)?|inf)|NaN|True|False|None")
_STRING = re.compile(r'"([^"]*)"')
_STRING_IN_A_DICT = re.compile(r'"(\w+)": "([^"]*)"')
_UNSHOWN = re.compile(r"<(.*) at 0x[0-9a-f]+>")
_KINDS = {'"': "str", "{": "dict", "[": "list", "(": "tuple"}


def describe_all(found: list[pyspy.Local], memory: Memory | None) -> dict[str, Variable]:
    """Describe a frame's variables. The disk is never asked about a path: it may be what hung the process."""
    return {local.name: _describe(local, memory) for local in found}


def values_of(found: list[pyspy.Local]) -> dict[str, str | dict[str, str]]:
    """Return a frame's strings, and its dicts' strings, as far as py-spy's text has them."""
    return {local.name: value for local in found if (value := _value_of(local)) is not None}


def _describe(local: pyspy.Local, memory: Memory | None) -> Variable:
    if _NUMBER.fullmatch(local.shown):
        return Variable(variables.outline("number"), local.shown, is_harmless=True)
    text = remote.text_at(memory, local.address) if memory else None
    size = remote.length_at(memory, local.address) if memory else None
    if unshown := _UNSHOWN.fullmatch(local.shown):
        if text is not None:  # a pathlib path
            return variables.of_text(text, is_a_name=unshown[1].endswith("Path"))
        return Variable(variables.outline(unshown[1], size))
    if text is not None:
        return variables.of_text(text, length=size)
    value = _value_of(local)
    if isinstance(value, str):
        return variables.of_text(value)
    members = {key: variables.of_text(item) for key, item in (value or {}).items()}
    kind = _KINDS.get(local.shown[:1], "object")
    return Variable(variables.outline(kind, size), local.shown or None, members=members)


def _value_of(local: pyspy.Local) -> str | dict[str, str] | None:
    if text := _STRING.fullmatch(local.shown):
        return text[1]
    if local.shown.startswith("{"):
        return dict(_STRING_IN_A_DICT.findall(local.shown))
    return None
