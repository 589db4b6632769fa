"""Decide how much of each local variable an incident shows.

A list of secret-looking names can never be complete. So a value is shown only for what it is: a number, or a
string that names a file or the sample's record. Of anything else there is the type and size.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..forensics.evidence import Variable

_MAX_PER_FRAME = 12
_MAX_TEXT = 300


def disclose(evidence: Mapping[str, Any], sample: object, show_locals: bool) -> dict[str, Any]:
    """Return the evidence with plain text in the place of each `Variable`."""
    disclosed, names = dict(evidence), _Names(evidence, sample)
    if "python_stack" in evidence:
        disclosed["python_stack"] = [_frame(frame, names, show_locals) for frame in evidence["python_stack"]]
    item = disclosed.pop("item", {})
    if shown := {what: part.shown for what, part in item.items() if show_locals or names.permit(part)}:
        disclosed["item"] = shown
    if "death" in evidence:
        disclosed["death"] = disclose(evidence["death"], sample, show_locals)
    return disclosed


class _Names:
    """The names of files and records that an incident gives in any case."""

    def __init__(self, evidence: Mapping[str, Any], sample: object) -> None:
        self._keys = {*_strings_in(sample), *_strings_in(evidence.get("in_hand"))}
        self._keys |= {part.text for part in evidence.get("item", {}).values() if part.is_harmless}
        self._files = [*evidence.get("open_files", ())]
        if "fault_file" in evidence:
            self._files.append(evidence["fault_file"]["path"])
        self._message = evidence.get("error", {}).get("message", "")

    def permit(self, variable: Variable) -> bool:
        """Say whether the variable's value may be shown by default."""
        if variable.is_harmless:
            return True
        text = variable.text
        if not text:
            return False
        if text in self._keys or repr(text) in self._message:
            return True
        return any(_is_a_name_of(file, text) for file in self._files)


def _is_a_name_of(file: str, text: str) -> bool:
    """Say whether the text is the end of the file's path, with or without its extension."""
    ending = os.sep + text.removeprefix(os.curdir + os.sep).lstrip(os.sep)
    path = os.sep + file
    return path.endswith(ending) or os.path.splitext(path)[0].endswith(ending)


def _strings_in(value: object) -> Iterator[str | None]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _frame(frame: Mapping[str, Any], names: _Names, show_locals: bool) -> dict[str, Any]:
    disclosed = dict(frame)
    variables = disclosed.pop("locals", {})
    if show_locals:
        texts = {name: variable.shown for name, variable in variables.items() if variable.shown}
    else:
        texts = dict(_discreetly(variables, names))
    kept = sorted(texts.items(), key=lambda pair: _rank(pair[1]))[:_MAX_PER_FRAME]
    if kept:
        disclosed["locals"] = {name: _cut(text) for name, text in kept}
    return disclosed


def _discreetly(variables: Mapping[str, Variable], names: _Names) -> Iterator[tuple[str, str]]:
    for name, variable in variables.items():
        if variable.shown and names.permit(variable):
            yield name, variable.shown
        else:
            yield name, variable.outline
        for key, member in variable.members.items():
            if key.isidentifier() and member.shown and names.permit(member):
                yield f"{name}[{key!r}]", member.shown


def _rank(text: str) -> int:
    """Put strings first, then other values, then sizes, and bare types last."""
    if text.startswith(("'", '"')):
        return 0
    if not text.startswith("<"):
        return 1
    return 2 if " of " in text else 3


def _cut(text: str) -> str:
    """Shorten a long text in its middle, since a path's end says the most."""
    return text if len(text) <= _MAX_TEXT else f"{text[:100]}...{text[100 - _MAX_TEXT :]}"
