"""Commands that can be pasted into this system's shell."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from ..system.platforms import IS_WINDOWS

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")
_EXPANDED_ON_WINDOWS = re.compile(r'["%$`!]')
"""What cmd or PowerShell acts on even within double quotes. No one escape suits both."""


def join(words: Iterable[str]) -> str:
    return " ".join(map(_quoted_for_windows, words)) if IS_WINDOWS else shlex.join(words)


def _quoted_for_windows(word: str) -> str:
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    if _EXPANDED_ON_WINDOWS.search(word):
        return "ARGUMENT"
    return '"' + re.sub(r"(\\+)$", r"\1\1", word) + '"'
