"""What differs between two machines."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...report.text import size_text

FORMAT = 1
KIND = "doctor"
_SECTIONS = ("system", "versions", "import_errors", "libraries", "limits", "variables", "evidence")
_SIZES = ("memory", "machine_memory", "dev_shm", "stack", "address_space")


class Difference(NamedTuple):
    """One fact that differs between this machine and another."""

    section: str
    name: str
    here: Any
    there: Any

    def shown(self, value: Any) -> str:
        if value is None:
            return "works" if self.section == "evidence" else "none"
        if self.section == "limits" and isinstance(value, int):
            if value < 0:
                return "unlimited"
            return size_text(value) if self.name in _SIZES else f"{value:,}"
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def read_other(text: str) -> dict[str, Any]:
    """Parse another machine's output of `doctor --json`. Raises ValueError, with the reason."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(record, dict) or record.get("kind") != KIND:
        raise ValueError("it is not the output of `steadyloader doctor --json`")
    if not all(isinstance(record.get(section), dict) for section in _SECTIONS):
        raise ValueError(f"it lacks one of {', '.join(_SECTIONS)}")
    return record


def differences(here: Mapping[str, Any], there: Mapping[str, Any]) -> list[Difference]:
    return [
        Difference(section, name, here[section].get(name), there[section].get(name))
        for section in _SECTIONS
        for name in sorted({*here[section], *there[section]})
        if here[section].get(name) != there[section].get(name)
    ]
