"""Name the files that an incident's evidence points to."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

_FILE_NAME = re.compile(r"[^\n]*\w\.[A-Za-z]\w{0,7}")
_QUOTED = re.compile(r"'([^'\n]+)'|\"([^\"\n]+)\"|(\S*/\S+\w)")


def files_of(evidence: Mapping[str, Any]) -> list[str]:
    """Return the file that the failure itself points to, or else those that the failing code had in hand."""
    if (fault := evidence.get("fault_file")) and ".so" not in os.path.basename(fault["path"]):
        return [fault["path"]]
    message = evidence.get("error", {}).get("message", "")
    in_hand = []
    for frame in evidence.get("python_stack", []):
        for shown in frame.get("locals", {}).values():
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                value = ast.literal_eval(shown)
                texts = value.values() if isinstance(value, dict) else [value]
                in_hand += [text for text in texts if isinstance(text, str) and _is_a_file(text)]
    opened = evidence.get("open_files", [])
    quoted = [text for groups in _QUOTED.findall(message) for text in groups if _is_a_file(text)]
    real = {os.path.realpath(name) for name in opened if "\0" not in name}
    candidates = (
        [name for name in (*in_hand, *opened) if _is_named_in(message, name, (*in_hand, *opened))],
        [name for name in quoted if os.sep in name or os.path.exists(name)],
        [name for name in in_hand if os.path.realpath(name) in real],
        [name for name in in_hand if not _is_only_part_of_a_path(name, in_hand)],
        opened,
    )
    return list(dict.fromkeys(next(filter(None, candidates), [])))[:3]


def _is_named_in(message: str, name: str, rivals: Iterable[str]) -> bool:
    """Say whether a message names this file, and not merely as the end of a longer path."""
    for rival in rivals:
        if rival.endswith(os.sep + name):
            message = message.replace(rival, "")
    return name in message


def _is_only_part_of_a_path(name: str, rivals: Iterable[str]) -> bool:
    longer = (rival for rival in rivals if rival.endswith(os.sep + name))
    return not os.path.exists(name) and any(map(os.path.exists, longer))


def _is_a_file(text: str) -> bool:
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return False
    return (
        "\0" not in text
        and not os.path.isdir(text)
        and (bool(_FILE_NAME.fullmatch(text)) or os.path.isfile(text))
    )
